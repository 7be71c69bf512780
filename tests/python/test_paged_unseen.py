"""On every route through a paged cache, what a request does not see cannot change its results."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal import reference
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.caches import CACHES, PER_SLOT
from foveal.check.paged.lists import drawn, mostly_empty, ranked
from foveal.check.paged.select_case import SelectCase
from support import assert_close, assert_same, has_hopper_kernels, takes


def abandoning(inner):
    """From some token of each block on, the tokens do not list their own block."""

    def make(rng, counts, kv_heads):
        lists = inner(rng, counts, kv_heads)
        for tokens in np.split(np.arange(len(counts)), np.flatnonzero(np.diff(counts)) + 1):
            for head in range(kv_heads):
                rest = tokens[rng.integers(len(tokens)) :]
                own = lists[rest, head] == counts[rest, None] - 1
                lists[rest, head] = np.where(own, -1, lists[rest, head])
        return lists

    return make


def filled(values, seen, filler):
    """An axis of length 1 is shared, so it counts as seen if any of its sharers is."""
    seen = seen.reshape(seen.shape + (1,) * (values.ndim - seen.ndim))
    if values.ndim == 0:
        seen = seen.any()
    else:
        seen = seen.any(tuple(i for i, n in enumerate(values.shape) if n == 1), keepdims=True)
    return np.where(seen, values.astype(np.float32), filler).astype(values.dtype)


def seen_by(case, arrays, chosen):
    """The rows of some requests, and the cache's slots and heads that those see."""
    rows = np.zeros(case.tokens, bool)
    slots = np.zeros((*case.slots_shape, case.kv_heads), bool)
    for request in np.array(list(case.each_request(arrays)))[chosen]:
        rows[request.rows] = True
        visible = request.visible(case.window)[None]
        if case.lists:
            visible = visible & request.listed(arrays["blocks"][request.rows])
        slots[request.slots] |= visible.any(axis=1).T
    return rows, slots


def assert_unseen_does_not_count(back_end, case, chosen):
    arrays = case.inputs()
    rows, slots = seen_by(case, arrays, chosen)

    def among(filler):
        stored = {n: filled(x, slots, filler) for n, x in arrays.items() if n.startswith(CACHES)}
        return arrays | stored | {"q": filled(arrays["q"], rows, filler)}

    among_nan = case.results(back_end.device, among(np.nan))
    with mock.patch.dict(os.environ, FOVEAL_EMULATOR_ORDER="random"):  # and so of the atomics
        among_large = case.results(back_end.device, among(400))
    for name, values in among_nan.items():
        assert_same(values[rows], among_large[name][rows])
    out, expected = among_nan["out"][rows], case.expected(among(0)).out[rows]
    assert not reference.to_numpy(out)[~expected.any(axis=-1)].any()
    if expected.any():
        assert_close(out, expected, case.dtype)


# The requests share two pages, in which the shorter one ends.
PREFILL = {"requests": [(150, 200), (70, 430)], "shared_pages": 2, "margins": (1, 1)}
DRAFTS = {"requests": decode(133, 300, 258, rows=8), "shared_pages": 2}
TOKENS = {"requests": decode(133, 300, 258), "shared_pages": 2}
EARLY_ROWS = {"requests": [(40, 200), (70, 430)], "prefix_lens": [101, 250], "shared_pages": 2}
PREFIX = {"requests": decode(*range(600, 680, 10)), "shared_pages": 5, "spare_columns": 2000}
SOME = {"lists": abandoning(ranked(2))}
ALIKE = {"lists": abandoning(ranked(3, own=0, common=1)), "group": 16}
FEW = {"lists": mostly_empty(ranked(2))}
FP8 = {"fp8": "e4m3", "scales": PER_SLOT}
BLIND = {"prefix_lens": [90], "window": 0, "fp8": "e5m2", "scales": ("h", "h")}
ROUTES = {
    "listed": PREFILL | SOME | {"group": 2},
    "listed, FP8": PREFILL | SOME | FP8 | {"dtype": "float16", "head_dim": 64},
    "listed, gaps between windows": PREFILL | FEW | {"window": 2},
    "listed, FP8 windows": PREFILL | FEW | FP8 | {"window": 5},
    "listed, early rows": EARLY_ROWS | {"lists": ranked(2), "group": 2},
    "united": PREFILL | ALIKE,
    "united, spare rows": PREFILL | ALIKE | {"group": 13, "head_dim": 96},
    "united, early rows": EARLY_ROWS | ALIKE,
    "drafts": DRAFTS | SOME,
    "drafts, FP8": DRAFTS | SOME | FP8 | {"group": 2},
    "drafts, gaps between windows": DRAFTS | FEW | {"window": 0},
    "drafts without lists": DRAFTS | {"window": 20, "page_size": 16},
    "drafts that see nothing": BLIND | {"requests": [(8, 90)]},
    "single": TOKENS | {"lists": ranked(2), "window": 70},
    "unlisted": PREFILL | {"window": 50},
    "prefill that sees nothing": BLIND | {"requests": [(40, 90)]},
    "unlisted, early rows": EARLY_ROWS,
    "shared prefix": PREFIX,
    "shared prefix, FP8": PREFIX | FP8,
    "unlisted, FP8": EARLY_ROWS | FP8 | {"window": 50, "page_size": 16},
}


def route_of(name, case):
    hopper = has_hopper_kernels()
    if name.startswith("drafts") or (name.startswith("shared") and not hopper):
        return "paged/decode/sm80"
    if name == "single":
        return "paged/decode/sm90" if hopper else "paged/decode/sm80"
    if not case.lists:
        return "paged/batch/sm90" if hopper else "paged/prefill/sm80"
    if not hopper or case.window is not None:
        return "paged/topk_prefill/sm80"
    return "paged/topk_prefill/sm90" + "/unions" * name.startswith("united")


@pytest.mark.parametrize("name", ROUTES)
def test_each_route(back_end, kernel_set, name):
    options = ROUTES[name]
    if back_end.name == "gpu" and name.startswith("united"):
        options = options | {"copies": 16}  # enough tiles to fill the card
    case = PagedCase(name, kv_heads=1, **options)
    with takes(back_end, route_of(name, case)):
        for chosen in (slice(None), slice(1)):
            assert_unseen_does_not_count(back_end, case, chosen)


options = st.fixed_dictionaries(
    {
        "name": st.integers(0, 1000).map("seed {}".format),
        # The first request has enough rows to make the relative error steady.
        "requests": st.tuples(
            st.tuples(st.integers(8, 16) | st.integers(17, 90), st.integers(90, 400)),
            st.tuples(st.integers(0, 9) | st.integers(0, 90), st.integers(0, 400)),
        ),
        "dtype": st.sampled_from(["bfloat16", "float16"]),
        "head_dim": st.sampled_from([128, 80, 64, 192]),
        "group": st.integers(2, 12),
        "kv_heads": st.integers(1, 2),
        "shared_pages": st.integers(0, 3),
        "lists": st.sampled_from([*(x["lists"] for x in (SOME, ALIKE, FEW)), drawn(2, 1), None]),
    },
    optional={
        "fp8": st.sampled_from(["e4m3", "e5m2"]),
        "scales": st.tuples(*[st.sampled_from(["pth", "p", "h"])] * 2),
        "window": st.integers(0, 9) | st.integers(0, 200),
        "softcap": st.just(3.0),
        "prefix_lens": st.tuples(*[st.integers(0, 300)] * 2),
    },
)


@settings(max_examples=15)
@given(options, st.sampled_from([slice(None), slice(1)]))
def test_any_call(back_end, options, chosen):
    assert_unseen_does_not_count(back_end, PagedCase(**options), chosen)


@pytest.mark.parametrize("batch", [PREFILL, DRAFTS, TOKENS], ids=["prefill", "drafts", "decode"])
def test_the_indexer(back_end, kernel_set, batch):
    case = SelectCase("indexer", **batch)
    arrays = case.inputs()
    request = next(case.each_request(arrays))
    rows, slots = np.zeros(case.tokens, bool), np.zeros(case.slots_shape, bool)
    rows[request.rows] = slots[request.slots] = True
    options = {"topk": 2, "local_blocks": 0} | case.batch_options
    expected = reference.select_blocks(**arrays, **options)

    for name, seen in (("index_q", rows), ("index_cache", slots)):
        arrays[name] = filled(arrays[name], seen, np.nan)
    lists = foveal.select_blocks(**{n: back_end.put(x) for n, x in arrays.items()}, **options)
    assert_same(reference.to_numpy(lists)[rows], expected[rows])
