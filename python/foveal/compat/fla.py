"""flash-linear-attention's KDA and Gated DeltaNet, forward only, on the GPU or the CPU.

Each function returns (o, final_state). States are [N, HV, K, V], or [N, HV, V, K] with
`state_v_first`; the final one is new and fp32, or None without `output_final_state`.

foveal chooses its own kernel, so the chunked and recurrent functions differ only in their
arguments and the output's type, which is q's and v's. `safe_gate`, `chunk_size`, `chunk_indices`,
`disable_recompute`, `use_graph` and `max_num_seqs` only guide FLA's kernels, and have no effect. As
in FLA, a gate's parameters count only with `use_gate_in_kernel`.

`return_intermediate_states` adds a third result: the state before each chunk of 64 tokens, as
[B, chunks, HV, ...] of k's type.
"""

from typing import Any

import torch
from torch import Tensor

from foveal._delta_rule import CHUNK_TOKENS, Decay
from foveal.compat._delta import NO_BACKWARD, Batch, raw_gate, refuse
from foveal.compat._forward_only import forward_only
from foveal.compat._tensors import require_tensor

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
]

_SAFE_BOUND = -5


@forward_only(NO_BACKWARD)
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """`A_log` and `dt_bias` are keywords."""
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    decay = raw_gate(A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    if decay and safe_gate and (lower_bound is None or not _SAFE_BOUND <= lower_bound < 0):
        raise ValueError(f"safe_gate needs a lower_bound in [{_SAFE_BOUND}, 0), got {lower_bound}")
    _require_chunk_size(kwargs, (32, 64), return_intermediate_states)
    call = _Call(q, k, v, cu_seqlens, state_v_first, kwargs | {"cp_context": cp_context}, q)
    h = call.empty_chunk_states(k, cu_seqlens_cpu) if return_intermediate_states else None
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    results = call.run(g, beta, scale, initial_state, output_final_state, flags, decay, h)
    return results if h is None else (*results, h)


@forward_only(NO_BACKWARD)
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    decay = raw_gate(A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call(q, k, v, cu_seqlens, state_v_first, kwargs, v)
    return call.run(g, beta, scale, initial_state, output_final_state, flags, decay)


@forward_only(NO_BACKWARD)
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """`use_gate_in_kernel`, `A_log` and `dt_bias` are keywords."""
    _require_chunk_size(kwargs, (16, 32, 64), return_intermediate_states)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    decay = raw_gate(A_log, dt_bias, None) if kwargs.pop("use_gate_in_kernel", False) else None
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call(q, k, v, cu_seqlens, state_v_first, kwargs | {"cp_context": cp_context}, q)
    h = call.empty_chunk_states(k, cu_seqlens_cpu) if return_intermediate_states else None
    results = call.run(g, beta, scale, initial_state, output_final_state, flags, decay, h)
    return results if h is None else (*results, h)


@forward_only(NO_BACKWARD)
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gk` is a further log decay for each key channel. `gv` is not supported."""
    if use_gate_in_kernel and gk is not None:
        raise NotImplementedError("gk needs an activated g, but use_gate_in_kernel is true")
    if use_gate_in_kernel and g is None:
        raise ValueError("use_gate_in_kernel needs a raw gate as g, got None")
    if gk is not None:
        g = gk if g is None else require_tensor("g", g).float()[..., None] + gk
    decay = raw_gate(A_log, dt_bias, None) if use_gate_in_kernel else None
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call(q, k, v, cu_seqlens, state_v_first, kwargs | {"gv": gv}, v)
    return call.run(g, beta, scale, initial_state, output_final_state, flags, decay)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def _require_chunk_size(
    keywords: dict[str, Any], accepted: tuple[int, ...], returns_states: bool
) -> None:
    size = keywords.get("chunk_size", CHUNK_TOKENS)
    if size not in accepted:
        raise ValueError(f"chunk_size must be one of {accepted}, got {size}")
    if returns_states and size != CHUNK_TOKENS:
        raise NotImplementedError(
            f"return_intermediate_states needs a chunk_size of {CHUNK_TOKENS}, got {size}"
        )


class _Call:
    """A batch, and the layout of its states."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor | None,
        state_v_first: bool,
        keywords: dict[str, Any],
        out_like: Tensor,
    ) -> None:
        refuse(keywords)
        if state_v_first and "transpose_state_layout" in keywords:
            raise ValueError("give state_v_first or its old name transpose_state_layout, got both")
        self.v_first: bool = keywords.get("transpose_state_layout", state_v_first)
        self.batch = Batch(q, k, v, cu_seqlens, out_like)

    def empty_chunk_states(self, like: Tensor, host_offsets: Tensor | None) -> Tensor:
        return self.batch.empty_chunk_states(like.dtype, self.v_first, host_offsets)

    def run(
        self,
        g: Tensor | None,
        beta: Tensor | None,
        scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        flags: tuple[bool, bool, bool],
        decay: Decay | None,
        chunk_states: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        batch, final = self.batch, None
        if output_final_state:
            final = batch.empty_states(batch.sequences, dtype=torch.float32, v_first=self.v_first)
        normalize_qk, sigmoid_beta, allow_neg_eigval = flags
        o = batch.run(
            g,
            beta,
            initial_state,
            final,
            chunk_states,
            self.v_first,
            scale=scale,
            decay=decay,
            normalize_qk=normalize_qk,
            sigmoid_beta=sigmoid_beta,
            allow_neg_eigval=allow_neg_eigval,
        )
        return o, final
