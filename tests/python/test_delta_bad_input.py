"""Bad input to `delta_rule` raises before anything is written, or on a GPU does no harm."""

from contextlib import nullcontext

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from delta_support import assert_near, inputs, put, states
from foveal import Bounded, Softplus, reference
from foveal.check.case import arrays_of, read_results
from foveal.check.memory import ROW_MAJOR, Placed
from support import assert_same, reports


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


SIZES = {"heads": 2, "group": 2, "key_dim": 16, "value_dim": 8}
PACKED = inputs((10,), **SIZES) | {"cu_seqlens": np.array([0, 5, 10])}
NO_POOL = {"state_slots": None}
STEPS = {"step_states": zeros(10, 4, 8, 16), "step_slots": np.arange(10).reshape(2, 5)}

# The arguments that differ from a good call's, and what the message must say.
BAD_VALUES = [
    ({"q": zeros(5, 16, dtype=bfloat16)}, r"^q .*\[5, 16\]"),
    ({"q": zeros(dtype=bfloat16)} | NO_POOL, r"^q .*\[\]"),
    ({"v": zeros(3, dtype=bfloat16)} | NO_POOL, r"^v .*\[3\]"),
    ({"k": zeros(2, 5, 4, 16, dtype=bfloat16)}, r"^k .*\[2, 5, 4, 16\]"),
    ({"v": zeros(2, 5, 3, 8, dtype=bfloat16)}, r"^v has 3 heads.*2 heads"),
    ({"v": zeros(2, 5, 4, 257, dtype=bfloat16)}, r"^v .*257.*256"),
    ({"g": zeros(2, 5, 2, 16)}, r"^g .*\[2, 5, 2, 16\]"),
    ({"g": zeros(2, 5, 4, 8)}, r"^g .*\[2, 5, 4, 8\]"),
    ({"beta": zeros(2, 5, 2)}, r"^beta .*\[2, 5, 2\]"),
    ({"out": zeros(2, 5, 4, 16)}, r"^out .*\[2, 5, 4, 16\]"),
    ({"state": zeros(3, 4, 16, 8)}, r"state .*\[3, 4, 16, 8\]"),
    ({"state": zeros(3, 2, 8, 16)}, r"state .*\[3, 2, 8, 16\]"),
    (NO_POOL, r"state has 3 states.*2 sequences"),
    ({"state": None}, r"^state_slots .*None"),
    ({"state_slots": np.array([0])}, r"^state_slots .*\[1\]"),
    ({"state_slots": np.array([0, 3])}, r"^state_slots\[1\] is 3.*below 3"),
    ({"state_slots": np.array([1, 1])}, r"^state_slots .*slot 1"),
    ({"cu_seqlens": np.array([0, 5, 10])}, r"^q .*cu_seqlens"),
    (PACKED | {"cu_seqlens": np.array([0, 6, 5])}, r"^cu_seqlens.*5"),
    (PACKED | {"cu_seqlens": np.array([0, 5, 11])}, r"^cu_seqlens.*11"),
    (PACKED | NO_POOL | {"cu_seqlens": np.array(2)}, r"^cu_seqlens .*\[\]"),
    (PACKED | NO_POOL | {"cu_seqlens": zeros(0, dtype=np.int32)}, r"^cu_seqlens is empty"),
    ({"decay": Softplus(zeros(2))}, r"^A_log .*\[2\]"),
    ({"decay": Softplus(None)}, r"^A_log is absent"),
    ({"decay": Softplus(zeros(4), zeros(4))}, r"^dt_bias .*\[4\]"),
    ({"decay": Bounded(5)}, r"^lower_bound is 5.*negative"),
    ({"scale": float("inf")}, r"^scale .*inf"),
    ({"allow_neg_eigval": True}, r"^allow_neg_eigval .*sigmoid_beta"),
    ({"chunk_states": zeros(1, 4, 8, 16)}, r"^chunk_states has 1 .*at least 2"),
    (STEPS | {"step_slots": None}, r"^step_states .*step_slots"),
    (STEPS | {"step_slots": np.arange(8).reshape(2, 4)}, r"^step_slots has 4 .*5"),
    (STEPS | {"step_slots": np.arange(1, 11).reshape(2, 5)}, r"^step_slots\[1, 4\] is 10"),
    (STEPS | NO_POOL | {"accepted_tokens": np.array([1, 6])}, r"^accepted_tokens\[1\] is 6"),
]
BAD_TYPES = [
    ({"q": [1.0]}, r"^q .*list"),
    ({"g": None}, r"^g .*None"),
    ({"v": 3, "out": None}, r"^v .*int"),
    ({"v": 3} | NO_POOL, r"^v .*int"),
    ({"k": zeros(2, 5, 2, 16)}, r"^k .*float32"),
    ({"beta": zeros(2, 5, 4, dtype=np.float64)}, r"^beta .*float64"),
    ({"state": zeros(3, 4, 8, 16, dtype=np.int32)}, r"state .*int32"),
    ({"state_slots": zeros(2)}, r"^state_slots .*float32"),
    (PACKED | NO_POOL | {"cu_seqlens": [0, 5, 10]}, r"^cu_seqlens .*list"),
    ({"decay": "softplus"}, r"^decay .*str"),
    ({"decay": Softplus(1.5)}, r"^A_log .*float"),
    ({"decay": Bounded("low")}, r"^lower_bound .*string"),
    ({"normalize_qk": "yes"}, r"^normalize_qk .*string"),
]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [(ValueError, *bad) for bad in BAD_VALUES] + [(TypeError, *bad) for bad in BAD_TYPES],
)
def test_it_raises_and_writes_nothing(kind, changes, message):
    good = inputs((2, 5), **SIZES) | {"state": states(3, 4, 8, 16), "state_slots": np.array([2, 0])}
    good["out"] = np.ones((10, 4, 8) if changes.get("q") is PACKED["q"] else (2, 5, 4, 8), bfloat16)
    arguments = good | changes
    before = {name: x.copy() for name, x in arguments.items() if isinstance(x, np.ndarray)}
    with pytest.raises(kind, match=message):
        foveal.delta_rule(**arguments)
    for name, array in before.items():
        assert_same(arguments[name], array)


def test_a_gradient_is_refused_and_a_changed_pool_is_noticed():
    torch = pytest.importorskip("torch")
    arrays = {name: torch.from_numpy(x) for name, x in inputs(dtype="float32").items()}
    a_log = torch.nn.Parameter(torch.zeros(2))
    pool = torch.from_numpy(states(2))
    arrays |= {"decay": Softplus(a_log), "state": pool, "state_slots": torch.arange(2)}
    with pytest.raises(NotImplementedError, match=r"^A_log requires a gradient.* state_slots"):
        foveal.delta_rule(**arrays)
    loss = (a_log[:, None, None] * pool).sum()
    with torch.no_grad():
        foveal.delta_rule(**arrays)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_the_gpu_checks_indices_on_request(kernels, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    arrays = put(kernels, inputs() | {"state": states(3), "state_slots": np.array([0, 3])})
    with pytest.raises(ValueError, match=r"^state_slots\[1\] is 3"):
        foveal.delta_rule(**arrays)
    assert_same(arrays["state"], states(3))


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("wild", [3, 2**32, 2**63 - 1, -(2**63)])
def test_on_the_gpu_a_wild_slot_is_padding(kernels, wild, tokens):
    arrays = inputs((2, tokens), heads=1)
    expected = reference.delta_rule(**arrays, state=states(3, 1), state_slots=np.array([-1, 1]))
    pool = Placed(kernels.device, states(3, 1), ROW_MAJOR)
    slots = kernels.put([wild, 1], np.int64)
    with nullcontext() if wild < 0 else reports("delta_rule", "state_slots"):
        out, _ = foveal.delta_rule(**put(kernels, arrays), state=pool.array, state_slots=slots)
    after = pool.read("state")
    assert_near(out, expected[0])
    assert_near(after[1], expected[1][1])
    assert_same(after[::2], states(3, 1)[::2])


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize(
    "offsets", [[0, 150, 2, 200], [-7, 1, 2, 2**31 - 1], [2**40, -(2**40), 2**40, 0]], ids=str
)
def test_on_the_gpu_wild_offsets_stay_in_bounds(kernels, offsets, tokens):
    read = inputs((tokens,), heads=1)
    read |= {"cu_seqlens": np.array(offsets), "state_slots": np.array([0, 2, 4])}
    written = {"state": states(5, 1), "chunk_states": states(2, 1), "out": read["v"]}
    read, written = (
        {name: Placed(kernels.device, array, ROW_MAJOR) for name, array in arrays.items()}
        for arrays in (read, written)
    )
    with reports("delta_rule", "cu_seqlens"):
        foveal.delta_rule(**arrays_of(read), **arrays_of(written))
    results = read_results(read, written)
    assert all(np.isfinite(values).all() for values in results.values())  # the guards hold NaN
    assert_same(results["state"][1::2], states(5, 1)[1::2])


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("end", [1, 201])
def test_on_the_gpu_a_sequence_with_bad_offsets_writes_no_state(kernels, tokens, end):
    arrays, first = inputs((tokens,), heads=1), tokens - 1
    _, expected = reference.delta_rule(
        **arrays, cu_seqlens=np.array([0, first]), state=states(2, 1)[1:]
    )
    indices = {"cu_seqlens": np.array([0, first, end]), "state_slots": np.array([1, 0])}
    with reports("delta_rule", "cu_seqlens"):
        _, pool = foveal.delta_rule(**put(kernels, arrays | indices | {"state": states(2, 1)}))
    assert_same(pool[0], states(2, 1)[0])
    assert_near(pool[1:], expected)
