"""SGLang's KDA functions, for torch tensors on the GPU or the CPU. States are [N, HV, V, K].

As in SGLang, g is a raw gate exactly when `A_log` is given; without it, `dt_bias` and `lower_bound`
have no effect. `num_sms` is a scheduling hint, and has none either.
"""

from typing import Any

import torch
from torch import Tensor

from foveal.compat._delta import NO_BACKWARD, Batch, chunk_counts, raw_gate, refuse
from foveal.compat._forward_only import forward_only
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import require_tensor

__all__ = [
    "chunk_kda",
    "chunk_kda_cutedsl",
    "fused_recurrent_kda",
    "prepare_chunk_indices",
    "prepare_chunk_offsets",
    "prepare_metadata",
]


@forward_only(NO_BACKWARD)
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
        if require_tensor(name, tensor).ndim != 3:
            raise ValueError(f"{name} must be [T, H, D], got shape {list(tensor.shape)}")
    batch = Batch(q[None], k[None], v[None], require_tensor("cu_seqlens", cu_seqlens), v)
    ht = require_tensor("h0", h0)
    if h0_indices is None:
        ht = batch.empty_states(batch.sequences, dtype=h0.dtype)
    decay = None if A_log is None else raw_gate(A_log, dt_bias, lower_bound)
    beta = require_tensor("beta", beta)[None]
    return batch.run(g[None], beta, h0, ht, state_slots=h0_indices, scale=scale, decay=decay)[0], ht


@forward_only(NO_BACKWARD)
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
    cp_context: object = None,
    **kwargs: Any,
) -> Any:
    """Updates `initial_state` in place, and returns o.

    With `output_intermediate_states` it returns (o, h), where h is [B, chunks, HV, V, K] and holds
    the state before each chunk of 64 tokens. With the keyword `beta_is_raw`, beta is a logit.
    """
    beta_is_raw = bool(kwargs.pop("beta_is_raw", False))
    refuse(kwargs | {"cp_context": cp_context})
    batch = Batch(q, k, v, cu_seqlens, v)
    h = batch.empty_chunk_states(k.dtype) if output_intermediate_states else None
    o = batch.run(
        g,
        beta,
        initial_state,
        initial_state,
        h,
        state_slots=initial_state_indices,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        sigmoid_beta=beta_is_raw,
        decay=None if A_log is None else raw_gate(A_log, dt_bias, lower_bound),
    )
    return o if h is None else (o, h)


@forward_only(NO_BACKWARD)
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
    batch = Batch(q, k, v, cu_seqlens, q)
    if initial_state is None:
        final = batch.empty_states(batch.sequences, dtype=torch.float32)
    elif inplace_final_state:
        final = initial_state
    else:
        dtype = require_tensor("initial_state", initial_state).dtype
        final = batch.empty_states(batch.sequences, dtype=dtype)
    o = batch.run(g, beta, initial_state, final, scale=scale, normalize_qk=use_qk_l2norm_in_kernel)
    return o, final


def prepare_chunk_offsets(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    """int64 [N + 1]: the number of chunks before each sequence, and then their total.

    On a GPU, offsets that fall give -1 throughout.
    """
    check = IndexCheck()
    ends = chunk_counts(cu_seqlens, chunk_size, check).cumsum(0)
    return check.if_failed(-1, torch.nn.functional.pad(ends, (1, 0)))


def prepare_chunk_indices(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    """[chunks, 2] rows of (sequence, chunk within it). This waits for `cu_seqlens`."""
    offsets = prepare_chunk_offsets(require_tensor("cu_seqlens", cu_seqlens).cpu(), chunk_size)
    sequences = torch.repeat_interleave(offsets.diff())
    within = torch.arange(len(sequences), device=offsets.device) - offsets[sequences]
    return torch.stack([sequences, within], 1).to(cu_seqlens)


def prepare_metadata(
    cu_seqlens: Tensor, chunk_size: int = 64
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The two tables above in int32, and the number of chunks as a tensor and as a number."""
    indices = prepare_chunk_indices(cu_seqlens, chunk_size).int()
    offsets = prepare_chunk_offsets(cu_seqlens, chunk_size).int()
    return indices, offsets, offsets[-1:].clone(), len(indices)
