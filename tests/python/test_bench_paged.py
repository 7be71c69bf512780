"""The benchmark's cases on a paged cache, on small shapes. Nothing here asserts a speed."""

from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from foveal.bench import harness, latency, paged, paged_contenders, report  # noqa: E402
from foveal.bench.case import OURS, Measurement, Result  # noqa: E402
from foveal.bench.paged_problem import Attention, Selection, Shape  # noqa: E402

PREFILL = Shape(requests=2, rows=150, keys=700, heads=4, kv_heads=2, topk=3)
DECODE = replace(PREFILL, rows=2)
PROBLEMS = {
    "prefill": (Attention, PREFILL),
    "from empty": (Attention, replace(PREFILL, keys=150)),
    "drafts": (Attention, paged.correlated(paged.fp8(DECODE))),
    "dense decode": (Attention, replace(DECODE, topk=None, page_size=16)),
    "index prefill": (Selection, PREFILL),
    "index from empty": (Selection, replace(PREFILL, keys=150)),
    "index decode": (Selection, DECODE),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _no_peers(monkeypatch):
    monkeypatch.setenv("FOVEAL_BENCH_PEERS", "none")


def status_of(call, problem):
    workload = replace(paged_contenders.workload(problem), contenders={"it": call})
    return harness.check("it", workload, "cpu").status


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_case_runs(name, device):
    ours = paged.measure(*PROBLEMS[name], device, rounds=1).ours
    assert ours.status == "ok", ours.note


def test_dense_prefill_is_timed_against_the_same_work_on_contiguous_keys():
    result = paged.measure_against_contiguous(replace(PREFILL, topk=None), "cpu", rounds=1)
    assert result.share_of_baseline == pytest.approx(result.baseline_seconds / result.ours.seconds)


@pytest.mark.parametrize("name", ["prefill", "drafts", "index prefill", "index decode"])
def test_vllm_is_called_as_its_drop_in_expects(name):
    kind, shape = PROBLEMS[name]
    peer = paged_contenders.vllm_selection if kind is Selection else paged_contenders.vllm_attention
    problem = kind(shape, "cpu")
    assert status_of(peer("foveal.compat.vllm", problem), problem) == "ok"


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (Attention, {"blocks": None}),
        (Selection, {"local_blocks": 0}),
        (Selection, {"init_blocks": 1}),
    ],
)
def test_a_wrong_result_is_caught(kind, fault):
    problem = kind(PREFILL, "cpu")
    ours = paged_contenders.workload(problem).contenders[OURS]
    assert status_of(lambda: ours(**fault), problem) == "wrong"


def test_work_counts_listed_keys_and_reads_a_block_once():
    problem = Attention(replace(DECODE, requests=1, keys=257), "cpu")
    assert problem.flops == 4 * 128 * 4 * (256 + 257)
    assert problem.bytes_moved == 2 * 128 * (2 * 2 * 4 + 2 * 2 * 384)


def test_correlated_neighbours_share_most_of_their_blocks():
    def shared(shape):
        lists = Attention(shape, "cpu").lists
        return (lists[1:, ..., None] == lists[:-1, :, None]).any(-1).float().mean()

    shape = Shape(rows=128, keys=16384, heads=1, kv_heads=1)
    assert shared(shape) < 0.25 < 0.7 < shared(paged.correlated(shape)) < 0.95


@pytest.mark.parametrize(("scratch", "outcome"), [(640e6, "640 met"), (641e6, "640 MISSED")])
def test_scratch_is_held_against_its_bound(scratch, outcome):
    result = Result([Measurement(OURS, seconds=1, scratch_bytes=scratch)])
    record = report.case_record(paged.attention("long", paged.MILLION), result, None)
    assert outcome in report.verdict(record)


def test_every_first_call_is_made():
    (slowest,) = latency.first_paged_calls("cpu")
    assert (slowest.status, slowest.note.count(" us")) == ("ok", 5)
