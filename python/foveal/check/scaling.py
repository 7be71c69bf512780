"""The cases' FP8 inputs."""

from typing import Any

import ml_dtypes
import numpy as np

from foveal.check.case import FP8_TYPES
from foveal.check.memory import HostArray
from foveal.reference.arrays import Floats, to_numpy


def unequal_scales(
    rng: np.random.Generator, x: HostArray, dtype: str, axes: str, batch: int
) -> HostArray:
    """Scales that vary along `axes` by up to eight times. With the least, x fills the type."""
    largest = float(ml_dtypes.finfo(FP8_TYPES[dtype]).max)
    least = np.asarray(np.abs(x).max(initial=1, where=~np.isnan(x))) / largest
    shape = [batch if "b" in axes else 1, 1, x.shape[-2] if "h" in axes else 1, 1]
    if "b" not in axes:
        shape = shape[-x.ndim :] if axes else []
    return np.array(least * 8 ** rng.random(shape), np.float32)


def token_scales(scale: Any, x: HostArray, offsets: HostArray | None) -> Floats:
    """A scale that broadcasts against x, also if x is packed and each sequence has its own."""
    values = to_numpy(scale)
    if values.ndim <= x.ndim or offsets is None:
        return values
    sequence = np.searchsorted(offsets[1:-1], np.arange(len(x)), side="right")
    return values[:, 0].take(sequence, axis=0)
