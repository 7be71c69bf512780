"""Hostile placement of a case's arrays: views with gaps, inside storage that is full of poison."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal._frameworks import Array
from foveal.check.compare import Mismatch
from foveal.reference.arrays import to_numpy

HostArray: TypeAlias = NDArray[Any]  # in the soak test, the large ones are `DeviceArray`s
Edge: TypeAlias = Literal["start", "end"] | None  # of an allocation

_GUARD_ELEMENTS = 2048


class Unavailable(Exception):
    """No installed framework can hold a case's arrays on the GPU."""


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

    def next_edge(self) -> Edge:
        """Where in its allocation the next array lies. With None, there is poison on both sides."""
        return None

    def upload_at(self, storage: HostArray, edge: Edge) -> Array:
        return self.upload(storage)

    def hold(self, values: HostArray) -> HostArray:
        """The values, where this device's checks are computed."""
        return values

    def held_view(self, storage: HostArray, *geometry: Any) -> HostArray:
        """As `view`, of an array from `hold` or `download`."""
        view: HostArray = Host().view(storage, *geometry)
        return view

    def values_of(self, array: Array) -> HostArray:
        """A result that the library allocated, where checks are computed."""
        return to_numpy(array)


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
        typed = storage.view(getattr(self._torch, dtype.name))
        return typed.as_strided(shape, strides, typed.storage_offset() + offset)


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
        shape, self._dtype = values.shape, values.dtype
        strides, span = layout.strides((*shape, 1) if per_row else shape)
        strides = strides[: len(shape)]
        edge = device.next_edge()
        offset = layout.shift + (0 if edge == "start" else _GUARD_ELEMENTS)
        size = offset + span + _GUARD_ELEMENTS
        if edge == "end":
            last = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
            size = offset + (last + 1 if values.size else 0) + layout.shift
        axes = range(-len(shape), 0)
        self._geometry = (offset, shape, strides)
        self._flipped = tuple(axis for axis in axes if axis - per_row in layout.flipped)
        self._distinct = (..., *(slice(None if stride else 1) for stride in strides))
        self._bits = np.dtype(f"i{values.itemsize}")
        self._device = device

        poison = device.hold(np.array(_poison(self._dtype), self._dtype).view(self._bits))
        self._before = np.broadcast_to(poison, (size,)).copy().view(np.uint8)
        bits = self._unflipped(device.hold(values.view(self._bits)))
        self._elements(self._before)[self._distinct] = bits[self._distinct]
        self._storage = device.upload_at(self._before, edge)
        flips = (slice(None, None, -1 if axis in self._flipped else 1) for axis in axes)
        self.array = device.view(self._storage, self._dtype, *self._geometry)[(..., *flips)]

    @classmethod
    def poisoned(
        cls,
        device: Device,
        shape: tuple[int, ...],
        dtype: Any,
        layout: Layout,
        per_row: bool = False,
    ) -> "Placed":
        nan = device.hold(np.array(np.nan, dtype))
        return cls(device, np.broadcast_to(nan, shape), layout, per_row)

    def _elements(self, storage: HostArray) -> HostArray:
        """Their bits, in the order of memory."""
        return self._device.held_view(storage, self._bits, *self._geometry)

    def _unflipped(self, values: HostArray) -> HostArray:
        return np.flip(values, self._flipped) if self._flipped else values

    def require_unchanged(self, name: str) -> None:
        if not np.array_equal(self._device.download(self._storage), self._before):
            raise Mismatch(f"the input {name} was changed")

    def read(self, name: str) -> HostArray:
        """The values now, having checked that nothing around them was written."""
        after = self._device.download(self._storage)
        elements = self._elements(after)
        values = self._unflipped(elements).copy().view(self._dtype)
        elements[self._distinct] = self._elements(self._before)[self._distinct]
        if not np.array_equal(after, self._before):
            raise Mismatch(f"memory outside {name} was written")
        return values

    def bits(self) -> HostArray:
        return self._unflipped(self._elements(self._device.download(self._storage)))

    def restore(self) -> None:
        """Undoes what calls have written."""
        self._storage[...] = self._device.upload(self._before)
