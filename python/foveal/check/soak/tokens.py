"""Draws of `select_tokens`. They stay small, since the host makes their inputs."""

from dataclasses import replace
from typing import get_args

from foveal.check.paged.token_case import Cache, Form, Scores, TokenCase
from foveal.check.soak import paged
from foveal.check.soak.dice import Dice

_MOST_PRODUCTS = 2e7
_LONG_KEYS = 40_000  # enough for both levels of the ranking


def select_tokens(dice: Dice, name: str) -> TokenCase:
    dice.flips = False  # they need CuPy on a GPU, which has no FP8
    call = paged.batch_options(dice, dice.pick(64, paged.any_page_size(dice)))
    call["out_layout"] = dice.layout(2, any_order=True)
    if dice.chance(0.15):
        long = (dice.count(8), dice.between(_LONG_KEYS // 3, _LONG_KEYS))
        call |= {"requests": [long, (1, dice.length())], "shared_pages": 0}
    pairs = sum(rows * keys for rows, keys in call["requests"])
    most_heads = max(int(min(50 * dice.size.scores, _MOST_PRODUCTS) / max(pairs, 1)), 1)
    form: Form = dice.pick(*get_args(Form)) if dice.chance(0.3) else "lists"
    cache: Cache = dice.pick("packed", dice.pick(*get_args(Cache)))
    scores: Scores = dice.pick("integers", dice.pick(*get_args(Scores)))
    if (scores == "gaussian" and form == "lists") or cache != "packed":
        scores = dice.pick("integers", "ties")
    longest = max(keys for _, keys in call["requests"])
    case = TokenCase(
        name,
        heads=min(dice.pick(32, 64, dice.count(128)), most_heads),
        topk=dice.pick(dice.count(longest), dice.between(1, longest // 4 + 1)),
        ratio=dice.pick(1, 1, 2, 4, 5) if form == "lists" else 1,
        fp8_queries=dice.chance(0.75),
        cache=cache,
        page_gap=dice.pick(0, 0, 1, 4),
        scores=scores,
        form=form,
        **call,
    )
    return replace(case, form="flat") if form == "paged" and not case.request_tokens else case
