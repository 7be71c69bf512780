"""Video Sparse Attention.

The tiles' means and the coarse scores are rounded to the inputs' type, as FastVideo rounds them,
because those roundings decide which tiles a trained model attends to. Nothing else is rounded.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import Floats, element_type, rounded, steps, to_numpy
from foveal.reference.dense import attention
from foveal.reference.state import shifted_exp

VideoShape: TypeAlias = tuple[int, int, int]
Integers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Tiles:
    slots: Integers  # [tiles, volume]: the token in each slot, or -1. The real ones come first.
    sizes: Integers  # [tiles]

    @classmethod
    def of_grid(cls, grid: VideoShape, tile: VideoShape) -> "Tiles":
        tokens = np.arange(math.prod(grid)).reshape(grid)
        cuts = [
            [slice(first, first + side) for first in range(0, length, side)]
            for length, side in zip(grid, tile, strict=True)
        ]
        boxes = [tokens[box].ravel() for box in itertools.product(*cuts)]
        slots = np.full((len(boxes), math.prod(tile)), -1)
        for row, box in zip(slots, boxes, strict=True):
            row[: box.size] = box
        return cls(slots, (slots >= 0).sum(axis=1))

    @classmethod
    def padded(cls, sizes: Any, tile: VideoShape) -> "Tiles":
        volume = math.prod(tile)
        return cls(np.arange(len(sizes) * volume).reshape(-1, volume), to_numpy(sizes))

    @property
    def real(self) -> NDArray[np.bool_]:
        return np.arange(self.slots.shape[1]) < self.sizes[:, None]

    def means(self, x: Floats, heads: int) -> Floats:
        """From [B, L, a divisor of H, D] to [B, H, tiles, D]. An empty tile gives 0."""
        sums = x[:, self.slots].sum(axis=2, where=self.real[:, :, None, None])
        means: Floats = sums.swapaxes(1, 2) / np.maximum(self.sizes, 1)[:, None]
        return means.repeat(heads // x.shape[2], axis=1)


def tilings(
    grid: VideoShape | None, tile: VideoShape, q_block_sizes: Any, kv_block_sizes: Any
) -> tuple[Tiles, Tiles]:
    """The queries' tiles and the keys'."""
    if grid is None:
        return Tiles.padded(q_block_sizes, tile), Tiles.padded(kv_block_sizes, tile)
    tiles = Tiles.of_grid(grid, tile)
    return tiles, tiles


def coarse_scores(q: Any, k: Any, queries: Tiles, keys: Tiles) -> Floats:
    """[B, H, query tiles, key tiles]. An empty key tile scores -inf."""
    dtype, (_, _, heads, head_dim) = element_type(q), q.shape
    q_means = rounded(queries.means(to_numpy(q), heads), dtype)
    k_means = rounded(keys.means(to_numpy(k), heads), dtype)
    return np.where(keys.sizes > 0, scores_of(q_means @ k_means.mT, head_dim, dtype), -np.inf)


def scores_of(dots: Floats, head_dim: int, dtype: Any) -> Floats:
    """Rounds before and after the division, to the type's precision but without fp16's overflow."""

    def rounded_freely(values: Floats) -> Floats:
        large = np.abs(values) >= 2**15
        narrow = rounded(np.where(large, values / 2**26, values), dtype)
        return np.where(large, narrow * 2**26, narrow)

    return rounded_freely(rounded_freely(dots) / math.sqrt(head_dim))


def top_blocks(scores: Floats, topk: int) -> Integers:
    """Where each row's largest scores are, ascending. Of equal scores, the earlier wins."""
    return np.sort(np.argsort(-scores, axis=-1, kind="stable")[..., :topk], axis=-1)


def coarse_weights(scores: Floats) -> Floats:
    weights = shifted_exp(scores, scores.max(axis=-1, keepdims=True, initial=-np.inf))
    sums: Floats = np.maximum(weights.sum(axis=-1, keepdims=True), 1)  # only an empty row's is less
    return weights / sums


@dataclass(frozen=True)
class FinePart:
    """Some query tiles' attention over their keys, as a call with one batch entry and one head."""

    tile: tuple[int, int, Integers]  # batch entry, head, and each query's tile
    rows: tuple[int, Integers, int]  # where its queries are in q
    keys: tuple[int, Integers, int]
    qkv: tuple[Floats, Floats, Floats]
    mask: NDArray[np.bool_]
    out: Floats
    lse: Floats


def fine_parts(
    q: Floats, k: Floats, v: Floats, queries: Tiles, keys: Tiles, blocks: Any
) -> Iterator[FinePart]:
    shape = (q.shape[0], q.shape[2], len(queries.sizes))
    blocks = np.broadcast_to(np.asarray(to_numpy(blocks)), (*shape, blocks.shape[-1]))
    group, real_keys = q.shape[2] // k.shape[2], keys.real
    tile_steps = list(steps(shape[2], queries.slots.shape[1] * k.shape[1], like=q))
    for (batch, head), some in itertools.product(np.ndindex(shape[:2]), tile_steps):
        slots, lists = queries.slots[some], blocks[batch, head, some]
        chosen = np.unique(lists[lists >= 0])
        listed = np.asarray((lists[:, :, None] == chosen).any(axis=1), like=q)
        row_tiles, key_tiles = (slots >= 0).nonzero()[0], real_keys[chosen].nonzero()[0]
        mask = listed[row_tiles][:, key_tiles]
        rows = (batch, slots[slots >= 0], head)
        seen = (batch, keys.slots[chosen][real_keys[chosen]], head // group)
        qkv = (q[rows][None, :, None], k[seen][None, :, None], v[seen][None, :, None])
        results = attention(*qkv, mask=mask, return_lse=True)
        yield FinePart((batch, head, some.start + row_tiles), rows, seen, qkv, mask, *results)


def video_sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    grid: VideoShape | None = None,
    tile: VideoShape = (4, 4, 4),
    topk: int | None = None,
    sparsity: float = 0,
    gate: Any = None,
    blocks: Any = None,
    return_lse: bool = False,
    return_blocks: bool = False,
    q_block_sizes: Any = None,
    kv_block_sizes: Any = None,
) -> Any:
    """As `foveal.video_sparse_attention`."""
    queries, keys = tilings(grid, tile, q_block_sizes, kv_block_sizes)
    scores = coarse_scores(q, k, queries, keys)
    if blocks is None:
        if topk is None:
            topk = max(math.ceil((1 - sparsity) * len(keys.sizes)), 1)
        blocks = top_blocks(scores, topk)
    blocks = np.broadcast_to(to_numpy(blocks), (*scores.shape[:-1], blocks.shape[-1]))

    dtype, heads = element_type(q), q.shape[2]
    q, k, v = to_numpy(q), to_numpy(k), to_numpy(v)
    coarse = coarse_weights(scores) @ rounded(keys.means(v, heads), dtype)
    gate = np.broadcast_to(np.asarray(1.0 if gate is None else to_numpy(gate), like=q), q.shape)
    out, lse = np.empty(q.shape, like=q), np.empty(q.shape[:-1], like=q)
    for part in fine_parts(q, k, v, queries, keys, blocks):
        out[part.rows] = gate[part.rows] * coarse[part.tile] + part.out[0, :, 0]
        lse[part.rows] = part.lse[0, :, 0]
    extras = [x for x, wanted in ((lse, return_lse), (blocks, return_blocks)) if wanted]
    return (out, *extras) if extras else out
