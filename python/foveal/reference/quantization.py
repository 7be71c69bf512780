"""FP8 numbers with scales."""

from typing import Any

import ml_dtypes
import numpy as np

from foveal.reference.arrays import Floats, rounded, to_numpy

_TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


def quantize(
    x: Any, dtype: str = "e4m3", *, per: str | None = None, scale: Any = None
) -> tuple[Floats, Floats]:
    """As `foveal.quantize`: the stored numbers and the scale. Both divisions are fp32's."""
    x = to_numpy(x).astype(np.float32)
    largest = np.float32(ml_dtypes.finfo(_TYPES[dtype]).max)
    if scale is None:
        axes = {"tensor": None, "head": (*range(x.ndim - 2), -1), "batch_head": (-3, -1)}
        shared = axes[per or "batch_head"]
        peak = np.abs(x).max(shared, keepdims=per != "tensor", initial=0, where=np.isfinite(x))
        scale = np.maximum(peak / largest, _SMALLEST_SCALE)
    with np.errstate(over="ignore"):
        quotient = x / to_numpy(scale).astype(np.float32)
    numbers = np.where(np.isfinite(x), quotient.clip(-largest, largest), np.nan)
    return rounded(numbers, _TYPES[dtype]), to_numpy(scale)


def dequantize(x: Any) -> Floats:
    """The real values of a `Quantized`, or of a plain array."""
    return to_numpy(x.data) * to_numpy(x.scale) if hasattr(x, "scale") else to_numpy(x)
