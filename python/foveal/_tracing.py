"""Whether torch has to see a call: to compile it, to record it, or to differentiate it."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, TypeGuard

import numpy as np

torch: Any
Tensor: Any
try:
    import torch
    from torch import Tensor
except ImportError:
    torch, Tensor = None, type("Tensor", (), {})  # which nothing is an instance of
    _is_compiling: Callable[[], bool] = bool
else:
    _Parameter = torch.nn.Parameter
    _is_compiling = torch.compiler.is_dynamo_compiling
    _dispatch_modes = torch._C._len_torch_dispatch_stack
    _forward_ad = torch.autograd.forward_ad
    _is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # it is deprecated


def is_traced() -> bool:
    """Only for a call on tensors. Dynamo stops at the first test, and could not follow the rest."""
    return (
        _is_compiling()
        or _dispatch_modes() > 0
        or _forward_ad._current_level >= 0
        or _is_jit_tracing()
    )


def has_tangent(tensor: Any) -> bool:
    return _forward_ad._current_level >= 0 and _forward_ad.unpack_dual(tensor).tangent is not None


def is_transformed(tensor: Any) -> bool:
    """Whether one of `torch.func`'s transforms has wrapped it."""
    return not _is_compiling() and bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_traced_scalar(value: Any) -> bool:
    """Dynamo shows a NumPy scalar, such as 1 / np.sqrt(d), as an array with no axes.

    It knows the value only of one that has 64 bits.
    """
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0 and value.itemsize == 8
    return is_scalar and _is_compiling()


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) is not Tensor and (isinstance(value, Real) or is_traced_scalar(value))


def takes_op(arrays: Sequence[Any]) -> bool:
    """Whether a call on these arrays, of which any but the first may be None, is a torch op."""
    if not isinstance(arrays[0], Tensor):
        return False
    if is_traced():
        return True
    for array in arrays:
        if array is None:
            continue
        if type(array) is Tensor or type(array) is _Parameter:
            if array.requires_grad and torch.is_grad_enabled():
                return True
        elif isinstance(array, Tensor):
            return True
    return bool(arrays[0].is_meta)


def is_eager(first: Any, arguments: Iterable[Any]) -> bool:
    """Whether nothing but autograd has to see a call, whose first tensor is `first`."""
    if is_traced() or first.is_meta:
        return False
    for each in arguments:
        if each is None:
            continue
        if type(each) is Tensor or type(each) is _Parameter:
            if not torch._C._has_storage(each):  # such as a batch of gradients
                return False
        elif isinstance(each, Tensor):
            return False
    return True


def note_write(tensor: Any) -> None:
    """In case autograd has saved the tensor, or one of a tuple.

    A compiled graph learns of it from the op's schema.
    """
    if not _is_compiling():
        torch.autograd.graph.increment_version(tensor)
