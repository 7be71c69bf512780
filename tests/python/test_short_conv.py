"""`short_conv` through its public functions. The fixed cases cover sizes and layouts."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from foveal import reference
from foveal.check.case import gaussian
from support import assert_close, assert_refuses, assert_same, indices, reports, zeros

CHANNELS = 24


def normal(*shape, dtype="bfloat16", seed=0):
    return gaussian(np.random.default_rng([seed, *shape]), shape, dtype)


def put(back_end, arguments):
    return {
        name: back_end.put(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize("columns", [3, 4])
def test_pieces_give_the_bits_of_the_whole(back_end, columns):
    x, weight = back_end.put(normal(2, 40, CHANNELS)), back_end.put(normal(CHANNELS, 4))
    whole, last = foveal.short_conv(x, weight, state_columns=columns)
    assert_close(whole, reference.short_conv(x, weight)[0])
    assert_same(last, reference.to_numpy(x)[:, -columns:].mT)

    state, pool = None, back_end.put(zeros(3, CHANNELS, columns))
    slots = back_end.put(indices(2, 0))
    for piece in map(slice, (0, 1, 3, 3, 4, 30), (1, 3, 3, 4, 30, 40)):
        out, state = foveal.short_conv(x[:, piece], weight, state=state, state_columns=columns)
        assert_same(out, whole[:, piece])
        out, updated = foveal.short_conv(x[:, piece], weight, state=pool, state_slots=slots)
        assert_same(out, whole[:, piece])
        assert updated is pool
    assert_same(state, last)
    assert_same(reference.to_numpy(pool)[[2, 0]], last)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_nan_reaches_only_the_outputs_that_weigh_it(back_end, width):
    x = normal(30, CHANNELS)
    x[[9, 19], 5] = np.nan
    arguments = {"x": x, "weight": normal(CHANNELS, width), "cu_seqlens": indices(0, 20, 30)}
    out, _ = foveal.short_conv(**put(back_end, arguments))
    spoiled = np.argwhere(np.isnan(reference.to_numpy(out))).tolist()
    assert spoiled == [[token, 5] for token in (*range(9, 9 + width), 19)]

    gradients = foveal.short_conv_backward(**put(back_end, arguments | {"d_out": x}))
    assert np.isfinite(reference.to_numpy(gradients.x)[20:]).all()


def test_huge_sums_stay_finite(back_end):
    x = np.resize(np.array([-1e30, -200, -90, 0, 90, 200, 1e30], np.float32), (1, 7, 8))
    arguments = {"x": x, "weight": np.ones((8, 1), np.float32)}
    out, _ = foveal.short_conv(**put(back_end, arguments))
    np.testing.assert_allclose(reference.to_numpy(out), np.maximum(x, 0), rtol=1e-6, atol=1e-30)
    d_x = foveal.short_conv_backward(**put(back_end, arguments | {"d_out": np.ones_like(x)})).x
    np.testing.assert_allclose(reference.to_numpy(d_x), np.heaviside(x, 0.5), rtol=0, atol=1e-4)


def test_buffers_are_returned_and_absent_results_are_none(back_end):
    arguments = put(back_end, {"x": normal(1, 9, CHANNELS), "weight": normal(CHANNELS, 4)})
    buffer = back_end.put(zeros(1, 9, CHANNELS))
    out, state = foveal.short_conv(**arguments, out=buffer, output_final_state=False)
    assert out is buffer
    assert state is None
    d_x = back_end.put(zeros(1, 9, 2 * CHANNELS))[..., CHANNELS:]
    gradients = foveal.short_conv_backward(out, **arguments, d_x=d_x)
    assert gradients.x is d_x
    assert gradients[2:] == (None, None)
    assert_close(d_x, reference.short_conv_backward(out, **arguments)["x"])


GOOD = {
    "x": zeros(2, 5, 8),
    "weight": zeros(8, 4),
    "state": zeros(3, 8, 3),
    "state_slots": indices(2, 0),
    "out": zeros(2, 5, 8),
}
PACKED = {"x": zeros(10, 8), "out": zeros(10, 8), "cu_seqlens": indices(0, 5, 10)}
NO_STATE = {"state": None, "state_slots": None}

# The arguments that differ from a good call's, and what the message must say.
BAD_VALUES = [
    ({"x": zeros(5, 8)}, r"^x .*\[5, 8\].*cu_seqlens"),
    ({"x": zeros()} | NO_STATE, r"^x .*\[\]"),
    ({"cu_seqlens": indices(0, 5, 10)}, r"^x .*cu_seqlens"),
    ({"weight": zeros(8, 1, 4)} | NO_STATE, r"^weight .*\[8, 1, 4\]"),
    ({"weight": zeros(4, 4)}, r"^weight .*\[4, 4\].*\[8, 4\]"),
    ({"weight": zeros(8, 5)} | NO_STATE, r"^weight has width 5.*1 to 4"),
    ({"weight": zeros(8, 0)} | NO_STATE, r"^weight has width 0"),
    ({"bias": zeros(4)}, r"^bias .*\[4\]"),
    ({"activation": "gelu"}, r"^activation .*'gelu'"),
    ({"out": zeros(2, 8, 5)}, r"^out .*\[2, 8, 5\]"),
    ({"state": zeros(3, 8, 2)}, r"state has 2 columns.*3 to 4"),
    ({"state": zeros(3, 3, 8)}, r"state has 8 columns"),
    ({"state": zeros(3, 4, 3)}, r"state .*\[3, 4, 3\]"),
    ({"state": zeros(3, 8)}, r"state .*\[3, 8\]"),
    ({"state_slots": None}, r"state .*\[3, 8, 3\].*\[2, 8, 3\]"),
    ({"state": None}, r"^state_slots .*None"),
    ({"state_columns": 4}, r"^state_columns .*3, got 4"),
    ({"state_columns": 2} | NO_STATE, r"^state_columns must be from 3 to 4, got 2"),
    ({"state_slots": indices(0)}, r"^state_slots .*\[1\]"),
    ({"state_slots": indices(0, 3)}, r"^state_slots\[1\] is 3.*below 3"),
    ({"state_slots": indices(1, 1)}, r"^state_slots .*slot 1"),
    (PACKED | {"cu_seqlens": indices(0, 6, 5)}, r"^cu_seqlens\[2\] is 5"),
    (PACKED | {"cu_seqlens": indices(0, 5, 11)}, r"^cu_seqlens\[2\] is 11"),
    (PACKED | NO_STATE | {"cu_seqlens": np.array(2)}, r"^cu_seqlens .*\[\]"),
    (PACKED | NO_STATE | {"cu_seqlens": indices()}, r"^cu_seqlens is empty"),
]
BAD_TYPES = [
    ({"x": zeros(2, 5, 8, dtype=np.int32)}, r"^x has dtype int32"),
    ({"weight": None} | NO_STATE, r"^weight must be"),
    ({"bias": 1.0}, r"^bias must be"),
    ({"out": zeros(2, 5, 8, dtype=np.float32)}, r"^out has dtype float32.*bfloat16"),
    ({"state": zeros(3, 8, 3, dtype=np.float32)}, r"state has dtype float32.*bfloat16"),
    ({"state_slots": zeros(2)}, r"^state_slots has dtype bfloat16"),
    ({"state_columns": 3.0}, r"^state_columns must be an integer"),
]


@pytest.mark.parametrize(
    ("changes", "message", "error"),
    [*((*row, ValueError) for row in BAD_VALUES), *((*row, TypeError) for row in BAD_TYPES)],
)
def test_bad_input_is_refused(back_end, monkeypatch, changes, message, error):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    assert_refuses(back_end, foveal.short_conv, GOOD | changes, error, message)


def test_an_output_must_not_overlap_an_input(back_end):
    x, weight = back_end.put(zeros(2, 8, 3)), back_end.put(zeros(3, 4))
    with pytest.raises(ValueError, match=r"^out overlaps x"):
        foveal.short_conv(x, weight, out=x)
    with pytest.raises(ValueError, match=r"^final_state overlaps x"):
        foveal.short_conv(x, weight, state=x[:, :3], state_slots=back_end.put(indices(0, 1)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"d_out": zeros(2, 4, 8)}, ValueError, r"^d_out .*\[2, 4, 8\]"),
        ({"d_out": zeros(2, 5, 8, dtype=np.float32)}, TypeError, r"^d_out has dtype float32"),
        ({"d_final_state": zeros(2, 8, 4)}, ValueError, r"^d_final_state .*\[2, 8, 3\]"),
        ({"bias": zeros(4)}, ValueError, r"^bias .*\[4\]"),
        ({"state": zeros(2, 8, 2)}, ValueError, r"^initial_state has 2 columns"),
    ],
)
def test_bad_input_to_the_backward_pass(back_end, changes, error, message):
    good = {"d_out": GOOD["out"], "x": GOOD["x"], "weight": GOOD["weight"], "state": zeros(2, 8, 3)}
    with pytest.raises(error, match=message):
        foveal.short_conv_backward(**put(back_end, good | changes))


@pytest.mark.parametrize(
    ("argument", "values", "written"),
    [
        ("state_slots", [4, 2**31 - 1, 1], [1]),
        ("cu_seqlens", [-7, 4, 9, 2**31 - 1], [3]),
        ("cu_seqlens", [12, 9, 4, 0], []),
    ],
)
def test_no_state_is_stored_through_a_bad_index(kernels, monkeypatch, argument, values, written):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    arguments = {"x": np.ones((12, 8), bfloat16), "weight": zeros(8, 4), "state": zeros(4, 8, 3)}
    arguments |= {"cu_seqlens": indices(0, 4, 9, 12), "state_slots": indices(0, 3, 1)}
    with reports("short_conv", argument):
        _, pool = foveal.short_conv(**put(kernels, arguments | {argument: indices(*values)}))
    assert reference.to_numpy(pool).any((1, 2)).nonzero()[0].tolist() == written
