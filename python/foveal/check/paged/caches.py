"""A case's K and V caches: their FP8 form, and their place in memory."""

from typing import Any

import ml_dtypes
import numpy as np

from foveal import Quantized
from foveal.check.case import FP8_TYPES
from foveal.check.memory import HostArray

CACHES = ("k_cache", "v_cache")

# What a scale varies along: "p" is pages, "t" a page's tokens and "h" heads. None is no scale.
Scales = tuple[str | None, str | None]
PER_SLOT: Scales = ("pth", "pth")


def scale_for(rng: np.random.Generator, x: HostArray, dtype: str, axes: str) -> HostArray:
    """Scales that x fits, by unequal margins. One that covers nothing but NaN is NaN."""
    shared = tuple(index for index, axis in enumerate("pthd") if axis not in axes)
    peak = np.asarray(np.abs(x).max(shared, keepdims=True, initial=-1, where=~np.isnan(x)))
    peak = np.where(peak < 0, np.nan, peak)
    largest = float(ml_dtypes.finfo(FP8_TYPES[dtype]).max)
    scale = np.array(peak / largest * 8 ** rng.random(peak.shape), np.float32)
    return scale if axes else scale.reshape(())


def joined(arrays: dict[str, HostArray]) -> dict[str, HostArray]:
    """With one array whose rows hold a key and then a value, as vLLM's do."""
    others = {name: array for name, array in arrays.items() if name not in CACHES}
    return others | {"kv_cache": np.concatenate([arrays[name] for name in CACHES], axis=-1)}


def as_arguments(arrays: dict[str, Any], key_width: int | None = None) -> dict[str, Any]:
    """With a joined cache as two views, and each scale inside a `Quantized`."""
    arguments = dict(arrays)
    if (both := arguments.pop("kv_cache", None)) is not None:
        width = key_width or both.shape[-1] // 2
        arguments |= {"k_cache": both[..., :width], "v_cache": both[..., width:]}
    for name in (*CACHES, "index_cache"):
        if f"{name}_scale" in arguments:
            arguments[name] = Quantized(arguments[name], arguments.pop(f"{name}_scale"))
    return arguments
