"""The delta rule is exact at any strength of gate, and a gate never acts on the past."""

import numpy as np
import pytest

import foveal
from delta_support import assert_near, inputs, put
from foveal import reference
from foveal.reference import to_numpy
from support import assert_same

pytestmark = [
    pytest.mark.usefixtures("kernel_set"),
    pytest.mark.parametrize("per_channel", [True, False], ids=["kda", "gdn"]),
    pytest.mark.parametrize("dtype", ["bfloat16", "float16"]),
]


def head_of(tokens, dtype, per_channel):
    arrays = inputs((1, tokens), heads=1, dtype=dtype)
    return arrays if per_channel else arrays | {"g": arrays["g"][..., 0].copy()}


@pytest.mark.parametrize("reset", [17, 22, 28, 40])  # odd, and at each level's border
def test_a_reset_leaves_nothing_of_what_came_before(back_end, dtype, per_channel, reset):
    arrays = head_of(52, dtype, per_channel)
    arrays["g"][:, reset] = -np.inf
    quiet = foveal.delta_rule(**put(back_end, arrays))
    arrays["v"][:, :reset] *= 1e12 if dtype == "bfloat16" else 1e3
    out, state = foveal.delta_rule(**put(back_end, arrays))
    assert_same(out[:, reset:], quiet[0][:, reset:])
    assert_same(state, quiet[1])
    assert_near(to_numpy(out)[:, reset:], reference.delta_rule(**arrays)[0][:, reset:], dtype)


@pytest.mark.parametrize("changed", [1, 6, 12, 24])
def test_later_gates_leave_the_bits_of_earlier_outputs(back_end, dtype, per_channel, changed):
    arrays = head_of(40, dtype, per_channel)
    before, _ = foveal.delta_rule(**put(back_end, arrays))
    arrays["g"][:, changed:] *= 37
    arrays["g"][:, changed + 2] = -np.inf
    after, _ = foveal.delta_rule(**put(back_end, arrays))
    assert_same(after[:, :changed], before[:, :changed])
