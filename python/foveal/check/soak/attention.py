"""Draws of `attention` and its relatives: FP8, states, `merge` and the backward pass."""

import math
from dataclasses import dataclass

import numpy as np

from foveal.check import masks, patterns
from foveal.check.attention_case import AttentionCase
from foveal.check.backward.attention_case import BackwardCase
from foveal.check.case import Options
from foveal.check.memory import HostArray, Layout
from foveal.check.merge_case import MergeCase
from foveal.check.patterns import FORMS, Pattern
from foveal.check.soak.dice import Dice

OUTLIER = 4096.0
_LONG_CONTEXT = 6  # times a size's tokens
# Lists of blocks are made on the host, a row at a time, as the backward pass is a head at a time.
_MOST_LISTS, _MOST_BLOCKS, _MOST_BACKWARD_HEADS = 800, 300_000, 96


@dataclass(frozen=True)
class Peak:
    """One key's score stands above the others'."""

    position: int
    height: float

    def __call__(self, positions: HostArray) -> HostArray:
        return np.where(positions == self.position, self.height, 0)


@dataclass(frozen=True)
class Stairs:
    width: int
    step: float

    def __call__(self, positions: HostArray) -> HostArray:
        return np.asarray(positions // self.width * self.step)


def trend(dice: Dice, keys: int, highest: float) -> Options:
    """Scores that make a running maximum lag or lead."""
    height = highest * dice.pick(0.7, 0.85, 1)
    if dice.chance(0.5):
        position = dice.pick(0, keys - 1, dice.between(0, max(keys - 1, 0)))
        return {"trend": Peak(position, height), "score_size": height + 8}
    stairs = dice.between(2, 12)
    step = dice.pick(1, -1) * height / stairs
    return {"trend": Stairs(keys // stairs + 1, step), "score_size": height + 8}


def _shape(dice: Dice, head_dim: int, can_pack: bool, backward: bool) -> Options:
    """Prefill, decode, or lengths that have nothing to do with each other."""
    batch = dice.count(dice.size.sequences if dice.chance(0.3) else 3)
    keys = dice.length(dice.size.tokens / batch**0.5)
    queries = dice.pick(keys, keys, dice.length(dice.size.tokens / batch**0.5), dice.count(16))
    if dice.chance(0.06):
        batch, keys = 1, dice.length(_LONG_CONTEXT * dice.size.tokens)
        queries = dice.length(dice.size.tokens / 10)
    elif dice.chance(0.12):  # many short sequences have a kernel of their own
        batch, keys = dice.between(8, 40), dice.length(200)
        queries = dice.pick(keys, keys, dice.length(200))
    elements = batch * max(queries, keys // 4) * head_dim
    most = max(_MOST_BACKWARD_HEADS // batch, 1) if backward else None
    kv_heads, group = dice.heads(batch * queries * keys * (1 + backward), elements, most)
    shape: Options = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads}

    packed = dice.pick(*["queries keys"] * 4, "queries", "keys") if dice.chance(0.3) else ""
    lengths = dice.ragged(batch, keys)
    for name, longest, lens in (("queries", queries, "q_lens"), ("keys", keys, "kv_lens")):
        shape[name], each = longest, [longest] * batch
        if can_pack and name in packed:
            shape[name] = each = lengths if longest == keys else dice.ragged(batch, longest)
            shape["margins"] = dice.margins()
        shape[lens] = dice.maybe(
            0.15, [dice.ragged(1, length)[0] if length else 0 for length in each]
        )
    return shape


def _longest(tokens: int | list[int]) -> int:
    return tokens if isinstance(tokens, int) else max(tokens)


def _positions(dice: Dice, keys: int) -> Options:
    sides = [dice.pick(-1, dice.count(keys), dice.between(0, keys)) for _ in "lr"]
    return {
        "causal": dice.chance(0.5),
        "window": dice.maybe(0.25, (sides[0], dice.pick(0, sides[1]))),
        "q_offset": dice.maybe(0.12, dice.pick(0, dice.between(-keys // 2, keys))),
    }


def _element_mask(dice: Dice, shape: Options, backward: bool) -> Options:
    scores = math.prod(shape[name] for name in ("batch", "heads", "queries", "keys"))
    axes = dice.pick("qk", dice.axes("bhqk"), "bhqk")
    if scores > dice.size.elements and "q" in axes:
        axes = axes.replace("h", "")
    others = (masks.patches, masks.few_keys, masks.left_padding, masks.padded_causal)
    keep = masks.random(axes) if dice.chance(0.6) else dice.pick(*others)
    if dice.chance(0.6):
        return {"mask": keep}
    dtype = dice.any_float()
    finite = dtype != "float16" and not backward and dice.chance(0.2)
    bias: Options = {"mask": masks.additive(dtype, keep, finite)}
    return bias | {"d_mask": dice.maybe(0.6, dice.any_float())} if backward else bias


def _pattern(dice: Dice, shape: Options) -> Pattern:
    sides = (1, 2, 4, 8, 16, 16, 32, 64, 64, 128, 128, 256, dice.count(200))
    rows = dice.pick(*sides)
    keys = dice.pick(rows, rows, 16, dice.pick(*sides))
    form = "bsr" if dice.chance(0.4) else dice.pick(*FORMS)
    axes = "" if form == "bsr" else dice.axes("bh")

    def lists() -> int:
        copies = math.prod(shape[name] for name in ("batch", "heads") if name[0] in axes)
        return int(copies * -(-shape["queries"] // rows))

    while lists() > _MOST_LISTS or lists() * shape["keys"] / keys > _MOST_BLOCKS:
        axes, rows = (axes[:-1], rows) if axes else (axes, rows * 2)
    uneven = patterns.uneven(dice.pick(0.01, 0.03, 0.1, 0.3, 0.6, 0.9), axes)
    return Pattern(
        (rows, keys),
        form,
        dice.pick(uneven, uneven, uneven, uneven, patterns.band, patterns.everything),
        tidy=dice.chance(0.4),
        padded=form != "bsr" and dice.chance(0.3),
        inner=form == "bsr" and dice.chance(0.5),
    )


def _call(dice: Dice, dtype: str, *, step: int = 8, backward: bool = False) -> Options:
    kind = dice.pick("plain", "plain", "mask", "blocks")
    step = 1 if dice.chance(0.3) else step  # which is padded
    head_dim = dice.head_dim(step)
    value_dim = dice.maybe(0.2, dice.head_dim(step))
    call = _shape(dice, max(head_dim, value_dim or 0), kind == "plain", backward)
    if kind == "mask":
        call |= _element_mask(dice, call, backward)
    if kind == "blocks":
        call["blocks"] = _pattern(dice, call)
    call |= _positions(dice, _longest(call["keys"])) | dice.scoring(head_dim, dtype)

    q_axes, kv_axes = (4 if isinstance(call[name], int) else 3 for name in ("queries", "keys"))
    call |= {"q_layout": dice.layout(q_axes), "kv_layout": dice.layout(kv_axes)}
    hides = kind != "plain" or any(call[name] for name in ("window", "q_lens", "kv_lens"))
    if not hides and call["q_offset"] is None and q_axes == kv_axes == 4 and dice.chance(0.2):
        call[dice.pick("q_layout", "kv_layout")] = Layout(repeated=(dice.pick(-4, -2),))
    return call | {
        "dtype": dtype,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "index_dtype": dice.index_dtype(),
        "out_layout": dice.layout(q_axes),
        "mask_layout": dice.layout(2, any_order=True),
        "vector_layout": dice.layout(1, any_order=True),
    }


def _key_count(call: Options) -> int:
    keys = call["keys"]
    return keys if isinstance(keys, int) else sum(keys) + sum(call["margins"])


def _outputs(dice: Dice, state: bool) -> Options:
    out_dtype = dice.maybe(0.3, dice.any_float())
    if state:
        return {"out_dtype": out_dtype, "state": True, "sinks": None}
    outputs = {"out_dtype": out_dtype, "lse": dice.chance(0.6)}
    return outputs | ({"sink_size": 1} if out_dtype == "float16" else {})


def _dropout(dice: Dice) -> Options:
    if not dice.chance(0.2):
        return {}
    seed = int(dice.rng.integers(-(2**63), 2**63))
    rate, stored = dice.pick(0.1, 0.1, 0.5, 0.01), dice.maybe(0.5, dice.index_dtype())
    return {"dropout": rate, "seed": seed, "seed_dtype": stored}


def attention(dice: Dice, name: str, state: bool = False) -> AttentionCase:
    call = _call(dice, dice.dtype())
    if dice.chance(0.15):
        call |= trend(dice, _key_count(call), dice.pick(12, 100)) | {"sinks": None}
    elif not state and dice.chance(0.1):
        call["outlier"] = OUTLIER
    else:
        call |= _dropout(dice)
    call["batch_invariant"] = not call.keys() & {"blocks", "dropout"} and dice.chance(0.2)
    return AttentionCase(name, **call | _outputs(dice, state))


def attention_state(dice: Dice, name: str) -> AttentionCase:
    return attention(dice, name, state=True)


def _faint_keys(dice: Dice, head_dim: int) -> Options:
    """Beside one strong key, each other weighs next to nothing. Yet they are the whole output."""
    keys = dice.between(dice.size.tokens // 2, _LONG_CONTEXT * dice.size.tokens)
    queries = dice.length(dice.size.tokens / 10)
    kv_heads, group = dice.heads(queries * keys, keys * head_dim // 4)
    peak = Peak(dice.pick(0, keys - 1), math.log(keys) + dice.pick(1.6, 2.5, 3.5))
    hiding = ("window", "q_offset", "q_lens", "kv_lens", "mask", "sinks", "softcap", "alibi")
    return dict.fromkeys(hiding) | {
        "batch": 1,
        "queries": queries,
        "keys": keys,
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "blocks": dice.maybe(0.4, Pattern(dice.pick(64, 128), keep=patterns.everything)),
        "trend": peak,
        "score_size": peak.height + 8,
        "value_mean": 1,
    }


def fp8(dice: Dice, name: str) -> AttentionCase:
    call = _call(dice, dice.fp8(), step=16)
    call["scales"] = tuple(dice.maybe(0.85, dice.axes("bh")) for _ in "qkv")
    call["scale_layout"] = Layout(gap=dice.pick(0, 0, 3))
    if dice.chance(0.15):
        call |= trend(dice, _key_count(call), 14) | {"sinks": None}
    elif dice.chance(0.15):
        call |= _faint_keys(dice, max(call["head_dim"], call["value_dim"] or 0))
    return AttentionCase(name, **call | _outputs(dice, dice.chance(0.15)))


def attention_backward(dice: Dice, name: str) -> BackwardCase:
    call = _call(dice, dice.dtype(), backward=True) | _dropout(dice)
    q_axes, kv_axes = (4 if isinstance(call[name], int) else 3 for name in ("queries", "keys"))
    return BackwardCase(
        name,
        d_lse=dice.chance(0.2),
        grad_dtype=dice.maybe(0.2, "float32"),
        deterministic=dice.chance(0.5),
        at_stored_out=True,
        merged=dice.chance(0.15),
        d_out_layout=dice.layout(q_axes),
        grad_layout=dice.layout(min(q_axes, kv_axes)),
        **call,
    )


def merge(dice: Dice, name: str) -> MergeCase:
    parts, tokens, head_dim = dice.count(12) + 1, dice.length(), dice.head_dim()
    batch = dice.pick((), (dice.count(3),))
    heads = math.prod(dice.heads(0, parts * math.prod(batch) * tokens * head_dim))
    out_dtype = dice.any_float()
    return MergeCase(
        name,
        parts=parts,
        shape=(*batch, tokens, heads, head_dim),
        dtype=dice.any_float(),
        out_dtype=out_dtype,
        from_outputs=dice.chance(0.4),
        stacked=dice.chance(0.4),
        state=dice.chance(0.5),
        sinks=None if out_dtype == "float16" else dice.maybe(0.3, dice.any_float()),
        empty_share=dice.pick(0, 0.3, 0.8),
        empty_mark=dice.pick(-np.inf, np.inf),
        spread=dice.pick(0.5, 3),
        layout=dice.layout(3 + len(batch)),
        out_layout=dice.layout(3 + len(batch)),
    )
