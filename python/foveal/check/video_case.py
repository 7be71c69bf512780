"""A call of `video_sparse_attention`, described by data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import BackEnd, Case, MaskMaker, arrays_of, gaussian, read_results
from foveal.check.compare import BOUNDS, compare_values
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.check.patterns import as_lists
from foveal.check.selection import require_blocks, require_top_blocks
from foveal.reference.video import Tiles, VideoShape, tilings

_LARGEST_GPU_HEAD = 128


@dataclass(frozen=True, kw_only=True)
class VideoCase(Case):
    dtype: str = "bfloat16"
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    head_dim: int = 64

    # With sizes, the tokens are in padded tiles and the grid is not used.
    grid: VideoShape = (5, 6, 7)
    tile: VideoShape = (4, 4, 4)
    q_sizes: Sequence[int] | None = None
    kv_sizes: Sequence[int] | None = None
    index_dtype: str = "int32"
    nan_queries: bool = True  # in the padding, whose output rows then go unchecked

    topk: int = 3
    blocks: MaskMaker | None = None  # the caller's choice, in place of topk
    gate: str | None = "blhd"  # the axes that it varies along

    # The spread of a term that all of a tile's tokens share. Without it, the coarse softmax is so
    # flat that wrong scores would hardly show in the output.
    contrast: float = 0.7
    # Tiles are copies of a few, of small whole numbers. Every sum is exact, and most scores tie.
    ties: bool = False

    layout: Layout = ROW_MAJOR
    gate_layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR
    index_layout: Layout = ROW_MAJOR
    gpu_only: bool = False

    def suits(self, back_end: BackEnd) -> bool:
        if self.gpu_only:
            return back_end == "gpu"
        return back_end == "cpu" or (self.dtype != "float32" and self.head_dim <= _LARGEST_GPU_HEAD)

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        inputs = self.place(device, arrays)
        out = Placed.poisoned(device, arrays["q"].shape, FLOAT_TYPES[self.dtype], self.out_layout)
        call = {**arrays_of(inputs), **self.options, "out": out.array}

        def attend() -> dict[str, Any]:
            if self.blocks:
                foveal.video_sparse_attention(**call)
                return {}
            _, blocks = foveal.video_sparse_attention(**call, topk=self.topk, return_blocks=True)
            return {"blocks": blocks}

        arrays |= self.repeat(attend, device, {"out": out})
        if not self.blocks:
            self._require_selection(arrays)
        actual = reference.to_numpy(read_results(inputs, {"out": out})["out"])

        expected = reference.video_sparse_attention(**arrays, **self.options)
        rows = ~np.isnan(arrays["q"]).any(axis=(0, 2, 3))
        return compare_values("out", actual[:, rows], expected[:, rows], BOUNDS[self.dtype])

    @property
    def options(self) -> dict[str, Any]:
        return {"grid": self.grid if self.kv_sizes is None else None, "tile": self.tile}

    @property
    def tiles(self) -> tuple[Tiles, Tiles]:
        return tilings(q_block_sizes=self.q_sizes, kv_block_sizes=self.kv_sizes, **self.options)

    def inputs(self) -> dict[str, Any]:
        rng = self.generator()
        queries, keys = self.tiles
        kv_heads = self.kv_heads or self.heads
        arrays = {
            "q": self._tokens(rng, queries, self.heads, self.nan_queries),
            "k": self._tokens(rng, keys, kv_heads, True),
            "v": self._tokens(rng, keys, kv_heads, True),
        }
        if self.ties:
            arrays["q"][:, queries.slots[0, : queries.sizes[0]]] = 0
        if self.gate is not None:
            sizes = zip("blhd", arrays["q"].shape, strict=True)
            shape = tuple(size if axis in self.gate else 1 for axis, size in sizes)
            first = min(("blhd".index(axis) for axis in self.gate), default=3)
            arrays["gate"] = gaussian(rng, shape[first:], self.dtype)

        indices = {}
        if self.kv_sizes is not None:
            indices = {"q_block_sizes": queries.sizes, "kv_block_sizes": keys.sizes}
        if self.blocks:
            keep = self.blocks(rng, (self.batch, self.heads, len(queries.sizes), len(keys.sizes)))
            indices["blocks"], _ = as_lists(rng, keep, tidy=False)
        return arrays | {name: x.astype(self.index_dtype) for name, x in indices.items()}

    def place(self, device: Device, arrays: dict[str, HostArray]) -> dict[str, Placed]:
        layouts = dict.fromkeys("qkv", self.layout) | {"gate": self.gate_layout}
        return {n: Placed(device, x, layouts.get(n, self.index_layout)) for n, x in arrays.items()}

    def _tokens(self, rng: np.random.Generator, tiles: Tiles, heads: int, nan: bool) -> HostArray:
        count, channels = len(tiles.sizes), (heads, self.head_dim)
        if self.ties:
            originals = rng.integers(-1, 2, (self.batch, 3, math.prod(self.tile), *channels))
            tiled = originals[:, rng.integers(0, 3, count)].astype(np.float32)
        else:
            tiled = gaussian(rng, (self.batch, *tiles.slots.shape, *channels), "float32")
            tiled += self.contrast * gaussian(rng, (self.batch, count, 1, *channels), "float32")
        if nan:
            tiled[:, ~tiles.real] = np.nan
        used = tiles.slots >= 0
        tokens = np.empty(
            (self.batch, int(used.sum()), *channels), FLOAT_TYPES[self.dtype], like=tiled
        )
        tokens[:, tiles.slots[used]] = tiled[:, used]
        return tokens

    def _require_selection(self, arrays: dict[str, HostArray]) -> None:
        q, k, blocks = arrays["q"], arrays["k"], arrays["blocks"]
        require_top_blocks(blocks, q, k, *self.tiles, self.topk)
        if self.ties:
            scores = reference.coarse_scores(q, k, *self.tiles)
            require_blocks(blocks, reference.top_blocks(scores, self.topk))
