"""Calls that have no backward pass. As in their libraries, an input may still need a gradient."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from foveal._torch.registry import define

NO_MERGE_BACKWARD = "of the merges only foveal.merge has a backward pass"

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def forward_only(
    reason: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """The function runs outside autograd, and a backward pass through its results raises."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            if torch.is_grad_enabled():
                given = (*arguments, *keywords.values())
                if learned := [x for x in given if isinstance(x, Tensor) and x.requires_grad]:
                    with torch.no_grad():
                        results = function(*arguments, **keywords)
                    return _tied(results, given, learned, reason)  # type: ignore[no-any-return]
            return function(*arguments, **keywords)

        return call

    return decorate


def _tied(result: Any, given: tuple[Any, ...], learned: list[Tensor], reason: str) -> Any:
    """A buffer of the caller's is returned as it is."""
    if isinstance(result, tuple):
        return tuple(_tied(each, given, learned, reason) for each in result)
    if result is None or any(result is each for each in given):
        return result
    return torch.ops.foveal.without_backward(result, learned, reason)


def _copy(result: Tensor, _learned: list[Tensor], _reason: str) -> Tensor:
    return result.clone()


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, learned, ctx.reason = inputs
    ctx.kinds = [(x.shape, x.dtype) for x in learned]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """An op raises, since torch.compile traces this whether or not it will ever run."""
    refusal = torch.ops.foveal.refuse_backward(gradient, ctx.reason)
    return None, [refusal.to(dtype).expand(shape) for shape, dtype in ctx.kinds], None


def _refuse(_gradient: Tensor, reason: str) -> Tensor:
    raise NotImplementedError(f"a gradient is needed, but {reason}")


define("without_backward", "(Tensor result, Tensor[] learned, str reason) -> Tensor", _copy, _copy)
define(
    "refuse_backward",
    "(Tensor gradient, str reason) -> Tensor",
    _refuse,
    lambda gradient, _: gradient.new_empty(()),
)
torch.library.register_autograd("foveal::without_backward", _differentiate, setup_context=_remember)
