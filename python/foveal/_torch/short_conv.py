"""What the short convolution's ops allocate, and its backward pass as autograd calls it."""

from typing import Any

import torch
from torch import Tensor

from foveal._frameworks import framework_of
from foveal._short_conv import ShortConvGradients, empty_gradients, empty_state
from foveal._torch.registry import Call, call_by_name
from foveal._torch.results import Buffers


def short_conv(call: Call) -> Buffers:
    framework, final_state = framework_of("x", call.x), None
    if call.output_final_state:
        final_state = empty_state(framework, vars(call), call.state_columns)
    return {"out": framework.empty(call.x, call.x.shape, None), "final_state": final_state}


def short_conv_backward(call: Call) -> Buffers:
    return empty_gradients(framework_of("x", call.x), vars(call))


def choose_saved(values: dict[str, Any]) -> None:
    """The backward pass reads neither result, so the caller may free or overwrite them."""
    values["out"] = values["final_state"] = None


def gradients(call: Call, d_out: Tensor | None, d_final_state: Tensor | None) -> dict[str, Any]:
    if call.state_slots is not None:
        raise NotImplementedError("state_slots is given, but a pool has no backward pass")
    results = call_by_name(
        "short_conv_backward",
        call,
        d_out=torch.zeros_like(call.x) if d_out is None else d_out,
        d_final_state=d_final_state if call.output_final_state else None,
    )
    named = zip(ShortConvGradients._fields, results, strict=True)
    return {name: result for name, result in named if getattr(call, name) is not None}
