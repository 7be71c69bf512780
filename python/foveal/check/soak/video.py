"""Draws of `video_sparse_attention` and its backward pass."""

import math

from foveal.check import patterns
from foveal.check.backward.video_case import VideoBackwardCase
from foveal.check.case import Options
from foveal.check.soak.dice import Dice
from foveal.check.video_case import VideoCase

_TILES = [*[(4, 4, 4)] * 4, (1, 8, 8), (16, 2, 2), (2, 8, 8), (4, 8, 4), (4, 8, 8), (2, 4, 32)]
# A row of fewer keys magnifies the rounding of out without limit, where its terms happen to cancel.
_FEWEST_BACKWARD_KEYS = 8
_MOST_HEADS = 24  # over the batch; the reference takes one at a time


def _call(dice: Dice, cost: int) -> Options:
    tile, tokens, batch = dice.pick(*_TILES), dice.length(), dice.count(3)
    volume, head_dim = math.prod(tile), dice.head_dim(most=dice.pick(128, 128, 128, 256))
    call: Options = {"tile": tile, "batch": batch, "head_dim": head_dim, "dtype": dice.dtype()}
    if dice.chance(0.3):
        counts = [-(-each // volume) for each in (tokens, dice.pick(tokens, dice.length()))]
        call |= {
            "q_sizes": dice.ragged(counts[0], volume),
            "kv_sizes": dice.ragged(counts[1], volume),
        }
        queries, keys = (count * volume for count in counts)
        key_tiles = max(sum(size > 0 for size in call["kv_sizes"]), 1)
    else:
        time = dice.count(tokens ** (1 / 3) * 1.5)
        height = dice.amount((tokens / time) ** 0.5 * 1.5)
        call["grid"] = grid = (time, height, max(tokens // (time * height), 2))
        queries = keys = math.prod(grid)
        key_tiles = math.prod(-(-length // side) for length, side in zip(grid, tile, strict=True))
    elements = batch * max(queries, keys, key_tiles * volume) * head_dim
    kv_heads, group = dice.heads(cost * batch * queries * keys, elements, _MOST_HEADS // batch)
    # Over one key tile and without the fine stage, d_q is a rounding of terms that cancel.
    if key_tiles > 1:
        call["blocks"] = dice.maybe(0.25, patterns.uneven(dice.pick(0.1, 0.5), dice.axes("bh")))
    return call | {
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "topk": 0 if key_tiles > 1 and dice.chance(0.05) else dice.count(key_tiles + 1),
        "gate": dice.pick(None, "blhd", "blhd", dice.axes("blhd")),
        "index_dtype": dice.index_dtype(),
        "layout": dice.layout(4),
        "gate_layout": dice.layout(1),
        "out_layout": dice.layout(4),
        "index_layout": dice.layout(1, any_order=True),
    }


def video(dice: Dice, name: str) -> VideoCase:
    return VideoCase(name, nan_queries=dice.chance(0.7), **_call(dice, cost=1))


def _fewest_keys(case: VideoCase) -> int:
    """Of a row that sees any. Without the fine stage, the tiles are the keys."""
    sizes = sorted(size for size in case.tiles[1].sizes.tolist() if size)
    return sum(sizes[: 1 if case.blocks else case.topk]) or len(sizes)


def video_backward(dice: Dice, name: str) -> VideoBackwardCase:
    padding = dice.pick("nan", "counts", "idle")
    case = VideoBackwardCase(
        name,
        nan_queries=padding == "nan",
        padding_counts=padding == "counts",
        deterministic=dice.chance(0.5),
        loss_scale=dice.maybe(0.25, 2048.0),
        d_out_layout=dice.layout(4),
        grad_layout=dice.layout(4),
        **_call(dice, cost=3),
    )
    return video_backward(dice, name) if 0 < _fewest_keys(case) < _FEWEST_BACKWARD_KEYS else case
