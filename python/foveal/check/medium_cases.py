"""Hopper's kernel for medium lengths, and a few queries on the decode kernel.

In the first, a tile has 64 rows by 64 keys, an item has up to four tiles of rows, and the rings
hold up to 11 of those and 9 of keys. The blocks of a cluster split the keys of a few items.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from foveal.check import masks
from foveal.check.attention_case import AttentionCase as Attention
from foveal.check.case import HEADS_FIRST, UNALIGNED, Options, ragged
from foveal.check.memory import Layout

TYPES = ("bfloat16", "float16")
PATCHES: Options = {"queries": 197, "keys": 197, "heads": 3, "batch": 2}
CHUNK: Options = {"queries": 20, "keys": 1400, "heads": 3, "kv_heads": 1, "causal": True}


def instances(dtype: str) -> Iterator[Attention]:
    bias = masks.additive(dtype, masks.random("hqk"))
    shape: Options = {"queries": 150, "keys": 150, "causal": True}
    for size in (24, 48, 56, 72, 96, 104, 160, 200):
        yield Attention(f"head-{size}", head_dim=size, **shape)
        yield Attention(f"head-{size}-cluster", head_dim=size, **CHUNK)
    for size in (32, 40, 128):
        yield Attention(f"head-{size}-bias", head_dim=size, mask=bias, **shape)
    yield Attention("head-64-bias-dropout", mask=bias, dropout=0.3, **shape)
    yield Attention("head-256-dropout", head_dim=256, dropout=0.3, **shape)


def schedules(dtype: str) -> Iterator[Attention]:
    """Enough items for the rings to turn, and for their rows to move among the warpgroups."""
    for tokens, size in itertools.product((65, 197, 257), (64, 256)):
        many: Options = {"queries": tokens, "keys": tokens, "batch": 5, "heads": 3}
        yield Attention(f"turns-{tokens}-head-{size}", head_dim=size, causal=tokens > 65, **many)
    yield Attention("window", window=(70, 9), queries=700, keys=700)
    yield Attention("lens", q_lens=[130, 0], kv_lens=[64, 197], causal=True, **PATCHES)
    lengths = ragged(40, 150, 5)
    yield Attention("runs-of-heads", queries=lengths, keys=lengths, heads=6, margins=(2, 70))
    yield Attention("padding", mask=masks.left_padding, queries=130, keys=600, batch=3)
    yield Attention("mask-last-span", mask=masks.random("k"), window=(7, -1), queries=512, keys=512)
    yield Attention("patches", mask=masks.patches, queries=300, keys=900, heads=1)
    for name, keep in {"padding": masks.left_padding, "triangle": masks.padded_causal}.items():
        yield Attention(f"bias-{name}", mask=masks.additive(dtype, keep), **PATCHES)
    lowest = masks.additive(dtype, masks.padded_causal, finite=True)
    blur = 2**14 if dtype == "float16" else 0
    yield Attention("bias-lowest", mask=lowest, score_size=blur, **PATCHES)
    flipped = Layout(flipped=(-2,))
    yield Attention("bias-flipped", mask=masks.additive(dtype), mask_layout=flipped, keys=256)
    yield Attention("bias-softcap", mask=masks.additive(dtype), softcap=2.0, **PATCHES)
    for step in (9, 16, 30):  # under and over each type's largest rise
        stairs: Options = {"trend": lambda j, step=step: (196 - j) // 64 * step, "score_size": 100}
        yield Attention(f"rising-{step}", **stairs, **PATCHES)


def clusters() -> Iterator[Attention]:
    kinds: dict[str, Options] = {
        "sinks": {"sinks": "float32"},
        "state": {"state": True, "out_dtype": "float32"},
        "lens": {"kv_lens": [70]},
        "mask": {"mask": masks.few_keys},
        "dropout": {"dropout": 0.2},
        "window": {"window": (900, 0), "queries": 40},
        "rising": {"trend": lambda j: j / 20, "score_size": 70},
    }
    for kind, options in kinds.items():
        yield Attention(f"cluster-{kind}", **(CHUNK | options))


def few_queries() -> Iterator[Attention]:
    step: Options = {"batch": 3, "queries": 3, "keys": 700, "heads": 4, "kv_heads": 2}
    kinds: dict[str, Options] = {
        "open": {},
        "causal": {"causal": True, "softcap": 3.0},
        "both-sides": {"window": (200, 1)},
        "lens": {"kv_lens": [2, 0, 513], "causal": True, "sinks": "float32"},
        "lens-open": {"kv_lens": [2, 700, 129], "alibi": "bh"},
        "heads-first": dict.fromkeys(("q_layout", "kv_layout", "out_layout"), HEADS_FIRST),
        "unaligned": {"q_layout": UNALIGNED, "kv_layout": UNALIGNED, "head_dim": 72},
    }
    for kind, options in kinds.items():
        yield Attention(f"step-{kind}", **(step | options))


def all_cases() -> list[Attention]:
    cases = [
        case.typed(dtype) for dtype in TYPES for case in (*instances(dtype), *schedules(dtype))
    ]
    cases += [case.typed(dtype) for case, dtype in zip(clusters(), itertools.cycle(TYPES))]
    steps = [case.typed(dtype) for case, dtype in zip(few_queries(), itertools.cycle(TYPES))]
    return [replace(case, name=f"medium-{case.name}") for case in cases] + steps
