"""Each channel of V keeps its precision, whatever size the others have."""

import numpy as np
import pytest

from foveal import reference
from foveal.check.compare import BOUNDS
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.caches import PER_SLOT
from foveal.check.paged.lists import ranked

PREFILL = {"requests": [(24, 700)], "lists": ranked(5), "kv_heads": 1}
ONE, HALF, MOST = slice(77, 78), slice(0, None, 2), slice(1, None)

# The type, the channels that stand out, their mean and spread, and the others' spread.
VALUES = [
    ("bfloat16", ONE, 1000, 0, 1),
    ("bfloat16", ONE, 1e8, 0, 1),
    ("bfloat16", ONE, 0, 1e30, 1e-30),
    ("bfloat16", HALF, -1e12, 1e12, 1),
    ("bfloat16", MOST, 0, 1, 1e-20),
    ("bfloat16", ONE, 1e-32, 0, 1e-35),
    ("float16", ONE, 1000, 0, 1),
    ("float16", HALF, -60000, 0, 0.01),
]


def assert_channels_close(back_end, case, arrays, channels):
    out = reference.to_numpy(case.results(back_end.device, arrays)["out"])
    expected = case.expected(arrays).out
    large = np.zeros(case.head_dim, bool)
    large[channels] = True
    for part in (large, ~large):
        # One channel has too few numbers for its error to be steady.
        bound = BOUNDS[case.dtype] * (1 if part.sum() > 1 else 1.5)
        assert reference.relative_error(out[..., part], expected[..., part]) < bound


def with_outliers(case, channels, mean, spread, other_spread):
    arrays = case.inputs()
    gaussian = arrays["v_cache"].astype(np.float32)
    values = gaussian * other_spread
    values[..., channels] = mean + spread * gaussian[..., channels]
    return arrays | {"v_cache": values.astype(arrays["v_cache"].dtype)}


@pytest.mark.parametrize("values", VALUES, ids=str)
def test_prefill(back_end, kernel_set, values):
    dtype, channels, *sizes = values
    case = PagedCase("outliers", dtype=dtype, **PREFILL)
    assert_channels_close(back_end, case, with_outliers(case, channels, *sizes), channels)


@pytest.mark.parametrize("rows", [1, 4])
def test_split_decode(back_end, kernel_set, rows):
    case = PagedCase("outliers", requests=decode(700, rows=rows), lists=ranked(5), group=16)
    assert_channels_close(back_end, case, with_outliers(case, HALF, 1e20, 0, 1), HALF)


@pytest.mark.parametrize(
    ("dtype", "scales", "size"),
    [("bfloat16", PER_SLOT, 1e20), ("bfloat16", ("h", "h"), 1e-20), ("float16", PER_SLOT, 1000)],
)
def test_an_fp8_cache(back_end, kernel_set, dtype, scales, size):
    case = PagedCase("outliers", dtype=dtype, fp8="e5m2", scales=scales, value_size=size, **PREFILL)
    arrays = with_outliers(case, ONE, 57344, 0, 2**-20)
    assert_channels_close(back_end, case, arrays, ONE)


def test_channels_of_zeros_cost_the_others_no_precision(kernels, kernel_set):
    """Partial results in bf16 would err by 2.6e-3."""
    case = PagedCase("zeros", head_dim=96, **PREFILL)
    arrays = with_outliers(case, HALF, 0, 0, 1)
    out = case.results(kernels.device, arrays)["out"]
    assert reference.relative_error(out, case.expected(arrays).out) < 2.3e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_infinite_channel_leaves_no_wrong_number(back_end, kernel_set, dtype):
    case = PagedCase("infinity", dtype=dtype, **PREFILL)
    expected = case.expected(case.inputs()).out
    arrays = with_outliers(case, ONE, np.inf, 0, 1)
    out = reference.to_numpy(case.results(back_end.device, arrays)["out"])
    assert not np.isfinite(out[..., ONE]).any()
    np.testing.assert_allclose(np.where(np.isfinite(out), out, expected), expected, atol=5e-3)
