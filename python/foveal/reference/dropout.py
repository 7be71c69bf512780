"""Which weights dropout keeps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import Floats, to_numpy

_WORD, _LONG = 2**32, 2**64


def dropout_mask(
    dropout: float, seed: Any, sequence: int, head: int, queries: int, keys: int, like: Any = None
) -> NDArray[np.bool_]:
    """[queries, keys], true where a weight of this sequence and query head is kept."""
    of_keys = _mixed(_number(seed) + 0x9E3779B97F4A7C15)
    of_queries = _mixed(of_keys ^ (sequence * _WORD + head))
    rows = np.asarray(_words(of_queries, queries), like=like)
    columns = np.asarray(_words(of_keys, keys), like=like)
    threshold = min(math.ceil(_rate(dropout) * _WORD), _WORD - 1)
    kept: NDArray[np.bool_] = (rows[:, None] * columns & _WORD - 1) > threshold
    return kept


def dropped(weights: Floats, dropout: float, seed: Any, sequence: int, head: int) -> Floats:
    """Dropout on [queries, keys]."""
    if not dropout:
        return weights
    queries, keys = weights.shape
    kept = dropout_mask(dropout, seed, sequence, head, queries, keys, like=weights)
    return np.where(kept, weights / (1 - _rate(dropout) or 1), 0)


def _rate(dropout: float) -> float:
    return float(np.float32(dropout))


def _number(seed: Any) -> int:
    """An array has one number, or its low and high halves."""
    if isinstance(seed, int):
        return seed
    low, *high = to_numpy(seed).reshape(-1).tolist()
    return int(low % _WORD + high[0] * _WORD if high else low)


def _mixed(bits: int) -> int:
    """SplitMix64's finaliser."""
    bits %= _LONG
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % _LONG
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % _LONG
    return bits ^ bits >> 31


def _words(state: int, count: int) -> NDArray[np.int64]:
    """An odd 32-bit word for each token."""
    counters = np.uint32(state % _WORD) + np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9)
    return np.asarray((counters * counters + np.uint32(state // _WORD)) ^ counters | 1, np.int64)
