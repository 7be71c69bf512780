"""`delta_rule_backward` and `saved` through the public functions. The cases hold the accuracy."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from delta_support import inputs, put, states
from foveal import Softplus, reference
from foveal._delta_backward import DELTA_BACKWARD
from foveal.check import Mismatch
from foveal.check.backward.delta_case import DeltaBackwardCase
from foveal.check.case import arrays_of, read_results
from foveal.check.compare import DELTA_GRADIENT_BOUNDS
from foveal.check.memory import ROW_MAJOR, Host, Placed
from support import assert_same, emulated, reports

ROWS = ("q", "k", "v", "g", "beta")
SIZES = {"heads": 2, "group": 2, "key_dim": 16, "value_dim": 8}


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def with_d_out(arrays):
    return arrays | {"d_out": arrays["v"][..., ::-1].copy()}


def assert_near(gradients, expected):
    for name, gradient in gradients._asdict().items():
        if gradient is not None:
            error = reference.relative_error(gradient, expected[name])
            assert error <= DELTA_GRADIENT_BOUNDS["bfloat16"], name


def test_each_gradient_is_shaped_and_typed_like_its_input(back_end):
    arrays = with_d_out(inputs(**SIZES)) | {"state": states(2, 4, 8, 16).astype(np.float16)}
    arrays = put(back_end, arrays | {"g": arrays["g"].astype(np.float32)})
    parameters = back_end.put(zeros(4) - 2, bfloat16), back_end.put(zeros(64))
    options = {"decay": Softplus(*parameters), "sigmoid_beta": True}
    gradients = foveal.delta_rule_backward(**arrays, **options)
    for name in (*ROWS, "state"):
        gradient = getattr(gradients, name)
        assert (gradient.shape, gradient.dtype) == (arrays[name].shape, arrays[name].dtype)
    assert (gradients.A_log.shape, gradients.dt_bias.shape) == ((4,), (64,))
    assert gradients.A_log.dtype == gradients.dt_bias.dtype == arrays["g"].dtype
    expected = reference.delta_rule_backward(**arrays, **options)
    assert_near(gradients._replace(A_log=None), expected)


def test_given_buffers_are_returned_and_absent_inputs_get_none(back_end):
    arrays = put(back_end, with_d_out(inputs(**SIZES)))
    buffers = [back_end.put(np.full(arrays[name].shape, np.nan), bfloat16) for name in ROWS]
    gradients = foveal.delta_rule_backward(**arrays, grads=buffers)
    assert all(ours is given for ours, given in zip(gradients, buffers, strict=False))
    assert gradients[5:] == (None, None, None)
    assert_near(gradients, reference.delta_rule_backward(**arrays))


def test_the_number_of_threads_changes_no_bit():
    arrays = with_d_out(inputs((700,), heads=1, group=2, value_dim=128, dtype="float32"))
    options = {"cu_seqlens": np.array([0, 600, 700]), "state": states(2, 2, 128)}
    options["decay"] = Softplus(zeros(2) - 3, zeros(2, 64))
    before, results = foveal.info().cpu_threads, []
    try:
        for threads in (1, 7):
            foveal.set_cpu_threads(threads)
            results.append(foveal.delta_rule_backward(**arrays, **options))
    finally:
        foveal.set_cpu_threads(before)
    for one, many in zip(*results, strict=True):
        assert_same(one, many)


@pytest.mark.emulator
@pytest.mark.parametrize("packed", [False, True])
def test_the_saved_size_is_exactly_what_the_library_asks_for(packed):
    shapes = itertools.product((1, 64, 130), ((8, 24), (64, 72), (12, 16)), ("float16", "float32"))
    for (tokens, (key_dim, value_dim), dtype), per_channel in itertools.product(shapes, (0, 1)):
        rows = (tokens,) if packed else (2, tokens)
        arrays = inputs(rows, 1, 2, key_dim, value_dim, dtype)
        arrays["beta"] = arrays["v"] if per_channel else arrays["beta"]
        offsets = np.array([0, 0, 1, tokens]) if packed else None
        assert foveal.delta_saved_size(arrays["q"], arrays["v"], arrays["beta"], offsets) == 0
        with emulated():
            size = foveal.delta_saved_size(arrays["q"], arrays["v"], arrays["beta"], offsets)
            if size:
                with pytest.raises(ValueError, match=f"^saved has 0 .* at least {size},"):
                    foveal.delta_rule(**arrays, cu_seqlens=offsets, saved=zeros(0, dtype=bfloat16))
            else:
                foveal.delta_rule(**arrays, cu_seqlens=offsets, saved=zeros(0, dtype=bfloat16))


@pytest.mark.parametrize("name", DELTA_BACKWARD.outputs)
@pytest.mark.parametrize("per_channel", [True, False])
def test_a_case_finds_a_gradient_that_is_a_little_off(name, per_channel, monkeypatch):
    run = DELTA_BACKWARD.run

    def faulty(call):
        run(call)
        call[name][...] = call[name] * (1.03 if name in ("d_A_log", "d_dt_bias") else 1.015)

    monkeypatch.setattr(DELTA_BACKWARD, "run", faulty)
    sizes = {"tokens": 20, "heads": 8, "key_dim": 16, "per_channel": per_channel}
    with pytest.raises(Mismatch, match=f"^{name} "):
        DeltaBackwardCase("case", many_heads=True, **sizes).check(Host())


def aligned(count, shift=0):
    memory = np.ones(count + 16, bfloat16)
    return memory[-memory.ctypes.data % 16 // 2 + shift :][:count]


GOOD = inputs((2, 5), **SIZES)
PACKED = with_d_out(inputs((10,), **SIZES)) | {"grads": None}
STEPS = {"step_slots": np.arange(10).reshape(2, 5), "state": states(10, 4, 8, 16)}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (ValueError, {"state": states(2, 4, 8, 16), "state_slots": np.arange(2)}, "^state_slots "),
        (ValueError, STEPS | {"accepted_tokens": np.ones(2, int)}, "^accepted_tokens .* saved"),
        (
            ValueError,
            STEPS | {"state": None, "step_states": STEPS["state"]},
            "^step_states .*saved",
        ),
        (TypeError, {"out": zeros(2, 5, 4, 8)}, "^out has dtype float32, but with saved"),
        (TypeError, {"saved": zeros(8)}, "^saved has dtype float32"),
        (TypeError, {"saved": 8}, "^saved .*int"),
        (ValueError, {"saved": aligned(16).reshape(2, 8)}, r"^saved has shape \[2, 8\]"),
        (ValueError, {"saved": aligned(16)[::2]}, r"^saved has strides \[2\]"),
        (ValueError, {"saved": aligned(16, 1)}, "^saved starts 2 bytes past"),
        (ValueError, {"saved": GOOD["v"].reshape(-1)}, "^saved overlaps v"),
    ],
)
def test_a_forward_call_refuses_a_bad_saved(kind, changes, message):
    out = np.ones_like(GOOD["v"])
    with pytest.raises(kind, match=message):
        foveal.delta_rule(**GOOD | {"out": out, "saved": aligned(8)} | changes)
    assert (out == 1).all()


def buffers(**changes):
    return tuple(({name: np.ones_like(GOOD[name]) for name in ROWS} | changes).values())


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (ValueError, {"d_out": zeros(2, 5, 4, 16, dtype=bfloat16)}, r"^d_out .*\[2, 5, 4, 16\]"),
        (TypeError, {"d_out": zeros(2, 5, 4, 8)}, "^d_out has dtype float32"),
        (TypeError, {"d_out": None}, "^d_out .*None"),
        (TypeError, {"g": None}, "^g .*None"),
        (TypeError, {"state": [0]}, "^state .*list"),
        (TypeError, {"decay": Softplus(1.5)}, "^A_log .*float"),
        (ValueError, {"decay": Softplus(zeros(2))}, r"^A_log .*\[2\]"),
        (ValueError, {"k": zeros(2, 5, 4, 16, dtype=bfloat16)}, r"^k .*\[2, 5, 4, 16\]"),
        (ValueError, {"state": states(3, 4, 8, 16)}, "state has 3 states.*2 sequences"),
        (ValueError, {"d_final_state": states(1, 4, 8, 16)}, "^d_final_state has 1 states"),
        (ValueError, {"d_final_state": states(2, 4, 16, 8)}, r"^d_final_state .*\[2, 4, 16, 8\]"),
        (TypeError, {"saved": zeros(8)}, "^saved has dtype float32"),
        (ValueError, PACKED | {"cu_seqlens": np.array([0, 6, 5])}, "^cu_seqlens.*5"),
        (TypeError, {"grads": GOOD["q"]}, "^grads must be a tuple"),
        (ValueError, {"grads": buffers()[:3]}, "^grads must be five .* got 3"),
        (TypeError, {"grads": buffers(g=zeros(2, 5, 4, 16))}, "^d_g has dtype float32"),
        (ValueError, {"grads": buffers(beta=np.ones_like(GOOD["v"]))}, r"^d_beta .*\[2, 5, 4, 8\]"),
        (ValueError, {"grads": buffers(k=GOOD["q"])}, "^d_k overlaps q"),
    ],
)
def test_a_backward_call_raises_and_writes_nothing(kind, changes, message):
    arguments = with_d_out(GOOD) | {"grads": buffers()} | changes
    given = arguments["grads"] if isinstance(arguments["grads"], tuple) else ()
    before = [array.copy() for array in given]
    with pytest.raises(kind, match=message):
        foveal.delta_rule_backward(**arguments)
    for array, copy in zip(given, before, strict=True):
        assert_same(array, copy)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (TypeError, {"beta": None}, "^beta .*None"),
        (ValueError, {"v": zeros(3, 8)}, r"^v must have 4 axes, got shape \[3, 8\]"),
        (ValueError, {"cu_seqlens": np.arange(3)}, "^q must have 3 axes"),
        (ValueError, {"q": PACKED["q"], "v": PACKED["v"], "cu_seqlens": zeros(0)}, "^cu_seqlens "),
    ],
)
def test_the_saved_size_refuses_what_it_cannot_measure(kind, changes, message):
    with pytest.raises(kind, match=message):
        foveal.delta_saved_size(**{name: GOOD[name] for name in ("q", "v", "beta")} | changes)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "offsets", [[0, 150, 2, 200], [-7, 1, 2, 2**31 - 1], [2**40, -(2**40), 2**40, 0]], ids=str
)
def test_on_the_gpu_wild_offsets_stay_in_bounds(kernels, offsets, dtype):
    arrays = with_d_out(inputs((200,), heads=1, dtype=dtype)) | {"cu_seqlens": np.array(offsets)}
    read = {name: Placed(kernels.device, array, ROW_MAJOR) for name, array in arrays.items()}
    written = {name: Placed(kernels.device, arrays[name], ROW_MAJOR) for name in ROWS}
    with reports("delta_rule_backward", "cu_seqlens"):
        foveal.delta_rule_backward(**arrays_of(read), grads=[*arrays_of(written).values()])
    read_results(read, written)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_graph_replays_both_passes_with_new_offsets(gpu, dtype):
    import torch

    arrays = put(gpu, inputs((900,), key_dim=128, dtype=dtype) | {"state": states(3, 2, 128, 128)})
    offsets = arrays["cu_seqlens"] = gpu.put([0, 300, 600, 900], np.int32)
    size = foveal.delta_saved_size(arrays["q"], arrays["v"], arrays["beta"], offsets)
    saved, d_out = arrays["q"].new_empty(size, dtype=torch.bfloat16), arrays["v"].flip(0)

    def step():
        foveal.delta_rule(**arrays, saved=saved)
        return foveal.delta_rule_backward(d_out, **arrays, saved=saved)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = step()
    for replay in ([0, 1, 1, 870], [5, 70, 71, 71]):
        offsets.copy_(torch.tensor(replay))
        graph.replay()
        assert_near(gradients, reference.delta_rule_backward(d_out, **arrays))
