"""The compiled library, which loads on first use."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tvm_ffi


class Library:
    """The functions of src/binding/exports.cpp, as attributes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(_load(self.path), name)
        setattr(self, name, function)
        return function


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
