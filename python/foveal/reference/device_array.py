"""A torch tensor that NumPy's functions accept, so that the one reference also runs on a GPU.

It has the part of NumPy that the reference and the cases use, with NumPy's types of result. Host
arrays that meet it are copied to its device. `np.zeros(shape, like=array)` makes another there,
and `np.asarray(array)` copies it to the host.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from foveal._tracing import torch

_E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
_FP8 = (_E4M3, np.dtype(ml_dtypes.float8_e5m2))
_NARROW = (*_FP8, np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16))

# The ufuncs that torch names differently, and those that make floats of integers.
_TORCH_NAMES = {"equal": "eq", "invert": "bitwise_not", "power": "pow", "rint": "round"}
_FRACTIONAL = {"divide", "exp", "log", "logaddexp", "sqrt", "tanh"}


@functools.cache
def _torch_type(dtype: Any) -> Any:
    return getattr(torch, np.dtype(dtype).name)


@functools.cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


@functools.lru_cache(256)
def _constant(value: float, dtype: Any, device: Any) -> Any:
    """On the device, since CUDA divides by a host's number through its rounded reciprocal."""
    return torch.full((), value, dtype=dtype, device=device)


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, tensor: Any, dtype: np.dtype[Any] | None = None) -> None:
        self.dtype = _numpy_type(tensor.dtype) if dtype is None else dtype
        # Few of torch's functions take FP8, and fp16 holds every such number.
        is_fp8 = tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point
        self.tensor = tensor.half() if is_fp8 else tensor

    @classmethod
    def on(cls, device: Any, values: Any) -> "DeviceArray":
        if isinstance(values, cls):
            return values
        host = np.array(values, order="C")
        bits = torch.from_numpy(host.view(f"i{host.itemsize}"))
        return cls(bits.to(device, non_blocking=True).view(_torch_type(host.dtype)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        bits = self.view(f"i{self.itemsize}").tensor.cpu().numpy()
        return np.array(bits.view(self.dtype), dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> Any:
        if (ufunc, method) == (np.logical_or, "at"):
            return self._or_at(*operands[1:])
        name = ufunc.__name__
        if method != "__call__" or options:
            return NotImplemented
        tensors = self._promoted(operands, fractional=name in _FRACTIONAL)
        function = getattr(
            torch.linalg if name == "vecdot" else torch, _TORCH_NAMES.get(name, name)
        )
        result = DeviceArray(function(*tensors))
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _FUNCTIONS:
            return _FUNCTIONS[function](self, *args, **kwargs)
        if args[0] is self and callable(getattr(self, function.__name__, None)):
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        return NotImplemented

    def _beside(self, values: Any) -> "DeviceArray":
        return DeviceArray.on(self.tensor.device, values)

    def _holding(self, tensor: Any) -> "DeviceArray":
        """The same numbers, rearranged."""
        return DeviceArray(tensor, self.dtype)

    def _promoted(self, operands: Any, fractional: bool = False) -> list[Any]:
        """Tensors of the operands' common type. Narrow floats count as fp32."""
        values: list[Any] = [x if _is_number(x) else self._beside(x) for x in operands]
        types = (x if _is_number(x) else _widened(x.dtype) for x in values)
        common = np.result_type(*types)
        dtype = _torch_type(np.float64 if fractional and common.kind != "f" else common)
        device = self.tensor.device
        return [
            _constant(x, dtype, device) if _is_number(x) else x.tensor.to(dtype) for x in values
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return int(self.tensor.ndim)

    @property
    def size(self) -> int:
        return int(self.tensor.numel())

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def T(self) -> "DeviceArray":
        return self._holding(self.tensor.permute(tuple(range(self.ndim))[::-1]))

    @property
    def mT(self) -> "DeviceArray":
        return self.swapaxes(-2, -1)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["DeviceArray"]:
        return map(self._holding, self.tensor.unbind())

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __format__(self, spec: str) -> str:
        return format(self.tolist(), spec)

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def _index(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return tuple(map(self._index, key))
        if isinstance(key, np.ndarray | list | DeviceArray):
            tensor = self._beside(key).tensor
            return tensor if tensor.dtype == torch.bool else tensor.long()
        return int(key) if isinstance(key, np.integer) else key

    def __getitem__(self, key: Any) -> "DeviceArray":
        return self._holding(self.tensor[self._index(key)])

    def __setitem__(self, key: Any, values: Any) -> None:
        if self.dtype in _FP8 or not _is_number(values):
            values = self._beside(values).astype(self.dtype, copy=False).tensor
        self.tensor[self._index(key)] = values

    def _or_at(self, key: Any, values: Any) -> None:
        counts = self.tensor.int()
        counts.index_put_(self._index(key), self._beside(values).tensor.int(), accumulate=True)
        self.tensor.copy_(counts)

    def astype(self, dtype: Any, copy: bool = True) -> "DeviceArray":
        if self.dtype == dtype:
            return self.copy() if copy else self
        tensor = self.tensor
        if dtype == _E4M3:  # which has no infinity; torch's versions differ on what overflows to
            tensor = tensor.masked_fill(tensor.abs() > 464, math.nan)
        return DeviceArray(tensor.to(_torch_type(dtype), copy=True))

    def view(self, dtype: Any) -> "DeviceArray":
        """The same bits. Unlike NumPy's, it may be a copy."""
        tensor = self.tensor.to(_torch_type(self.dtype))
        if np.dtype(dtype).itemsize == self.itemsize:
            return DeviceArray(tensor.view(_torch_type(dtype)))
        width = self.shape[-1] * self.itemsize // np.dtype(dtype).itemsize
        flat = tensor.new_empty(self.size).copy_(tensor.flatten())
        return DeviceArray(flat.view(_torch_type(dtype)).reshape(*self.shape[:-1], width))

    def copy(self) -> "DeviceArray":
        return self._holding(self.tensor.clone(memory_format=torch.contiguous_format))

    def reshape(self, *shape: Any) -> "DeviceArray":
        return self._holding(self.tensor.reshape(*shape))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return self._holding(self.tensor.transpose(first, second))

    def flip(self, axis: tuple[int, ...]) -> "DeviceArray":
        return self._holding(self.tensor.flip(axis)) if axis else self

    def repeat(self, count: int, axis: int) -> "DeviceArray":
        return self._holding(self.tensor.repeat_interleave(count, axis))

    def take(self, indices: Any, axis: int) -> "DeviceArray":
        return self[(*[slice(None)] * (axis % self.ndim), indices)]

    def broadcast_to(self, shape: tuple[int, ...]) -> "DeviceArray":
        return self._holding(self.tensor.expand(shape))

    def expand_dims(self, axis: tuple[int, ...]) -> "DeviceArray":
        return self._holding(functools.reduce(torch.unsqueeze, sorted(axis), self.tensor))

    def clip(self, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def round(self) -> Any:
        return np.rint(self)

    def isneginf(self) -> "DeviceArray":
        return DeviceArray(self.tensor.isneginf())

    def nonzero(self) -> tuple["DeviceArray", ...]:
        return tuple(map(DeviceArray, self.tensor.nonzero(as_tuple=True)))

    def argwhere(self) -> "DeviceArray":
        return DeviceArray(self.tensor.nonzero())

    def argsort(self, axis: int, kind: str) -> "DeviceArray":
        return DeviceArray(self.tensor.argsort(dim=axis, stable=True))

    def _axes(self, axis: Any) -> tuple[int, ...]:
        return np.lib.array_utils.normalize_axis_tuple(
            tuple(range(self.ndim)) if axis is None else axis, self.ndim
        )

    def _reduced(self, function: Any, axis: Any, keepdims: bool) -> "DeviceArray":
        """The further axis is there because torch takes no axes to mean all."""
        axes = (*self._axes(axis), self.ndim)
        result = function(self.tensor[..., None], dim=axes, keepdim=keepdims)
        return DeviceArray(result[..., 0] if keepdims else result)

    def any(self, axis: Any = None, keepdims: bool = False) -> "DeviceArray":
        return self.astype(bool, copy=False)._reduced(torch.any, axis, keepdims)

    def all(self, axis: Any = None, keepdims: bool = False) -> "DeviceArray":
        return self.astype(bool, copy=False)._reduced(torch.all, axis, keepdims)

    def sum(self, axis: Any = None, keepdims: bool = False, where: Any = None) -> "DeviceArray":
        terms: Any = self if where is None else np.where(where, self, 0)
        return DeviceArray._reduced(terms, torch.sum, axis, keepdims)

    def nansum(self, axis: Any = None) -> "DeviceArray":
        return self._reduced(torch.nansum, axis, False)

    def mean(self, axis: Any = None, keepdims: bool = False) -> "DeviceArray":
        return self._reduced(torch.mean, axis, keepdims)

    def norm(self, axis: Any = None) -> "DeviceArray":
        return self._reduced(torch.linalg.vector_norm, axis, False)

    def max(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = None
    ) -> Any:
        if not self.size and initial is not None:
            return self.sum(axis, keepdims) + initial
        terms: Any = self if where is None else np.where(where, self, initial)
        largest = DeviceArray._reduced(terms, torch.amax, axis, keepdims)
        return largest if initial is None else np.maximum(largest, initial)


def _is_number(value: object) -> bool:
    """Python's own, which take the type of the arrays that they meet."""
    return type(value) in (bool, int, float)


def _widened(dtype: np.dtype[Any]) -> Any:
    return np.float32 if dtype in _NARROW else dtype


def _full(like: DeviceArray, shape: Any, value: Any, dtype: Any = None, **_: Any) -> DeviceArray:
    one = like._beside(np.array(value, dtype))
    return one.broadcast_to((shape,) if isinstance(shape, int) else tuple(shape)).copy()


def _filled(value: int) -> Callable[..., DeviceArray]:
    return lambda like, shape, dtype=None, **_: _full(like, shape, value, dtype or np.float64)


def _where(like: DeviceArray, condition: Any, *choices: Any) -> DeviceArray:
    return DeviceArray(torch.where(like._beside(condition).tensor, *like._promoted(choices)))


def _joined(name: str) -> Callable[..., DeviceArray]:
    def join(like: DeviceArray, arrays: Any, axis: int = 0) -> DeviceArray:
        return like._holding(getattr(torch, name)([like._beside(x).tensor for x in arrays], axis))

    return join


# The functions that are no method of their first argument. Each also takes one of the arrays.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.arange: lambda like, *ends: DeviceArray(torch.arange(*ends, device=like.tensor.device)),
    np.array_equal: lambda like, *pair: torch.equal(*like._promoted(pair)),
    np.asarray: DeviceArray._beside,
    np.concatenate: _joined("cat"),
    np.empty: _filled(0),
    np.full: _full,
    np.ones: _filled(1),
    np.ones_like: lambda _, x: _full(x, x.shape, 1, x.dtype),
    np.sort: lambda _, x, axis: x._holding(x.tensor.sort(axis).values),
    np.stack: _joined("stack"),
    np.where: _where,
    np.zeros: _filled(0),
    np.zeros_like: lambda _, x: _full(x, x.shape, 0, x.dtype),
}
