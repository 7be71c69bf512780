"""What only the GPU's decode can get wrong: its splits, its rounds and fp16's range."""

import numpy as np
import pytest

from foveal.check.case import ragged
from foveal.check.compare import BOUNDS, compare
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.caches import PER_SLOT
from foveal.check.paged.lists import drawn, ranked
from support import takes

SPLIT = {
    "a stage each": {"requests": decode(2200), "lists": ranked(16), "index_dtype": "int64"},
    "more splits than a warp merges at once": {"requests": decode(9000), "head_dim": 256},
    "mostly empty splits": {"requests": decode(200), "spare_columns": 40, "sinks": "float32"},
    "unequal requests": {"requests": decode(3000, 1, 0, 700), "page_size": 16},
    "several tiles": {"requests": [(7, 900), (1, 40), (5, 600)], "group": 16, "margins": (1, 1)},
    "several tiles each": {"requests": decode(500, 900, rows=6), "group": 16, "lists": ranked(4)},
    "several head sets": {"requests": decode(600, 200), "group": 131, "head_dim": 48},
    "several rounds": {"requests": decode(3000, rows=8), "lists": drawn(30, negative=2)},
}


@pytest.mark.parametrize("name", SPLIT)
def test_splits_for_a_whole_gpu(kernels, monkeypatch, name):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "132")
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")
    with takes(kernels, "paged/decode/sm80"):
        PagedCase(name, kv_heads=1, **SPLIT[name]).run(kernels.device)


def test_more_requests_than_are_cut_at_once(kernels, monkeypatch):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "16")
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")
    requests = decode(2500, *ragged(280, 30, 1), 3000, 5)
    case = PagedCase("many", requests=requests, kv_heads=1, head_dim=32, page_size=8)
    with takes(kernels, "paged/decode/sm80"):
        case.run(kernels.device)


def test_a_list_longer_than_a_round(kernels):
    shape = {"requests": decode(15_000), "kv_heads": 1, "head_dim": 32, "spare_columns": 3}
    with takes(kernels, "paged/decode/sm80"):
        PagedCase("long", lists=drawn(200, negative=5, future=3), **shape).run(kernels.device)


each_route = pytest.mark.parametrize("rows", [1, 40], ids=["decode", "batch"])


def assert_matches(case, kernels, arrays):
    with takes(kernels, "paged/decode/sm80" if case.request_tokens == 1 else "paged/batch/sm90"):
        compare(case.results(kernels.device, arrays), case.expected(arrays), BOUNDS[case.dtype], 0)


@each_route
@pytest.mark.parametrize("exponent", [-70, 70])
def test_an_fp8_cache_keeps_the_range_of_bfloat16_queries(kernels, exponent, rows):
    requests = decode(300, 77, 640, rows=rows)
    case = PagedCase("queries", fp8="e4m3", scale=2.0**-exponent / 11, requests=requests)
    arrays = case.inputs()
    arrays["q"] *= 2.0**exponent
    assert_matches(case, kernels, arrays)


@each_route
@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_scales_of_values_may_be_anything(kernels, size, rows):
    shape = {"requests": decode(300, 77, 640, rows=rows), "group": 16}
    case = PagedCase("values", fp8="e5m2", scales=PER_SLOT, value_size=size, **shape)
    arrays = case.inputs()
    scales = arrays["v_cache_scale"]
    rng = np.random.default_rng(0)
    scales *= rng.choice([-1, 0, 1], scales.shape) * 2.0 ** rng.integers(-12, 12, scales.shape)
    assert_matches(case, kernels, arrays)
