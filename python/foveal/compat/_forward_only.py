"""Calls that have no backward pass. As in their libraries, an input may still need a gradient."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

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
    return _without_backward(result, learned, reason)


@torch.library.custom_op("foveal::without_backward", mutates_args=())
def _without_backward(result: Tensor, learned: list[Tensor], reason: str) -> Tensor:
    return result.clone()


@torch.library.custom_op("foveal::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, reason: str) -> Tensor:
    """An op, since torch.compile traces a backward pass whether or not it will ever run."""
    raise NotImplementedError(f"a gradient is needed, but {reason}")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, learned, ctx.reason = inputs
    ctx.kinds = [(x.shape, x.dtype) for x in learned]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    refusal = _refuse_backward(gradient, ctx.reason)
    return None, [refusal.to(dtype).expand(shape) for shape, dtype in ctx.kinds], None


_without_backward.register_fake(lambda result, *_: result.clone())
_without_backward.register_autograd(_differentiate, setup_context=_remember)
_refuse_backward.register_fake(lambda gradient, _: gradient.new_empty(()))
