"""Latent caches of each format, with padding after every page."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import foveal
from foveal._frameworks import FLOAT_TYPES
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Placed
from foveal.reference.latent import PACKINGS, packed_latents

_PAGE_STEP = 16  # elements, which keeps every page aligned


@dataclass(frozen=True)
class Format:
    last: int = 576
    e4m3: bool = False  # a plain cache's rows are FP8

    @property
    def channels(self) -> int:
        return PACKINGS[self.last].channels if self.last in PACKINGS else self.last

    def __str__(self) -> str:
        kind = "packed" if self.last in PACKINGS else "codes" if self.e4m3 else "plain"
        return f"{kind}{self.last}"

    def store(self, values: HostArray, dtype: str, rng: np.random.Generator) -> Any:
        """A cache with about these [pages, P, D] values. Its fp32 scales are no powers of two."""
        if self.last in PACKINGS:
            scales = None
            if self.last != 584:
                packing = PACKINGS[self.last]
                groups = values[..., : packing.codes].reshape(*values.shape[:2], -1, packing.group)
                peaks = np.maximum(np.abs(groups).max(-1), 1e-30)
                scales = (peaks / rng.uniform(200, 448, peaks.shape)).astype(np.float32)
            return packed_latents(values, self.last, scales)
        rows = values[:, :, None]
        if not self.e4m3:
            return rows.astype(FLOAT_TYPES[dtype])
        scale = np.array(np.nanmax(np.abs(rows), initial=1e-9) / rng.uniform(200, 448), np.float32)
        return foveal.Quantized((rows / scale).astype(ml_dtypes.float8_e4m3fn), scale)


ATTENTION_FORMATS = (
    *(Format(last, e4m3) for e4m3 in (False, True) for last in (576, 512)),
    *(Format(last) for last in (656, 528, 584)),
)
FORMATS = (*ATTENTION_FORMATS, Format(132), Format(128), Format(128, e4m3=True))


class PlacedCache:
    """`array` is what a call takes."""

    def __init__(self, device: Device, cache: Any, padding: int) -> None:
        data = cache.data if isinstance(cache, foveal.Quantized) else cache
        self._shape, self._page = data.shape, data[0].size
        pitch = -(-(self._page + padding) // _PAGE_STEP) * _PAGE_STEP
        self._padded = np.full((len(data), pitch * data.itemsize), 255, np.uint8).view(data.dtype)
        self._padded[:, : self._page] = data.reshape(len(data), -1)
        self.placed = Placed(device, self._padded, ROW_MAJOR)
        self.array = self._pages(self.placed.array)
        if isinstance(cache, foveal.Quantized):
            scale = Placed(device, cache.scale.reshape(1), ROW_MAJOR)
            self.array = foveal.Quantized(self.array, scale.array)

    def _pages(self, padded: Any) -> Any:
        return padded[:, : self._page].reshape(self._shape)

    def read(self) -> tuple[HostArray, bool]:
        """The stored elements, and whether the padding is as it was."""
        self.placed.read("cache")
        bits = np.asarray(self.placed.bits())  # as values, FP8's NaN would lose its sign on a GPU
        kept = bool((bits[:, self._page :] == -1).all())
        return self._pages(bits.view(self._padded.dtype)), kept
