"""Many short sequences, which have a GPU kernel of their own.

It takes calls with at least 256 tasks, a task being 16 rows of one head. Its keys come in pieces of
32, and a block holds those of one or more heads, or a segment of one head's.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from foveal.check import masks
from foveal.check.attention_case import AttentionCase as Attention
from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, SHORT_NAMES, UNALIGNED, Options, ragged
from foveal.check.memory import Layout

WINDOWS: Options = {"batch": 22, "heads": 3, "queries": 49, "keys": 49}
FRAMES: Options = {"batch": 52, "heads": 5, "queries": 13, "keys": 13}


def head_sizes() -> Iterator[Attention]:
    for d, dv in [(8, 8), (32, 24), (40, 40), (64, 64), (72, 72), (40, 96), (128, 104)]:
        sizes: Options = {"head_dim": d, "value_dim": dv}
        yield Attention(f"head-{d}-{dv}", **sizes, **FRAMES)
        if d <= 64 and dv <= 64:
            bias = masks.additive("bfloat16", masks.random("hqk"))
            yield Attention(f"head-{d}-{dv}-bias", mask=bias, **sizes, **FRAMES)


def shapes() -> Iterator[Attention]:
    yield Attention("patches", batch=10, heads=2, queries=197, keys=64)
    yield Attention("cross", batch=1, heads=4, queries=1100, keys=77, head_dim=40)
    yield Attention("grouped", batch=8, heads=12, kv_heads=3, queries=40, keys=60, causal=True)
    yield Attention("one-token", batch=40, heads=7, queries=1, keys=1)
    yield Attention("more-queries", batch=11, heads=4, queries=90, keys=33, causal=True)
    for left, right in [(0, 0), (5, 3), (40, -1)]:
        narrow: Options = {"batch": 16, "heads": 2, "queries": 120, "keys": 128, "head_dim": 32}
        yield Attention(f"window-{left}-{right}", window=(left, right), **narrow)
    for offset in (-20, 7, 2**40):
        yield Attention(f"offset-{offset}", window=(20, 2), q_offset=offset, **WINDOWS)
    lens: Options = {"q_lens": ragged(22, 49, 1), "kv_lens": ragged(22, 49, 2)}
    yield Attention("lens", causal=True, sinks="float32", **lens, **WINDOWS)
    yield Attention("lens-mask", mask=masks.random(), **lens, **WINDOWS)


def packed() -> Iterator[Attention]:
    lengths = ragged(50, 100, 3)
    same: Options = {"queries": lengths, "keys": lengths, "heads": 6}
    yield Attention("packed", **same)
    yield Attention("packed-margins", margins=(3, 300), causal=True, kv_heads=2, **same)
    some_long = [*ragged(30, 20, 4), 128, 700, 0, 129, *ragged(30, 20, 5)]
    yield Attention("packed-some-long", queries=some_long, keys=some_long, heads=3, causal=True)
    long_keys = [*ragged(60, 20, 6), 900]
    yield Attention("packed-long-keys", queries=[*ragged(60, 20, 7), 70], keys=long_keys, heads=5)
    yield Attention("packed-queries-only", batch=50, queries=lengths, keys=60, heads=3)
    yield Attention("packed-keys-only", batch=50, queries=20, keys=lengths, heads=3)


def biases() -> Iterator[Attention]:
    for axes in ("bhqk", "qk", "bk", "bq", ""):
        yield Attention(f"mask-over-{axes or 'nothing'}", mask=masks.random(axes), **WINDOWS)
    yield Attention("mask-nothing-visible", mask=masks.nothing_visible, **WINDOWS)
    yield Attention("mask-window", mask=masks.random("qk"), window=(1, 0), **WINDOWS)
    yield Attention(
        "mask-flipped", mask=masks.random(), mask_layout=Layout(flipped=(-1,)), **FRAMES
    )
    aligned: Options = {"batch": 8, "heads": 4, "queries": 120, "keys": 104}
    for dtype, short in SHORT_NAMES.items():
        yield Attention(f"bias-{short}", mask=masks.additive(dtype), **aligned)
        padding = masks.additive(dtype, masks.left_padding)
        yield Attention(f"bias-{short}-padding", mask=padding, causal=True, **aligned)
    lowest = masks.additive("float32", masks.padded_causal, finite=True)
    yield Attention("bias-lowest", mask=lowest, **WINDOWS)
    segments: Options = {"batch": 4, "heads": 4, "queries": 250, "keys": 500}
    yield Attention("bias-segments", mask=masks.additive("bfloat16"), softcap=3.0, **segments)


def options() -> Iterator[Attention]:
    yield Attention("state", state=True, out_dtype="float32", causal=True, **WINDOWS)
    yield Attention("softcap-sinks", softcap=2.0, sinks="bfloat16", lse=False, **WINDOWS)
    yield Attention("scale-negative", scale=-0.2, score_size=12, causal=True, **WINDOWS)
    yield Attention("spike", trend=lambda j: (j == 40) * 120, score_size=120, **WINDOWS)
    layouts = {"heads-first": HEADS_FIRST, "gaps": ALIGNED_GAPS}
    for name, layout in layouts.items():
        yield Attention(name, q_layout=layout, kv_layout=layout, out_layout=layout, **FRAMES)
    yield Attention("unaligned", q_layout=UNALIGNED, kv_layout=UNALIGNED, **FRAMES)


def all_cases() -> list[Attention]:
    types = ("bfloat16", "float16")
    cases = [(case, dtype) for case in head_sizes() for dtype in types]
    cases += zip([*shapes(), *packed(), *biases(), *options()], itertools.cycle(types))
    return [replace(case, name=f"short-{case.name}").typed(dtype) for case, dtype in cases]
