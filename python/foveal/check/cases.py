"""The one list of cases, for the CPU, the emulator and the GPU.

The sizes aim at the GPU kernel's edges: a warpgroup has 64 rows and a block up to 192, blocks work
in pairs, a tile has 64 to 192 keys, a group's heads share a tile, and few queries split the keys.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from foveal.check import (
    backward,
    block_cases,
    conv_cases,
    delta_cases,
    fp8_cases,
    latent,
    masks,
    medium_cases,
    paged,
    quantize_case,
    short_keys_cases,
    video_cases,
)
from foveal.check.attention_case import AttentionCase as Attention
from foveal.check.case import (
    ALIGNED_GAPS,
    HEADS_FIRST,
    SHORT_NAMES,
    UNALIGNED,
    Case,
    Options,
    ragged,
)
from foveal.check.dropout_kinds import DROPOUT_KINDS
from foveal.check.memory import HostArray, Layout
from foveal.check.merge_case import MergeCase as Merge

# Queries too few to fill even the emulator's four multiprocessors, so that the keys are split.
DECODE: Options = {"queries": 2, "keys": 2500, "heads": 4, "kv_heads": 1}
GROUPED: Options = {"heads": 4, "kv_heads": 2}


def head_sizes() -> Iterator[Attention]:
    equal = [(size, size) for size in (8, 40, 64, 72, 96, 128, 136, 192, 256)]
    for d, dv in [*equal, (192, 128), (64, 128), (128, 64), (24, 256), (256, 16), (168, 104)]:
        name = f"head-{d}" if d == dv else f"head-{d}-{dv}"
        sizes: Options = {"head_dim": d, "value_dim": dv}
        yield Attention(f"{name}-long", queries=397, keys=421, heads=1, **sizes)
        yield Attention(f"{name}-short", queries=3, keys=700, heads=8, kv_heads=2, **sizes)
    for d, dv in [(1, 3), (36, 36), (100, 64), (64, 250)]:
        yield Attention(f"padded-head-{d}-{dv}", head_dim=d, value_dim=dv, **GROUPED)


def options_by_head_size() -> Iterator[Attention]:
    """Each head size has its own kernels and tiles, so each meets each kind of scoring."""
    kinds: dict[str, Options] = {
        "causal": {"causal": True},
        "softcap": {"softcap": 4.0, "window": (150, 20)},
        "mask": {"mask": masks.random("qk")},
        "bias": {"mask": masks.additive("float32", masks.random("hk")), "state": True},
    }
    sizes = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
    for (kind, options), (d, dv) in itertools.product(kinds.items(), sizes):
        both: Options = {"head_dim": d, "value_dim": dv, **options}
        yield Attention(f"{kind}-{d}-{dv}-long", queries=290, keys=330, heads=1, **both)
        yield Attention(f"{kind}-{d}-{dv}-short", queries=5, keys=600, **GROUPED, **both)


def lengths() -> Iterator[Attention]:
    edges = [(1, 1), (63, 65), (64, 64), (65, 63), (127, 129), (128, 128), (129, 177), (192, 192)]
    edges += [(193, 191), (256, 80), (257, 257), (383, 161), (384, 384), (385, 353), (700, 1)]
    for queries, keys in edges:
        shape: Options = {"queries": queries, "keys": keys, "heads": 1 if queries > 1 else 8}
        yield Attention(f"length-{queries}x{keys}", **shape)
        yield Attention(f"length-{queries}x{keys}-causal", causal=True, **shape)
    yield Attention("length-no-keys", keys=0, batch=2)
    yield Attention("length-no-keys-sinks", keys=0, sinks="float32")
    yield Attention("length-no-queries", queries=0)
    yield Attention("length-no-batch", batch=0)
    yield Attention("length-many-items", batch=5, heads=3, queries=200, keys=100)
    yield Attention("length-many-items-causal", batch=2, queries=600, keys=600, causal=True)
    yield Attention("length-long-rows", queries=130, keys=5000, heads=1)


def groups() -> Iterator[Attention]:
    for group in (2, 3, 4, 7, 8, 48, 128):
        shape: Options = {"heads": 2 * group, "kv_heads": 2}
        yield Attention(f"group-{group}-one-query", queries=1, batch=3, **shape)
        yield Attention(f"group-{group}-causal", queries=420 // group, causal=True, **shape)
    yield Attention(
        "group-7-everything",
        batch=2,
        heads=14,
        kv_heads=2,
        queries=41,
        window=(90, 3),
        sinks="float32",
        mask=masks.random(),
        kv_lens=[270, 133],
        q_lens=[17, 41],
    )


def positions() -> Iterator[Attention]:
    shape: Options = {"queries": 330, "keys": 600, "heads": 1}
    for left, right in [(0, 0), (1, 0), (63, 64), (200, -1), (-1, 70), (1000, 1000), (2**62, 5)]:
        yield Attention(f"window-{left}-{right}", window=(left, right), **shape)
    yield Attention("window-causal", window=(130, 50), causal=True, **shape)
    yield Attention("window-grouped", window=(40, 0), queries=100, heads=6, kv_heads=2)
    yield Attention("window-more-queries", window=(20, 20), queries=500, keys=130)
    for offset in (0, -100, 37, 590, -(2**40), 2**40):
        yield Attention(f"offset-{offset}-causal", causal=True, q_offset=offset, **shape)
    for offset in (0, 131, 500, 2**40):
        yield Attention(f"offset-{offset}-window", window=(77, 5), q_offset=offset, **shape)


def padded_batches() -> Iterator[Attention]:
    padded: Options = {"batch": 5, "kv_lens": [270, 0, 1, 128, 193]}
    yield Attention("lens-keys", **padded)
    yield Attention("lens-keys-causal", causal=True, index_dtype="int64", **padded)
    yield Attention("lens-keys-offset", causal=True, q_offset=10, **padded)
    yield Attention("lens-queries", batch=4, q_lens=[150, 0, 1, 65], **GROUPED)
    both: Options = {"q_lens": [3, 150, 0, 129, 64], **padded}
    yield Attention("lens-both-causal", causal=True, **both)
    yield Attention("lens-both-sinks", sinks="float32", window=(50, 0), **both)
    yield Attention("lens-strided", vector_layout=Layout(shift=1, flipped=(-1,)), **both)


def packed() -> Iterator[Attention]:
    mixed: Options = {"queries": [70, 0, 1, 200, 64, 33], "keys": [130, 50, 0, 200, 1, 385]}
    yield Attention("packed", **mixed)
    yield Attention("packed-causal", causal=True, index_dtype="int64", **mixed)
    yield Attention("packed-window-sinks", window=(30, 10), sinks="float32", **GROUPED, **mixed)
    yield Attention("packed-margins", margins=(70, 200), causal=True, **mixed)
    yield Attention("packed-margins-state", margins=(1, 3), state=True, **GROUPED, **mixed)
    yield Attention(
        "packed-lens",
        causal=True,
        q_lens=[69, 0, 1, 5, 0, 33],
        kv_lens=[128, 9, 0, 0, 1, 200],
        **mixed,
    )
    yield Attention("packed-heads-first", q_layout=HEADS_FIRST, kv_layout=HEADS_FIRST, **mixed)
    yield Attention("packed-unaligned", q_layout=UNALIGNED, kv_layout=UNALIGNED, **mixed)
    yield Attention("packed-all-empty", queries=[0, 0], keys=[0, 0], margins=(5, 5))
    yield Attention("packed-no-sequences", queries=[], keys=[], margins=(0, 70))
    yield Attention("packed-queries-only", batch=3, queries=[5, 0, 140], kv_lens=[270, 9, 150])
    yield Attention("packed-keys-only", batch=3, queries=40, keys=[5, 0, 300], causal=True)
    for count in (33, 70):
        many: Options = {"queries": ragged(count, 40, 1), "keys": ragged(count, 90, 2)}
        yield Attention(f"packed-{count}-sequences", causal=True, kv_heads=1, **many)
    yield Attention("packed-decode", queries=[1] * 40, keys=ragged(40, 300, 3), **GROUPED)


def split_keys() -> Iterator[Attention]:
    kinds: dict[str, Options] = {
        "plain": {},
        "one-query": {"queries": 1, "heads": 8},
        "16-queries": {"queries": 16, "causal": True},
        "one-head": {"queries": 9, "heads": 1},
        "sinks": {"sinks": "float32"},
        "lens": {"batch": 2, "kv_lens": [2431, 70]},
        "lens-empty": {"batch": 2, "kv_lens": [0, 1300], "sinks": "bfloat16"},
        "query-lens": {"batch": 2, "q_lens": [0, 1], "heads": 8, "causal": True},
        "state": {"state": True, "out_dtype": "float32"},
        "state-16-bit": {"state": True, "causal": True},
        "window": {"window": (900, 0)},
        "narrow-window": {"window": (3, 0), "q_offset": 1000},
        "softcap": {"softcap": 20.0},
        "left-padding": {"batch": 2, "mask": masks.left_padding},
        "few-keys": {"mask": masks.few_keys, "keys": 7000},
        "nothing-visible": {"mask": masks.nothing_visible},
        "bias": {"mask": masks.additive("bfloat16", masks.random())},
        "packed": {"queries": [1, 3], "keys": [1900, 700], "margins": (2, 1)},
        "unaligned-out": {"out_layout": UNALIGNED},
        "rising": {"trend": lambda j: j / 50, "score_size": 50, "state": True, "heads": 16},
    }
    for kind, options in kinds.items():
        yield Attention(f"split-{kind}", **(DECODE | options))


def boolean_masks() -> Iterator[Attention]:
    for axes in ("bhqk", "qk", "bk", "hk", "bq", "bh", "k", ""):
        yield Attention(f"mask-over-{axes or 'nothing'}", batch=2, mask=masks.random(axes))
    yield Attention("mask-grouped", queries=50, heads=6, kv_heads=2, mask=masks.random())
    yield Attention("mask-causal", causal=True, mask=masks.random("qk"))
    # Some keys are hidden from every row only by the mask and the window together.
    narrow: Options = {"window": (1, 0), "mask": masks.random("qk"), "queries": 200, "keys": 200}
    yield Attention("mask-narrow-window", **narrow)
    yield Attention(
        "mask-narrow-window-lens", batch=2, q_lens=(200, 70), kv_lens=(150, 200), **narrow
    )
    yield Attention("mask-left-padding", batch=3, causal=True, mask=masks.left_padding)
    yield Attention("mask-padded-causal", batch=3, queries=270, mask=masks.padded_causal, heads=1)
    yield Attention("mask-nothing-visible", mask=masks.nothing_visible)
    yield Attention("mask-patches", queries=450, keys=1300, heads=1, mask=masks.patches)
    yield Attention("mask-many-tiles", queries=70, keys=7000, heads=4, mask=masks.few_keys)
    yield Attention("mask-aligned-rows", keys=512, mask=masks.random("hqk"))
    yield Attention("mask-odd-strides", mask=masks.random(), mask_layout=UNALIGNED)
    yield Attention("mask-transposed", mask=masks.random(), mask_layout=Layout(swapped=(-2, -1)))
    yield Attention("mask-flipped", mask=masks.random(), mask_layout=Layout(flipped=(-2, -1)))


def additive_masks() -> Iterator[Attention]:
    for dtype, short in SHORT_NAMES.items():
        holes = masks.additive(dtype, masks.random())
        yield Attention(f"bias-{short}", mask=masks.additive(dtype), keys=256)
        yield Attention(f"bias-{short}-odd-strides", mask=holes, mask_layout=UNALIGNED, **GROUPED)
        yield Attention(
            f"bias-{short}-lowest",
            batch=2,
            mask=masks.additive(dtype, masks.padded_causal, finite=True),
            # The wider types' lowest number swallows a score whole; float16's only blurs it.
            score_size=2**14 if dtype == "float16" else 0,
        )
    patches = masks.additive("float32", masks.patches)
    yield Attention("bias-patches", queries=250, keys=1300, heads=1, mask=patches)
    yield Attention("bias-padding", batch=3, mask=masks.additive("bfloat16", masks.left_padding))
    yield Attention("bias-softcap", softcap=1.5, causal=True, mask=masks.additive("float32"))
    yield Attention(
        "bias-transposed", mask=masks.additive("float16"), mask_layout=Layout(swapped=(-2, -1))
    )


def scores() -> Iterator[Attention]:
    """A kernel may let its running maximum lag, and may walk the keys in either direction."""
    shape: Options = {"queries": 140, "keys": 900, "heads": 1}
    trends: dict[str, Callable[[HostArray], HostArray]] = {
        "jumps-up": lambda j: j // 100 * 25,
        "jumps-down": lambda j: j // 100 * -25,
        "creeps-up": lambda j: j // 64 * 1.5,
        "creeps-down": lambda j: j // 64 * -1.5,
        "spike": lambda j: (j == 450) * 120,
        "very-negative": lambda j: j * 0 - 2000,
        "below-any-stand-in": lambda j: j * 0 - 100_000,
    }
    for kind, trend in trends.items():
        size = float(np.abs(trend(np.arange(shape["keys"]))).max())
        case = Attention(f"scores-{kind}", trend=trend, score_size=size, causal=True, **shape)
        yield case
        yield replace(case, name=f"{case.name}-state", state=True, out_dtype="float32")
    for scale in (0.0, -0.2, 1e-6, 4.0):
        scaled: Options = {"scale": scale, "score_size": abs(scale) * 60}
        yield Attention(f"scale-{scale}", causal=True, **scaled)
        yield Attention(f"scale-{scale}-mask-state", mask=masks.random(), state=True, **scaled)
    yield Attention("scale-0.0-bias", scale=0.0, mask=masks.additive("float32", masks.random()))
    yield Attention("scale-0.0-softcap", scale=0.0, softcap=30.0)
    yield Attention("scale-negative-softcap", scale=-0.3, softcap=2.0, causal=True)
    for cap in (0.5, 50.0):
        yield Attention(f"softcap-{cap}", softcap=cap, causal=True, state=True)
    for dtype, short in SHORT_NAMES.items():
        yield Attention(f"sinks-{short}", sinks=dtype, queries=300, causal=True, **GROUPED)


def alibi_by_head_size() -> Iterator[Attention]:
    for d in (64, 128, 256):
        sizes: Options = {"alibi": "h", "head_dim": d, "queries": 290, "keys": 700}
        yield Attention(f"alibi-head-{d}", q_offset=170, **sizes)
        yield Attention(f"alibi-head-{d}-causal", causal=True, **sizes)
        yield Attention(f"alibi-{d}-mask", mask=masks.random("qk"), **sizes)


def alibi() -> Iterator[Attention]:
    packed: Options = {"queries": [70, 0, 200, 1], "keys": [300, 5, 130, 400], "margins": (3, 9)}
    kinds: dict[str, Options] = {
        "grouped": {"batch": 2, "alibi": "bh", **GROUPED},
        "packed": {"alibi": "bh", **packed},
        "lens": {"batch": 2, "alibi": "bh", "q_lens": [150, 31], "kv_lens": [99, 270]},
        "split-keys": {"queries": 3, "keys": 3000, "q_offset": 1400, **GROUPED},
        "more-queries": {"queries": 500, "keys": 140},
        "far-queries": {"q_offset": 9000},
        "window": {"window": (200, 150), "keys": 700, "queries": 400},
        "softcap-sinks": {"softcap": 3.0, "sinks": "float32", "head_dim": 128},
        "bias": {"mask": masks.additive("float32", masks.random("hk"))},
        "state": {"state": True, "causal": True},
        "negative-scale": {"scale": -0.2, "score_size": 12, "causal": True},
        "rising": {"trend": lambda j: (700 - j) // 100 * 30, "score_size": 220, "keys": 700},
        "strided": {"batch": 2, "alibi": "bh", "mask_layout": Layout(swapped=(-2, -1))},
    }
    for kind, options in kinds.items():
        yield replace(Attention(f"alibi-{kind}", alibi="h"), **options)


def dropout_by_head_size() -> Iterator[Attention]:
    for d, dv in [(64, 64), (128, 128), (192, 128), (256, 256)]:
        sizes: Options = {"dropout": 0.2, "head_dim": d, "value_dim": dv, "queries": 200}
        yield Attention(f"dropout-head-{d}", **sizes)
        yield Attention(f"dropout-head-{d}-causal", causal=True, **sizes)


def dropout() -> Iterator[Attention]:
    for kind, options in DROPOUT_KINDS.items():
        yield replace(Attention(f"dropout-{kind}", dropout=0.1), **options)
    yield Attention("dropout-state", dropout=0.5, state=True, causal=True)


def layouts() -> Iterator[Attention]:
    shape: Options = {"batch": 2, "queries": 70, "keys": 140, **GROUPED}
    kinds = {
        "heads-first": HEADS_FIRST,
        "tokens-first": Layout(swapped=(-4, -3)),
        "gaps": ALIGNED_GAPS,
        "odd-gaps": Layout(gap=1),
        "odd-start": Layout(shift=1),
        "eight-byte": Layout(gap=4, shift=4),
        "flipped-tokens": Layout(flipped=(-3,)),
        "flipped-all": Layout(gap=8, flipped=(-4, -3, -2)),
    }
    for kind, layout in kinds.items():
        yield Attention(f"layout-{kind}-inputs", q_layout=layout, kv_layout=layout, **shape)
        yield Attention(f"layout-{kind}-outputs", out_layout=layout, **shape)
    for kind, axis in {"batch": -4, "tokens": -3, "heads": -2}.items():
        repeated = Layout(repeated=(axis,))
        yield Attention(f"layout-repeated-{kind}-q", q_layout=repeated, **shape)
        yield Attention(f"layout-repeated-{kind}-kv", kv_layout=repeated, **shape)
    gaps: Options = dict.fromkeys(("q_layout", "kv_layout", "out_layout"), ALIGNED_GAPS)
    yield Attention("layout-gaps-narrow-heads", head_dim=40, value_dim=72, **gaps, **shape)
    yield Attention("layout-unaligned-lens", kv_layout=UNALIGNED, kv_lens=[3, 129], **shape)


def outputs() -> Iterator[Attention]:
    for dtype, short in SHORT_NAMES.items():
        both: Options = {"out_dtype": dtype, "queries": 300, "causal": True}
        yield Attention(f"out-{short}", **both)
        yield Attention(f"out-{short}-state", state=True, **both)
        yield Attention(f"out-{short}-unaligned", out_layout=UNALIGNED, value_dim=24, **both)


def on_the_cpu() -> Iterator[Attention]:
    """Its vectors have up to 16 lanes, and it has one kernel for few rows and one for many."""
    for size, queries in itertools.product(range(8, 257, 8), (3, 17)):
        sizes: Options = {"head_dim": size, "value_dim": 264 - size, "keys": 19, "heads": 1}
        yield Attention(f"head-{size}-rows-{queries}", queries=queries, **sizes)
    for rows in range(1, 101):
        yield Attention(f"rows-{rows}", queries=rows, keys=101 - rows, heads=1, head_dim=16)
    yield Attention("softcap-huge", softcap=1e6)
    yield Attention("mask-no-keys", keys=0, mask=masks.random())
    yield Attention("length-20000-keys", queries=50, keys=20_000, heads=1, head_dim=8)


def large() -> Iterator[Attention]:
    """More work than an H100's 132 multiprocessors take at once."""
    square: Options = {"queries": 900, "keys": 900, "heads": 3, "copies": 13}
    yield Attention("large", **square)
    yield Attention("large-causal", causal=True, head_dim=128, dtype="float16", **square)
    yield Attention("large-window", window=(300, 0), head_dim=256, **square)
    yield Attention("large-mask", mask=masks.patches, head_dim=192, value_dim=128, **square)
    long: Options = {"queries": 2100, "keys": 2100, "heads": 1, "copies": 19, "head_dim": 128}
    yield Attention("large-long", **long)
    yield Attention("large-long-causal", causal=True, **long)
    grouped: Options = {"heads": 8, "kv_heads": 2, "copies": 4, "head_dim": 128, "causal": True}
    packed_lengths = ragged(12, 300, 4)
    yield Attention("large-packed", queries=packed_lengths, keys=packed_lengths, **grouped)
    yield Attention(
        "large-decode",
        batch=3,
        queries=1,
        keys=6000,
        kv_lens=[6000, 131, 4097],
        sinks="float32",
        **grouped,
    )


def merges() -> Iterator[Merge]:
    for parts in (1, 2, 9, 40):
        yield Merge(f"merge-{parts}-parts", parts=parts)
        yield Merge(f"merge-{parts}-stacked", parts=parts, stacked=True, state=False)
    for dtype, short in SHORT_NAMES.items():
        yield Merge(f"merge-from-{short}", dtype=dtype, from_outputs=True)
        yield Merge(f"merge-to-{short}", out_dtype=dtype, state=False, sinks=dtype)
    for width in (8, 136, 256):
        yield Merge(f"merge-width-{width}", shape=(50, 3, width))
    yield Merge("merge-sinks-state", sinks="float32")
    yield Merge("merge-all-empty", empty_share=1)
    yield Merge("merge-infinite-lse", from_outputs=True, empty_mark=np.inf, state=False)
    yield Merge("merge-far-apart", spread=1000)
    yield Merge("merge-heads-first", layout=HEADS_FIRST, out_layout=ALIGNED_GAPS, stacked=True)
    yield Merge("merge-unaligned", dtype="bfloat16", layout=UNALIGNED, out_layout=UNALIGNED)


def invariant() -> Iterator[Attention]:
    """Their tiles start at multiples of their size, and so pass a sequence's ends."""
    options: dict[str, Options] = {
        "plain": {},
        "causal": {"causal": True, "queries": 290, "keys": 330},
        "window": {"window": (70, 9), "sinks": "float32"},
        "window-at-the-end": {"window": (5, 0), "queries": 3, "keys": 300},
        "early-queries": {"causal": True, "q_offset": 20},
        "queries-past-the-keys": {"window": (30, 0), "q_offset": 250, "queries": 300},
        "more-queries-than-keys": {"causal": True, "queries": 400, "keys": 100},
        "no-keys": {"keys": 0},
        "lengths": {"batch": 3, "q_lens": [150, 0, 20], "kv_lens": [129, 270, 5], "causal": True},
        "packed": {"queries": [1, 140, 0, 7], "keys": [300, 140, 9, 0], "margins": (3, 5)},
        "softcap": {"softcap": 4.0, "causal": True},
        "alibi": {"alibi": "h"},
        "mask": {"mask": masks.random("qk")},
        "state": {"state": True, "causal": True},
    }
    for name, option in options.items():
        yield Attention(f"invariant-{name}", batch_invariant=True, **GROUPED, **option)


def all_cases() -> list[Case]:
    cases: list[Case] = []
    sized = [head_sizes, options_by_head_size, alibi_by_head_size, dropout_by_head_size]
    for case in itertools.chain.from_iterable(family() for family in sized):
        cases += [case.typed(dtype) for dtype in SHORT_NAMES]

    # The rest take turns at the types and, unless they name one, at the head sizes.
    families = [lengths, groups, positions, padded_batches, packed, split_keys]
    families += [boolean_masks, additive_masks, scores, layouts, outputs, alibi, dropout]
    families += [invariant]
    turns = itertools.cycle(itertools.product((64, 128, 256, 128, 64), ("bfloat16", "float16")))
    for case in itertools.chain.from_iterable(family() for family in families):
        cases += [case.taking_turn(*next(turns)), case.typed("float32")]

    # The shape and types of the un-normalised attention in the dsv4 package.
    cases.append(Attention("dsv4", queries=128, keys=128, heads=1, state=True))
    cases += [case.typed("float32") for case in on_the_cpu()]
    cases += [*large(), *merges(), *block_cases.all_cases(), *video_cases.all_cases()]

    # FP8 differs in its loads and products, and meets the options that are nearest to those.
    near = [groups, padded_batches, packed, block_cases.bsr, block_cases.options, layouts]
    far = [lengths, positions, split_keys, boolean_masks, additive_masks, scores]
    far += [block_cases.block_shapes, block_cases.densities]
    borrowed = [case for family in near for case in family()]
    borrowed += [case for family in far for case in family()][::3]
    cases += fp8_cases.all_cases(borrowed, [*large(), *block_cases.large()])
    cases += [*short_keys_cases.all_cases(), *medium_cases.all_cases(), *conv_cases.all_cases()]
    cases += [*quantize_case.all_cases(), *paged.all_cases(), *delta_cases.all_cases()]
    return [*cases, *latent.all_cases(), *backward.all_cases()]
