"""The gradients of FLA's drop-in, and its convolution."""

import pytest

from foveal import Bounded, Softplus, reference
from torch_support import gaussians, on_each_device, torch

fla = pytest.importorskip("foveal.compat.fla")


def assert_near(actual, expected, bound=2e-5):
    assert actual.shape == expected.shape
    assert reference.relative_error(actual, expected) <= bound


def fp32(device, *shapes, seed=0):
    return [x.requires_grad_() for x in gaussians(device, *shapes, dtype=torch.float32, seed=seed)]


@on_each_device
@pytest.mark.parametrize("form", ["batched", "packed", "compiled"])
@pytest.mark.parametrize(
    "name", ["chunk_kda", "fused_recurrent_kda", "chunk_gdn", "fused_recurrent_gdn"]
)
def test_gradients_of_the_delta_rule(device, name, form):
    is_packed, channels = form == "packed", [16] * name.endswith("kda")
    rows = (1, 70) if is_packed else (2, 35)
    shapes = (*rows, 1, 16), (*rows, 1, 16), (*rows, 2, 8), (*rows, 2, *channels), (*rows, 2)
    inputs = fp32(device, *shapes)
    a_log, dt_bias, state = fp32(device, (1, 1, 2, 1), (2, *channels), (2, 2, 16, 8), seed=1)
    d_out, d_final = fp32(device, shapes[2], state.shape, seed=2)
    offsets = torch.tensor([0, 66, 70], device=device) if is_packed else None
    bound = {"lower_bound": -1.0} if name == "chunk_kda" else {}
    function = getattr(fla, name)
    if form == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = function(
        **dict(zip(("q", "k", "v", "g", "beta"), inputs, strict=True)),
        **bound,
        A_log=a_log,
        dt_bias=dt_bias,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=offsets,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
    assert results[1].is_contiguous()
    torch.autograd.backward(results, (d_out, d_final))

    gate = (a_log.flatten(), dt_bias)
    expected = reference.delta_rule_backward(
        *(x[0] if is_packed else x for x in (d_out, *inputs)),
        d_final_state=d_final.mT,
        state=state.mT,
        cu_seqlens=offsets,
        decay=Bounded(-1.0, *gate) if bound else Softplus(*gate),
        normalize_qk=True,
        sigmoid_beta=True,
    )
    for each, x in zip(("q", "k", "v", "g", "beta"), inputs, strict=True):
        assert_near(x.grad[0] if is_packed else x.grad, expected[each])
    assert_near(state.grad.mT, expected["state"])
    assert_near(a_log.grad.flatten(), expected["A_log"], 1e-4)
    assert_near(dt_bias.grad, expected["dt_bias"], 1e-4)


def test_a_gates_parameter_may_be_all_that_is_trained():
    q, g, beta = gaussians("cpu", (1, 5, 2, 8), (1, 5, 2), (1, 5, 2), dtype=torch.float32)
    (a_log,) = fp32("cpu", (2,))
    options = {"use_gate_in_kernel": True, "A_log": a_log, "output_final_state": True}
    fla.chunk_gdn(q, q, q, g, beta, **options)[1].sum().backward()
    assert a_log.grad.all()


def test_intermediate_states_take_no_gradient():
    q, beta = fp32("cpu", (1, 5, 2, 8), (1, 5, 2))
    with pytest.raises(NotImplementedError, match=r"^q requires a gradient"):
        fla.chunk_kda(q, q, q, q, beta, return_intermediate_states=True)


@on_each_device
@pytest.mark.parametrize("activation", [None, "swish"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_convolution_and_its_gradients(device, is_packed, activation):
    rows = (1, 9, 8) if is_packed else (2, 9, 8)
    x, weight, bias, residual, state = fp32(device, rows, (8, 4), (8,), rows, (2, 8, 4))
    d_out, d_final = fp32(device, rows, state.shape, seed=1)
    offsets = torch.tensor([0, 7, 9], device=device) if is_packed else None
    results = fla.causal_conv1d(x, weight, bias, residual, state, True, activation, "cuda", offsets)
    torch.autograd.backward(results, (d_out, d_final))

    def native(tokens):
        return tokens[0] if is_packed else tokens

    options = {"bias": bias, "state": state, "cu_seqlens": offsets}
    options["activation"] = activation and "silu"
    out, final = reference.short_conv(native(x), weight, **options)
    assert_near(native(results[0] - residual), out)
    assert_near(results[1], final, 0)
    expected = reference.short_conv_backward(
        native(d_out), native(x), weight, **options, d_final_state=d_final
    )
    found = {"x": native(x.grad), "weight": weight.grad, "bias": bias.grad, "state": state.grad}
    for name, gradient in found.items():
        assert_near(gradient, expected[name])
    assert torch.equal(residual.grad, d_out)


@on_each_device
@pytest.mark.parametrize("cache_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 3, 8), (3, 1, 2, 4)], ids=str)
def test_decoding_goes_on_from_a_prompts_state(device, shape, cache_type):
    x, weight, residual = gaussians(device, (3, 5, 8), (8, 4), shape)
    whole, nothing = fla.causal_conv1d(x, weight, activation="silu")
    _, cache = fla.causal_conv1d(x[:, :2], weight, output_final_state=True)
    cache = cache.to(cache_type)
    for token in range(2, 5):
        step = x[:, token].reshape(shape)
        y, same = fla.causal_conv1d_update(step, cache, residual, weight, activation="silu")
        assert same is cache
        torch.testing.assert_close(y, whole[:, token].reshape(shape) + residual)
    assert nothing is None
    assert torch.equal(cache, x[:, 1:].mT.to(cache_type))


X, WEIGHT = torch.ones(2, 1, 8), torch.ones(8, 4)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"weight": None}, TypeError, "^weight"),
        ({"weight": torch.ones(8, 5)}, ValueError, "weight"),
        ({"activation": "relu"}, ValueError, "^activation .*relu"),
        ({"residual": torch.ones(8)}, ValueError, "^residual"),
        ({"x": torch.ones(2, 1, 7)}, ValueError, "x"),
    ],
)
def test_both_convolutions_refuse(changes, kind, message):
    arguments, cache = {"x": X, "weight": WEIGHT} | changes, torch.zeros(2, 8, 4)
    with pytest.raises(kind, match=message):
        fla.causal_conv1d(**arguments)
    with pytest.raises(kind, match=message):
        fla.causal_conv1d_update(**arguments, cache=cache)
    assert not cache.any()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 2])}, ValueError, "batch size of 1"),
        ({"backend": "other"}, ValueError, "^backend"),
        ({"cp_context": object()}, NotImplementedError, "^cp_context"),
        ({"seq_idx": torch.zeros(2, 1)}, NotImplementedError, "^seq_idx"),
    ],
)
def test_the_convolution_refuses(changes, kind, message):
    with pytest.raises(kind, match=message):
        fla.causal_conv1d(X, WEIGHT, **changes)
