"""FP8 keys that the portable kernel dequantizes first, under scales of every size."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.case import FP8_TYPES
from support import assert_close


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")


def shared_keys():
    """So many rows share them that the portable kernel dequantizes them first."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 16, 64))
    return [x.astype(FP8_TYPES["e4m3"]) for x in (q, k[:, :, :1], v[:, :, :1])]


@pytest.mark.parametrize("scale", [1e-38, 1 / 8, 4])
def test_dequantized_fp8_is_the_same_with_an_lse(kernels, scale):
    inputs = [kernels.put(x) for x in shared_keys()]
    plain = foveal.attention(*inputs, scale=scale, out_dtype="float32")
    out, lse = foveal.attention(*inputs, scale=scale, out_dtype="float32", return_lse=True)
    expected, expected_lse = reference.attention(*shared_keys(), scale=scale, return_lse=True)
    np.testing.assert_array_equal(reference.to_numpy(plain), reference.to_numpy(out))
    assert_close(out, expected)
    assert np.abs(reference.to_numpy(lse) - expected_lse).max() < 1e-3
