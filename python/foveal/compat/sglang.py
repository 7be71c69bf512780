"""SGLang's KDA functions, for torch tensors on the GPU or the CPU. States are [N, HV, V, K].

As in SGLang, g is a raw gate exactly when `A_log` is given; without it, `dt_bias` and `lower_bound`
have no effect. `num_sms` and `chunk_offsets` only guide SGLang's kernels, and have none either.
"""

import math
from typing import Any

import torch
from torch import Tensor

from foveal._delta_rule import CHUNK_TOKENS
from foveal.compat._delta import (
    Inputs,
    as_output,
    chunk_counts,
    count_chunks,
    count_sequences,
    empty_states,
    native_inputs,
    native_state,
    raw_gate,
    refuse,
    run_into,
)
from foveal.compat._forward_only import forward_only
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import require_axes, require_integers, require_shape, require_tensor

__all__ = [
    "chunk_kda",
    "chunk_kda_cutedsl",
    "fused_recurrent_kda",
    "prepare_chunk_indices",
    "prepare_chunk_offsets",
    "prepare_metadata",
]

_NO_BACKWARD = "SGLang's functions have no backward pass, unlike FLA's and foveal.delta_rule"


@forward_only(_NO_BACKWARD)
def chunk_kda_cutedsl(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    h0: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    num_sms: int | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    h0_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes packed tensors with no batch axis, and returns (o, ht).

    With `h0_indices`, h0 is a pool: it is updated in place, and is itself ht.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v), ("g", g)):
        require_axes(name, tensor, "T, H, D")
    beta = require_tensor("beta", beta)
    inputs = native_inputs(q[None], k[None], v[None], g[None], beta[None], is_packed=True)
    count = count_sequences(inputs, require_tensor("cu_seqlens", cu_seqlens))
    ht = require_tensor("h0", h0)
    if h0_indices is None:
        ht = empty_states(inputs, count, dtype=h0.dtype)
    decay = None if A_log is None else raw_gate(A_log, dt_bias, lower_bound)
    call = {"cu_seqlens": cu_seqlens, "state_slots": h0_indices, "scale": scale, "decay": decay}
    return run_into(inputs, native_state(h0), ht, call).to(v.dtype), ht


@forward_only(_NO_BACKWARD)
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    beta_is_raw: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Updates `initial_state` in place, and returns o.

    With `output_intermediate_states` it returns (o, h), where h is [B, chunks, HV, V, K] and holds
    the state before each chunk of 64 tokens. A packed batch's h has a chunk for each row of
    `chunk_indices`; without those, counting the chunks waits for `cu_seqlens`.

    `track_state[n]` receives the fp32 state before chunk `track_chunk_idx[n]` of sequence n, and is
    left alone if the sequence has no such chunk.
    """
    refuse(kwargs)
    is_packed = cu_seqlens is not None
    inputs = native_inputs(q, k, v, g, beta, is_packed)
    h = saved = tracker = None
    if output_intermediate_states:
        if is_packed and chunk_indices is not None:
            counts = 1, len(require_axes("chunk_indices", chunk_indices, "chunks, 2"))
        else:
            counts = count_chunks(inputs, cu_seqlens)
        saved = empty_states(inputs, math.prod(counts), k.dtype)
        h = saved.unflatten(0, counts)
    if track_state is not None or track_chunk_idx is not None:
        tracker = _Tracker(inputs, cu_seqlens, track_state, track_chunk_idx, saved)
    call = {
        "chunk_states": saved if tracker is None else tracker.chunk_states,
        "cu_seqlens": cu_seqlens,
        "state_slots": initial_state_indices,
        "scale": scale,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "sigmoid_beta": beta_is_raw,
        "decay": None if A_log is None else raw_gate(A_log, dt_bias, lower_bound),
    }
    out = run_into(inputs, native_state(initial_state), initial_state, call)
    if tracker is not None:
        tracker.write()
    o = as_output(out, v.dtype, is_packed)
    return o if h is None else (o, h)


class _Tracker:
    """Takes one state of each sequence from those of all chunks, without waiting for the device."""

    def __init__(
        self, inputs: Inputs, cu_seqlens: Tensor | None, states: Any, chunks: Any, h: Tensor | None
    ) -> None:
        count = count_sequences(inputs, cu_seqlens)
        if cu_seqlens is None:
            each = count_chunks(inputs, None)[1]
            most, offsets = count * each, torch.arange(count + 1, device=inputs[0].device) * each
        else:
            most = len(inputs[0]) // CHUNK_TOKENS + count
            offsets = prepare_chunk_offsets(cu_seqlens, CHUNK_TOKENS)
        self.chunk_states = empty_states(inputs, most if h is None else len(h), dtype=torch.float32)
        require_shape("track_state", states, (count, *self.chunk_states.shape[1:]))
        require_integers("track_chunk_idx", require_shape("track_chunk_idx", chunks, (count,)))
        if states.dtype != torch.float32:
            raise TypeError(f"track_state must be float32, got {states.dtype}")
        for name, tensor in (("track_state", states), ("track_chunk_idx", chunks)):
            if tensor.device != inputs[0].device:
                raise ValueError(f"{name} must be on {inputs[0].device}, got {tensor.device}")
        self._states, self._chunks, self._offsets, self._h = states, chunks, offsets, h

    def write(self) -> None:
        if len(self.chunk_states) == 0:
            return
        rows = (self._offsets[:-1] + self._chunks).clamp(0, len(self.chunk_states) - 1)
        exists = (self._chunks >= 0) & (self._chunks < self._offsets.diff())
        self._states.copy_(self.chunk_states[rows].where(exists[:, None, None, None], self._states))
        if self._h is not None:
            self._h.copy_(self.chunk_states)


@forward_only(_NO_BACKWARD)
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Returns (o, final_state). The latter is `initial_state` itself, or new and of its type."""
    refuse(kwargs)
    is_packed = cu_seqlens is not None
    inputs, state = native_inputs(q, k, v, g, beta, is_packed), native_state(initial_state)
    if state is not None and inplace_final_state:
        final = state
    else:
        dtype = torch.float32 if state is None else state.dtype
        final = empty_states(inputs, count_sequences(inputs, cu_seqlens), dtype=dtype)
    options = {"cu_seqlens": cu_seqlens, "scale": scale, "normalize_qk": use_qk_l2norm_in_kernel}
    return as_output(run_into(inputs, state, final, options), q.dtype, is_packed), final


def prepare_chunk_offsets(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    """int64 [N + 1]: the number of chunks before each sequence, and then their total.

    On a GPU, offsets that fall give -1 throughout.
    """
    check = IndexCheck()
    ends = chunk_counts(cu_seqlens, chunk_size, check).cumsum(0)
    return check.if_failed(-1, torch.nn.functional.pad(ends, (1, 0)))


def prepare_chunk_indices(
    cu_seqlens: Tensor, chunk_size: int, max_num_chunks: int | None = None
) -> Tensor:
    """[chunks, 2] rows of (sequence, chunk within it). Counting them waits for `cu_seqlens`.

    `max_num_chunks` gives the number of rows instead, and spare ones go on past the last sequence's
    end. On a GPU, too few rows or offsets that fall give -1 throughout.
    """
    require_tensor("cu_seqlens", cu_seqlens)
    check = IndexCheck()
    counts = chunk_counts(
        cu_seqlens.cpu() if max_num_chunks is None else cu_seqlens, chunk_size, check
    )
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    rows = int(offsets[-1]) if max_num_chunks is None else max_num_chunks
    check.within("the number of chunks, given max_num_chunks,", offsets[-1:], rows)
    chunks = torch.arange(rows, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1], chunks, right=True)
    indices = torch.stack([sequences, chunks - offsets[sequences]], 1)
    return check.if_failed(-1, indices).to(cu_seqlens)


def prepare_metadata(
    cu_seqlens: Tensor, chunk_size: int = 64
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The two tables above in int32, and the number of chunks as a tensor and as a number."""
    indices = prepare_chunk_indices(cu_seqlens, chunk_size).int()
    offsets = prepare_chunk_offsets(cu_seqlens, chunk_size).int()
    return indices, offsets, offsets[-1:].clone(), len(indices)
