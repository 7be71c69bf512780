"""The backward passes of attention and the delta rule, as autograd calls them."""

from typing import Any

import torch
from torch import Tensor

from foveal._delta_backward import DeltaGradients
from foveal._delta_rule import require_differentiable
from foveal._torch.registry import Call, call_by_name


def attention(call: Call, d_out: Tensor | None, d_lse: Tensor | None) -> dict[str, Any]:
    if d_out is None:
        d_out = torch.zeros_like(call.out)
    has_mask = call.needs_gradient.get("mask", False)
    unused = dict.fromkeys(("row_max", "row_sum", "dtype"))
    d_q, d_k, d_v, d_sinks, d_mask = call_by_name(
        "attention_backward", call, d_out=d_out, d_lse=d_lse, mask_gradient=has_mask, **unused
    )
    d_sinks = None if call.sinks is None else d_sinks
    return {"q": d_q, "k": d_k, "v": d_v, "mask": d_mask if has_mask else None, "sinks": d_sinks}


def attention_state(
    call: Call, d_acc: Tensor | None, _: Tensor | None, d_sum: Tensor | None
) -> dict[str, Any]:
    """With a constant row_max, row_sum = exp(lse - row_max) and acc = out * row_sum."""
    acc, row_sum = call.out.float(), call.row_sum
    sees_keys = row_sum != 0
    d_acc = torch.zeros_like(acc) if d_acc is None else d_acc.float()
    d_lse = (d_acc * acc).sum(-1)
    if d_sum is not None:
        d_lse = d_lse + d_sum * row_sum
    call.out = torch.where(sees_keys[..., None], acc / row_sum[..., None], 0)
    call.lse = call.row_max + row_sum.log()
    d_out = torch.where(sees_keys[..., None], d_acc * row_sum[..., None], 0)
    return attention(call, d_out, torch.where(sees_keys, d_lse, 0))


def choose_video_results(values: dict[str, Any]) -> None:
    """A backward pass that has the fine stage's output does not read out, which can be freed."""
    if values["keep_fine"]:
        values["out"] = values["fine"]
    else:
        values["fine"] = None


def video_sparse_attention(call: Call, d_out: Tensor | None, *_: Tensor | None) -> dict[str, Any]:
    if d_out is None:
        return {}
    blocks = call.selected if call.blocks is None else call.blocks
    has_gate = call.needs_gradient.get("gate", False)
    d_q, d_k, d_v, d_gate = call_by_name(
        "video_sparse_attention_backward", call, d_out=d_out, blocks=blocks, gate_gradient=has_gate
    )
    d_gate = d_gate.sum_to_size(call.gate.shape) if has_gate else None
    return {"q": d_q, "k": d_k, "v": d_v, "gate": d_gate}


def drop_delta_results(values: dict[str, Any]) -> None:
    """The backward pass reads neither, so they can be freed, or changed in place."""
    values["out"] = values["final_state"] = None


def delta_rule(
    call: Call, d_out: Tensor | None, d_final_state: Tensor | None, *_: Tensor | None
) -> dict[str, Any]:
    needs = call.needs_gradient
    if call.step_slots is not None or call.state_slots is not None:
        require_differentiable(next(name for name in needs if needs[name]), vars(call))
    gradients = call_by_name(
        "delta_rule_backward",
        call,
        d_out=torch.zeros_like(call.v) if d_out is None else d_out,
        d_final_state=d_final_state if call.output_final_state else None,
        state_gradient=needs.get("state", False),
        A_log_gradient=needs.get("A_log", False),
        dt_bias_gradient=needs.get("dt_bias", False),
    )
    named = zip(DeltaGradients._fields, gradients, strict=True)
    return {name: gradient for name, gradient in named if needs.get(name)}


def prepare_backward(call: Call) -> None:
    """What a backward op decides only as it runs, so that a compiled graph need not know it."""
    call.deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    prepare_d_out(call)


def prepare_d_out(call: Call) -> None:
    """Autograd may hand over any view, such as the broadcast gradient of a sum."""
    d_out = call.d_out
    if d_out is not None and d_out.ndim and (d_out.stride(-1) != 1 or 0 in d_out.stride()):
        call.d_out = d_out.contiguous()
