"""FP8 attention where many faint keys together outweigh a few strong ones.

The strong keys' values are zero, as an attention sink's nearly are, so the output is all the faint
keys'. Kernels sweep the keys in opposite orders, so each meets some of these places first.
"""

import pytest

import foveal
from support import takes
from torch_support import attention_in_fp64, gaussians, relative_error, torch

FP8 = torch.float8_e4m3fn
BOUND = 5e-2
PLACES = {
    "first": [0],
    "last": [-1],
    "middle": [2000],
    "four at each end": [0, 1, 2, 3, -4, -3, -2, -1],
    "in adjacent tiles": [20, 70, 140, -140, -100, -20],
}


def inputs(device, keys, head_dim, logits, spread=1.0, strong_value=0.0, heads=1):
    """A key's logit is its first channel, and Gaussian noise of the given spread."""
    shapes = [(1, tokens, count, head_dim) for tokens, count in ((16, heads), (keys, 1), (keys, 1))]
    q, k, v = gaussians(device, *shapes, dtype=torch.float32)
    q, v = q * spread, v + 1
    q[..., 0], k[..., 0] = 8, logits.to(device)[:, None] * head_dim**0.5 / 8
    v[0, logits.to(device) == logits.max()] *= strong_value
    return [x.to(FP8) for x in (q, k, v)]


def sinks_at(places, keys, gap):
    return torch.zeros(keys).index_put_((torch.tensor(places),), torch.tensor(float(gap)))


def whole_blocks(q, k):
    """Sizes send it to the kernels that gather blocks."""
    columns = k.shape[1] // 64
    keep = torch.ones(1, 1, 1, columns, dtype=torch.bool, device=q.device)
    sizes = torch.full((columns,), 64, device=q.device)
    return foveal.BlockMask.from_blocks(keep, block=64, kv_block_sizes=sizes)


def error_of(out, q, k, v):
    q, k, v = (x[0].float() for x in (q, k, v))
    k, v = (x.expand(-1, q.shape[1], -1) for x in (k, v))
    return relative_error(out[0], attention_in_fp64(q, k, v))


@pytest.fixture(autouse=True)
def unsplit(monkeypatch):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "1")


@pytest.mark.parametrize("gathered", [False, True], ids=["dense", "gathered"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("gap", "spread"), [(10, 0.1), (12, 1)])
def test_faint_keys_count(back_end, device, place, gathered, gap, spread):
    keys = 4096 if len(PLACES[place]) == 1 else 8192
    q, k, v = inputs(device, keys, 64, sinks_at(PLACES[place], keys, gap), spread)
    with takes(back_end, "forward/sm90/block_sparse" if gathered else "forward/sm90/dense"):
        out = foveal.attention(q, k, v, mask=whole_blocks(q, k) if gathered else None)
    assert error_of(out, q, k, v) <= BOUND


@pytest.mark.parametrize("head_dim", [128, 256])
def test_a_state_and_an_lse_keep_the_true_maximum(device, head_dim):
    q, k, v = inputs(device, 4096, head_dim, sinks_at([-1], 4096, 12))
    scores = q[0, :, 0].double() @ k[0, :, 0].double().T * head_dim**-0.5
    state = foveal.attention_state(q, k, v)
    out, lse = foveal.attention(q, k, v, return_lse=True)
    assert max(error_of(state.out, q, k, v), error_of(out, q, k, v)) <= BOUND
    assert (state.row_max.flatten() - scores.amax(-1)).abs().max() < 2e-2
    for each in (lse, state.lse):
        assert (each.flatten() - scores.logsumexp(-1)).abs().max() < 2e-2


@pytest.mark.parametrize("rise", [-200, -30, 30, 200])
def test_ramps(device, rise):
    q, k, v = inputs(device, 3000, 64, torch.linspace(0, rise, 3000), strong_value=1)
    assert error_of(foveal.attention(q, k, v), q, k, v) <= BOUND


@pytest.mark.gpu
@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("gathered", [False, True], ids=["dense", "gathered"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("keys", "gap"), [(4096, 8), (4096, 10), (32768, 12), (32768, 14)])
@pytest.mark.parametrize("strong_value", [0, 1])
def test_long_rows_on_a_full_gpu(gpu, keys, gap, head_dim, gathered, strong_value):
    """With so many heads the keys are not split, and one accumulator meets them all."""
    for place in (0, keys // 2, -1):
        logits = sinks_at([place], keys, gap)
        q, k, v = inputs("cuda", keys, head_dim, logits, strong_value=strong_value, heads=2048)
        out = foveal.attention(q, k, v, mask=whole_blocks(q, k) if gathered else None)
        assert error_of(out[:, :, :16], q[:, :, :16], k, v) <= BOUND
