"""Draws of `short_conv` and of its backward pass."""

from foveal.check.case import Options
from foveal.check.conv_case import ConvBackwardCase, ConvCase
from foveal.check.conv_cases import TRANSPOSED
from foveal.check.soak.dice import Dice

_SHORT_SEQUENCES = 40  # how many more of them a call may have


def _call(dice: Dice) -> Options:
    is_prefill = dice.chance(0.6)
    count = dice.count(dice.size.sequences * (1 if is_prefill else _SHORT_SEQUENCES))
    longest = dice.length(dice.size.tokens / count**0.5) if is_prefill else dice.count(8)
    packed = dice.maybe(0.6, dice.ragged(count, longest))
    rows = sum(packed or [longest] * count) + 4 * count
    channels = dice.amount(min(dice.size.elements / rows, 12288))
    width, axes = dice.pick(4, 4, 4, 3, 2, 1), 2 if packed else 3
    return {
        "dtype": dice.dtype(),
        "weight_dtype": dice.maybe(0.4, dice.any_float()),
        "bias_dtype": dice.maybe(0.4, dice.any_float()),
        "index_dtype": dice.index_dtype(),
        "tokens": packed or longest,
        "batch": count,
        "margins": dice.margins() if packed else (0, 0),
        "channels": max(channels // 8 * 8, 8) if dice.chance(0.8) else channels,
        "width": width,
        "bias": dice.chance(0.5),
        "silu": dice.chance(0.8),
        "columns": dice.between(width - 1, 4),
        "initial": dice.chance(0.6),
        "final": dice.chance(0.7),
        "layout": dice.layout(axes, any_order=True),
        "out_layout": dice.layout(axes, any_order=True),
        "state_layout": dice.pick(TRANSPOSED, *[dice.layout(3, any_order=True)] * 2),
        "weight_layout": dice.layout(2, any_order=True),
        "vector_layout": dice.layout(1),
    }


def short_conv(dice: Dice, name: str) -> ConvCase:
    call = _call(dice)
    padding = [each for each in range(call["batch"]) if dice.chance(0.15)]
    return ConvCase(name, pool=dice.chance(0.5), padding=padding, **call)


def short_conv_backward(dice: Dice, name: str) -> ConvBackwardCase:
    return ConvBackwardCase(name, **_call(dice))
