"""Bad indices that a GPU has recorded."""

import re
from typing import Any

from foveal import _library


def raise_pending_errors(device: Any = None) -> None:
    """Waits for a GPU, and raises `ValueError` if a call there had a bad index.

    `device` is a GPU's number, a name such as "cuda:1", or a device of torch, CuPy or JAX. With
    None or "cuda", it is each GPU on which a call has taken indices. The CPU has no pending errors.
    """
    _library.current.raise_pending_errors(*_place_of(device))


def _place_of(device: Any) -> tuple[bool, int | None]:
    """Whether it is a GPU, and which."""
    if device is None:
        return True, None
    name = _name_of(device)
    if name is None:
        raise TypeError(
            f"device is a {type(device).__name__}, but must be a number, a name, "
            "or a device of torch, CuPy or JAX"
        )
    if not (match := re.fullmatch(r"(cpu|cuda)(?::(\d{1,9}))?", name)):
        raise ValueError(f"device is {device!r}, but must be the CPU or a CUDA device")
    return match[1] == "cuda", None if match[2] is None else int(match[2])


def _name_of(device: Any) -> str | None:
    library = type(device).__module__.partition(".")[0]
    if isinstance(device, str) or library == "torch":
        return str(device)
    if isinstance(device, int) or library == "cupy":
        return f"cuda:{int(device)}"
    if library in ("jax", "jaxlib"):
        is_gpu = device.platform == "gpu"
        return f"cuda:{device.local_hardware_id}" if is_gpu else str(device.platform)
    return None
