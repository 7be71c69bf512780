"""Hostile placement of a case's arrays: views with gaps, inside storage that is full of poison."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal._frameworks import Array
from foveal.check.compare import Mismatch

HostArray: TypeAlias = NDArray[Any]

_GUARD_ELEMENTS = 2048


@dataclass(frozen=True)
class Layout:
    """Where an array's elements lie. Axes count from the end: -3 is tokens and -2 is heads."""

    swapped: tuple[int, int] = (-1, -1)  # two axes that change places in memory
    gap: int = 0  # unused elements after each run along each axis
    shift: int = 0  # elements past an aligned address
    flipped: tuple[int, ...] = ()  # axes with a negative stride
    repeated: tuple[int, ...] = ()  # axes with stride zero

    def strides(self, shape: tuple[int, ...]) -> tuple[list[int], int]:
        """The size of each stride, and the elements that the view spans."""
        order = list(range(-len(shape), 0))
        first, second = self.swapped
        if first != second:
            order[first], order[second] = order[second], order[first]
        strides, span = [0] * len(shape), 1
        for axis in reversed(order):
            if axis not in self.repeated:
                strides[axis] = span
                span = span * max(shape[axis], 1) + self.gap
        return strides, span


ROW_MAJOR = Layout()


class Device(ABC):
    """Memory that the library can run on, through one framework."""

    @abstractmethod
    def upload(self, storage: HostArray) -> Array:
        """A copy of a vector of bytes."""

    @abstractmethod
    def download(self, storage: Array) -> HostArray: ...

    @abstractmethod
    def view(
        self, storage: Array, dtype: Any, offset: int, shape: tuple[int, ...], strides: list[int]
    ) -> Array:
        """The offset and strides count elements."""


class Host(Device):
    def upload(self, storage: HostArray) -> Array:
        alignment = 256  # as on a GPU, so that only a layout makes a view unaligned
        spare = np.empty(storage.size + alignment, np.uint8)
        copy = spare[-spare.ctypes.data % alignment :][: storage.size]
        copy[:] = storage
        return copy

    def download(self, storage: Array) -> HostArray:
        return np.array(storage)

    def view(
        self, storage: Array, dtype: Any, offset: int, shape: tuple[int, ...], strides: list[int]
    ) -> Array:
        size = dtype.itemsize
        return np.ndarray(shape, dtype, storage, offset * size, [s * size for s in strides])


class TorchDevice(Device):
    """torch has no negative strides."""

    def __init__(self, device: str = "cuda") -> None:
        import torch

        self._torch = torch
        self._device = device

    def upload(self, storage: HostArray) -> Array:
        return self._torch.from_numpy(storage).to(self._device, copy=True)

    def download(self, storage: Array) -> HostArray:
        return np.array(storage.cpu().numpy())

    def view(
        self, storage: Array, dtype: Any, offset: int, shape: tuple[int, ...], strides: list[int]
    ) -> Array:
        return storage.view(getattr(self._torch, dtype.name)).as_strided(shape, strides, offset)


class CuPyDevice(Device):
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def upload(self, storage: HostArray) -> Array:
        return self._cupy.asarray(storage)

    def download(self, storage: Array) -> HostArray:
        return np.asarray(storage.get())

    def view(
        self, storage: Array, dtype: Any, offset: int, shape: tuple[int, ...], strides: list[int]
    ) -> Array:
        size = dtype.itemsize
        start = storage.data + offset * size
        return self._cupy.ndarray(shape, dtype, start, tuple(s * size for s in strides))


def _poison(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "b":
        return True
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.nan


class Placed:
    """An array on a device. Around it and in its gaps are NaN, true or a huge index."""

    def __init__(
        self, device: Device, values: HostArray, layout: Layout, per_row: bool = False
    ) -> None:
        """With `per_row`, `values` has no last axis, but is laid out as if it had one of size 1."""
        shape = values.shape
        strides, span = layout.strides((*shape, 1) if per_row else shape)
        offset = _GUARD_ELEMENTS + layout.shift
        self._geometry = (values.dtype, offset, shape, strides[: len(shape)])
        steps = [-1 if axis - per_row in layout.flipped else 1 for axis in range(-len(shape), 0)]
        self._flips = (..., *(slice(None, None, step) for step in steps))
        size = offset + span + _GUARD_ELEMENTS
        self._before = np.full(size, _poison(values.dtype), values.dtype).view(np.uint8)
        self._host_view(self._before)[...] = values
        self._device = device
        self._storage = device.upload(self._before)
        self.array = device.view(self._storage, *self._geometry)[self._flips]

    @classmethod
    def poisoned(
        cls,
        device: Device,
        shape: tuple[int, ...],
        dtype: Any,
        layout: Layout,
        per_row: bool = False,
    ) -> "Placed":
        return cls(device, np.full(shape, np.nan, dtype), layout, per_row)

    def _host_view(self, storage: HostArray) -> HostArray:
        view: HostArray = Host().view(storage, *self._geometry)[self._flips]
        return view

    def require_unchanged(self, name: str) -> None:
        if not np.array_equal(self._device.download(self._storage), self._before):
            raise Mismatch(f"the input {name} was changed")

    def read(self, name: str) -> HostArray:
        """The values now, having checked that nothing around them was written."""
        after = self._device.download(self._storage)
        view = self._host_view(after)
        values = view.copy()
        view[...] = self._host_view(self._before)
        if not np.array_equal(after, self._before):
            raise Mismatch(f"memory outside {name} was written")
        return values
