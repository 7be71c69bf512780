"""The cases of `attention_backward`. The sizes aim at tiles of 64 rows and of 64 or 128 keys."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from foveal.check import masks, patterns
from foveal.check.backward.attention_case import BackwardCase as Backward
from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, SHORT_NAMES, UNALIGNED, Options, ragged
from foveal.check.dropout_kinds import DROPOUT_KINDS
from foveal.check.memory import Layout
from foveal.check.patterns import FORMS, Pattern, uneven

GROUPED: Options = {"heads": 4, "kv_heads": 2, "queries": 70}
SEVERAL_TILES: Options = {"queries": 203, "keys": 277, "heads": 1}
SPARSE: Options = {"queries": 150, "keys": 330}
LAYOUTS = ("q_layout", "kv_layout", "out_layout", "d_out_layout", "grad_layout")


def head_sizes() -> Iterator[Backward]:
    equal = [(size, size) for size in (8, 32, 40, 64, 72, 80, 96, 128, 192, 256)]
    for d, dv in [
        *equal,
        (192, 128),
        (64, 128),
        (128, 64),
        (24, 256),
        (256, 16),
        (168, 104),
        (88, 24),
    ]:
        name = f"head-{d}" if d == dv else f"head-{d}-{dv}"
        yield Backward(name, head_dim=d, value_dim=dv, **SEVERAL_TILES)
    for d in (32, 64, 96, 128, 256):
        yield Backward(f"masked-head-{d}", head_dim=d, mask=masks.random("qk"), heads=1)
    for d in (64, 128):
        yield Backward(f"block-softcap-head-{d}", head_dim=d, blocks=Pattern(64), softcap=2.0)
    for d in (24, 64):
        yield Backward(f"one-tile-head-{d}", head_dim=d, batch=2, queries=49, keys=49)
    for d, dv in [(5, 3), (36, 36), (100, 64), (64, 250)]:
        yield Backward(f"padded-head-{d}-{dv}", head_dim=d, value_dim=dv)


def options_by_head_size() -> Iterator[Backward]:
    """Each head size has its own kernels and tiles, so each meets each kind of scoring."""
    kinds: dict[str, Options] = {
        "causal": {"causal": True},
        "softcap": {"softcap": 2.0, "window": (100, 20)},
        "mask": {"mask": masks.random("qk")},
        "bias": {"mask": masks.additive("float32", masks.random("hk")), "d_lse": True},
        "alibi": {"alibi": "h", "window": (150, 40)},
    }
    for (kind, options), size in itertools.product(kinds.items(), (64, 128, 256)):
        yield Backward(f"{kind}-{size}", head_dim=size, **SEVERAL_TILES, **options)
    for block, size in itertools.product((64, 128, 256), (64, 128)):
        shape: Options = {"queries": 3 * block - 19, "keys": 4 * block - 27, "heads": 1}
        pattern = Pattern(block, "counted", uneven(0.7), padded=True)
        yield Backward(f"block-{block}-head-{size}", blocks=pattern, head_dim=size, **shape)


def lengths() -> Iterator[Backward]:
    edges = [(1, 1), (1, 300), (63, 65), (64, 128), (65, 127), (129, 129), (256, 256), (321, 130)]
    for queries, keys in [*edges, (300, 1)]:
        shape: Options = {"queries": queries, "keys": keys, "heads": 1 if queries > 1 else 3}
        yield Backward(f"length-{queries}x{keys}", **shape)
        yield Backward(f"length-{queries}x{keys}-causal", causal=True, **shape)
    yield Backward("length-no-keys", keys=0, batch=2)
    yield Backward("length-no-keys-sinks", keys=0, sinks="float32", d_lse=True)
    yield Backward("length-no-queries", queries=0, sinks="float32")
    yield Backward("length-no-batch", batch=0, sinks="float32")
    yield Backward("length-many-items", batch=3, heads=3, queries=70, keys=140)
    yield Backward("length-long-causal", queries=530, keys=530, heads=1, causal=True)
    yield Backward("length-long-columns", queries=1100, keys=40, heads=1)
    yield Backward("length-long-rows", queries=20, keys=1300, heads=1)


def groups() -> Iterator[Backward]:
    for group in (2, 3, 8):
        shape: Options = {"heads": 2 * group, "kv_heads": 2, "queries": 280 // group}
        yield Backward(f"group-{group}-causal", causal=True, **shape)
    yield Backward("group-48-one-query", heads=48, kv_heads=1, queries=1, keys=70)
    yield Backward(
        "group-7-everything",
        batch=2,
        heads=7,
        kv_heads=1,
        queries=41,
        window=(90, 3),
        softcap=3.0,
        sinks="float32",
        d_lse=True,
        mask=masks.random(),
        kv_lens=[150, 77],
        q_lens=[17, 41],
    )


def positions() -> Iterator[Backward]:
    shape: Options = {"queries": 260, "keys": 400, "heads": 1}
    for left, right in [(1, 0), (63, 64), (130, -1), (-1, 70), (2**62, 5)]:
        yield Backward(f"window-{left}-{right}", window=(left, right), **shape)
    yield Backward("window-more-queries", window=(20, 20), queries=300, keys=130, heads=1)
    for offset in (0, -100, 37, -(2**40), 2**40):
        yield Backward(f"offset-{offset}-causal", causal=True, q_offset=offset, **shape)
    for offset in (0, 300):
        yield Backward(f"offset-{offset}-window", window=(77, 5), q_offset=offset, **shape)


def padded_batches() -> Iterator[Backward]:
    padded: Options = {"batch": 4, "heads": 1, "kv_lens": [150, 0, 2, 128]}
    yield Backward("lens-keys", **padded)
    yield Backward("lens-keys-causal", causal=True, index_dtype="int64", **padded)
    yield Backward("lens-queries", batch=3, q_lens=[70, 0, 65], d_lse=True, **GROUPED)
    both: Options = {"q_lens": [3, 100, 0, 64], **padded}
    yield Backward("lens-both-causal", causal=True, **both)
    yield Backward("lens-both-sinks", sinks="float32", window=(50, 0), d_lse=True, **both)
    yield Backward("lens-strided", vector_layout=Layout(shift=1, flipped=(-1,)), **both)


def packed() -> Iterator[Backward]:
    mixed: Options = {"queries": [70, 0, 1, 130, 33], "keys": [130, 50, 0, 130, 257], "heads": 1}
    yield Backward("packed", **mixed)
    yield Backward("packed-causal", causal=True, index_dtype="int64", **mixed)
    grouped: Options = {**mixed, "heads": 4, "kv_heads": 2}
    yield Backward("packed-window-sinks", window=(30, 10), sinks="float32", **grouped)
    yield Backward("packed-margins", margins=(70, 140), causal=True, d_lse=True, **mixed)
    yield Backward("packed-fp32-gradients", margins=(1, 3), grad_dtype="float32", **mixed)
    lens: Options = {"q_lens": [69, 0, 1, 5, 0], "kv_lens": [128, 9, 0, 0, 200]}
    yield Backward("packed-lens", causal=True, **lens, **mixed)
    unaligned: Options = dict.fromkeys(LAYOUTS, UNALIGNED)
    yield Backward("packed-unaligned", **unaligned, **mixed)
    yield Backward("packed-all-empty", queries=[0, 0], keys=[0, 0], margins=(5, 5))
    yield Backward("packed-no-sequences", queries=[], keys=[], margins=(0, 70))
    yield Backward("packed-queries-only", batch=3, queries=[5, 0, 70], kv_lens=[150, 9, 100])
    yield Backward("packed-keys-only", batch=3, queries=40, keys=[5, 0, 140], causal=True)
    many: Options = {"queries": ragged(35, 30, 1), "keys": ragged(35, 50, 2), "heads": 1}
    yield Backward("packed-35-sequences", causal=True, **many)


def element_masks() -> Iterator[Backward]:
    for axes in ("bhqk", "bk", "hk", "bq", ""):
        yield Backward(
            f"mask-over-{axes or 'nothing'}", batch=2, queries=70, mask=masks.random(axes)
        )
    yield Backward("mask-grouped-causal", causal=True, mask=masks.random(), **GROUPED)
    yield Backward("mask-narrow-window", window=(2, 0), mask=masks.random("qk"), queries=150)
    yield Backward("mask-padded-causal", batch=3, queries=150, mask=masks.padded_causal, heads=1)
    yield Backward("mask-nothing-visible", mask=masks.nothing_visible, d_lse=True)
    yield Backward("mask-patches", queries=230, keys=850, heads=1, mask=masks.patches)
    yield Backward("mask-few-keys", queries=70, keys=1500, heads=1, mask=masks.few_keys)
    yield Backward("mask-odd-strides", mask=masks.random(), mask_layout=UNALIGNED)
    yield Backward("mask-transposed", mask=masks.random(), mask_layout=Layout(swapped=(-2, -1)))
    for dtype, short in SHORT_NAMES.items():
        yield Backward(f"bias-{short}", mask=masks.additive(dtype, masks.random()), **GROUPED)
    for dtype in ("bfloat16", "float32"):
        lowest = masks.additive(dtype, masks.padded_causal, finite=True)
        yield Backward(f"bias-{SHORT_NAMES[dtype]}-lowest", batch=2, heads=1, mask=lowest)
    by_key = masks.additive("bfloat16", masks.left_padding)
    yield Backward("bias-over-bk-causal", batch=3, causal=True, mask=by_key, **SEVERAL_TILES)
    patches = masks.additive("float16", masks.patches)
    yield Backward("bias-patches", queries=230, keys=850, heads=1, mask=patches)
    yield Backward("mask-softcap", softcap=1.5, mask=masks.random("qk"), kv_lens=[131])
    yield Backward("bias-softcap", softcap=1.5, causal=True, mask=masks.additive("float32"))


def scores() -> Iterator[Backward]:
    # A hidden key's weight exp(0 - lse) overflows, or every real one nearly does.
    for name, level in {"very-negative": -200, "very-positive": 200}.items():
        steep: Options = {"trend": lambda j, level=level: j * 0 + level, "score_size": 200}
        yield Backward(f"scores-{name}", causal=True, **steep)
        padded = Pattern(64, keep=patterns.everything, padded=True)
        yield Backward(f"block-{name}", blocks=padded, heads=1, **SPARSE, **steep)
    yield Backward("scores-rising", trend=lambda j: j / 10, score_size=15)
    for scale in (0.0, -0.1, 1e-3):
        yield Backward(f"scale-{scale}", causal=True, scale=scale)
    yield Backward("scale-0.0-bias", scale=0.0, mask=masks.additive("float32", masks.random()))
    yield Backward("scale-negative-softcap", scale=-0.3, softcap=2.0, causal=True)
    packed: Options = {"queries": [70, 0, 100, 1], "keys": [130, 5, 60, 90], "margins": (3, 9)}
    yield Backward("alibi-causal", alibi="h", causal=True, head_dim=128)
    yield Backward("alibi-grouped", alibi="bh", batch=2, q_offset=20, **GROUPED)
    yield Backward("alibi-packed", alibi="bh", **packed)
    yield Backward("alibi-far-queries", alibi="h", q_offset=9000)
    yield Backward("alibi-softcap-bias", alibi="h", softcap=2.0, mask=masks.additive("float32"))
    for cap in (0.5, 50.0):
        yield Backward(f"softcap-{cap}", softcap=cap, causal=True)
    for dtype, short in SHORT_NAMES.items():
        yield Backward(f"sinks-{short}", sinks=dtype, causal=True, **GROUPED)


def dropout_by_head_size() -> Iterator[Backward]:
    for size in (64, 128, 256):
        shape: Options = {"dropout": 0.2, "head_dim": size, **SEVERAL_TILES}
        yield Backward(f"dropout-head-{size}", **shape)
        yield Backward(f"dropout-head-{size}-causal", causal=True, **shape)


def dropout() -> Iterator[Backward]:
    for kind, options in DROPOUT_KINDS.items():
        yield replace(Backward(f"dropout-{kind}", dropout=0.1), **options)
    yield Backward("dropout-merged", dropout=0.5, merged=True, d_lse=True, out_dtype="float32")
    lowest = masks.additive("float32", masks.padded_causal, finite=True)
    yield Backward("dropout-lowest", dropout=0.3, batch=2, heads=1, mask=lowest)


def mask_gradients() -> Iterator[Backward]:
    types = itertools.cycle(SHORT_NAMES)
    for axes in ("bhqk", "hqk", "bqk", "qk", "bk", "hk", "bhq", "h", ""):
        bias = masks.additive(dtype := next(types), masks.random(axes))
        yield Backward(
            f"d_mask-over-{axes or 'nothing'}", batch=3, mask=bias, d_mask=dtype, **GROUPED
        )
    kinds: dict[str, Options] = {
        "causal": {"causal": True, "queries": 200, "keys": 140},
        "window-lens": {"window": (40, 3), "q_lens": [100, 3, 65], "kv_lens": [0, 150, 70]},
        "softcap-alibi": {"softcap": 2.0, "alibi": "bh", "q_offset": 20},
        "dropout": {"dropout": 0.3},
        "sinks-lse": {"sinks": "float32", "d_lse": True},
        "merged": {"merged": True, "out_dtype": "float32", "idle_tails": 30},
        "windows": {"batch": 37, "queries": 49, "keys": 49, "head_dim": 32},
        "head-200-24": {"head_dim": 200, "value_dim": 24},
        "head-5-100": {"head_dim": 5, "value_dim": 100},
        "odd-strides": {"mask_layout": UNALIGNED},
        "transposed": {"mask_layout": Layout(swapped=(-2, -1))},
        "lowest": {"mask": masks.additive("float32", masks.padded_causal, finite=True)},
        "no-batch": {"batch": 0},
        "no-keys": {"keys": 0, "mask": masks.additive("float32", masks.random("hq"))},
    }
    shared = Backward("", batch=3, mask=masks.additive("float32", masks.random("hqk")))
    for kind, options in kinds.items():
        yield replace(shared, name=f"d_mask-{kind}", d_mask="float32", **options)


def results() -> Iterator[Backward]:
    """What the forward call left, and what is asked of the backward one."""
    yield Backward("lse", d_lse=True)
    yield Backward("lse-empty-rows", d_lse=True, causal=True, queries=150, keys=70)
    yield Backward("lse-sinks", d_lse=True, sinks="float32", batch=2)
    yield Backward("merged", merged=True)
    ring: Options = {"merged": True, "out_dtype": "float32", "grad_dtype": "float32"}
    yield Backward("merged-fp32-causal", causal=True, q_offset=-30, d_lse=True, **GROUPED, **ring)
    yield Backward("fp32-gradients", grad_dtype="float32", **SEVERAL_TILES)
    yield Backward("fp32-out-head-64", out_dtype="float32", heads=5)
    yield Backward("bf16-out", out_dtype="bfloat16")
    tails: Options = {"idle_tails": 64, "queries": 380, "heads": 1}
    yield Backward("idle-tails", **tails)
    yield Backward("idle-tails-window", window=(20, 0), keys=380, **tails)
    yield Backward("idle-tails-lse", d_lse=True, **tails)


def layouts() -> Iterator[Backward]:
    shape: Options = {"batch": 2, "queries": 70, "keys": 135, "heads": 2, "kv_heads": 1}
    kinds = {
        "heads-first": HEADS_FIRST,
        "tokens-first": Layout(swapped=(-4, -3)),
        "gaps": ALIGNED_GAPS,
        "unaligned": UNALIGNED,
        "eight-byte": Layout(gap=4, shift=4),
        "flipped": Layout(gap=8, flipped=(-4, -3, -2)),
    }
    for kind, layout in kinds.items():
        everywhere: Options = dict.fromkeys(LAYOUTS, layout)
        yield Backward(f"layout-{kind}", d_lse=True, **everywhere, **shape)
    for name in LAYOUTS:
        one: Options = {name: UNALIGNED}
        yield Backward(f"layout-unaligned-{name.removesuffix('_layout')}", **one, **shape)
    yield Backward("layout-unaligned-fp32", grad_dtype="float32", grad_layout=UNALIGNED, **shape)
    yield Backward("layout-repeated-kv", kv_layout=Layout(repeated=(-4,)), **shape)
    yield Backward("layout-repeated-d_out", d_out_layout=Layout(repeated=(-4, -3)), **shape)
    gaps: Options = dict.fromkeys(LAYOUTS, ALIGNED_GAPS)
    yield Backward("layout-gaps-narrow-heads", head_dim=40, value_dim=72, **gaps, **shape)


def block_patterns() -> Iterator[Backward]:
    for form, axes in zip(itertools.cycle(FORMS), ("bh", "b", "h", "", "bh", "")):
        shape: Options = {"batch": 2, "queries": 100, "keys": 260}
        pattern = Pattern(64, form, uneven(0.5, axes))
        yield Backward(f"block-{form}-over-{axes or 'nothing'}", blocks=pattern, **shape)
    one: Options = {"heads": 1, **SPARSE}
    blocks = [(1, 1), (3, 5), (16, 16), (48, 80), (64, 1), (128, 64), (64, 128), (1000, 1000)]
    for (rows, keys), form in zip(blocks, itertools.cycle(FORMS)):
        pattern = Pattern((rows, keys), form, padded=keys > 1)
        yield Backward(f"block-{rows}x{keys}", blocks=pattern, **one)
    for rows, keys in [(1, 1), (4, 4), (3, 7), (16, 16), (64, 64), (100, 50), (128, 128)]:
        yield Backward(f"bsr-{rows}x{keys}", blocks=Pattern((rows, keys), "bsr"), **one)
    for rows, keys in [(5, 3), (16, 16), (64, 64), (128, 128)]:
        inner = Pattern((rows, keys), "bsr", inner=True)
        yield Backward(f"bsr-inner-{rows}x{keys}", blocks=inner, causal=rows == 16, **one)
    kinds = {
        "nothing": masks.nothing_visible,
        "everything": patterns.everything,
        "band": patterns.band,
        "dense-prefix": patterns.dense_prefix,
    }
    for kind, keep in kinds.items():
        yield Backward(f"block-{kind}", blocks=Pattern(keep=keep), queries=256, keys=384, heads=1)
    rare = Pattern(64, "lists", uneven(0.08), padded=True)
    yield Backward("block-long-rows", blocks=rare, queries=130, keys=4500, heads=1)
    yield Backward("block-long-columns", blocks=rare, queries=2200, keys=130, heads=1)
    yield Backward("block-no-keys", blocks=Pattern(), keys=0)
    yield Backward("block-no-queries", blocks=Pattern(), queries=0)
    for d, dv in [(8, 8), (40, 40), (96, 96), (72, 128), (128, 24), (256, 256)]:
        pattern = Pattern(64, "lists", padded=True)
        yield Backward(f"block-head-{d}-{dv}", blocks=pattern, head_dim=d, value_dim=dv, **one)


def block_options() -> Iterator[Backward]:
    kinds: dict[str, Options] = {
        "causal": {"causal": True, "queries": 260, "keys": 260},
        "window-softcap": {"window": (130, 20), "softcap": 3.0},
        "sinks-lse": {"sinks": "float32", "d_lse": True},
        "alibi": {"alibi": "h"},
        "lens": {"batch": 2, "kv_lens": [201, 330], "q_lens": [150, 65], "index_dtype": "int64"},
        "grouped": GROUPED,
        "merged-fp32": {"merged": True, "out_dtype": "float32", "grad_dtype": "float32"},
        "heads-first": {"heads": 2, **dict.fromkeys(LAYOUTS, HEADS_FIRST)},
        "unaligned": dict.fromkeys((*LAYOUTS, "mask_layout"), UNALIGNED),
    }
    paths = {"64": Pattern(64, "counted", uneven(0.7), padded=True), "4": Pattern(4, padded=True)}
    for (path, pattern), (kind, changes) in itertools.product(paths.items(), kinds.items()):
        options: Options = {**SPARSE, "heads": 1, **changes}
        yield Backward(f"block-{path}-{kind}", blocks=pattern, **options)
    for block in (16, 64, 128):
        shared = Pattern(block, keep=uneven(0.7, "b"))
        yield Backward(f"block-{block}-shared", blocks=shared, heads=3, kv_heads=1, **SPARSE)
    for block in (64, 128, 256):
        pattern = Pattern(block, keep=uneven(0.9), padded=True)
        square: Options = {"queries": 512, "keys": 512, "heads": 1, "blocks": pattern}
        yield Backward(f"block-{block}-idle-tails", idle_tails=block, **square)
        if block > 64:
            yield Backward(f"block-{block}-causal", causal=True, **square)
    tails: Options = {"idle_tails": 64, "queries": 256, "heads": 1}
    yield Backward("block-64-idle-tails-lse", blocks=paths["64"], d_lse=True, **tails)


def single_tiles() -> Iterator[Backward]:
    shape: Options = {"batch": 3, "queries": 49, "keys": 60}
    lens: Options = {"q_lens": [49, 0, 30], "kv_lens": [21, 60, 0]}
    kinds: dict[str, Options] = {
        "bias": {"mask": masks.additive("bfloat16", masks.random("hqk")), **lens},
        "padding": {"mask": masks.left_padding, "causal": True, "queries": 64, "keys": 64},
        "window-softcap": {"window": (5, 2), "q_offset": 20, "softcap": 2.0, **lens},
        "alibi-dropout": {"alibi": "bh", "dropout": 0.3, "grad_dtype": "float32"},
    }
    for (kind, options), size in zip(kinds.items(), itertools.cycle((32, 56))):
        yield Backward(f"one-tile-{kind}", head_dim=size, **{**shape, **options})


def chains() -> Iterator[Backward]:
    """Hopper gives one block all the keys of a short sequence, if there are many such."""
    many: Options = {"batch": 4, "heads": 1, "queries": 130, "keys": 270}
    lens: Options = {"q_lens": [130, 0, 65, 3], "kv_lens": [270, 200, 0, 129]}
    kinds: dict[str, Options] = {
        "plain": {},
        "causal": {"causal": True, "queries": 300, "grad_dtype": "float32"},
        "window": {"window": (40, 0), "q_offset": 100},
        "grouped": {"heads": 2, "kv_heads": 1, "queries": 70, "mask": masks.random()},
        "lens": {"causal": True, **lens},
        "padding": {"mask": masks.left_padding, "causal": True},
        "merged-hidden": {"mask": masks.nothing_visible, "merged": True},
        "bias": {"mask": masks.additive("bfloat16", masks.random("hqk")), **lens},
        "one-item": {"keys": 77, "queries": 1100, "batch": 1},
    }
    sizes = itertools.cycle((32, 56, 72, 96))
    for kind, options in kinds.items():
        yield Backward(f"chain-{kind}", head_dim=next(sizes), **{**many, **options})
    lengths = [20, 200, 0, 700, 129, *ragged(11, 60, 3)]
    yield Backward("chain-packed", queries=lengths, keys=lengths, heads=1, head_dim=56, causal=True)


def long_narrow_heads() -> Iterator[Backward]:
    """A mask's bits outgrow such inputs, and a tile's steps take several lists or blocks."""
    square: Options = {"queries": 450, "keys": 520, "heads": 1, "head_dim": 8}
    yield Backward("bands-mask", mask=masks.random("qk"), window=(40, 40), **square)
    yield Backward("bands-block-3x1", blocks=Pattern((3, 1), keep=patterns.band), **square)
    inner = Pattern((50, 70), "bsr", patterns.band, inner=True)
    yield Backward("bands-inner", blocks=inner, **square)
    narrow: Options = {"kv_heads": 1, "head_dim": 8}
    yield Backward("steps-many", queries=3, keys=7300, heads=5, **narrow)
    few_keys: Options = {"queries": [2300, 70], "keys": [20, 9], "margins": (2, 3)}
    yield Backward("steps-split-packed", heads=2, **few_keys, **narrow)


def many_keys() -> Iterator[Backward]:
    """On the emulator's few multiprocessors, the portable kernels take these in a single pass."""
    plain = Backward("", queries=70, keys=530, heads=3, head_dim=96)
    kinds: dict[str, Options] = {
        "head-128": {"head_dim": 128},
        "head-40-causal": {
            "head_dim": 40,
            "value_dim": 128,
            "causal": True,
            "heads": 6,
            "kv_heads": 3,
        },
        "head-72-dropout": {"head_dim": 72, "value_dim": 24, "dropout": 0.2},
        "packed": {"queries": [37, 0, 70], "keys": [900, 200, 600], "margins": (3, 9), "heads": 2},
        "lens": {"batch": 2, "q_lens": [33, 70], "kv_lens": [530, 77], "grad_dtype": "float32"},
        "window": {"window": (300, 220), "q_offset": 400, "keys": 900, "queries": 300, "heads": 3},
        "idle-tails": {"idle_tails": 32, "sinks": "float32", "d_lse": True},
        "very-negative": {"trend": lambda j: j * 0 - 200, "score_size": 200},
    }
    for kind, options in kinds.items():
        yield replace(plain, name=f"many-keys-{kind}", **options)
    yield replace(plain, name="large-many-keys", queries=600, keys=600, causal=True, copies=30)


def large() -> Iterator[Backward]:
    """More work than an H100's 132 multiprocessors take at once."""
    square: Options = {"queries": 1100, "keys": 1100, "heads": 1}
    full: Options = {"copies": 17, "head_dim": 128, **square}
    yield Backward("large", **full)
    yield Backward("large-causal", causal=True, copies=17, **square)
    yield Backward("large-window", window=(300, 0), head_dim=256, copies=9, **square)
    sized = Pattern(64, "counted", padded=True)
    yield Backward("large-block-64", blocks=sized, idle_tails=64, **full)
    yield Backward("large-block-128", blocks=Pattern(128), causal=True, **full)
    tokens = ragged(10, 300, 4)
    grouped: Options = {"heads": 2, "kv_heads": 1, "copies": 10, "head_dim": 128, "causal": True}
    yield Backward("large-packed", queries=tokens, keys=tokens, **grouped)


def _named(case: Backward, deterministic: bool) -> Backward:
    name = case.name.replace("/", "-deterministic/") if deterministic else case.name
    return replace(case, name=f"backward-{name}", deterministic=deterministic)


def all_cases() -> list[Backward]:
    cases = []
    for case in (*head_sizes(), *options_by_head_size(), *dropout_by_head_size()):
        cases += [(case.typed(dtype), False) for dtype in SHORT_NAMES]
        cases.append((case.typed("bfloat16"), True))
    cases += [
        (case.typed(dtype), False) for case in many_keys() for dtype in ("bfloat16", "float16")
    ]
    cases += [(case.typed("bfloat16"), mode) for case in large() for mode in (False, True)]

    # The rest meet both modes, and take turns at the types and head sizes.
    families = [lengths, groups, positions, padded_batches, packed, element_masks, scores, results]
    families += [layouts, block_patterns, block_options, long_narrow_heads, dropout, mask_gradients]
    families += [single_tiles, chains]
    turns = itertools.cycle(
        [(128, "bfloat16"), (64, "float16"), (256, "bfloat16"), (128, "float16"), (64, "bfloat16")]
    )
    for case in itertools.chain.from_iterable(family() for family in families):
        for mode in (False, True):
            head_dim, dtype = next(turns)
            if case.blocks:
                head_dim = min(head_dim, 128)
            cases.append((case.taking_turn(head_dim, dtype), mode))
        cases.append((case.typed("float32"), False))
    return [_named(cast(Backward, case), mode) for case, mode in cases]
