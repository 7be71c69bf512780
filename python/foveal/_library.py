"""The compiled library, which loads on first use."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The bits of a direct call's manner: see src/binding/direct.cpp.
TENTATIVE, TRANSPOSED = 1, 2

_NO_TORCH_PATCHES = "TVM_FFI_DISABLE_TORCH_C_DLPACK"


def _import_tvm_ffi() -> Any:
    """Without its patches for torch before 2.10, which start CUDA: a forked child would lose it."""
    is_set = _NO_TORCH_PATCHES in os.environ
    os.environ.setdefault(_NO_TORCH_PATCHES, "1")
    try:
        import tvm_ffi
    finally:
        if not is_set:
            del os.environ[_NO_TORCH_PATCHES]
    return tvm_ffi


tvm_ffi = _import_tvm_ffi()


class Library:
    """The functions that src/binding exports, as attributes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.is_emulated = self.path.stem.endswith("emulated")  # its GPU kernels take host arrays
        self.direct = _DirectCalls(self.path)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(_load(self.path), name)
        setattr(self, name, function)
        return function


class _DirectCalls(dict[str, Callable[..., Any]]):
    """The short way to an operation for plain torch tensors: see src/binding/direct.cpp."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __missing__(self, name: str) -> Callable[..., Any]:
        _load(self._path)
        make = ctypes.PyDLL(str(self._path)).foveal_direct_call
        make.argtypes, make.restype = [ctypes.c_char_p, ctypes.py_object], ctypes.py_object
        self[name] = make(name.encode(), _torch_objects()) or (lambda *_, **__: None)
        return self[name]


def _torch_objects() -> tuple[Any, ...]:
    """In the order of src/binding/torch_tensors.cpp."""
    import torch

    def empty_beside(shape: Any, strides: Any, dtype: Any, like: Any) -> Any:
        return like.new_empty_strided(shape, strides, dtype=dtype)

    compiler = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return (
        torch.Tensor,
        torch.nn.Parameter,
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        torch.Tensor.requires_grad,
        torch.empty(0, device="meta").is_neg,
        torch.is_grad_enabled,
        "dtype",
        torch.float32,
        empty_beside,
        getattr(compiler, "_empty_strided_cpu", None),
        getattr(compiler, "_empty_strided_cuda", None),
        getattr(torch._C, "_cuda_getDevice", None),
    )


@functools.cache
def _load(path: Path) -> Any:
    if not path.is_file():
        raise ImportError(
            f"foveal's compiled library is not at {path}. Install the package (pip install .), "
            "or set FOVEAL_LIBRARY to the libfoveal_ffi.so of a CMake build."
        )
    tvm_ffi.register_error("NotImplementedError", NotImplementedError)
    return tvm_ffi.load_module(str(path))


current = Library(os.environ.get("FOVEAL_LIBRARY") or Path(__file__).with_name("libfoveal_ffi.so"))


@contextlib.contextmanager
def using(library: Library) -> Iterator[None]:
    """Sends every thread's calls to another build, such as the emulated one."""
    global current
    previous, current = current, library
    try:
        yield
    finally:
        current = previous
