"""Hopper's kernel for a whole batch: its schedules, its rings, and the prefixes that it finds."""

from dataclasses import replace

import numpy as np
import pytest

from foveal.check import cases_for
from foveal.check.case import ragged
from foveal.check.compare import BOUNDS, compare
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from support import assert_same, has_hopper_kernels, reports, takes

ROUTE = "paged/batch/sm90"
NARROW_HEADS = {"kv_heads": 1, "head_dim": 32, "page_size": 16}
# The SMs, and a batch that they cut in the named way.
SCHEDULES = {
    "a unit on every block": (132, {"requests": [(20, 9000)], "sinks": "float32"}),
    "a unit in empty pieces": (132, {"requests": [(300, 300), (1, 0)]}),
    "wide units in pieces": (24, {"requests": [(2, 300), (60, 2500), (100, 900)]}),
    "pieces of a window": (24, {"requests": [(70, 3001)], "window": 2200}),
    "a thin last wave": (4, {"requests": [(130, 3000)]}),
    "a thin wave before shorter jobs": (4, {"requests": [(40, 100), (130, 4000), (33, 40)]}),
    "short stretches last": (2, {"requests": [*decode(*ragged(12, 900, 1), 4000), (70, 600)]}),
    "many items in a stretch": (2, {"requests": [(9, 1), *decode(*ragged(90, 70, 2))]}),
    "gaps in the line": (3, {"requests": [(1, 70), *[(0, 9)] * 70, (100, 110), (1, 300)] * 2}),
    "kept padding": (24, {"requests": [(60, 2500)], "margins": (2, 3), "keep_padding": True}),
}
PREFIXES = {
    case.name: case for case in cases_for("emulator") if case.name.startswith("paged-prefix-")
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(kernels, monkeypatch, name):
    num_sms, options = SCHEDULES[name]
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", str(num_sms))
    with takes(kernels, ROUTE):
        PagedCase(name, **NARROW_HEADS, **options).run(kernels.device)


@pytest.mark.parametrize("order", ["early", "late", "random"])
@pytest.mark.parametrize(("head_dim", "fp8"), [(128, None), (256, None), (128, "e4m3")])
def test_lone_and_paired_warpgroups_share_a_ring(kernels, monkeypatch, order, head_dim, fp8):
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", order)
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "1")
    requests = [(1, 300), (1, 5), (30, 290), (2, 410), (20, 20), (1, 64), (1, 130), (40, 300)]
    shape = {"requests": requests, "page_size": 16, "kv_heads": 1}
    with takes(kernels, ROUTE):
        PagedCase("ring", head_dim=head_dim, fp8=fp8, **shape).run(kernels.device)


@pytest.mark.parametrize("name", PREFIXES)
def test_prefixes(kernels, monkeypatch, name):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "7")
    PREFIXES[name].check(kernels.device)


def shared(requests, **options):
    shape = {"shared_pages": 32, "spare_columns": 60_000 * 8 // len(requests), **NARROW_HEADS}
    return PagedCase("shared", requests=requests, **(shape | options))


def test_a_prefix_is_read_through_one_table(kernels):
    """Equal bytes in pages of their own give the same result, by another order of sums."""
    if not has_hopper_kernels():
        pytest.skip("only Hopper looks for shared prefixes")
    case = shared(decode(*[560] * 8))
    arrays = case.inputs()
    table, copied = arrays["block_table"], {name: x.copy() for name, x in arrays.items()}
    spare = iter(np.setdiff1d(np.arange(1, case.slots_shape[0]), table[:, :35]))
    for row in copied["block_table"][1:]:
        row[0] = next(spare)
        for cache in ("k_cache", "v_cache"):
            copied[cache][row[0]] = copied[cache][table[0, 0]]
    together, apart = (case.results(kernels.device, each) for each in (arrays, copied))
    for results in (together, apart):
        compare(results, case.expected(arrays), BOUNDS[case.dtype], 0)
    assert not np.array_equal(together["lse"], apart["lse"])
    assert_same(case.results(kernels.device, arrays)["lse"], together["lse"])


def test_more_groups_than_there_is_room_for(kernels):
    pairs = [(index // 2 * 2, slice(16)) for index in range(270)]
    case = shared(decode(*[257] * 270), forks=pairs, shared_pages=0, head_dim=16, group=1)
    with takes(kernels, ROUTE):
        case.run(kernels.device)


def test_more_grouped_tokens_than_there_is_room_for(kernels):
    forks = [(index // 10 * 10, slice(16)) for index in range(20)]
    case = shared(decode(*[330] * 20, rows=60), forks=forks, shared_pages=0, group=1)
    with takes(kernels, ROUTE):
        case.run(kernels.device)


def test_a_bad_page_in_a_shared_prefix_is_hidden_from_all(kernels):
    case = shared(decode(*[560] * 8))
    arrays = case.inputs()
    without = {name: x.copy() for name, x in arrays.items()}
    without["block_table"][:, 20:-1] = arrays["block_table"][:, 21:]
    without["seq_lens"] -= 16
    arrays["block_table"][:, 20] = 2**30
    with reports("paged_attention", "block_table"), takes(kernels, ROUTE):
        results = replace(case, calls=1).results(kernels.device, arrays)
    compare(results, case.expected(without), BOUNDS[case.dtype], 0)
