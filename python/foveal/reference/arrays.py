"""Arrays of any framework as NumPy's, and the measure of error."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from foveal.reference.device_array import DeviceArray

Floats: TypeAlias = NDArray[np.float64]

# The elements in a step of a loop: what fits a core's cache, and what is worth a GPU's launch.
_HOST_STEP, _DEVICE_STEP = 2**16, 2**24


def to_numpy(array: Any) -> NDArray[Any]:
    """A host array with the same values: floats become fp64, and the rest keep their type.

    Only the soak test's `DeviceArray`, which stands in for a host array, stays where it is.
    """
    if hasattr(array, "detach"):  # torch
        array = array.detach().cpu()
        array = (array.double() if array.is_floating_point() else array).numpy()
    elif hasattr(array, "get"):  # CuPy
        array = array.get()
    result: Any = array if isinstance(array, DeviceArray) else np.asarray(array)
    dtype = result.dtype if result.dtype.kind in "biu" else np.float64
    converted: NDArray[Any] = result.astype(dtype, copy=False)
    return converted


def steps(count: int, elements: int, like: Any) -> Iterator[slice]:
    """Cuts `count` items, each of that many elements, into the steps of a loop."""
    step = _DEVICE_STEP if isinstance(like, DeviceArray) else _HOST_STEP
    items = max(step // max(elements, 1), 1)
    return (slice(first, first + items) for first in range(0, count, items))


def element_type(array: Any) -> np.dtype[Any]:
    name = str(array.dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def rounded(values: NDArray[Any], dtype: Any) -> Floats:
    """The nearest numbers of a narrower type, with ties to even."""
    return values.astype(dtype).astype(np.float64)


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference, over that of `expected` unless it is all zero."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"actual has shape {actual.shape}, but expected has {expected.shape}")
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))
