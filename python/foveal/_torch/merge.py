"""The ops of `merge`, which take any number of states: a list of acc, row_max, row_sum, acc, ..."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal._operation import TORCH_OPS
from foveal._state import launch_merge
from foveal._torch import registry
from foveal._torch.registry import Call
from foveal._torch.results import per_row

_INPUTS = "Tensor[] states, Tensor? sinks"


def _empty_state(states: list[Tensor], _: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    like = states[0]
    return like.new_empty(like.shape, dtype=torch.float32), per_row(like), per_row(like)


def _merge(states: list[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    acc, row_max, row_sum = _empty_state(states, sinks)
    launch_merge(states, sinks, acc, None, row_max, row_sum)
    return acc, row_max, row_sum


def _empty_output(
    states: list[Tensor], _: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Without a type, only the LSE is wanted."""
    like = states[0]
    return like.new_empty((0,) if dtype is None else like.shape, dtype=dtype), per_row(like)


def _merge_output(
    states: list[Tensor], sinks: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    out, lse = _empty_output(states, sinks, dtype)
    launch_merge(states, sinks, None if dtype is None else out, lse, None, None)
    return out, lse


def _merge_into(states: list[Tensor], sinks: Tensor | None, *buffers: Tensor | None) -> None:
    registry.note_writes(buffers)
    launch_merge(states, sinks, *buffers)


def _state_gradients(
    call: Call, d_acc: Tensor | None, _: Tensor | None, d_sum: Tensor | None
) -> dict[str, Any]:
    d_sum = torch.zeros_like(call.row_sum) if d_sum is None else d_sum
    return _gradients(call, call.row_max, 1.0, d_acc, d_sum)


def _output_gradients(call: Call, d_out: Tensor | None, d_lse: Tensor | None) -> dict[str, Any]:
    """Once divided by its sum, the merged state is (out, 1)."""
    top, total = per_row(call.states[0]), per_row(call.states[0])  # a huge LSE has lost the sum
    TORCH_OPS["merge_into"](call.states, call.sinks, None, None, top, total)
    d_sum = torch.zeros_like(call.lse) if d_lse is None else d_lse
    if d_out is None or call.dtype is None:
        return _gradients(call, top, total, None, d_sum)
    d_out = d_out.float()
    return _gradients(call, top, total, d_out, d_sum - (d_out * call.out).sum(-1))


def _gradients(
    call: Call, top: Tensor, total: Tensor | float, d_acc: Tensor | None, d_sum: Tensor
) -> dict[str, Any]:
    """The merged acc and row_sum are the states', each weighted by exp(row_max - top) / total."""
    gradients: list[Tensor | None] = []
    for first in range(0, len(call.states), 3):
        acc, row_max, row_sum = call.states[first : first + 3]
        needs_acc, needs_max, needs_sum = call.needs_gradient["states"][first : first + 3]
        weighted = _weighting(row_max, row_sum != 0, top, total)
        d_weight = d_sum * row_sum
        if needs_max and d_acc is not None:
            d_weight = d_weight + (d_acc * acc).sum(-1)
        gradients += [
            weighted(d_acc, per_row=False) if needs_acc and d_acc is not None else None,
            weighted(d_weight) if needs_max else None,
            weighted(d_sum) if needs_sum else None,
        ]
    if not call.needs_gradient["sinks"]:
        return {"states": gradients}
    d_sinks = _weighting(call.sinks.float(), True, top, total)(d_sum).sum_to_size(call.sinks.shape)
    return {"states": gradients, "sinks": d_sinks}


def _weighting(
    row_max: Tensor, has_sum: Tensor | bool, top: Tensor, total: Tensor | float
) -> Callable[..., Tensor]:
    """Multiplies by a state's weights. A row of no weight gives 0, whatever it holds."""
    weights = torch.where(~row_max.isinf() & has_sum, (row_max - top).exp() / total, 0)

    def weighted(values: Tensor, per_row: bool = True) -> Tensor:
        factor = weights if per_row else weights[..., None]
        return torch.where(factor == 0, 0, factor * values)

    return weighted


def define() -> None:
    buffers = ", ".join(registry.buffers_schema(("out", "lse", "row_max", "row_sum")))
    registry.define("merge_into", f"({_INPUTS}, {buffers}) -> ()", _merge_into, lambda *_: None)
    schema = f"({_INPUTS}) -> (Tensor acc, Tensor row_max, Tensor row_sum)"
    registry.define("merge", schema, _merge, _empty_state)
    registry.define_backward("merge", _state_gradients, constants=("row_max",))
    schema = f"({_INPUTS}, ScalarType? dtype) -> (Tensor out, Tensor lse)"
    registry.define("merge_output", schema, _merge_output, _empty_output)
    registry.define_backward("merge_output", _output_gradients)
