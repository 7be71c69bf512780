"""Hopper's kernel for single tokens with lists: its clusters, its rings and what it hides."""

import itertools

import numpy as np
import pytest

from foveal.check.case import HEADS_FIRST, UNALIGNED
from foveal.check.compare import BOUNDS, compare
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.lists import drawn, fixed, ranked
from support import reports, takes

ROUTE = "paged/decode/sm90"
ONE = {"requests": decode(2300), "kv_heads": 1, "lists": ranked(16)}
EDGES = decode(0, 1, 31, 33, 128, 129, 500)

# The emulator's multiprocessors, which decide the cluster's size and the ring's depth.
SHAPES = {
    "one block, two slots": (1, ONE | {"group": 16}),
    "one slot": (1, ONE | {"kv_heads": 2, "head_dim": 64, "dtype": "float16"}),
    "two blocks": (2, ONE | {"group": 5, "head_dim": 80}),
    "four blocks, one slot": (4, ONE | {"group": 13, "dtype": "float16"}),
    "eight blocks": (132, ONE | {"group": 16, "joined": True, "cache_layout": HEADS_FIRST}),
    "more blocks than rows": (132, ONE | {"group": 3, "head_dim": 16, "sinks": "float32"}),
    "the longest list": (4, ONE | {"lists": drawn(32, negative=3, future=2)}),
    "repeats across blocks": (132, ONE | {"lists": fixed(3, 3, 17, 3, -1, 17, 0, 0, 18)}),
    "live counts": (132, {"requests": EDGES, "lists": drawn(4), "stop_at_live_count": True}),
    "a window within a step": (4, {"requests": EDGES, "lists": ranked(4), "window": 9}),
    "a window across blocks": (132, ONE | {"window": 300, "softcap": 2.0, "scale": -0.1}),
    "scores far apart": (132, ONE | {"trend": lambda j: j // 100 % 7 * 40, "score_size": 300}),
    "strided indices": (4, ONE | {"index_layout": UNALIGNED, "lists_layout": UNALIGNED}),
}
ORDERS = dict(zip(SHAPES, itertools.cycle(["late", "early", "random"])))


@pytest.mark.parametrize("name", SHAPES)
def test_clusters_and_rings(kernels, monkeypatch, name):
    multiprocessors, shape = SHAPES[name]
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", str(multiprocessors))
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", ORDERS[name])
    with takes(kernels, ROUTE):
        PagedCase(name, **shape).run(kernels.device)


def test_a_page_outside_the_cache_is_hidden(kernels):
    case = PagedCase("pages", requests=decode(700), kv_heads=1, lists=fixed(0, 1, 2, 3, 4, 5))
    arrays = case.inputs()
    expected = case.expected(arrays | {"blocks": np.array([[[1, 3, 5]]], np.int32)})
    arrays["block_table"][0, [0, 2, 4]] = -1, len(arrays["k_cache"]), 2**31 - 1
    with reports("paged_attention", "block_table"), takes(kernels, ROUTE):
        compare(case.results(kernels.device, arrays), expected, BOUNDS[case.dtype], 0)
