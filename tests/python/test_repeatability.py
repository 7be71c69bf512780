"""What earlier kernels left in shared memory must not change a result's bits."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.case import FP8_TYPES
from support import assert_close, assert_same, emulated, qkv
from torch_support import coin_flips, gaussians, torch

# They do not divide a tile's 64 rows, so some rows get no query.
GROUPS = [3, 5, 7]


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
