"""The benchmark's problems and contenders, on small shapes. Nothing here asserts a speed."""

import importlib
from dataclasses import replace
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from foveal.bench import (  # noqa: E402
    backward,
    backward_contenders,
    backward_lists,
    backward_problem,
    blocks,
    blocks_contenders,
    blocks_problem,
    conv,
    delta,
    delta_backward,
    delta_backward_contenders,
    delta_contenders,
    delta_problem,
    dense,
    dense_contenders,
    harness,
    latency,
    latent,
    paged,
    paged_contenders,
    paged_problem,
    tokens,
    video,
    video_contenders,
    video_problem,
)
from foveal.bench.case import OURS, Workload  # noqa: E402
from foveal.bench.dense_problem import Problem, Rule, Shape  # noqa: E402
from foveal.bench.paged_problem import Attention, Selection  # noqa: E402

SMALL = Shape(2, 40, 4, 16, group=2)
CAUSAL, PADDED = replace(SMALL, causal=True), replace(SMALL, lengths=(40, 13))
# Each shape, and the scores that one head sees, counted by hand.
DENSE = {
    "plain": (SMALL, 3200),
    "peaked": (replace(CAUSAL, logits="peaked"), 1640),
    "local": (replace(SMALL, logits="local", dtype=torch.float16), 3200),
    "narrow values": (replace(SMALL, value_dim=8, softcap=5.0), 3200),
    "cross": (replace(SMALL, queries=50, logits="rising"), 4000),
    "chunk": (replace(CAUSAL, queries=3), 2 * (38 + 39 + 40)),
    "window": (replace(CAUSAL, window=4), 2 * (6 + 37 * 4)),
    "bias": (replace(SMALL, bias="learned"), 3200),
    "alibi": (replace(CAUSAL, bias="ALiBi"), 1640),
    "dropout": (replace(PADDED, layout="right mask", dropout=0.1), 40 * 53),
    "bias gradient": (replace(SMALL, group=1, bias="learned", bias_gradient=True), 3200),
    "packed": (dense.packed(replace(CAUSAL, logits="local"), (9, 1, 30)), 511),
    "kv_lens": (replace(PADDED, layout="kv_lens"), 40 * 53),
    "right mask": (replace(PADDED, layout="right mask"), 40 * 53),
    "left mask": (replace(PADDED, layout="left mask", causal=True), 820 + 91),
    "documents": (replace(SMALL, rule=Rule("documents", (10, 30))), 2 * (55 + 465)),
    "prefix": (replace(SMALL, rule=Rule("prefix", (5,))), 2 * (820 + 10)),
    "sink window": (replace(SMALL, rule=Rule("sink window", (1, 1))), 2 * 79),
    "neighbourhood": (replace(SMALL, rule=Rule("neighbourhood", (8, 3))), 2 * 13 * 22),
}
WHOLE = blocks_problem.Shape(1, 128, 4, 64, group=2)
BLOCKS = {
    "fp8": replace(WHOLE, fp8=True, causal=True, logits="local"),
    "bsr": replace(WHOLE, block=4),
    "inner": replace(WHOLE, block=8, inner=True),
    "fp8 bsr": replace(WHOLE, block=1, fp8=True),
}
CLIP = video_problem.Shape((5, 6, 15), heads=2, topk=3, head_dim=64)
VIDEOS = {
    "operator": replace(CLIP, selection="correlated"),
    "layer": replace(CLIP, form="layer"),
    "fine": replace(CLIP, form="fine", selection="uniform"),
    "tiles of 256": replace(CLIP, tile=(4, 8, 8), topk=2),
}
PREFILL = paged_problem.Shape(requests=2, rows=150, keys=700, heads=4, kv_heads=2, topk=3)
SERVED = paged.serving((70, 300, 33), (1, 20, 2), replace(PREFILL, topk=None, page_size=16))
PAGED = {
    "prefill": (PREFILL, Attention),
    "drafts": (replace(PREFILL, rows=2, fp8=True, lists="correlated"), Attention),
    "index prefill": (replace(PREFILL, keys=150), Selection),
    "index decode": (replace(PREFILL, rows=2), Selection),
    "shared": (replace(SERVED, shared_keys=32, fp8=True, logits="local"), Attention),
    "index fp8": (replace(PREFILL, rows=2, fp8=True), Selection),
    "invariant": (replace(SERVED, value_dim=64, fp8=True, batch_invariant=True), Attention),
    "window": (replace(SERVED, window=40, softcap=5.0, head_dim=64, page_size=1), Attention),
}
KDA = delta_problem.Shape(2, 70, heads=4, head_dim=64)
DELTAS = {
    "gdn": replace(KDA, group=2, per_channel=False),
    "decode": replace(KDA, tokens=1, pool=True),
    "packed": delta.packed(replace(KDA, pool=True, chunk_states=True), (70, 1, 9)),
}
CONV = conv.Shape(2, 30, channels=72)
CONVS = {
    "decode": replace(CONV, tokens=1),
    "channels first": replace(CONV, channels_first=True),
    "packed": replace(CONV, tokens=(2, 19)),
    "backward": replace(CONV, tokens=(2, 19), backward=True),
}
LATENTS = {
    "dense": latent.Shape(4, (70, 9), 2, e4m3=True),
    "lists": latent.Shape(4, (90,), 9, last=656, topk=16, alike=True),
    "v4": latent.Shape(4, (200, 9), last=584, topk=16, ratio=4),
}
CASES = [
    *(latent.case(f"latent {name}", shape) for name, shape in LATENTS.items()),
    *(dense.case(name, shape) for name, (shape, _) in DENSE.items()),
    *(backward.dense(f"backward {name}", shape) for name, (shape, _) in DENSE.items()),
    *(blocks.case(name, shape, "dense", WHOLE) for name, shape in BLOCKS.items()),
    *(video.case(name, shape) for name, shape in VIDEOS.items()),
    video.nearly_dense("video", CLIP, 0.1),
    backward_lists.case("backward lists", backward_lists.Shape("lists", 8, 160, 2, 16, 2)),
    backward_lists.case("backward BSR", backward_lists.Shape("BSR", 4, 160, 2, 16, 3)),
    backward.video("backward fine", VIDEOS["fine"], padding_counts=True),
    backward.video("backward layer", VIDEOS["layer"]),
    *(paged.case(f"paged {name}", *each) for name, each in PAGED.items()),
    paged.against_contiguous("paged contiguous", replace(PREFILL, topk=None)),
    tokens.case("tokens", tokens.Shape(4, 2, 3, 200, topk=20)),
    *(delta.case(f"delta {name}", shape) for name, shape in DELTAS.items()),
    delta_backward.case("delta backward gdn", DELTAS["gdn"]),
    delta_backward.case("delta backward packed", delta.packed(KDA, (70, 1, 9))),
    *(conv.case(f"conv {name}", shape) for name, shape in CONVS.items()),
    *(case for case in latency.HOST_TIMES if case.name != "host-time-paged"),
]


def status_of(contender, problem):
    measurement, _ = harness.check("it", Workload(problem, {"it": contender}))
    return measurement.status if measurement.status != "cannot run" else measurement.note


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_runs_and_no_contender_is_wrong(case, device, monkeypatch):
    monkeypatch.setenv("FOVEAL_BENCH_PEERS", "PyTorch,PyTorch flash,vLLM FA3")
    monkeypatch.setattr(backward_problem, "ROWS_AT_ONCE", 64)
    monkeypatch.setattr(harness.CpuClock, "FILLER_BYTES", 8)
    monkeypatch.setattr(latency, "HostClock", partial(latency.HostClock, calls=1))
    result = case.run(device, 1)
    for each in result.measurements:
        accepted = ("ok",) if each.contender.startswith(OURS) else ("ok", "cannot run")
        assert each.status in accepted, each
    assert bool(result.share_of_baseline) == bool(case.baseline)
    assert result.ours.route or device == "cpu"


@pytest.mark.parametrize("name", DENSE)
def test_work_counts_visible_scores(name):
    shape, scores = DENSE[name]
    assert Problem(shape, "cpu").flops == 2 * scores * 4 * (16 + shape.out_dim)


def test_work_leaves_out_what_is_hidden_and_reads_a_key_once():
    assert Problem(DENSE["kv_lens"][0], "cpu").bytes_moved == 2 * (2 * 80 * 4 + 2 * 53 * 2) * 16
    sparse = blocks_problem.Problem(BLOCKS["bsr"], "cpu")
    assert sparse.flops == len(sparse.bsr[1]) * 4 * 4 * 4 * 4 * 64
    listed = Attention(replace(PREFILL, requests=1, rows=2, keys=257), "cpu")
    assert listed.flops == 4 * 128 * 4 * (256 + 257)
    assert listed.bytes_moved == 2 * 128 * (2 * 2 * 4 + 2 * 2 * 384)
    shared, windowed = (Attention(PAGED[name][0], "cpu") for name in ("shared", "window"))
    assert shared.bytes_moved == 2 * shared.q.nbytes + 2 * 2 * 128 * (403 - 64)
    assert windowed.flops == 4 * 64 * 4 * (21 * 40 + 32 + 33)
    clipped = video_problem.Problem(replace(CLIP, grid=(5, 6, 7), topk=8), "cpu")
    assert clipped.sizes.tolist() == [64, 48, 32, 24, 16, 12, 8, 6]
    assert clipped.flops == 4 * 64 * 2 * 210**2


@pytest.mark.parametrize(("logits", "best_key"), [("local", 10), ("rising", 255)])
def test_logits_rise_where_their_pattern_says(logits, best_key):
    whole = Problem(Shape(1, 256, 32, logits=logits), "cpu")
    cached = Attention(paged_problem.Shape(1, 256, 256, 32, 32, topk=None, logits=logits), "cpu")
    for q, k in ((whole.q[0], whole.k[0]), (cached.q, cached.k[cached.table[0]].flatten(0, 1))):
        scores = (q[10].float() * k.float()).sum(-1).mean(-1) / 128**0.5
        assert abs(scores.argmax() - best_key) < 20
        assert scores.max() - scores.min() == pytest.approx(40, abs=2)


@pytest.mark.parametrize("damage", [1.03, float("nan")])
@pytest.mark.parametrize(
    "workload",
    [
        lambda: dense_contenders.workload(SMALL, "cpu"),
        lambda: backward_contenders.dense_workload(backward_problem.Dense(CAUSAL, "cpu")),
        lambda: video_contenders.workload(video_problem.Problem(CLIP, "cpu")),
        lambda: backward_contenders.video_workload(
            backward_problem.Video(VIDEOS["layer"], "cpu", False)
        ),
        lambda: conv.workload(CONVS["backward"], "cpu"),
        lambda: paged_contenders.workload(Attention(SERVED, "cpu")),
        lambda: delta_contenders.workload(delta_problem.Inputs(KDA, "cpu"), "slow"),
    ],
)
def test_each_damaged_result_is_caught(workload, damage):
    problem, ours = (work := workload()).problem, work.contenders[OURS]
    right = out if isinstance(out := ours(problem)(), tuple) else (out,)
    for index in range(len(right)):
        wrong = tuple(x * (damage if at == index else 1) for at, x in enumerate(right))
        assert status_of(lambda _, wrong=wrong: lambda: wrong, problem) == "wrong"


@pytest.mark.parametrize(
    ("ours", "problem", "fault"),
    [
        (
            blocks_contenders.ours,
            partial(blocks_problem.Problem, BLOCKS["fp8 bsr"]),
            {"mask": None},
        ),
        (video_contenders.ours, partial(video_problem.Problem, CLIP), {"topk": 2}),
        (paged_contenders.our_attention, partial(Attention, PREFILL), {"blocks": None}),
        (paged_contenders.our_selection, partial(Selection, PREFILL), {"local_blocks": 0}),
        (paged_contenders.our_selection, partial(Selection, PREFILL), {"init_blocks": 1}),
    ],
)
def test_an_ignored_option_is_caught(ours, problem, fault):
    assert status_of(lambda each: partial(ours(each), **fault), problem("cpu")) == "wrong"


@pytest.mark.parametrize("name", ["peaked", "chunk", "window", "packed", "kv_lens"])
def test_flash_attention_is_called_as_its_drop_in_expects(name):
    peer = partial(dense_contenders.flash_attention, "foveal.compat.flash_attn_interface")
    problem = backward_problem.Dense(DENSE[name][0], "cpu")
    assert status_of(peer, problem.forward) == "ok"
    assert status_of(partial(backward_contenders.dense_peer, peer), problem) == "ok"


@pytest.mark.parametrize("name", ["chunk", "window", "bias", "alibi", "documents"])
def test_flex_attention_is_called_rightly(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert status_of(dense_contenders.flex, Problem(DENSE[name][0], "cpu")) == "ok"


@pytest.mark.parametrize("name", VIDEOS)
def test_fastvideo_is_called_as_its_drop_in_expects(name):
    package = importlib.import_module("foveal.compat.fastvideo_kernel")
    problem = backward_problem.Video(VIDEOS[name], "cpu", False)
    assert status_of(partial(video_contenders.fastvideo, package), problem.forward) == "ok"
    if name in ("layer", "fine"):
        assert status_of(partial(backward_contenders.fastvideo, package), problem) == "ok"


@pytest.mark.parametrize("name", ["bsr", "fp8 bsr", "inner"])
def test_flashinfer_is_called_as_its_drop_in_expects(name):
    peer = partial(blocks_contenders.flashinfer, "foveal.compat.flashinfer", "fa3")
    assert status_of(peer, blocks_problem.Problem(BLOCKS[name], "cpu")) == "ok"


@pytest.mark.parametrize("name", ["prefill", "drafts", "index prefill", "index decode"])
def test_vllm_is_called_as_its_drop_in_expects(name):
    shape, kind = PAGED[name]
    peer = paged_contenders.vllm_selection if kind is Selection else paged_contenders.vllm_attention
    assert status_of(partial(peer, "foveal.compat.vllm"), kind(shape, "cpu")) == "ok"


@pytest.mark.parametrize("operations", ["sparse", "paged"])
def test_every_first_call_is_made(operations):
    (slowest,) = latency.FIRST_CALLS[operations]("cpu")
    assert (slowest.status, slowest.note.count(" us")) == ("ok", 5)


@pytest.mark.parametrize("shape", [KDA, DELTAS["gdn"]], ids=["kda", "gdn"])
def test_each_damaged_gradient_of_the_delta_rule_is_caught(shape):
    work = delta_backward_contenders.workload(delta_problem.Inputs(shape, "cpu"), "slow")
    right = work.contenders[OURS](work.problem)()
    assert work.problem.error_of(*right) <= work.problem.tolerance
    for index, damage in enumerate([1.05] * 6 + [float("nan")] * 2):
        wrong = [x * (damage if at == index else 1) for at, x in enumerate(right)]
        assert not work.problem.error_of(*wrong) <= work.problem.tolerance


def test_a_list_without_the_best_tokens_is_caught():
    problem = tokens.Problem(tokens.Shape(4, 1, 2, 200, topk=20), "cpu")
    right = tokens.ours(problem)()
    for wrong in ((right + 1) % 199, right.clamp(min=100)):
        assert status_of(lambda _, wrong=wrong: lambda: wrong, problem) == "wrong"
