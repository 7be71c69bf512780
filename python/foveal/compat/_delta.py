"""The calling convention that FLA's and SGLang's delta rules share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foveal import _library
from foveal._delta_rule import CHUNK_TOKENS, DELTA_RULE, Bounded, Decay, Softplus, unpack_decay
from foveal._tracing import is_traced, note_write
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import (
    require_axes,
    require_integers,
    require_tensor,
    with_contiguous_rows,
)

_MOST_TOKENS = 2**31 - 1
_DOUBLE = torch.float64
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
    "track_chunk_idx",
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
    if parameter is None or (isinstance(parameter, Tensor) and parameter.ndim == 1):
        return parameter
    return require_tensor(name, parameter).flatten()


def chunk_counts(cu_seqlens: Tensor, chunk_size: int, check: IndexCheck) -> Tensor:
    require_tensor("cu_seqlens", cu_seqlens)
    if cu_seqlens.ndim != 1 or len(cu_seqlens) == 0:
        raise ValueError(f"cu_seqlens must be [N + 1], got shape {list(cu_seqlens.shape)}")
    require_integers("cu_seqlens", cu_seqlens)
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
    lengths = check.within("the lengths in cu_seqlens", cu_seqlens.diff().long(), _MOST_TOKENS)
    return (lengths + chunk_size - 1) // chunk_size


Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # q, k, v, g and beta


def native_inputs(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, is_packed: bool
) -> Inputs:
    """The five as `delta_rule` takes them. A packed batch loses its batch axis, of size 1."""
    inputs: Any = (
        (q, k, v, g, beta) if _are_native(q, k, v, g, beta) else _converted(q, k, v, g, beta)
    )
    if is_packed:
        for name, tensor in zip(("q", "k", "v", "g", "beta"), inputs, strict=True):
            if tensor.shape[:1] != (1,):
                raise ValueError(
                    f"with cu_seqlens, {name} must have a batch size of 1, "
                    f"got shape {list(tensor.shape)}"
                )
        # The backward pass of x[0] would fill and copy a whole gradient.
        inputs = tuple([tensor.squeeze(0) for tensor in inputs])
    return inputs  # type: ignore[no-any-return]


def _are_native(q: Any, k: Any, v: Any, g: Any, beta: Any) -> bool:
    """The usual case, told apart in a fraction of the time that converting would take."""
    return (
        type(q) is type(k) is type(v) is type(g) is type(beta) is Tensor
        and q.dtype is k.dtype is v.dtype
        and g.dtype is not _DOUBLE
        and beta.dtype is not _DOUBLE
        and q.ndim == k.ndim == v.ndim == 4
        and beta.ndim == 3
        and q.stride()[3] == k.stride()[3] == v.stride()[3] == 1
        and (g.ndim != 4 or g.stride()[3] == 1)
    )


def _converted(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None) -> Inputs:
    """A missing g is no decay, and a missing beta is 1. fp32 holds each of mixed types exactly."""
    q, k, v = map(with_contiguous_rows, "qkv", (q, k, v))
    require_axes("q", q, "B, T, H, D")
    require_axes("v", v, "B, T, H, D")
    if not q.dtype == k.dtype == v.dtype and {q.dtype, k.dtype, v.dtype} <= _INPUT_TYPES:
        q, k, v = q.float(), k.float(), v.float()

    def gate(name: str, tensor: Tensor | None, default: float) -> Tensor:
        if tensor is None:
            return v.new_full(v.shape[:3], default)
        if require_tensor(name, tensor).dtype == _DOUBLE:
            tensor = tensor.float()
        return with_contiguous_rows(name, tensor) if tensor.ndim == 4 else tensor

    return q, k, v, gate("g", g, 0), gate("beta", beta, 1)


def native_state(state: Tensor | None, v_first: bool = True) -> Tensor | None:
    if state is None:
        return None
    if require_tensor("the initial state", state).ndim != 4:
        raise ValueError(f"the initial state must have 4 axes, got {list(state.shape)}")
    return state if v_first else state.mT


def as_output(out: Tensor, dtype: torch.dtype, is_packed: bool) -> Tensor:
    out = out.unsqueeze(0) if is_packed else out
    return out if out.dtype is dtype else out.to(dtype)


def count_sequences(inputs: Inputs, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return inputs[0].shape[0]
    return max(require_tensor("cu_seqlens", cu_seqlens).numel() - 1, 0)


def count_chunks(inputs: Inputs, cu_seqlens: Tensor | None) -> tuple[int, int]:
    """The batch size, and the chunks in each row. This waits for a packed batch's offsets."""
    if cu_seqlens is not None:
        return 1, int(chunk_counts(cu_seqlens, CHUNK_TOKENS, IndexCheck()).sum())
    batch, tokens = inputs[0].shape[:2]
    return batch, -(-tokens // CHUNK_TOKENS)


def empty_states(inputs: Inputs, count: int, dtype: torch.dtype, v_first: bool = True) -> Tensor:
    q, values = inputs[0], inputs[2].shape
    sizes = (values[-1], q.shape[-1]) if v_first else (q.shape[-1], values[-1])
    return q.new_empty(count, values[-2], sizes[0], sizes[1], dtype=dtype)


def run_unconverted(
    inputs: tuple[Any, ...],
    state: Tensor | None,
    output_final_state: bool,
    v_first: bool,
    options: dict[str, Any],
) -> Any:
    """(out, final state), or None unless the call is eager and needs no conversion."""
    q, k, v, g, beta = inputs
    if g is None or beta is None or options["cu_seqlens"] is not None or is_traced():
        return None
    call = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state, **options}
    if (decay := call["decay"]) is not None:
        unpack_decay(call, decay)
    manner = _library.TENTATIVE if v_first else _library.TENTATIVE | _library.TRANSPOSED
    return _library.current.direct["delta_rule"](call, output_final_state, manner)


def run_into(
    inputs: Inputs, state: Tensor | None, final_state: Tensor | None, call: dict[str, Any]
) -> Tensor:
    """Returns the output, and writes states into the given buffers. It fills `call` as it goes."""
    call["q"], call["k"], call["v"], call["g"], call["beta"] = inputs
    call["state"], call["final_state"] = state, final_state
    v = inputs[2]
    out = call["out"] = torch.empty_like(v) if v.is_contiguous() else v.new_empty(v.shape)
    if (decay := call.pop("decay", None)) is not None:
        unpack_decay(call, decay)
    if state is not None and state is final_state:
        note_write(state)
    DELTA_RULE.run(call)
    return out
