"""Makers of block lists, from how many blocks each token can see to [T, Hkv, topk]."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from foveal.check.memory import HostArray
from foveal.reference.paged import best_blocks, forced_scores

ListMaker: TypeAlias = Callable[[np.random.Generator, HostArray, int], HostArray]

_NEIGHBOURS = 32


def ranked(topk: int, own: float = 1, common: float = 0, local_blocks: int = 1) -> ListMaker:
    """The best blocks by a draw for each token and one that neighbours share, so weighted."""

    def make(rng: np.random.Generator, counts: HostArray, kv_heads: int) -> HostArray:
        draws = rng.standard_normal((2, len(counts), kv_heads, counts.max(initial=1)))
        scores = own * draws[0] + common * draws[1, np.arange(len(counts)) // _NEIGHBOURS]
        return best_blocks(forced_scores(scores, counts, 0, local_blocks), counts, topk)

    return make


def partly_alike(topk: int) -> ListMaker:
    """Runs of neighbours choose the same blocks, and the runs between them at random."""

    def make(rng: np.random.Generator, counts: HostArray, kv_heads: int) -> HostArray:
        alike = np.arange(len(counts))[:, None, None] // _NEIGHBOURS % 2 == 0
        same, own = (ranked(topk, x, 1 - x)(rng, counts, kv_heads) for x in (0, 1))
        return np.where(alike, same, own)

    return make


def fixed(*blocks: int) -> ListMaker:
    return lambda _, counts, kv_heads: np.tile(blocks, (len(counts), kv_heads, 1))


def drawn(topk: int, negative: int = 0, future: int = 0) -> ListMaker:
    """Independent entries, so with repeats. They reach below 0, and past the token's own block."""

    def make(rng: np.random.Generator, counts: HostArray, kv_heads: int) -> HostArray:
        ends = np.maximum(counts, 1)[:, None, None] + future
        return rng.integers(-negative, ends, (len(counts), kv_heads, topk))

    return make


def mostly_empty(inner: ListMaker) -> ListMaker:
    def make(rng: np.random.Generator, counts: HostArray, kv_heads: int) -> HostArray:
        return np.where(
            rng.random((len(counts), kv_heads, 1)) < 0.7, -1, inner(rng, counts, kv_heads)
        )

    return make
