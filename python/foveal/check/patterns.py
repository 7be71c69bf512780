"""The cases' block masks, written down in each of the forms that `BlockMask` takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.random import Generator

import foveal
from foveal import reference
from foveal.check.case import MaskMaker, ScoreShape, uniform
from foveal.check.memory import HostArray
from foveal.reference.blocks import Block, block_sides

Form: TypeAlias = Literal["map", "lists", "counted", "bsr"]
FORMS: tuple[Form, ...] = ("map", "lists", "counted")  # those that can vary by batch entry and head
PATTERN_ARRAYS = ("keep", "indices", "counts", "indptr", "inner", "kv_block_sizes")


def uneven(density: float, axes: str = "bh") -> MaskMaker:
    """Rows of unequal length, of which some are empty, and columns that no row has."""

    def make(rng: Generator, shape: ScoreShape) -> HostArray:
        sizes = [
            size if axis in f"{axes}qk" else 1 for axis, size in zip("bhqk", shape, strict=True)
        ]
        keep = rng.random(sizes) < density * rng.uniform(0.6, 1.6, (*sizes[:-1], 1))
        keep[..., -1:, -1:] = True  # the block that both lengths cut short
        keep[..., :-1, :][..., 1::7, :] = False
        keep[..., :-1][..., 2::9] = False
        return np.asarray(keep)

    return make


def everything(rng: Generator, shape: ScoreShape) -> HostArray:
    return np.ones((1, 1, *shape[2:]), bool)


def band(rng: Generator, shape: ScoreShape) -> HostArray:
    """Neighbouring rows share most of their blocks, as in a video."""
    _, _, rows, columns = shape
    centres = np.linspace(0, columns - 1, rows)[:, None]
    return np.asarray(np.abs(np.arange(columns) - centres) <= columns / 4)[None, None]


def dense_prefix(rng: Generator, shape: ScoreShape) -> HostArray:
    """Text before video: the first row has every block, and every row has the first."""
    keep: HostArray = rng.random(shape) < 0.1
    keep[..., 0, :] = keep[..., 0] = True
    return keep


def block_sizes(rng: Generator, count: int, full: int) -> HostArray:
    """Full, empty and nearly so, at the edges of an instruction's 8 or 16 keys, and at random."""
    edges = [full // 2 + 1, full, 0, 1, full - 1, full // 4, full, 8, 17]
    sizes = np.resize(edges, count).clip(0, full)
    return np.where(np.arange(count) % 10 == 9, rng.integers(0, full + 1, count), sizes)


def untidy(rng: Generator, columns: HostArray) -> HostArray:
    """The same set, in no order, with repeats and with negative entries."""
    repeats = rng.choice(columns, rng.integers(len(columns) // 2 + 2) if len(columns) else 0)
    pads = rng.choice([-1, -2, -(2**31)], rng.integers(3))
    return rng.permutation(np.concatenate([columns, repeats, pads]))


def as_lists(rng: Generator, keep: HostArray, tidy: bool) -> tuple[HostArray, HostArray]:
    """Each row's columns followed by -1, and the lengths of the lists."""
    keep = np.asarray(keep)
    lists = [np.flatnonzero(keep[row]) for row in np.ndindex(keep.shape[:-1])]
    if not tidy:
        lists = [untidy(rng, columns) for columns in lists]
    counts = np.array([len(columns) for columns in lists], int)
    indices = np.full((len(lists), counts.max(initial=0)), -1)
    for row, columns in zip(indices, lists, strict=True):
        row[: len(columns)] = columns
    return indices.reshape(*keep.shape[:-1], indices.shape[-1]), counts.reshape(keep.shape[:-1])


@dataclass(frozen=True)
class Pattern:
    block: Block = 64
    form: Form = "map"
    keep: MaskMaker = uneven(0.5)  # noqa: RUF009  # over (B, H, rows, columns)
    tidy: bool = False  # lists are sorted, and have no repeated or negative entry
    padded: bool = False  # key blocks have sizes
    inner: bool = False  # BSR blocks have masks

    def arrays(self, rng: Generator, shape: ScoreShape, index_dtype: str) -> dict[str, HostArray]:
        block_rows, block_keys = block_sides(self.block)
        batch, heads = (1, 1) if self.form == "bsr" else shape[:2]
        rows, columns = -(-shape[2] // block_rows), -(-shape[3] // block_keys)
        arrays = self._encode(rng, self.keep(rng, (batch, heads, rows, columns)))
        if self.padded:
            arrays["kv_block_sizes"] = block_sizes(rng, columns, block_keys)
        return {n: x if x.dtype == bool else x.astype(index_dtype) for n, x in arrays.items()}

    def _encode(self, rng: Generator, keep: HostArray) -> dict[str, HostArray]:
        if self.form == "map":
            return {"keep": keep}
        indices, counts = as_lists(rng, keep, self.tidy)
        if self.form == "lists":
            return {"indices": indices}
        listed = np.arange(indices.shape[-1]) < counts[..., None]
        if self.form == "counted":
            garbage = rng.choice([*range(keep.shape[-1] + 1), 2**31 - 1], indices.shape)
            return {"indices": np.where(listed, indices, garbage), "counts": counts}
        arrays = {"indptr": np.cumsum([0, *counts.ravel()]), "indices": indices[listed]}
        if self.inner:
            shares = rng.choice([0, 0.1, 0.5, 0.5, 1], (counts.sum(), 1, 1))
            arrays["inner"] = uniform(rng, (counts.sum(), *block_sides(self.block))) < shares
        return arrays

    def block_mask(self, arrays: Mapping[str, Any], shape: tuple[int, int]) -> foveal.BlockMask:
        options = self._options(arrays, shape)
        if self.form == "bsr":
            return foveal.BlockMask.from_bsr(shape=shape, **options)
        if self.form == "map":
            return foveal.BlockMask.from_blocks(**options)
        return foveal.BlockMask.from_indices(**options)

    def element_mask(
        self, arrays: Mapping[str, Any], shape: tuple[int, int], like: Any = None
    ) -> HostArray:
        options = self._options(arrays, shape)
        name = "keep" if self.form == "map" else "indices"
        options[name] = np.asarray(options[name], like=like)
        if self.form == "bsr":
            return reference.mask_from_bsr(shape=shape, **options)
        if self.form == "map":
            return reference.mask_from_blocks(shape=shape, **options)
        return reference.mask_from_indices(shape=shape, **options)

    def _options(self, arrays: Mapping[str, Any], shape: tuple[int, int]) -> dict[str, Any]:
        options = {name: arrays[name] for name in PATTERN_ARRAYS if name in arrays}
        if self.form in ("lists", "counted"):
            options["kv_blocks"] = -(-shape[1] // block_sides(self.block)[1])
        return {"block": self.block, **options}
