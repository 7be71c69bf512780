"""Eager autograd's short way through attention, on the direct calls of src/binding/direct.cpp.

Attention is often so quick that the registry's general way would keep the GPU waiting.
"""

from typing import Any

import torch
from torch import Tensor

from foveal import _library
from foveal._operation import Arguments
from foveal._torch import gradients
from foveal._torch.registry import hidden_from_dynamo, new_call, require_first_derivative
from foveal._tracing import is_traced

_DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")
_ROWS = ("q", "k", "v", "out")


class _Unusual(Exception):
    """The call must go the general way."""


class foveal_attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        """Takes q, k, v, the mask, the sinks, and `record`'s other arguments."""
        q, k, v, _, _, options, manner, deterministic = inputs
        tensors, numbers = {"q": q, "k": k, "v": v}, {}
        for name, value in options.items():
            if value is None:
                continue
            if not isinstance(value, Tensor):
                numbers[name] = value
            elif name in _DIFFERENTIABLE or not value.requires_grad:
                tensors[name] = value
            else:
                raise _Unusual
        results = _library.current.direct["attention"](numbers, True, manner, **tensors)
        if results is None:
            raise _Unusual
        tensors["out"], tensors["lse"] = results
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors.values())
        ctx.call = tuple(tensors), numbers, manner, deterministic
        return results

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *d_results: Any) -> Any:
        require_first_derivative("attention")
        d_out, d_lse = d_results
        names, numbers, manner, deterministic = ctx.call
        call = dict(zip(names, ctx.saved_tensors, strict=True))
        call.update(numbers)
        call.pop("batch_invariant", None)  # the forward pass's alone
        call["deterministic"] = deterministic or torch.are_deterministic_algorithms_enabled()
        needs = ctx.needs_input_grad
        if d_out is not None and not needs[4] and not is_traced():
            d_out = d_out if d_out.stride(-1) == 1 else d_out.contiguous()
            d_mask = call["mask"].new_empty(call["mask"].shape) if needs[3] else None
            found = _library.current.direct["attention_backward"](
                call, False, manner, d_out=d_out, d_lse=d_lse, d_mask=d_mask
            )
            if found is not None:
                return *found, d_mask, None, None, None, None

        is_transposed = bool(manner & _library.TRANSPOSED)
        if is_transposed:
            call |= {name: call[name].transpose(1, 2) for name in _ROWS}
            d_out = None if d_out is None else d_out.transpose(1, 2)
        heads_first = is_transposed and call["q"].stride(2) > call["q"].stride(1)
        general = new_call("attention", **call, heads_first=heads_first)
        general.needs_gradient = dict(zip(_DIFFERENTIABLE, needs, strict=False))
        by_name = gradients.attention(general, d_out, d_lse)
        if is_transposed:
            by_name |= {name: by_name[name].transpose(1, 2) for name in "qkv"}
        return *map(by_name.get, _DIFFERENTIABLE), None, None, None


# The class's own `apply` spends microseconds on finding out what `record` has.
_apply = super(torch.autograd.Function, foveal_attention).apply
_is_transforming = torch._C._are_functorch_transforms_active


@hidden_from_dynamo
def record(
    q: Tensor, k: Any, v: Any, options: Arguments, deterministic: bool, manner: int = 0
) -> Any:
    """(out, lse) with their history, or None if the call is unusual or q needs no gradient."""
    if not (q.requires_grad and torch.is_grad_enabled()) or _is_transforming():
        return None
    mask, sinks = options.get("mask"), options.get("sinks")
    try:
        return _apply(q, k, v, mask, sinks, options, manner | _library.TENTATIVE, deterministic)
    except _Unusual:
        return None
