"""Draws of the calls on a paged cache, and of `quantize`."""

import math
from typing import get_args

from foveal.check.case import Options
from foveal.check.memory import Layout
from foveal.check.paged import lists
from foveal.check.paged.append_case import AppendCase
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.caches import PER_SLOT
from foveal.check.paged.extend_case import ExtendCase
from foveal.check.paged.select_case import Form, Scores, SelectCase
from foveal.check.quantize_case import QuantizeCase
from foveal.check.soak.attention import OUTLIER, trend
from foveal.check.soak.dice import GROUPS, Dice
from foveal.reference.paged import BLOCK_KEYS


def batch_options(dice: Dice, page_size: int) -> Options:
    """Decode, drafts, prefill or all of them, with requests that are padding."""
    kind = dice.pick("decode", "drafts", "prefill", "prefill", "mixed")
    count = dice.count(4) if kind == "prefill" else dice.amount(dice.size.sequences)
    longest = dice.length(max(dice.size.tokens / count**0.25, 5 * BLOCK_KEYS))
    drafts = dice.between(2, 8)
    most_rows = dice.size.tokens / (2 * count**0.5)

    def rows(keys: int) -> int:
        prefill = min(dice.length(most_rows), keys)
        mixed = dice.pick(0, 1, 1, 1, drafts, prefill)
        return {"decode": 1, "drafts": drafts, "prefill": prefill, "mixed": mixed}[kind]

    lengths = dice.rng.permutation([longest, *dice.ragged(count - 1, longest)]).tolist()
    return {
        "requests": [(rows(keys), keys) for keys in lengths],
        "margins": dice.margins(),
        "page_size": page_size,
        "shared_pages": dice.pick(0, 0, dice.between(0, lengths[0] // page_size)),
        "spare_columns": dice.pick(0, 2, dice.count(500)),
        "dtype": dice.dtype(),
        "head_dim": dice.head_dim(16),
        "index_dtype": dice.index_dtype(),
        "q_layout": dice.layout(3),
        "out_layout": dice.layout(3),
        "index_layout": dice.layout(1, any_order=True),
    }


def _heads(dice: Dice, call: Options, groups: tuple[int, ...], most: int) -> tuple[int, int]:
    """The cache's size limits its own heads, and the rows the queries'."""
    requests, head_dim = call["requests"], call["head_dim"]
    scores = sum(rows * keys for rows, keys in requests)
    kv_heads, group = dice.heads(scores, sum(r for r, _ in requests) * head_dim, groups=groups)
    slots = sum(keys + call["page_size"] for _, keys in requests)
    return max(min(kv_heads, most, int(dice.size.elements / (slots * head_dim))), 1), group


def _cache(dice: Dice, fp8: str | None) -> Options:
    scales = tuple(dice.maybe(0.85, dice.pick("", "h", "ph", "p", "pt", "pth")) for _ in "kv")
    return {
        "fp8": fp8,
        "scales": dice.pick(PER_SLOT, scales, scales),
        "joined": dice.chance(0.2),
        "cache_layout": dice.layout(4, aligned=True),
        "scale_layout": Layout(gap=dice.pick(0, 0, 3)),
    }


def any_page_size(dice: Dice) -> int:
    return int(dice.pick(16, 64, 128, 2 ** dice.between(0, 9), 16 * dice.between(1, 33)))


def _attention(dice: Dice, page_size: int) -> Options:
    fp8 = dice.fp8() if dice.chance(0.3) else None
    call = batch_options(dice, page_size) | _cache(dice, fp8)
    call["value_dim"] = dice.maybe(0.15, min(dice.head_dim(16), call["head_dim"]))
    call["batch_invariant"] = dice.chance(0.15)
    call["kv_heads"], call["group"] = _heads(dice, call, (*GROUPS, 16, 16, 24), most=16)
    longest = max(keys for _, keys in call["requests"])
    call["window"] = dice.maybe(0.2, dice.pick(dice.count(longest), dice.between(0, longest)))
    if dice.chance(0.1):
        call |= trend(dice, longest, dice.pick(12, 100))
    else:
        call |= dice.scoring(call["head_dim"], call["dtype"])
    if not fp8 and dice.chance(0.15):
        call["outlier"] = OUTLIER
    return call | {"lse": dice.chance(0.6), "keep_padding": dice.chance(0.1)}


def _forks(dice: Dice, call: Options) -> list[tuple[int, slice]]:
    """Most requests begin as one of the first few does, and some are like it only in places."""
    columns = max(keys for _, keys in call["requests"]) // call["page_size"]
    prompts = [dice.between(0, columns + 1) for _ in range(3)]

    def fork(index: int) -> tuple[int, slice]:
        taken = slice(dice.pick(0, 0, 0, 0, 1), dice.pick(*prompts, dice.between(0, columns)))
        return dice.between(0, dice.pick(index, min(index, 2))), taken

    return [fork(index) for index in range(len(call["requests"]))]


def paged(dice: Dice, name: str) -> PagedCase:
    call = _attention(dice, any_page_size(dice))
    right = dice.maybe(0.4, dice.count(max(rows for rows, _ in call["requests"]) + 1))
    if dice.chance(0.4):
        call["forks"] = _forks(dice, call)
        # Only a batch that may be large is searched for shared prefixes.
        call["spare_columns"] = 2**21 // (call["page_size"] * len(call["requests"]))
    return PagedCase(name, causal=dice.chance(0.75), window_right=right, **call)


def paged_lists(dice: Dice, name: str) -> PagedCase:
    topk, future = dice.pick(16, dice.count(8), dice.count(40)), dice.pick(0, 2)
    maker = dice.pick(
        lists.ranked(topk),
        lists.ranked(topk, own=dice.pick(0, 0.2, 1), common=1, local_blocks=dice.pick(0, 1, 2)),
        lists.partly_alike(topk),
        lists.drawn(topk, negative=dice.pick(0, 3), future=future),
        lists.mostly_empty(lists.ranked(topk)),
    )
    call = _attention(dice, BLOCK_KEYS)
    call |= {"stop_at_live_count": dice.chance(0.2), "lists_layout": dice.layout(3, any_order=True)}
    call["spare_columns"] += future  # a list must stay within the table
    return PagedCase(name, lists=maker, **call)


def select_blocks(dice: Dice, name: str) -> SelectCase:
    call = batch_options(dice, BLOCK_KEYS)
    topk = dice.pick(16, dice.count(8), dice.count(40))
    form: Form = dice.pick(*get_args(Form)) if dice.chance(0.5) else "lists"
    if form == "ranking":  # which has no lengths, so it takes each request's first position
        call["requests"] = [(rows, max(rows, keys)) for rows, keys in call["requests"]]
        call["prefix_lens"] = [keys - rows for rows, keys in call["requests"]]
    scores: Scores = dice.pick("gaussian", dice.pick(*get_args(Scores)))
    if call["dtype"] != "float32" and scores in ("gaussian", "ties", "nan") and dice.chance(0.3):
        call |= {"fp8": dice.fp8(), "scale": dice.maybe(0.7, dice.pick("", "p", "pt"))}
    return SelectCase(
        name,
        heads=_heads(dice, call, (1, 2, 3, 4, 4, 4, 5, 7, 8), most=1)[1],
        topk=topk,
        local_blocks=dice.between(0, 3),
        init_blocks=dice.between(0, 2),
        scores=scores,
        form=form,
        cache_layout=dice.layout(3, aligned=True),
        **call,
    )


def append_kv(dice: Dice, name: str) -> AppendCase:
    cache = _cache(dice, dice.fp8() if dice.chance(0.6) else None)
    tokens, head_dim, page_size = dice.length(), dice.head_dim(16), any_page_size(dice)
    narrow = min(dice.head_dim(16), head_dim)
    heads = math.prod(dice.heads(0, 4 * (tokens + page_size) * head_dim))
    return AppendCase(
        name,
        dtype=dice.dtype(),
        tokens=tokens,
        heads=heads,
        head_dim=head_dim,
        value_dim=dice.maybe(0.3, narrow if cache["joined"] else dice.pick(narrow, 0)),
        page_size=page_size,
        skipped=dice.pick(0, 0.1, 0.7),
        special=heads > 1 and dice.chance(0.2),
        index_dtype=dice.index_dtype(),
        layout=dice.layout(3),
        **cache,
    )


def extend_cache(dice: Dice, name: str) -> ExtendCase:
    """It stays small, since the host makes its inputs."""
    page_size = dice.maybe(0.5, dice.pick(2 ** dice.between(0, 5), 48))
    head_dim = dice.head_dim(16 if page_size else 1)
    capacity = max(page_size or 0, 32) * dice.between(1, 3)
    return ExtendCase(
        name,
        dtype=dice.dtype(),
        batch=dice.between(1, 6),
        queries=dice.between(1, 9),
        tokens=dice.between(0, capacity),
        kv_heads=dice.between(1, 3),
        group=dice.between(1, 4),
        head_dim=head_dim,
        capacity=capacity,
        page_size=page_size,
        shuffled=dice.chance(0.5),
        pairs=dice.maybe(0.6, dice.between(0, head_dim // 2)),
        interleaved=dice.chance(0.5),
        queries_advance=dice.chance(0.5),
        index_dtype=dice.index_dtype(),
        layout=dice.layout(4),
        cache_layout=dice.layout(4, aligned=page_size is not None),
    )


def quantize(dice: Dice, name: str) -> QuantizeCase:
    target, batch = dice.fp8(), dice.pick((), (dice.count(5),))
    tokens, head_dim = dice.length(), dice.head_dim()
    rows = (*batch, tokens, math.prod(dice.heads(0, math.prod(batch) * tokens * head_dim)))
    given = (*(dice.pick(1, size) for size in rows), 1)
    return QuantizeCase(
        name,
        dtype=dice.any_float(),
        target=target,
        shape=(*rows, head_dim),
        per=dice.pick("tensor", "head", *["batch_head"] * len(batch)),
        scale_shape=dice.maybe(0.3, dice.pick((), given, given)),
        values="special" if min(rows[-2:]) > 1 and dice.chance(0.2) else "gaussian",
        layout=dice.layout(len(rows) + 1),
        out_layout=dice.layout(len(rows) + 1),
    )
