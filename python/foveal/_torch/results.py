"""What each functional op allocates. On fake tensors, this is all that it does."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._delta_backward import empty_gradients, is_on_gpu, saved_size
from foveal._delta_rule import empty_state
from foveal._frameworks import framework_of
from foveal._latent import VALUE_CHANNELS
from foveal._paged import empty_lists
from foveal._select_tokens import empty_token_lists
from foveal._torch.registry import Call
from foveal._video import empty_selection

Buffers: TypeAlias = dict[str, Tensor | None]


def attention(call: Call) -> Buffers:
    return {"out": _attention_output(call), "lse": per_row(call.q)}


def attention_state(call: Call) -> Buffers:
    return {"out": _attention_output(call), "row_max": per_row(call.q), "row_sum": per_row(call.q)}


def attention_backward(call: Call) -> Buffers:
    d_sinks = None if call.sinks is None else _empty(call.q, call.sinks.shape, torch.float32)
    d_mask = _empty(call.mask, call.mask.shape) if call.mask_gradient else None
    return _gradients(call, call.dtype) | {"d_sinks": d_sinks, "d_mask": d_mask}


def video_sparse_attention(call: Call) -> Buffers:
    q = call.q
    return {
        "out": _empty(q, q.shape, None, call.heads_first),
        "fine": _empty(q, q.shape, None, call.heads_first) if call.keep_fine else None,
        "lse": per_row(q),
        "selected": empty_selection(framework_of("q", q), vars(call)),
    }


def video_sparse_attention_backward(call: Call) -> Buffers:
    d_gate = _empty(call.q, call.q.shape, None, call.heads_first) if call.gate_gradient else None
    return _gradients(call, None) | {"d_gate": d_gate}


def quantize(call: Call) -> Buffers:
    return quantize_by(call) | {"scale": _empty(call.x, call.scale_shape, torch.float32)}


def quantize_by(call: Call) -> Buffers:
    return {"out": _empty(call.x, call.x.shape, call.dtype)}


def paged_attention(call: Call) -> Buffers:
    shape = [*call.q.shape][:-1] + [*call.v_cache.shape][-1:]
    return {"out": _empty(call.q, shape), "lse": per_row(call.q)}


def latent_attention(call: Call) -> Buffers:
    return {"out": _empty(call.q, [*call.q.shape[:-1], VALUE_CHANNELS]), "lse": per_row(call.q)}


def select_blocks(call: Call) -> Buffers:
    return {"out": empty_lists(framework_of("index_q", call.index_q), call.index_q, call.topk)}


def select_tokens(call: Call) -> Buffers:
    framework = framework_of("index_q", call.index_q)
    return {"out": empty_token_lists(framework, call.index_q, call.topk)}


def delta_rule(call: Call) -> Buffers:
    final_state = None
    if call.output_final_state:
        final_state = empty_state(framework_of("q", call.q), call.q, call.v, call.cu_seqlens)
    return {"out": _empty(call.v, call.v.shape), "final_state": final_state}


def delta_rule_saving(call: Call) -> Buffers:
    size = saved_size(call.q, call.v, call.beta, call.cu_seqlens, is_on_gpu(call.q))
    return delta_rule(call) | {"saved": call.q.new_empty(size, dtype=torch.bfloat16)}


def delta_rule_backward(call: Call) -> Buffers:
    wanted = {
        "state": call.state_gradient,
        "A_log": call.A_log_gradient,
        "dt_bias": call.dt_bias_gradient,
    }
    inputs = {"q": call.q, "k": call.k, "v": call.v, "g": call.g, "beta": call.beta}
    inputs |= {name: getattr(call, name) if flag else None for name, flag in wanted.items()}
    return empty_gradients(framework_of("q", call.q), inputs)


def per_row(like: Tensor) -> Tensor:
    return _empty(like, [*like.shape][:-1], torch.float32)


def _attention_output(call: Call) -> Tensor:
    q = call.q
    dtype = call.dtype or (torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype)
    return _empty(q, [*q.shape][:-1] + [*call.v.shape][-1:], dtype, call.heads_first)


def _gradients(call: Call, dtype: torch.dtype | None) -> Buffers:
    inputs = {"d_q": call.q, "d_k": call.k, "d_v": call.v}
    return {name: _empty(call.q, x.shape, dtype, call.heads_first) for name, x in inputs.items()}


def _empty(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, heads_first: bool = False
) -> Tensor:
    if not heads_first:
        sizes: Sequence[Any] = shape or [()]  # torch reads them faster one by one
        return like.new_empty(*sizes, dtype=dtype)
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype or like.dtype, device=like.device)
