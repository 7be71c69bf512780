"""The cases of Video Sparse Attention."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from foveal.check import masks, patterns
from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, SHORT_NAMES, UNALIGNED, Options
from foveal.check.memory import Layout
from foveal.check.video_case import VideoCase as Video

TILES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}


def padded(q_tiles: int, kv_tiles: int, volume: int = 64) -> Options:
    rng = np.random.default_rng(0)
    return {
        "tile": TILES[volume],
        "q_sizes": patterns.block_sizes(rng, q_tiles, volume).tolist(),
        "kv_sizes": patterns.block_sizes(rng, kv_tiles, volume).tolist(),
    }


def volumes_and_head_sizes() -> Iterator[Video]:
    for (volume, tile), head_dim in itertools.product(TILES.items(), (64, 128)):
        name = f"{volume}-head-{head_dim}"
        size: Options = {"head_dim": head_dim, "heads": 1}
        raster: Options = {"tile": tile, "grid": (5, tile[1] + 2, tile[2] + 3), **size}
        yield Video(f"raster-{name}", **raster)
        yield Video(f"tiled-{name}", **(padded(4, 7, volume) | size))
    for head_dim in (8, 40, 96, 256):
        yield Video(f"head-{head_dim}", head_dim=head_dim)


def grids() -> Iterator[Video]:
    for grid in [(1, 1, 1), (4, 4, 4), (1, 9, 13), (9, 1, 1), (4, 8, 12), (7, 5, 9), (3, 3, 17)]:
        yield Video("grid-{}x{}x{}".format(*grid), grid=grid, topk=2)
    for tile in [(1, 8, 8), (16, 2, 2), (1, 1, 64), (8, 16, 1), (2, 4, 32)]:
        yield Video("tile-{}x{}x{}".format(*tile), tile=tile, grid=(3, 9, 11), heads=1)
    yield Video("batch", batch=3)
    yield Video("no-batch", batch=0)
    yield Video("grouped", batch=2, heads=6, kv_heads=2, grid=(3, 6, 7), topk=2)


def padded_tiles() -> Iterator[Video]:
    yield Video("tiled-full", q_sizes=[64] * 3, kv_sizes=[64] * 5)
    yield Video("tiled-more-queries", index_dtype="int64", **padded(11, 4))
    yield Video("tiled-batch-grouped", batch=2, heads=4, kv_heads=2, **padded(2, 6))
    for volume in TILES:
        yield Video(f"tiled-{volume}-padded-rows", nan_queries=False, **padded(4, 5, volume))
    yield Video("tiled-empty-tiles-chosen", q_sizes=[64, 5], kv_sizes=[0, 9, 0, 0, 64], topk=4)
    yield Video("tiled-all-keys-padding", q_sizes=[64, 5], kv_sizes=[0, 0, 0], topk=2)


def selections() -> Iterator[Video]:
    for topk in (0, 1, 7, 8, 100):
        yield Video(f"top-{topk}", topk=topk)
    # Among this many scores, rounding makes ties and changes the order.
    gaussian: Options = {"contrast": 0, "heads": 1}
    yield Video("select-among-300", topk=40, head_dim=40, **gaussian, **padded(10, 300))
    yield Video("select-70-rows", topk=2, head_dim=16, grid=(5, 18, 27), **gaussian)
    yield Video("select-among-4200", topk=9, head_dim=8, **gaussian, **padded(2, 4200))
    yield Video("select-peaked", contrast=2.0)
    for topk in (1, 13, 34):
        tied: Options = {"q_sizes": [64] * 3, "kv_sizes": [64] * 40, "heads": 1}
        yield Video(f"ties-top-{topk}", ties=True, topk=topk, **tied)
    yield Video("ties-raster", ties=True, grid=(6, 8, 10), topk=5, heads=1)
    yield Video("ties-256", ties=True, tile=TILES[256], q_sizes=[256, 64], kv_sizes=[256] * 6)


def given_blocks() -> Iterator[Video]:
    for axes in ("bh", "b", "h", ""):
        yield Video(f"given-over-{axes or 'nothing'}", batch=2, blocks=patterns.uneven(0.4, axes))
    some = patterns.uneven(0.5)
    yield Video("given-nothing", blocks=masks.nothing_visible)
    yield Video("given-band-128", blocks=patterns.band, tile=TILES[128], grid=(5, 7, 17), heads=1)
    yield Video("given-tiled-256", blocks=some, index_dtype="int64", **padded(3, 6, 256))
    yield Video("given-strided", blocks=some, index_layout=UNALIGNED, **padded(3, 6))
    shared = patterns.uneven(0.5, "")
    yield Video("given-shared-grouped", blocks=shared, heads=4, kv_heads=2, grid=(3, 6, 7))


def gates_and_layouts() -> Iterator[Video]:
    small: Options = {"batch": 2, "grid": (3, 5, 6), "topk": 2}
    yield Video("gate-absent", gate=None, **small)
    for axes in ("lhd", "bld", "hd", "d", "bd", "blh", "h", "b", ""):
        yield Video(f"gate-over-{axes or 'nothing'}", gate=axes, **small)
    kinds = {"heads-first": HEADS_FIRST, "gaps": ALIGNED_GAPS, "unaligned": UNALIGNED}
    for kind, layout in (kinds | {"flipped": Layout(flipped=(-3,))}).items():
        yield Video(f"layout-{kind}-inputs", layout=layout, **small)
        yield Video(f"layout-{kind}-gate-out", gate_layout=layout, out_layout=layout, **small)
    everywhere: Options = dict.fromkeys(("layout", "gate_layout", "out_layout"), HEADS_FIRST)
    yield Video("layout-heads-first-tiled", batch=2, **everywhere, **padded(2, 5))


def clipped_tiles() -> Iterator[Video]:
    """Short tiles of one shape share a warpgroup, if every multiprocessor has work."""
    for topk in (5, 20, 48):
        yield Video(f"clipped-top-{topk}", grid=(9, 14, 15), topk=topk)
    yield Video("clipped-thin", grid=(1, 22, 30), topk=12, batch=2, heads=2, kv_heads=1)
    yield Video("clipped-given", grid=(5, 14, 18), blocks=patterns.uneven(0.5), heads=3)
    yield Video("clipped-128", tile=TILES[128], grid=(5, 11, 26), topk=14)
    yield Video("clipped-256", tile=TILES[256], grid=(5, 11, 27), topk=12)


def large() -> Iterator[Video]:
    """More work than an H100's 132 multiprocessors take at once."""
    shape: Options = {"gpu_only": True, "grid": (9, 18, 22), "head_dim": 128}
    yield Video("large", heads=5, topk=7, **shape)
    yield Video("large-clipped", gpu_only=True, grid=(5, 6, 13), heads=50, topk=12, head_dim=128)
    yield Video("large-256", heads=4, topk=2, tile=TILES[256], dtype="float16", **shape)


def _typed(case: Video, dtype: str, head_dim: int) -> Video:
    name = f"vsa-{case.name}/{SHORT_NAMES[dtype]}"
    return replace(case, name=name, dtype=dtype, head_dim=head_dim)


def all_cases() -> list[Video]:
    cases = [
        _typed(c, dtype, c.head_dim) for c in volumes_and_head_sizes() for dtype in SHORT_NAMES
    ]
    families = [grids, padded_tiles, selections, given_blocks, gates_and_layouts, clipped_tiles]
    turns = itertools.cycle(itertools.product((128, 64), ("bfloat16", "float16", "bfloat16")))
    for case in itertools.chain.from_iterable(family() for family in families):
        head_dim, dtype = next(turns)
        if case.head_dim != Video.head_dim:
            head_dim, dtype = case.head_dim, case.dtype
        cases.append(_typed(case, "float16" if case.has_negative_strides else dtype, head_dim))
    # So many scores spill from shared memory.
    for dtype, size in itertools.product(("bfloat16", "float16"), (8, 72)):
        many = Video(f"among-4200-head-{size}", topk=9, contrast=0, heads=1, **padded(1, 4200))
        cases.append(_typed(many, dtype, size))
    cases += [_typed(case, "float32", 24) for case in (*padded_tiles(), *given_blocks())]
    return cases + [_typed(case, case.dtype, case.head_dim) for case in large()]
