"""Arrays of any framework as NumPy's, and the measure of error."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


def to_numpy(array: Any) -> NDArray[Any]:
    """A host array with the same values: floats become fp64, and the rest keep their type."""
    if hasattr(array, "detach"):  # torch
        array = array.detach().cpu()
        array = (array.double() if array.is_floating_point() else array).numpy()
    elif hasattr(array, "get"):  # CuPy
        array = array.get()
    result = np.asarray(array)
    return result if result.dtype.kind in "biu" else result.astype(np.float64, copy=False)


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
