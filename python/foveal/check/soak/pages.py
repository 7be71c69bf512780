"""Memory between unmapped addresses, so that a stray access faults.

An allocator hides such accesses: torch's cuts tensors from large blocks, and `compute-sanitizer`
knows only the blocks.
"""

import ctypes
import functools
import mmap
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

from foveal._tracing import torch

GRANULE = 2**21  # sizes are multiples of this, which is the least that a GPU maps
_FENCE = 2**28  # unmapped bytes on each side


def fenced_bytes(size: int, device: str) -> Any:
    """A tensor, whose memory is never returned."""
    return _on_host(size) if device == "cpu" else _on_gpu(size)


def _on_host(size: int) -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = libc.mmap(None, c_size_t(size + 2 * _FENCE), 0, flags, -1, c_size_t(0)) + _FENCE
    if libc.mprotect(c_void_p(start), c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes")
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(start), dtype=torch.uint8)


# cuda.h's CUmemLocation, CUmemAllocationProp and CUmemAccessDesc, and the values that we need.
class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", _Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


_PINNED, _DEVICE, _READ_WRITE = 1, 1, 3


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA's error {status}")


def _on_gpu(size: int) -> Any:
    torch.cuda.synchronize()  # which makes the device's context current
    location = _Location(_DEVICE, torch.cuda.current_device())
    reserved, handle, count, none = c_uint64(), c_uint64(), c_size_t(size), c_uint64(0)
    span = c_size_t(size + 2 * _FENCE)
    _call("cuMemAddressReserve", byref(reserved), span, c_size_t(GRANULE), none, none)
    start = c_uint64(reserved.value + _FENCE)
    _call("cuMemCreate", byref(handle), count, byref(_Properties(_PINNED, 0, location)), none)
    _call("cuMemMap", start, count, none, handle, none)
    _call("cuMemSetAccess", start, count, byref(_Access(location, _READ_WRITE)), c_size_t(1))
    interface = {"shape": (size,), "typestr": "|u1", "data": (start.value, False), "version": 2}
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    if tensor.data_ptr() != start.value:
        raise RuntimeError("torch copied the fenced memory, so a stray access would not fault")
    return tensor
