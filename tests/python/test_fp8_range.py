"""FP8 inputs whose sizes are far from 1, and that no scale brings back."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.case import FP8_TYPES
from support import assert_close


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")


@pytest.mark.parametrize(
    ("fp8", "q_size", "k_size"),
    [("e5m2", 8000, 2**-13), ("e5m2", 2**-13, 8000), ("e4m3", 64, 2**-6)],
)
def test_widened_fp8_keeps_the_range_of_each_query(kernels, fp8, q_size, k_size):
    """The portable kernel scales Q in fp16 if a row fits. Here every third may not."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 16, 64))
    q[:, np.arange(200) % 3 > 0] /= 32
    stored = [x.astype(FP8_TYPES[fp8]) for x in (q * q_size, k[:, :, :1] * k_size, v[:, :, :1])]
    scale = 1 if fp8 == "e4m3" else 1 / 8
    out = foveal.attention(*map(kernels.put, stored), scale=scale, out_dtype="float32")
    assert_close(out, reference.attention(*stored, scale=scale))


def shared_keys():
    """So many rows share them that the portable kernel widens them first."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 16, 64))
    return [x.astype(FP8_TYPES["e4m3"]) for x in (q, k[:, :, :1], v[:, :, :1])]


@pytest.mark.parametrize("scale", [1e-45, 1e-38, 1e-11])
def test_widened_fp8_takes_a_tiny_scale(kernels, scale):
    out = foveal.attention(*map(kernels.put, shared_keys()), scale=scale, out_dtype="float32")
    assert_close(out, reference.attention(*shared_keys(), scale=scale))


def test_widened_fp8_keeps_a_large_lse_precise(kernels):
    _, lse = foveal.attention(*map(kernels.put, shared_keys()), scale=4, return_lse=True)
    _, expected = reference.attention(*shared_keys(), scale=4, return_lse=True)
    assert np.abs(reference.to_numpy(lse) - expected).max() < 1e-3
