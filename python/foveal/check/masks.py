"""The cases' masks. Each function takes a generator and (B, H, Lq, Lk), or makes one that does."""

import ml_dtypes
import numpy as np
from numpy.random import Generator

from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import MaskMaker, ScoreShape, beside, gaussian, uniform
from foveal.check.memory import HostArray


def random(axes: str = "bhqk") -> MaskMaker:
    """It varies along `axes`, and has size 1 along the others."""

    def make(rng: Generator, shape: ScoreShape) -> HostArray:
        sizes = [size if axis in axes else 1 for axis, size in zip("bhqk", shape, strict=True)]
        keep = uniform(rng, sizes) < 0.6
        keep[0, 0, :1, :1] = True
        return keep

    return make


def without(keys: slice) -> MaskMaker:
    """It hides these keys from every row."""

    def make(rng: Generator, shape: ScoreShape) -> HostArray:
        keep = np.ones((1, 1, 1, shape[3]), bool)
        keep[..., keys] = False
        return keep

    return make


def nothing_visible(rng: Generator, shape: ScoreShape) -> HostArray:
    return np.zeros((1, 1, *shape[2:]), bool)


def left_padding(rng: Generator, shape: ScoreShape) -> HostArray:
    """Batch entries are padded by more and more, the first not at all."""
    batch, _, _, keys = shape
    padding = np.linspace(0, keys - 3, batch, dtype=int)
    return np.arange(keys) >= padding[:, None, None, None]


def padded_causal(rng: Generator, shape: ScoreShape) -> HostArray:
    """What a language model passes for a left-padded batch. Padding's own rows are empty."""
    _, _, queries, keys = shape
    positions = beside(rng, np.arange(keys - queries, keys))
    keep: HostArray = left_padding(rng, shape) & (np.arange(keys) <= positions[:, None])
    return keep


def patches(rng: Generator, shape: ScoreShape) -> HostArray:
    """Areas larger than a tile that are all hidden, all visible or mixed, and some empty rows."""
    batch, _, queries, keys = shape
    kinds = (beside(rng, np.arange(queries))[:, None] // 200 + np.arange(keys) // 400) % 3
    keep: HostArray = (kinds == 1) | (
        (kinds == 2) & (uniform(rng, (batch, 1, queries, keys)) < 0.5)
    )
    keep[:, :, 5::7] = False
    return keep


def few_keys(rng: Generator, shape: ScoreShape) -> HostArray:
    """A handful of keys in all, the very last among them, so that most tiles are empty."""
    batch, _, queries, keys = shape
    columns = rng.random((batch, 1, 1, keys)) < 12 / keys
    columns[..., -1] = True
    return columns & (uniform(rng, (batch, 1, queries, keys)) < 0.7)


def additive(dtype: str, keep: MaskMaker | None = None, finite: bool = False) -> MaskMaker:
    """Gaussian, with -inf where `keep` hides a key, or with `finite` the type's lowest number."""

    def make(rng: Generator, shape: ScoreShape) -> HostArray:
        visible = keep(rng, shape) if keep else np.broadcast_to(beside(rng, np.array(True)), shape)
        bias = gaussian(rng, visible.shape, dtype)
        bias[~visible] = ml_dtypes.finfo(FLOAT_TYPES[dtype]).min if finite else -np.inf
        return bias

    return make
