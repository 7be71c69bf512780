"""Neither the order of events nor what earlier kernels left behind may change a result's bits."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.attention_case import AttentionCase
from foveal.check.backward.delta_case import DeltaBackwardCase
from foveal.check.case import FP8_TYPES, Case
from foveal.check.delta_case import DeltaCase
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.lists import ranked
from foveal.check.patterns import Pattern
from foveal.check.quantize_case import QuantizeCase
from foveal.check.video_case import VideoCase
from support import assert_close, assert_same, emulated, qkv
from torch_support import coin_flips, gaussians, torch

# They do not divide a tile's 64 rows, so some rows get no query.
GROUPS = [3, 5, 7]


FP32 = {"out_dtype": "float32", "heads": 4, "kv_heads": 2}
SPARSE = {"batch": 2, "queries": 200, "keys": 512, **FP32}
TOKENS = {"requests": decode(2100, 700, 130), "kv_heads": 1}
MIXED = {"requests": [(2, 900), (140, 1000), (1, 300)], "kv_heads": 1}
CASES = [
    AttentionCase("causal", batch=3, queries=300, keys=300, causal=True, **FP32),
    AttentionCase("split-kv", queries=1, keys=3000, **FP32),
    AttentionCase("blocks-64", blocks=Pattern(64), **SPARSE),
    AttentionCase("blocks-4", blocks=Pattern(4), **SPARSE),
    AttentionCase("fp8-blocks-64", dtype="e4m3", blocks=Pattern(64), **SPARSE),
    VideoCase("video", grid=(5, 7, 9), topk=4),
    QuantizeCase("quantize", shape=(2, 700, 4, 64)),
    DeltaCase("delta-step", tokens=1, heads=1),
    DeltaCase("delta-chunks", tokens=700, heads=1, key_dim=64),
    DeltaCase("delta-mixed", tokens=(1, 330, 3), heads=1, key_dim=64, value_dim=128),
    DeltaBackwardCase("delta-backward", tokens=(150, 20), heads=1, group=2, key_dim=64),
    PagedCase("decode", **TOKENS),
    PagedCase("mixed", **MIXED),
    PagedCase("topk-decode", lists=ranked(5, common=1), **TOKENS),
    PagedCase("topk-mixed", lists=ranked(5, common=1), **MIXED),
    PagedCase("topk-cluster", lists=ranked(16), requests=decode(2300), kv_heads=1),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_order_of_events_changes_no_bit(back_end, case, monkeypatch):
    turns, repeat = itertools.count(), Case.repeat

    def in_turns(self, call, *others):
        def in_another_order():
            turn = next(turns)
            monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", ("early", "late", "random")[min(turn, 2)])
            monkeypatch.setenv("FOVEAL_EMULATOR_SEED", str(turn))
            return call()

        return repeat(self, in_another_order, *others)

    monkeypatch.setattr(Case, "repeat", in_turns)
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "132" if case.name == "topk-cluster" else "4")
    case = replace(case, calls=20 if back_end.name == "gpu" else 4)
    if back_end.name == "gpu" and isinstance(case, PagedCase) and case.name != "topk-cluster":
        case = replace(case, copies=32)  # enough for the routes of a large call
    case.check(back_end.device)
    assert next(turns) == case.calls


def masked(kind, keep):
    return (
        keep if kind == "elements" else foveal.BlockMask.from_blocks(keep[..., ::2, ::2], block=2)
    )


@pytest.mark.emulator
@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(
    ("group", "head_dim", "kind", "fp8"),
    [(3, 64, "elements", False), (5, 256, "blocks", False), (7, 128, "elements", True)],
)
def test_stale_shared_memory_changes_no_bit(monkeypatch, group, head_dim, kind, fp8):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "1")
    inputs = qkv((1, 40), (1, 600), heads=group, kv_heads=1, head_dim=head_dim)
    if fp8:
        inputs = [x.astype(FP8_TYPES["e4m3"]) for x in inputs]
    keep = np.random.default_rng(0).random((1, 1, 20, 300)) < 0.5
    visible = keep.repeat(2, -1).repeat(2, -2)
    mask = masked(kind, visible)
    results = []
    for byte in ("255", "0", "90"):  # NaN, zeros and large numbers
        monkeypatch.setenv("FOVEAL_EMULATOR_STALE_BYTE", byte)
        with emulated():
            results.append(foveal.attention(*inputs, mask=mask, causal=True, out_dtype="float32"))
    expected = reference.attention(*inputs, mask=visible, causal=True)
    assert_close(results[0], expected, "e4m3" if fp8 else "bfloat16")
    for other in results[1:]:
        assert_same(other, results[0])


@pytest.mark.emulator
def test_stale_rows_do_not_decide_whether_an_fp8_weight_is_too_large(monkeypatch):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "1")
    inputs = qkv((1, 144), (1, 900), heads=7, kv_heads=1, head_dim=96)
    q, k, v = (x.astype(FP8_TYPES["e4m3"]) for x in inputs)
    q[:] = np.arange(96) == 0
    rng = np.random.default_rng(0)
    for density in (0.025, 0.02, 0.02, 0.03):
        # With few keys, a weight of 440 has a sum in range, though it rounds to the largest number.
        k[..., 0] = rng.integers(-1, 2, k.shape[:-1])
        options = {"mask": rng.random((1, 1, 144, 900)) < density, "scale": np.log(440 / 32)}
        results = []
        for byte in ("255", "0"):
            monkeypatch.setenv("FOVEAL_EMULATOR_STALE_BYTE", byte)
            with emulated():
                results.append(foveal.attention(q, k, v, out_dtype="float32", **options))
        assert_same(*results)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("head_dim", "fp8"), [(64, False), (256, False), (128, True)])
@pytest.mark.parametrize("kind", ["elements", "blocks"])
def test_calls_repeat_after_other_work(gpu, group, head_dim, fp8, kind):
    inputs = gaussians("cuda", *((2, 2001, heads, head_dim) for heads in (2 * group, 2, 2)))
    if fp8:
        inputs = [foveal.quantize(x) for x in inputs]
    mask = masked(kind, coin_flips("cuda", (1, 1, 2001, 2001), 0.5))
    results = []
    for stale in (torch.nan, 0, 1e4):
        litter = torch.full((1, 512, 132, 256), stale, dtype=torch.bfloat16, device="cuda")
        foveal.attention(litter, litter, litter)
        results.append(foveal.attention(*inputs, mask=mask, causal=True))
    assert all(torch.equal(other, results[0]) for other in results[1:])
