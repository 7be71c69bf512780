"""Draws of `latent_attention` and `append_latent`."""

from foveal.check.latent.append_case import AppendLatentCase
from foveal.check.latent.attention_case import LatentCase, Source
from foveal.check.latent.caches import ATTENTION_FORMATS, FORMATS
from foveal.check.soak.dice import Dice

# The inputs and the reference are made on the host, which limits a call's size.
_MOST_ELEMENTS = 4e6
_MOST_SCORES = 1e6
_ROW = 576


def _page_size(dice: Dice) -> int:
    return dice.pick(1, 2, 16, 48, 64, 64, 256)


def _source(dice: Dice, longest: int, causal: bool) -> Source:
    topk = dice.maybe(0.5, dice.length(longest))
    slots = topk is not None and dice.chance(0.3)
    return Source(
        page_size=_page_size(dice),
        page_padding=dice.pick(0, 0, 100),
        topk=topk,
        counts=dice.chance(0.3),
        slots=slots,
        window=dice.maybe(0.3, dice.count(longest) - 1),
        window_right=None if causal else dice.maybe(0.5, dice.count(8) - 1),
        ratio=1 if slots else dice.pick(1, 1, 1, 2, 4, 5, 128),
    )


def latent(dice: Dice, name: str) -> LatentCase:
    dice.flips = False
    elements = min(2 * dice.size.elements, _MOST_ELEMENTS)
    count = dice.count(dice.size.sequences)
    longest = dice.length(min(dice.size.tokens, elements / _ROW / count))
    heads = dice.pick(1, 4, 8, 8, 12, 16, 16, 32, 64, 96, 128, dice.count(130))
    scores = min(dice.size.scores / 8, _MOST_SCORES)
    most_rows = min(scores / longest, elements / _ROW) / heads / count
    rows = [dice.count(min(most_rows, 6))] * count
    if dice.chance(0.5):
        rows = dice.ragged(count, dice.amount(most_rows))
    form, causal = dice.pick(*ATTENTION_FORMATS), dice.chance(0.85)
    return LatentCase(
        name,
        dtype=dice.dtype(),
        form=form,
        heads=heads,
        requests=list(zip(rows, dice.ragged(count, longest), strict=True)),
        margins=(dice.count(4) - 1, dice.count(4) - 1) if dice.chance(0.3) else (0, 0),
        keys=_source(dice, longest, causal),
        extra=dice.maybe(0.3, _source(dice, longest, causal)),
        causal=causal,
        sinks=dice.maybe(0.3, dice.any_float()),
        pair=form.channels == _ROW and dice.chance(0.3),
        lse=dice.chance(0.7),
        batch_invariant=dice.chance(0.15),
        score_size=dice.pick(0.3, 1, 1, 5),
        index_dtype=dice.index_dtype(),
        q_layout=dice.layout(3),
        out_layout=dice.layout(3),
        index_layout=dice.layout(1),
    )


def append_latent(dice: Dice, name: str) -> AppendLatentCase:
    dice.flips = False
    return AppendLatentCase(
        name,
        dtype=dice.dtype(),
        form=dice.pick(*FORMATS),
        tokens=dice.amount(min(dice.size.elements, _MOST_ELEMENTS) / _ROW / 4),
        page_size=_page_size(dice),
        page_padding=dice.pick(0, 0, 100),
        skipped=dice.pick(0, 0.1, 0.9),
        special=dice.chance(0.2),
        pair=dice.chance(0.3),
        head_axis=dice.chance(0.5),
        index_dtype=dice.index_dtype(),
        layout=dice.layout(2),
    )
