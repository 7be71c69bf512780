"""The calling convention that FLA's and SGLang's delta rules share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foveal._delta_rule import CHUNK_TOKENS, Bounded, Decay, Softplus, delta_rule_into
from foveal._tracing import note_write
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import require_integers, require_tensor, with_contiguous_rows

NO_BACKWARD = "the delta rule has no backward pass"
_MOST_TOKENS = 2**31 - 1
_INPUT_TYPES = {torch.bfloat16, torch.float16, torch.float32}

# Both libraries drop unknown keywords, and models rely on that. These are not dropped, because
# they change the result in one of the libraries or in a fork of it.
_MEANINGFUL_KEYWORDS = (
    "A_log",
    "allow_neg_eigval",
    "beta_is_raw",
    "cp_context",
    "disable_state_update",
    "dt_bias",
    "gk",
    "gv",
    "head_first",
    "initial_state_indices",
    "inplace_final_state",
    "intermediate_states_buffer",
    "lower_bound",
    "num_accepted_tokens",
    "output_intermediate_states",
    "retrieve_parent_token",
    "return_intermediate_states",
    "ssm_state_indices",
    "track_state",
    "use_beta_sigmoid_in_kernel",
    "use_gate_in_kernel",
)


def refuse(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and value is not False and name in _MEANINGFUL_KEYWORDS:
            raise NotImplementedError(
                f"{name} is given, but this function does not support it. Leave it out, or call "
                "foveal.delta_rule, which has gates, state pools and saved steps."
            )


def raw_gate(A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Decay:
    A_log, dt_bias = _flat("A_log", A_log), _flat("dt_bias", dt_bias)
    if lower_bound is not None:
        return Bounded(lower_bound, A_log, dt_bias)
    if A_log is None:
        raise ValueError("a raw gate needs A_log or lower_bound, got neither")
    return Softplus(A_log, dt_bias)


def _flat(name: str, parameter: Tensor | None) -> Tensor | None:
    """Both libraries ignore a parameter's shape, and Kimi Linear's A_log is [1, 1, H, 1]."""
    return None if parameter is None else require_tensor(name, parameter).flatten()


def chunk_counts(cu_seqlens: Tensor, chunk_size: int, check: IndexCheck) -> Tensor:
    require_tensor("cu_seqlens", cu_seqlens)
    if cu_seqlens.ndim != 1 or len(cu_seqlens) == 0:
        raise ValueError(f"cu_seqlens must be [N + 1], got shape {list(cu_seqlens.shape)}")
    require_integers("cu_seqlens", cu_seqlens)
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
    lengths = check.within("the lengths in cu_seqlens", cu_seqlens.diff().long(), _MOST_TOKENS)
    return (lengths + chunk_size - 1) // chunk_size


class Batch:
    """q, k and v with a batch axis, which has size 1 if `cu_seqlens` packs sequences into it.

    If their types differ, all become fp32, which holds each exactly.
    """

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, out_like: Tensor
    ) -> None:
        self.q, self.k, self.v = map(with_contiguous_rows, "qkv", (q, k, v))
        for name, tensor in (("q", q), ("v", v)):
            if tensor.ndim != 4:
                raise ValueError(f"{name} must be [B, T, H, D], got shape {list(tensor.shape)}")
        if not q.dtype == k.dtype == v.dtype and {q.dtype, k.dtype, v.dtype} <= _INPUT_TYPES:
            self.q, self.k, self.v = self.q.float(), self.k.float(), self.v.float()
        self.cu_seqlens = cu_seqlens
        self._out_dtype, self.sequences = out_like.dtype, q.shape[0]
        if cu_seqlens is not None:
            self.sequences = max(require_tensor("cu_seqlens", cu_seqlens).numel() - 1, 0)

    def empty_states(self, *count: int, dtype: torch.dtype, v_first: bool = True) -> Tensor:
        sizes = (self.v.shape[3], self.q.shape[3])
        return self.q.new_empty(
            *count, self.v.shape[2], *sizes[:: 1 if v_first else -1], dtype=dtype
        )

    def empty_chunk_states(
        self, dtype: torch.dtype, v_first: bool = True, host_offsets: Tensor | None = None
    ) -> Tensor:
        """[B, chunks, HV, ...]. To count a packed batch's chunks, this waits for its offsets."""
        batch, tokens = self.q.shape[:2]
        chunks = -(-tokens // CHUNK_TOKENS)
        if self.cu_seqlens is not None:
            offsets = self.cu_seqlens if host_offsets is None else host_offsets
            chunks = int(chunk_counts(offsets, CHUNK_TOKENS, IndexCheck()).sum())
        return self.empty_states(batch, chunks, dtype=dtype, v_first=v_first)

    def run(
        self,
        g: Tensor | None,
        beta: Tensor | None,
        state: Tensor | None,
        final_state: Tensor | None,
        chunk_states: Tensor | None = None,
        v_first: bool = True,
        **options: Any,
    ) -> Tensor:
        """Returns the output. A missing g is no decay, and a missing beta is 1."""
        out = self.v.new_empty(self.v.shape)
        arrays: dict[str, Any] = {"q": self.q, "k": self.k, "v": self.v, "out": out}
        for name, tensor, default in (("g", g, 0), ("beta", beta, 1)):
            if tensor is None:
                tensor = self.v.new_full(self.v.shape[:3], default)
            elif require_tensor(name, tensor).dtype == torch.float64:
                tensor = tensor.float()
            arrays[name] = with_contiguous_rows(name, tensor) if tensor.ndim == 4 else tensor
        if self.cu_seqlens is not None:
            for name, tensor in arrays.items():
                if tensor.shape[:1] != (1,):
                    raise ValueError(
                        f"with cu_seqlens, {name} must have a batch size of 1, "
                        f"got shape {list(tensor.shape)}"
                    )
                arrays[name] = tensor[0]

        if state is not None:
            if require_tensor("the initial state", state).ndim != 4:
                raise ValueError(f"the initial state must have 4 axes, got {list(state.shape)}")
            if state is final_state:
                note_write(state)
        if chunk_states is not None:
            chunk_states = chunk_states.flatten(0, 1)
        states = {"state": state, "final_state": final_state, "chunk_states": chunk_states}
        arrays |= {n: s if v_first else s.mT for n, s in states.items() if s is not None}
        delta_rule_into(cu_seqlens=self.cu_seqlens, **arrays, **options)
        return out if out.dtype == self._out_dtype else out.to(self._out_dtype)
