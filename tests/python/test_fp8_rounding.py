"""What `quantize` and `append_kv` make of numbers that are huge, tiny or not finite."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.case import FP8_TYPES
from support import bfloat16, indices, qkv

ROUNDING = {"e4m3": 3e-2, "e5m2": 6e-2}


def appended(back_end, x, fp8, scale):
    """The real values that a cache holds after x, [T, H, D], has gone into it."""
    shape = (1, 16, *x.shape[1:])
    scales = np.ones((*shape[:-1], 1)) if scale is None else scale
    caches = [
        foveal.Quantized(back_end.put(np.zeros(shape), FP8_TYPES[fp8]), back_end.put(scales, "f"))
        for _ in "kv"
    ]
    x = back_end.put(x)
    foveal.append_kv(x, x, *caches, back_end.put(indices(*range(len(x)))))
    return reference.dequantize(caches[1])[0, : len(x)]


def quantized(back_end, x, fp8, scale):
    return reference.dequantize(foveal.quantize(back_end.put(x), fp8, scale=scale))


@pytest.mark.parametrize("stored", [quantized, appended])
@pytest.mark.parametrize("fp8", FP8_TYPES)
class TestEachWayIn:
    @pytest.mark.parametrize("scale", [None, 1e-3, 1e-30])
    def test_only_finite_numbers_stay_finite(self, back_end, stored, fp8, scale):
        x = np.resize([1, np.inf, -3e38, -np.inf, np.nan], (3, 2, 16)).astype(bfloat16)
        finite = np.isfinite(stored(back_end, x, fp8, scale))
        np.testing.assert_array_equal(finite, np.isfinite(x.astype("f")))

    @pytest.mark.parametrize("size", [1e-30, 1e-10, 1e30])
    def test_a_found_scale_fits_any_size(self, back_end, stored, fp8, size):
        x = (size * np.random.default_rng(0).standard_normal((16, 2, 64))).astype(bfloat16)
        assert reference.relative_error(stored(back_end, x, fp8, None), x) <= ROUNDING[fp8]


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("sizes", [(1, 1, 1e6), (1, 1, 1e-20), (1e-20, 1e20, 1), (0, 0, 1)])
def test_a_batch_entry_does_not_depend_on_the_others(back_end, sizes):
    inputs = qkv()
    for x, size in zip(inputs, sizes, strict=True):
        x[1] *= bfloat16(size)
    out = foveal.attention(*(foveal.quantize(back_end.put(x)) for x in inputs))
    for actual, expected in zip(reference.to_numpy(out), reference.attention(*inputs), strict=True):
        assert reference.relative_error(actual, expected) <= 7e-2
