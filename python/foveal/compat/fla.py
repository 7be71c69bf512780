"""flash-linear-attention's KDA, Gated DeltaNet and short convolution, on the GPU or the CPU.

Each delta rule returns (o, final_state). States are [N, HV, K, V], or [N, HV, V, K] with
`state_v_first`; the final one is new and fp32, or None without `output_final_state`.

foveal chooses its own kernel, so the chunked and recurrent functions differ only in their
arguments and the output's type, which is q's and v's. `safe_gate`, `chunk_size`, `chunk_indices`,
`disable_recompute`, `use_graph` and `max_num_seqs` only guide FLA's kernels, and have no effect. As
in FLA, a gate's parameters count only with `use_gate_in_kernel`.

`return_intermediate_states` adds a third result: the state before each chunk of 64 tokens, as
[B, chunks, HV, ...] of k's type. As in FLA, such a call takes no gradient.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from foveal._delta_rule import CHUNK_TOKENS, Decay, delta_rule
from foveal._tracing import takes_op
from foveal.compat._delta import (
    as_output,
    count_chunks,
    count_sequences,
    empty_states,
    native_inputs,
    native_state,
    raw_gate,
    refuse,
    run_into,
    run_unconverted,
)
from foveal.compat._fla_conv import causal_conv1d, causal_conv1d_update
from foveal.compat._tensors import require_tensor

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
]

_SAFE_BOUND = -5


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
    v_first = _is_v_first(state_v_first, kwargs | {"cp_context": cp_context})
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    states = (initial_state, output_final_state, v_first, return_intermediate_states)
    return _run((q, k, v, g, beta), q, scale, decay, flags, states, cu_seqlens, cu_seqlens_cpu)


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
) -> Any:
    decay = raw_gate(A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    states = (initial_state, output_final_state, _is_v_first(state_v_first, kwargs), False)
    return _run((q, k, v, g, beta), v, scale, decay, flags, states, cu_seqlens)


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
    v_first = _is_v_first(state_v_first, kwargs | {"cp_context": cp_context})
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    states = (initial_state, output_final_state, v_first, return_intermediate_states)
    return _run((q, k, v, g, beta), q, scale, decay, flags, states, cu_seqlens, cu_seqlens_cpu)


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
) -> Any:
    """`gk` is a further log decay for each key channel. `gv` is not supported."""
    if use_gate_in_kernel and gk is not None:
        raise NotImplementedError("gk needs an activated g, but use_gate_in_kernel is true")
    if use_gate_in_kernel and g is None:
        raise ValueError("use_gate_in_kernel needs a raw gate as g, got None")
    if gk is not None:
        g = gk if g is None else require_tensor("g", g).float()[..., None] + gk
    decay = raw_gate(A_log, dt_bias, None) if use_gate_in_kernel else None
    refuse({"gv": gv})
    flags = (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    states = (initial_state, output_final_state, _is_v_first(state_v_first, kwargs), False)
    return _run((q, k, v, g, beta), v, scale, decay, flags, states, cu_seqlens)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def _require_chunk_size(
    keywords: dict[str, Any], accepted: tuple[int, ...], returns_states: bool
) -> None:
    size = keywords.get("chunk_size", CHUNK_TOKENS)
    if size not in accepted:
        sizes = " or ".join(map(str, accepted))
        raise ValueError(f"`chunk_size` must be either {sizes}, got {size}")
    if returns_states and size != CHUNK_TOKENS:
        raise NotImplementedError(
            f"return_intermediate_states needs a chunk_size of {CHUNK_TOKENS}, got {size}"
        )


def _is_v_first(state_v_first: bool, keywords: dict[str, Any]) -> bool:
    """Also checks the other keywords."""
    if not keywords:
        return state_v_first
    refuse(keywords)
    if "transpose_state_layout" not in keywords:
        return state_v_first
    if state_v_first:
        raise ValueError("give state_v_first or its old name transpose_state_layout, got both")
    if not torch.compiler.is_compiling():
        warnings.warn("transpose_state_layout is now state_v_first", DeprecationWarning, 3)
    return bool(keywords["transpose_state_layout"])


def _run(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    out_like: Tensor,
    scale: float | None,
    decay: Decay | None,
    flags: tuple[bool, bool, bool],
    states: tuple[Tensor | None, bool, bool, bool],
    cu_seqlens: Tensor | None,
    host_offsets: Tensor | None = None,
) -> Any:
    (q, k, v, g, beta), is_packed = tensors, cu_seqlens is not None
    initial_state, output_final_state, v_first, returns_chunks = states
    normalize_qk, sigmoid_beta, allow_neg_eigval = flags
    options: dict[str, Any] = {
        "cu_seqlens": cu_seqlens, "scale": scale, "decay": decay, "normalize_qk": normalize_qk,
        "sigmoid_beta": sigmoid_beta, "allow_neg_eigval": allow_neg_eigval,
    }  # fmt: skip
    if not returns_chunks and (
        results := run_unconverted(tensors, initial_state, output_final_state, v_first, options)
    ):
        return results

    inputs, state = native_inputs(q, k, v, g, beta, is_packed), native_state(initial_state, v_first)
    gate = () if decay is None else (decay.A_log, decay.dt_bias)
    if not returns_chunks and takes_op((*inputs, state, *gate)):
        out, final = delta_rule(
            *inputs, state=state, output_final_state=output_final_state, **options
        )
        final = final if v_first or final is None else final.mT.contiguous()
        return as_output(out, out_like.dtype, is_packed), final

    # Outside autograd, the kernel writes the states in the caller's layout.
    final = chunks = None
    if output_final_state:
        count = count_sequences(inputs, cu_seqlens)
        final = empty_states(inputs, count, torch.float32, v_first)
    if returns_chunks:
        offsets = host_offsets if is_packed and host_offsets is not None else cu_seqlens
        counts = count_chunks(inputs, offsets)
        saved = empty_states(inputs, math.prod(counts), k.dtype, v_first)
        chunks, options["chunk_states"] = saved.unflatten(0, counts), native_state(saved, v_first)
    out = run_into(inputs, state, final if v_first or final is None else final.mT, options)
    results = as_output(out, out_like.dtype, is_packed), final
    return results if chunks is None else (*results, chunks)
