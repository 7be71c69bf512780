"""Hopper's FP8 accumulator is narrower than fp32, which must not show at any length."""

import pytest

import foveal
from foveal.check.compare import BOUNDS
from torch_support import attention_in_fp64, gaussians, relative_error, torch

KEYS = 2**17
FP8 = torch.float8_e4m3fn

# One head has its keys split among the multiprocessors, so that no accumulator sees many. With
# enough heads to fill the GPU, one accumulator sees them all.
each_schedule = pytest.mark.parametrize(
    ("device", "heads"),
    [("cpu", 1), *(pytest.param("cuda", heads, marks=pytest.mark.gpu) for heads in (1, 512))],
)


@each_schedule
@pytest.mark.parametrize("needles", [False, True])
def test_equal_values_and_two_needles(device, heads, needles):
    q = torch.zeros(1, 128, heads, 128, device=device)
    k, v = torch.zeros(2, 1, KEYS, 1, 128, device=device)
    v += 1
    if needles:  # they score 34, and every other key 0
        q[..., 0] = 16
        k[0, [70, KEYS - 300], 0, 0] = 24
        v[0, 70], v[0, KEYS - 300] = 2, 4
    out = foveal.attention(q.to(FP8), k.to(FP8), v.to(FP8))
    assert (out.float() / (3 if needles else 1) - 1).abs().max().item() <= 2**-7


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 128), (512, 64), (512, 128), (512, 256)])
@pytest.mark.parametrize("mean", [0, 2], ids=["centred", "offset"])
def test_error_does_not_grow_with_the_number_of_keys(gpu, heads, head_dim, mean):
    """Values of one sign make the sum grow steadily, so that each term loses more bits."""
    q, k, v = gaussians("cuda", *((tokens, 1, head_dim) for tokens in (128, KEYS, KEYS)))
    q, k, v = (foveal.quantize(x[None], per="tensor") for x in (q, k, v + mean))

    def error(keys, heads):
        all_heads = foveal.Quantized(
            q.data.view(torch.uint8).repeat(1, 1, heads, 1).view(FP8), q.scale
        )
        cut = [foveal.Quantized(x.data[:, :keys], x.scale) for x in (k, v)]
        out = foveal.attention(all_heads, *cut, out_dtype="float32")[0]
        expected = attention_in_fp64(*(x.data[0].float().double() * x.scale for x in (q, *cut)))
        return relative_error(out, expected.expand_as(out))

    # The error levels off once a sum has 1024 terms. With one head, 2048 keys would be split into
    # shorter sums than that, so the baseline has many.
    assert error(KEYS, heads) <= min(BOUNDS["e4m3"], 1.1 * error(2048, 512) + 2**-9)
