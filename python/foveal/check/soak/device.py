"""The soak test's device, whose arrays touch unmapped memory and are checked where they lie."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast
from unittest import mock

import numpy as np

from foveal import _frameworks, _library
from foveal._frameworks import Array
from foveal._tracing import torch
from foveal.check.memory import (
    ROW_MAJOR,
    CuPyDevice,
    Edge,
    Host,
    HostArray,
    Placed,
    TorchDevice,
    Unavailable,
)
from foveal.check.soak.pages import GRANULE, fenced_bytes
from foveal.reference.arrays import to_numpy
from foveal.reference.device_array import DeviceArray

_EDGES: tuple[Edge, ...] = ("start", "end", "end", None)

# By device and size. Mapping is slow, so each call takes over the allocations of those before.
_allocations: defaultdict[tuple[str, int], list[Array]] = defaultdict(list)


class FencedDevice(TorchDevice):
    """It serves one case, and ends the life of every earlier one's arrays."""

    def __init__(self, device: str, rng: np.random.Generator, negative_strides: bool) -> None:
        super().__init__(device)
        self._rng = rng
        self._negative_strides = negative_strides
        self._taken: defaultdict[int, int] = defaultdict(int)

    def next_edge(self) -> Edge:
        return _EDGES[self._rng.integers(len(_EDGES))]

    def upload(self, storage: HostArray) -> Array:
        return DeviceArray.on(self._device, storage).tensor.clone()

    def upload_at(self, storage: HostArray, edge: Edge) -> Array:
        size = max(1 << storage.size.bit_length(), GRANULE)
        allocations = _allocations[self._device, size]
        if self._taken[size] == len(allocations):
            allocations.append(fenced_bytes(size, self._device))
        first = size - storage.size if edge == "end" else 0
        part = allocations[self._taken[size]][first : first + storage.size]
        self._taken[size] += 1
        return part.copy_(DeviceArray.on(self._device, storage).tensor)

    def download(self, storage: Array) -> HostArray:
        return cast(HostArray, DeviceArray(storage.clone()))

    def view(
        self, storage: Array, dtype: Any, offset: int, shape: tuple[int, ...], strides: list[int]
    ) -> Array:
        if not self._negative_strides:
            return super().view(storage, dtype, offset, shape, strides)
        if self._device == "cpu":
            return Host().view(storage.numpy(), dtype, offset, shape, strides)
        try:
            import cupy
        except ImportError:
            raise Unavailable("needs CuPy") from None
        memory = cupy.cuda.UnownedMemory(storage.data_ptr(), len(storage), storage)
        lent = cupy.ndarray(len(storage), np.uint8, cupy.cuda.MemoryPointer(memory, 0))
        return CuPyDevice().view(lent, dtype, offset, shape, strides)

    def hold(self, values: HostArray) -> HostArray:
        return cast(HostArray, DeviceArray.on(self._device, values))

    def held_view(self, storage: Any, *geometry: Any) -> HostArray:
        return cast(HostArray, DeviceArray(super().view(storage.tensor, *geometry)))

    def values_of(self, array: Array) -> HostArray:
        return to_numpy(DeviceArray(array) if torch.is_tensor(array) else array)

    @contextlib.contextmanager
    def guarding_scratch(self) -> Iterator[None]:
        """Calls on tensors get their scratch here, poisoned, in place of torch's allocator."""
        blocks = []

        def scratch(size: int) -> Array:
            blocks.append(Placed.poisoned(self, (-(-size // 4),), np.float32, ROW_MAJOR))
            return blocks[-1].array

        library = _library.Library(_library.current.path)
        with (
            _library.using(library),
            mock.patch.object(library, "direct", defaultdict(lambda: lambda *_: None)),
            mock.patch.object(_frameworks.Torch, "context", return_value=(None, scratch)),
        ):
            yield
        for block in blocks:
            block.read("scratch")
