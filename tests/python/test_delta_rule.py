"""`delta_rule` as a user calls it, its reference and checker, and faults reported of its peers."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from delta_support import assert_near, assert_recurs, inputs, put, states
from foveal import Bounded, Softplus, reference
from foveal.check import Mismatch, delta_case
from foveal.check.delta_case import DeltaCase
from foveal.check.memory import Host, TorchDevice
from foveal.reference import to_numpy
from support import assert_same


def test_the_reference_on_two_tokens_worked_by_hand():
    # S decays from [2, 4] to [1, 4], gains 0.5 * (3 - 1) * [1, 0], decays to [2, 1],
    # and gains (0 - 3) * [1, 1].
    q, k = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0], [1, 1]])
    v, g, beta = np.array([[3.0], [0]]), np.log([[0.5, 1], [1, 0.25]]), np.array([0.5, 1])
    arrays = (x[None, :, None] for x in (q, k, v, g, beta))
    out, state = reference.delta_rule(*arrays, state=np.array([[[[2.0, 4]]]]), scale=10)
    np.testing.assert_allclose(out.ravel(), [60, -20])
    np.testing.assert_allclose(state.ravel(), [-1, -2])


@pytest.mark.parametrize(
    ("decay", "log_decay"),
    [
        (Softplus(np.log([3.0]), np.array([-1.0])), -3 * math.log(2)),
        (Bounded(-4, np.log([math.log(3) / 2]), np.array([1.0])), -3),
        (Bounded(-2, None, np.array([-1.0])), -1),
    ],
)
def test_the_references_activations(decay, log_decay):
    one = np.ones((1, 1, 1, 1))
    _, state = reference.delta_rule(one, one, one, one[0], 0 * one[0], state=one, decay=decay)
    assert state.item() == pytest.approx(math.exp(log_decay))


@pytest.mark.parametrize("per_channel", [True, False], ids=["kda", "gdn"])
def test_the_reference_agrees_with_transformers(per_channel):
    pytest.importorskip("transformers")
    from foveal.bench import delta_contenders, delta_problem

    shape = delta_problem.Shape(2, 70, heads=4, group=2, head_dim=16, per_channel=per_channel)
    problem = delta_problem.Problem(delta_problem.Inputs(shape, "cpu"), "softplus", "slow")
    assert problem.error_of(*delta_contenders.transformers(problem)()) < 5e-3


POOL = DeltaCase("pool", tokens=(70, 3, 9), key_dim=16, pool=True, padding=(1,), margins=(0, 2))


def unused_slot(arrays, holding_nan):
    unused = set(range(len(arrays["state"]))) - set(arrays["state_slots"])
    return next(s for s in unused if np.isnan(arrays["state"][s]).all() == holding_nan)


FAULTS = {
    "a small error": (lambda a: ("out", ..., 1.01 * a["out"]), "out has relative error"),
    "an unwritten margin": (lambda a: ("out", -1, np.nan), "the row is empty"),
    "a wrong state": (lambda a: ("state", a["state_slots"][2], 1), "state has relative error"),
    "a stray update": (lambda a: ("state", unused_slot(a, False), np.nan), "was changed"),
    "a stray write": (lambda a: ("state", unused_slot(a, True), 0), "was changed"),
    "a write to an input": (lambda a: ("g", 0, 7), "input g"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_checker_catches_a_fault(fault, monkeypatch):
    damage, message = FAULTS[fault]
    POOL.run(Host())
    delta_rule_into = delta_case.delta_rule_into

    def faulty(**arguments):
        delta_rule_into(**arguments)
        name, index, value = damage(arguments)
        arguments[name][index] = value

    monkeypatch.setattr(delta_case, "delta_rule_into", faulty)
    with pytest.raises(Mismatch, match=message):
        POOL.run(Host())


def test_a_case_spreads_its_heads_and_slices_a_projection_in_torch():
    pytest.importorskip("torch")
    options = {"key_dim": 16, "group": 2, "spread_to_heads": 5, "projection": 8, "steady": True}
    assert DeltaCase("spread", tokens=900, **options).run(TorchDevice("cpu")) > 0


def test_without_slots_the_state_is_new_and_fp32(back_end):
    before = states(2).astype(bfloat16)
    initial = back_end.put(before)
    out, state = assert_recurs(**put(back_end, inputs()), state=initial)
    assert type(out) is type(state) is type(initial)
    assert "bfloat16" in str(out.dtype)
    assert "float32" in str(state.dtype)
    assert_same(initial, before)


def test_buffers_are_filled_and_returned(back_end):
    arrays = put(back_end, inputs() | {"state": states(4), "state_slots": np.array([3, 0])})
    arrays["chunk_states"] = back_end.put(np.full((4, 2, 64, 64), np.nan, np.float32))
    expected = reference.delta_rule_results(**arrays)
    buffer = back_end.put(np.full((2, 70, 2, 64), np.nan, bfloat16))
    out, pool = foveal.delta_rule(**arrays, out=buffer)
    assert out is buffer
    assert pool is arrays["state"]
    for name, wanted in expected.items():
        assert_near((arrays | {"out": out})[name], wanted)


def test_a_prefix_resumes_from_its_chunk_state(back_end):
    arrays = put(back_end, inputs((1, 150)))
    saved = back_end.put(np.full((3, 2, 64, 64), np.nan, np.float32))
    foveal.delta_rule(**arrays, chunk_states=saved)
    out, state = foveal.delta_rule(**{n: x[:, 128:] for n, x in arrays.items()}, state=saved[2:])
    whole_out, whole_state = reference.delta_rule(**arrays)
    assert_near(out, whole_out[:, 128:])
    assert_near(state, whole_state)


def test_rejected_drafts_leave_no_trace(back_end):
    first, second = inputs((1, 4), seed=1), inputs((1, 4), seed=2)
    pool, slots = back_end.put(states(6)), back_end.put([[4, 0, 5, 2]], np.int32)
    kept = {name: np.concatenate([first[name][:, :2], second[name]], 1) for name in first}
    expected, _ = reference.delta_rule(**kept, state=states(6)[4:5])
    for arrays, accepted in ((first, 1), (second, 2)):
        out, state = foveal.delta_rule(
            **put(back_end, arrays),
            state=pool,
            step_states=pool,
            step_slots=slots,
            accepted_tokens=back_end.put([accepted], np.int32),
            output_final_state=False,
        )
    assert state is None
    assert_near(out, expected[:, 2:])
    assert_same(to_numpy(pool)[[1, 3]], states(6)[[1, 3]])


@pytest.mark.parametrize("tokens", [2, 100])
def test_a_nan_gate_is_not_hidden(back_end, tokens):
    arrays = inputs((2, tokens))
    arrays["g"][1, 0, 1, 5] = np.nan
    out, _ = foveal.delta_rule(**put(back_end, arrays), state=back_end.put(states(2)))
    assert np.isnan(to_numpy(out)).any(axis=(1, 3)).tolist() == [[False, False], [False, True]]


def test_a_repeated_key_stays_finite(back_end):
    """https://github.com/vllm-project/FlashKDA/pull/10"""
    tokens = 1024 if back_end.name == "emulator" else 16384
    period = inputs((1, 16), heads=1, key_dim=128)
    key = np.tile(period["k"][:, :1] * bfloat16(8), (1, tokens, 1, 1))
    v = np.tile(period["v"], (1, tokens // 16, 1, 1))
    g, beta = np.full(v.shape, -12, bfloat16), np.full(v.shape[:-1], 8, bfloat16)
    arrays = put(back_end, {"q": key, "k": key, "v": v, "g": g, "beta": beta})
    options = {"normalize_qk": True, "sigmoid_beta": True, "decay": Bounded(-5)}
    out, state = foveal.delta_rule(**arrays, **options)
    wanted_out, wanted_state = reference.delta_rule(**arrays, **options)
    assert reference.relative_error(wanted_out, to_numpy(v) * 128**-0.5) < 1e-3
    assert reference.relative_error(out, wanted_out) <= 2e-2
    assert reference.relative_error(state, wanted_state) <= 5e-2


@pytest.mark.parametrize("strengths", [(30, 0.01), (3, 3), (200, 200)], ids=str)
def test_strong_decay_does_not_overflow(back_end, strengths):
    """https://github.com/vllm-project/vllm/pull/43833"""
    arrays = inputs((1, 128), key_dim=128)
    arrays["g"][...] = -np.repeat(strengths, 64)
    out, _ = assert_recurs(**put(back_end, arrays))
    if min(strengths) == 200:  # each token sees itself alone
        q, k, v, _, beta = map(to_numpy, arrays.values())
        assert_near(out, 128**-0.5 * (beta * np.vecdot(q, k))[..., None] * v)


@pytest.mark.parametrize("offsets", [[0, 128, 128, 256], [0, 0, 0]], ids=str)
def test_an_empty_sequence_passes_its_state_through(back_end, offsets):
    """https://github.com/vllm-project/vllm-ascend/pull/11893"""
    initial = states(len(offsets) - 1, value_dim=128, key_dim=128)
    arrays = inputs((offsets[-1],), key_dim=128) | {"cu_seqlens": np.array(offsets)}
    _, state = assert_recurs(**put(back_end, arrays | {"state": initial}))
    empty = np.diff(offsets) == 0
    assert_same(to_numpy(state)[empty], initial[empty])


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("slot", [3, 0])
def test_a_padding_row_changes_no_slot(back_end, slot, tokens):
    """https://github.com/flashinfer-ai/flashinfer/issues/5042"""
    heads = 32 if tokens == 1 else 1
    before = states(5, heads, 128, 128)
    arrays = inputs((2, tokens), heads, key_dim=128) | {"state_slots": np.array([-1, slot])}
    _, pool = assert_recurs(**put(back_end, arrays | {"state": before}))
    assert np.flatnonzero((to_numpy(pool) != before).any(axis=(1, 2, 3))).tolist() == [slot]


def test_fp16_values_are_not_rounded_before_the_prediction_leaves_them(kernels):
    """With positive keys and values and no decay, most of each value is predicted."""
    rng = np.random.default_rng(0)
    q, k, v = rng.random((3, 1, 1024, 1, 128)).astype(np.float16)
    g, beta = np.zeros((1, 1024, 1), np.float32), np.full((1, 1024, 1), 0.6, np.float32)
    expected = reference.delta_rule(q, k, v, g, beta, normalize_qk=True)
    results = foveal.delta_rule(*map(kernels.put, (q, k, v, g, beta)), normalize_qk=True)
    assert reference.relative_error(results[1], expected[1]) < 5e-3
