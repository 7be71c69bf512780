"""The cases of block masks.

The GPU has two ways to run one. It gathers the keys of wide blocks and of very sparse patterns, and
runs a dense kernel over a bitmap for small blocks at high density. Each option here meets both.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from foveal.check import masks, patterns
from foveal.check.attention_case import AttentionCase as Attention
from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, SHORT_NAMES, UNALIGNED, Options
from foveal.check.memory import Layout
from foveal.check.patterns import FORMS, Form, Pattern, uneven
from foveal.reference.blocks import Block, block_sides

SHAPE: Options = {"queries": 200, "keys": 500}


def sizes() -> Iterator[Attention]:
    for block, head_dim in itertools.product((64, 128, 256), (64, 128)):
        shape: Options = {"queries": 3 * block - 19, "keys": 6 * block - 27, "head_dim": head_dim}
        name = f"block-{block}-head-{head_dim}"
        yield Attention(name, blocks=Pattern(block), heads=1, **shape)
        padded = Pattern(block, "counted", uneven(0.7), padded=True)
        yield Attention(f"{name}-padded", blocks=padded, heads=1, **shape)
    for d, dv in [(8, 8), (40, 40), (96, 96), (256, 256), (192, 128), (64, 128), (128, 24)]:
        pattern = Pattern(64, "lists", padded=True)
        yield Attention(f"block-head-{d}-{dv}", blocks=pattern, head_dim=d, value_dim=dv, **SHAPE)


def block_shapes() -> Iterator[Attention]:
    blocks = [(1, 1), (3, 5), (8, 8), (16, 16), (32, 32), (48, 80), (100, 17), (1, 64), (64, 1)]
    blocks += [(128, 64), (64, 128), (192, 24), (65, 63), (70, 300), (1000, 1000)]
    for (rows, keys), form in zip(blocks, itertools.cycle(FORMS)):
        pattern = Pattern((rows, keys), form, padded=keys > 1)
        yield Attention(f"block-{rows}x{keys}", blocks=pattern, **SHAPE)
    for queries, keys in [(1, 1), (1, 900), (64, 64), (65, 129), (256, 512), (700, 30), (0, 70)]:
        shape: Options = {"queries": queries, "keys": keys, "heads": 2 if queries > 1 else 8}
        yield Attention(f"block-length-{queries}x{keys}", blocks=Pattern(), **shape)
    yield Attention("block-length-no-keys", blocks=Pattern(), keys=0)
    yield Attention("block-length-no-batch", blocks=Pattern(), batch=0)


def forms() -> Iterator[Attention]:
    for form, axes in itertools.product(FORMS, ("bh", "b", "h", "")):
        pattern = Pattern(64, form, uneven(0.5, axes))
        shape: Options = {"batch": 2, "queries": 130, "keys": 400}
        yield Attention(f"block-{form}-over-{axes or 'nothing'}", blocks=pattern, **shape)
    counted = Pattern(64, "counted", padded=True)
    yield Attention("block-sorted", blocks=replace(counted, tidy=True), **SHAPE)
    yield Attention("block-int64", blocks=counted, index_dtype="int64", **SHAPE)
    kinds = {
        "odd-strides": UNALIGNED,
        "transposed": Layout(swapped=(-2, -1)),
        "flipped": Layout(flipped=(-2, -1)),
    }
    for kind, layout in kinds.items():
        yield Attention(f"block-map-{kind}", blocks=Pattern(), mask_layout=layout, **SHAPE)
        yield Attention(f"block-lists-{kind}", blocks=counted, mask_layout=layout, **SHAPE)


def densities() -> Iterator[Attention]:
    kinds = {
        "nothing": masks.nothing_visible,
        "everything": patterns.everything,
        "nearly-everything": uneven(1.2),
        "band": patterns.band,
        "dense-prefix": patterns.dense_prefix,
    }
    for (kind, keep), block in itertools.product(kinds.items(), (8, 64, 128)):
        shape: Options = {"queries": 300, "keys": 768, "heads": 1}
        yield Attention(f"block-{block}-{kind}", blocks=Pattern(block, keep=keep), **shape)
    yield Attention("block-empty-lists", blocks=Pattern(64, "lists", masks.nothing_visible, True))
    long: Options = {"queries": 130, "keys": 9000, "heads": 1}
    yield Attention("block-very-sparse", blocks=Pattern(64, "lists", uneven(0.02)), **long)
    yield Attention("block-very-sparse-4x4", blocks=Pattern(4, "lists", uneven(0.002)), **long)
    yield Attention("block-long-rows", blocks=Pattern(keep=uneven(0.8), padded=True), **long)
    yield Attention("block-4500-columns-dense", blocks=Pattern((32, 2)), **long)
    wide: Options = {"queries": 70, "keys": 16 * 4200 - 3, "heads": 1, "head_dim": 16}
    yield Attention("block-4200-columns-map", blocks=Pattern((64, 16), keep=uneven(0.01)), **wide)
    lists = Pattern((64, 16), "counted", uneven(0.01), padded=True)
    yield Attention("block-4200-columns-lists", blocks=lists, **wide)
    yield Attention("block-many-items", blocks=Pattern(), batch=3, heads=4, queries=260, keys=200)


def options() -> Iterator[Attention]:
    three: Options = {"batch": 3, "heads": 1}
    steep: Options = {"keys": 900, "heads": 1, "score_size": 200}
    kinds: dict[str, Options] = {
        "causal": {"causal": True, "queries": 330, "keys": 330},
        "causal-more-keys": {"causal": True},
        "causal-more-queries": {"causal": True, "queries": 400, "keys": 210},
        "offset": {"causal": True, "q_offset": 37},
        "window": {"window": (130, 20)},
        "softcap": {"softcap": 3.0},
        "alibi": {"alibi": "h"},
        "sinks": {"sinks": "float32"},
        "negative-scale": {"scale": -0.2, "score_size": 12},
        "zero-scale": {"scale": 0.0},
        "kv-lens": {"kv_lens": [500, 0, 201], **three},
        "lens-causal": {"kv_lens": [321, 500, 64], "q_lens": [65, 0, 200], "causal": True, **three},
        "state": {"state": True, "out_dtype": "float32"},
        "state-16-bit": {"state": True, "causal": True},
        "grouped": {"heads": 6, "kv_heads": 2, "queries": 100},
        "decode": {"heads": 8, "kv_heads": 2, "queries": 2, "keys": 2500, "causal": True},
        "rising": {"trend": lambda j: j // 100 * 25, **steep},
        "rising-state": {"trend": lambda j: j / 4.5, "state": True, **steep},
        "falling": {"trend": lambda j: j // 100 * -25, **steep},
        "very-negative": {"trend": lambda j: j * 0 - 200, **steep},
        "heads-first": dict.fromkeys(("q_layout", "kv_layout", "out_layout"), HEADS_FIRST),
        "gaps": dict.fromkeys(("q_layout", "kv_layout", "out_layout"), ALIGNED_GAPS),
        "unaligned": dict.fromkeys(("q_layout", "kv_layout", "out_layout"), UNALIGNED),
    }
    paths = {"64": Pattern(64, "counted", uneven(0.7), padded=True), "4": Pattern(4, padded=True)}
    for (path, pattern), (kind, changes) in itertools.product(paths.items(), kinds.items()):
        yield Attention(f"block-{path}-{kind}", blocks=pattern, **(SHAPE | changes))
    for block in (4, 16, 64, 128):
        shared = Pattern(block, keep=uneven(0.6, "b"))
        for group in (4, 7):
            heads: Options = {"heads": group, "kv_heads": 1, "queries": 140, "causal": group == 7}
            yield Attention(f"block-{block}-shared-by-{group}", blocks=shared, **heads)
    for block in (128, 256):
        square: Options = {"queries": 3 * block, "keys": 3 * block, "heads": 1, "causal": True}
        yield Attention(f"block-{block}-causal", blocks=Pattern(block, keep=uneven(0.9)), **square)


def bsr() -> Iterator[Attention]:
    grouped: Options = {"queries": 150, "keys": 400, "heads": 4, "kv_heads": 2}
    blocks = [*itertools.product((1, 4, 16), repeat=2), (3, 7), (64, 64), (128, 128), (100, 50)]
    for rows, keys in blocks:
        pattern = Pattern((rows, keys), "bsr", uneven(0.25 if keys < 50 else 0.6))
        yield Attention(f"bsr-{rows}x{keys}", blocks=pattern, **grouped)
    for rows, keys in [(1, 1), (2, 16), (5, 3), (16, 16), (64, 64), (128, 100)]:
        pattern = Pattern((rows, keys), "bsr", inner=True)
        yield Attention(f"bsr-inner-{rows}x{keys}", blocks=pattern, **SHAPE)
    for rows, keys in [(1, 1), (4, 4), (16, 16), (1, 16)]:
        sparse = Pattern((rows, keys), "bsr", uneven(0.01 if keys == 16 else 0.002))
        long: Options = {"queries": 70, "keys": 8000, "heads": 4, "kv_heads": 1}
        yield Attention(f"bsr-very-sparse-{rows}x{keys}", blocks=sparse, **long)
    yield Attention("bsr-very-sparse-inner", blocks=replace(sparse, inner=True), **long)

    plain, inner = Pattern(16, "bsr", uneven(0.3)), Pattern((8, 12), "bsr", inner=True)
    kinds: dict[str, Options] = {
        "int64-batch": {"index_dtype": "int64", "batch": 2},
        "causal-lens": {"causal": True, "batch": 2, "kv_lens": [470, 133], "q_lens": [200, 71]},
        "window-softcap-sinks": {"window": (90, 30), "softcap": 5.0, "sinks": "bfloat16"},
        "state": {"state": True},
        "head-256": {"head_dim": 256},
        "strided": {"mask_layout": Layout(swapped=(-2, -1), gap=3), "vector_layout": UNALIGNED},
    }
    for kind, changes in kinds.items():
        yield Attention(f"bsr-{kind}", blocks=plain, **SHAPE, **changes)
        yield Attention(f"bsr-inner-{kind}", blocks=inner, **SHAPE, **changes)
        large = replace(inner, block=(40, 64))
        yield Attention(f"bsr-large-inner-{kind}", blocks=large, **SHAPE, **changes)
    for head_dim, block in [(64, (128, 128)), (96, (32, 320)), (128, (300, 33))]:
        large = Pattern(block, "bsr", uneven(0.4), inner=True)
        sizes: Options = {"head_dim": head_dim, "queries": 330, "keys": 1500, "heads": 1}
        yield Attention(f"bsr-large-inner-head-{head_dim}", blocks=large, **sizes)
    # The bitmap is larger than the inputs, so queries go in bands. The second has very long rows.
    narrow: Options = {"head_dim": 16, "heads": 1, "queries": 1000, "keys": 700, "causal": True}
    yield Attention("bsr-inner-in-bands", blocks=replace(inner, block=(50, 9)), **narrow)
    yield Attention("bsr-large-inner-in-bands", blocks=replace(inner, block=(50, 64)), **narrow)
    wide: Options = {"head_dim": 16, "heads": 1, "queries": 3, "keys": 263000}
    rare = Pattern((2, 700), "bsr", uneven(0.1), inner=True)
    yield Attention("bsr-inner-263000-keys", blocks=rare, **wide)
    wide["queries"] = 33
    yield Attention("bsr-large-inner-263000-keys", blocks=replace(rare, block=(32, 704)), **wide)
    yield Attention("bsr-sorted", blocks=replace(plain, tidy=True), **SHAPE)
    yield Attention("bsr-no-blocks", blocks=replace(plain, keep=masks.nothing_visible, tidy=True))
    yield Attention("bsr-everything", blocks=replace(plain, keep=patterns.everything))


def gathered() -> Iterator[Attention]:
    """So sparse that even Hopper gathers them with the portable kernel."""
    shape: Options = {"queries": 90, "keys": 5000, "heads": 2, "kv_heads": 1}
    inner = Pattern(16, "bsr", uneven(0.01), inner=True)
    kinds: dict[str, Options] = {
        "16x16": {},
        "causal-lens": {"causal": True, "batch": 2, "kv_lens": [4700, 1333], "q_lens": [90, 31]},
        "window-softcap-sinks": {"window": (3000, 30), "softcap": 5.0, "sinks": "float32"},
        "state": {"state": True},
        "alibi": {"batch": 2, "alibi": "bh"},
        "head-192-128": {"head_dim": 192, "value_dim": 128},
    }
    for kind, changes in kinds.items():
        yield Attention(f"bsr-gathered-inner-{kind}", blocks=inner, **(shape | changes))
    yield Attention("bsr-gathered-inner-70x37", blocks=replace(inner, block=(70, 37)), **shape)
    lists = Pattern((32, 24), "counted", uneven(0.02), padded=True)
    yield Attention("block-gathered-head-256", blocks=lists, head_dim=256, **shape)
    wide: Options = {"queries": 40, "keys": 40_000, "heads": 1, "head_dim": 16}
    narrow = Pattern((32, 2), "bsr", uneven(0.0005), inner=True)
    yield Attention("bsr-gathered-20000-columns", blocks=narrow, **wide)


def short_rows() -> Iterator[Attention]:
    """Rows of blocks that share a tile. They do so only if every multiprocessor has work."""
    shape: Options = {"queries": 1100, "keys": 2000, "heads": 1}
    rare, some = uneven(0.03), uneven(0.1)
    blocks: dict[Block, Form] = {16: "bsr", (32, 16): "lists", (11, 64): "counted", (24, 80): "bsr"}
    for block, form in blocks.items():
        pattern = Pattern(block, form, rare, padded=form != "bsr")
        name = "x".join(map(str, block_sides(block)))
        yield Attention(f"block-short-{name}", blocks=pattern, **shape)
    steep: Options = {"score_size": 200}
    kinds: dict[str, Options] = {
        "causal": {"causal": True},
        "window": {"window": (700, 90)},
        "lens": {"batch": 2, "kv_lens": [2000, 777], "q_lens": [301, 1100], "causal": True},
        "state": {"state": True},
        "softcap-sinks": {"softcap": 3.0, "sinks": "float32"},
        "rising": {"trend": lambda j: j // 200 * 25, **steep},
        "own-heads": {"heads": 3, "kv_heads": 1, "queries": 400},
    }
    for kind, changes in kinds.items():
        pattern = Pattern((16, 48), "counted", some, tidy=True, padded=True)
        yield Attention(f"block-short-{kind}", blocks=pattern, **(shape | changes))
    yield Attention("block-short-map", blocks=Pattern((16, 256), keep=some), **shape)
    for group in (2, 3):
        heads: Options = {"heads": group, "kv_heads": 1, "queries": 500, "keys": 2000}
        yield Attention(
            f"bsr-short-shared-by-{group}", blocks=Pattern((7, 16), "bsr", rare), **heads
        )


def many_heads() -> Iterator[Attention]:
    """On the CPU, a group's heads may straddle tasks, and KV heads may share a pattern's plan."""
    for queries, heads in ((70, 7), (3, 200)):
        inner = Pattern((queries, 16), "bsr", inner=True)
        yield Attention(
            f"bsr-group-{heads}", blocks=inner, queries=queries, heads=heads, kv_heads=1
        )
    for share in (0.5, 0.025):
        shared = Pattern((2, 1), keep=uneven(share, "b"))
        shape: Options = {"batch": 3, "queries": 200, "keys": 50, "heads": 12, "kv_heads": 6}
        yield Attention(f"block-2x1-shared-{share}", blocks=shared, head_dim=8, **shape)


def large() -> Iterator[Attention]:
    """More work than an H100's 132 multiprocessors take at once."""
    shape: Options = {"queries": 1500, "keys": 1500, "heads": 1, "copies": 25, "head_dim": 128}
    yield Attention("block-large-64", blocks=Pattern(64, "counted", padded=True), **shape)
    yield Attention("block-large-256", blocks=Pattern(256), causal=True, **shape)
    yield Attention("bsr-large-4x4", blocks=Pattern(4, "bsr", uneven(0.25)), **shape)
    yield Attention("bsr-large-16x16", blocks=Pattern(16, "bsr", uneven(0.1)), **shape)
    short = Pattern((32, 48), "counted", uneven(0.2), tidy=True, padded=True)
    yield Attention("block-large-short", blocks=short, window=(900, 50), **shape)
    narrow: Options = {"batch": 36, "heads": 1, "copies": 2, "head_dim": 16, "queries": 700}
    yield Attention("block-large-in-bands", blocks=Pattern(1), keys=260, **narrow)


def all_cases() -> list[Attention]:
    cases = [case.typed(dtype) for case in sizes() for dtype in SHORT_NAMES]
    # The odd length of this cycle gives an option's two paths unlike turns.
    types = ("bfloat16", "float16")
    turns = itertools.cycle([*itertools.product((128, 64), types), (128, "bfloat16")])
    for family in (block_shapes, forms, densities, options, bsr, short_rows, gathered):
        cases += [case.taking_turn(*next(turns)) for case in family()]
    tight = (*block_shapes(), *options(), *bsr(), *many_heads())
    return [*cases, *(case.typed("float32") for case in tight), *large()]
