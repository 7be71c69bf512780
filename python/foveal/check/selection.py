"""Whether a choice of video tiles is one that the definition allows.

An fp32 sum depends a little on its order, and that can flip a rounding to 16 bits. So each score
gets the interval of values that it could have had. Nearly all intervals are a single number, which
leaves the roundings and the rule for ties fully checked.
"""

from typing import Any

import numpy as np

from foveal.check.compare import Mismatch
from foveal.check.memory import HostArray
from foveal.reference.arrays import Floats, rounded, to_numpy
from foveal.reference.video import Tiles, scores_of, top_blocks

# An fp32 sum's error, as a share of the sum of its terms' sizes. Tensor cores truncate.
_MEAN_ERROR = 2**-22
_DOT_ERROR = 2**-21


def require_top_blocks(
    blocks: HostArray, q: HostArray, k: HostArray, queries: Tiles, keys: Tiles, topk: int
) -> None:
    blocks = np.asarray(blocks)
    lowest, highest = map(np.asarray, score_intervals(q, k, queries, keys))
    shape = (*lowest.shape[:-1], min(topk, lowest.shape[-1]))
    if blocks.shape != shape:
        raise Mismatch(f"blocks has shape {blocks.shape}, but should have {shape}")
    chosen = np.zeros(lowest.shape, bool)
    np.put_along_axis(chosen, blocks.clip(0, lowest.shape[-1] - 1), True, axis=-1)
    require_blocks(blocks, top_blocks(np.where(chosen, highest, lowest), topk))


def require_blocks(blocks: HostArray, wanted: HostArray) -> None:
    wrong = (blocks != wanted).any(axis=-1)
    if wrong.any():
        row = tuple(np.argwhere(wrong)[0].tolist())
        raise Mismatch(
            f"blocks{list(row)} is {blocks[row].tolist()}, but should be {wanted[row].tolist()} "
            f"({wrong.sum()} of {wrong.size} rows are wrong)"
        )


def score_intervals(
    q: HostArray, k: HostArray, queries: Tiles, keys: Tiles
) -> tuple[Floats, Floats]:
    _, _, heads, head_dim = q.shape
    q_middle, q_radius = _mean_intervals(q, queries, heads)
    k_middle, k_radius = _mean_intervals(k, keys, heads)
    dots = q_middle @ k_middle.mT
    sizes = np.abs(q_middle) @ np.abs(k_middle).mT
    widest = (np.abs(q_middle) + q_radius) @ (np.abs(k_middle) + k_radius).mT
    radius = widest - sizes + _DOT_ERROR * widest

    def score(dot: Floats) -> Floats:
        return np.where(keys.sizes > 0, scores_of(dot, head_dim, q.dtype), -np.inf)

    return score(dots - radius), score(dots + radius)


def _mean_intervals(x: Any, tiles: Tiles, heads: int) -> tuple[Floats, Floats]:
    values = to_numpy(x)
    means, error = tiles.means(values, heads), _MEAN_ERROR * tiles.means(np.abs(values), heads)
    low, high = rounded(means - error, x.dtype), rounded(means + error, x.dtype)
    return (high + low) / 2, (high - low) / 2
