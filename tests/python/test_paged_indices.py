"""The calls on a paged cache with indices out of range, and the checker of those calls."""

from dataclasses import replace

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check import Mismatch
from foveal.check.case import arrays_of, read_results
from foveal.check.memory import ROW_MAJOR, Host, Placed
from foveal.check.paged import attention_case
from foveal.check.paged.append_case import AppendCase
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.caches import PER_SLOT
from foveal.check.paged.lists import drawn, fixed, ranked
from foveal.check.paged.select_case import SelectCase
from support import assert_close, reports

BATCHES = {"decode": decode(2100, 700, 130), "mixed": [(2, 900), (140, 1000), (1, 300)]}
each_batch = pytest.mark.parametrize("requests", BATCHES.values(), ids=list(BATCHES))
LISTS = {"no lists": None, "lists": ranked(5, common=1)}
each_kind = pytest.mark.parametrize("lists", LISTS.values(), ids=list(LISTS))


def copies_for(back_end):
    """Of the heads: enough that a GPU takes the paths of a large call."""
    return 32 if back_end.name == "gpu" else 1


def test_what_must_not_count_is_nan():
    case = PagedCase("nan", requests=[(2, 300)], lists=fixed(2, 3, 0), fp8="e4m3", scales=PER_SLOT)
    arrays = case.inputs()
    for name in ("k_cache", "v_cache", "k_cache_scale", "v_cache_scale"):
        finite = np.isfinite(reference.to_numpy(arrays[name]))[:, :, 0, 0].sum(axis=1)
        assert finite[arrays["block_table"][0, [0, 2]]].tolist() == [128, 44]
        assert finite.sum() == 172


@pytest.mark.parametrize("ignored", ["stop_at_live_count", "keep_padding", "window", "prefix_lens"])
def test_an_ignored_argument_is_caught(ignored, monkeypatch):
    options = {"stop_at_live_count": True, "keep_padding": True, "window": 150, "margins": (0, 1)}
    case = PagedCase("case", requests=[(9, 300)], prefix_lens=[280], lists=drawn(8), **options)
    case.run(Host())
    call = attention_case.paged_attention_into

    def forgetful(**arguments):
        del arguments[ignored]
        call(**arguments)

    monkeypatch.setattr(attention_case, "paged_attention_into", forgetful)
    with pytest.raises((Mismatch, ValueError)):
        case.run(Host())


# Unless FOVEAL_CHECK is set, the kernels report a bad index, and skip or clamp it. Every array here
# lies amid NaN and guards, so a stray access shows.


@pytest.fixture
def unchecked(kernels, monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    return kernels


def wild_values(rng, limit, shape, dtype):
    """Numbers outside 0 to limit - 1. Some of 64 bits would be inside if they were cut to 32."""
    most = np.iinfo(dtype).max
    values = [-1, -most - 1, limit, limit + 1, most] + [2**32 + 1] * (dtype == "int64")
    return rng.choice(np.array(values, dtype), shape)


class WildPages:
    def batch(self, rng):
        batch = super().batch(rng)
        wild = batch["block_table"][:, 1::3]
        wild[...] = wild_values(rng, self.slots_shape[0], wild.shape, self.index_dtype)
        return batch


class AttentionOnWildPages(WildPages, PagedCase):
    pass


class SelectionOnWildPages(WildPages, SelectCase):
    pass


@each_batch
@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 1},
        {"page_size": 16, "index_dtype": "int64"},
        {"page_size": 4, "head_dim": 96, "window": 200},
        {"page_size": 128, "softcap": 3.0},
        {"page_size": 128, "fp8": "e4m3", "scales": PER_SLOT},
        {"lists": ranked(4), "index_dtype": "int64"},
        {"lists": ranked(4), "fp8": "e4m3", "scales": PER_SLOT},
    ],
)
def test_a_page_out_of_range_hides_its_keys(unchecked, requests, options):
    shape = {"requests": requests, "kv_heads": 1, "copies": copies_for(unchecked)}
    with reports("paged_attention", "block_table"):
        AttentionOnWildPages("pages", **shape, **options).run(unchecked.device)


@each_batch
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_block_on_a_page_out_of_range_ranks_last(unchecked, requests, dtype):
    with reports("select_blocks", "block_table"):
        SelectionOnWildPages("pages", requests=requests, topk=7, index_dtype=dtype).run(
            unchecked.device
        )


@each_batch
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_block_out_of_range_is_skipped(unchecked, requests, dtype):
    def lists(rng, counts, kv_heads):
        good = ranked(3)(rng, counts, kv_heads)
        return np.concatenate([wild_values(rng, 19, good.shape, dtype), good], axis=-1)

    case = PagedCase("blocks", requests=requests, kv_heads=1, lists=lists, index_dtype=dtype)
    with reports("paged_attention", "blocks"):
        case.run(unchecked.device)


def test_a_slot_out_of_range_is_skipped(unchecked):
    class WildSlots(AppendCase):
        def inputs(self):
            sources, stored = super().inputs()
            capacity, wild = np.prod(stored["k_cache"].shape[:2]), sources["slots"][::2]
            wild[...] = wild_values(self.generator(), capacity, wild.shape, self.index_dtype)
            return sources, stored

    with reports("append_kv", "slots"):
        WildSlots("slots").run(unchecked.device)
    with reports("append_kv", "slots"):
        WildSlots("slots", fp8="e4m3", scales=PER_SLOT, index_dtype="int32").run(unchecked.device)


FULL = {"requests": [(70, 512), (3, 512), (80, 512)], "spare_columns": 0}
FALLING_OFFSETS = [[0, 70, 20, 153], [153, 100, 3, 0], [0, 153, 0, 153], [-5, 2**31 - 1, -9, 999]]


@each_kind
def test_lengths_out_of_range_are_clamped(unchecked, lists):
    case = PagedCase("lengths", lists=lists, kv_heads=1, **FULL)
    arrays = case.inputs()
    wild, clamped = (
        arrays | {"seq_lens": np.int32(each)} for each in ([2**31 - 1, 513, -4], [512, 512, 0])
    )
    with reports("paged_attention", "seq_lens"):
        assert_close(case.results(unchecked.device, wild)["out"], case.expected(clamped).out)


@each_kind
@pytest.mark.parametrize("offsets", FALLING_OFFSETS, ids=str)
def test_attention_stays_in_bounds_when_offsets_fall(unchecked, offsets, lists):
    case = replace(PagedCase("offsets", kv_heads=1, **FULL), lists=lists and fixed(0, 1, 2, 3))
    arrays = case.inputs() | {"cu_seqlens_q": np.int32(offsets)}
    with reports("paged_attention", "cu_seqlens_q"):
        out = reference.to_numpy(case.results(unchecked.device, arrays)["out"])
    assert (np.isnan(out) | (np.abs(out) < 6)).all()  # each row is unwritten, or a mean of values


@pytest.mark.parametrize("offsets", FALLING_OFFSETS, ids=str)
def test_selection_stays_in_bounds_when_offsets_fall(unchecked, offsets):
    arrays = SelectCase("offsets", **FULL).inputs() | {"cu_seqlens_q": np.int32(offsets)}
    inputs = {name: Placed(unchecked.device, x, ROW_MAJOR) for name, x in arrays.items()}
    outputs = {"out": Placed(unchecked.device, np.zeros((153, 4, 3), np.int32), ROW_MAJOR)}
    with reports("select_blocks", "cu_seqlens_q"):
        foveal.select_blocks(**arrays_of(inputs | outputs), topk=3)
    assert set(read_results(inputs, outputs)["out"].flat) <= {-1, 0, 1, 2, 3}
