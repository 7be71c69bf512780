"""The delta rule under torch's autograd, eager and compiled."""

import weakref

import pytest

import foveal
from foveal import reference
from foveal._frameworks import dtype_name
from foveal._operation import Operation
from foveal.check.compare import DELTA_GRADIENT_BOUNDS

torch = pytest.importorskip("torch")

ROWS = ("q", "k", "v", "g", "beta")
FLAGS = {"normalize_qk": True, "sigmoid_beta": True}


def leaves(device, rows=(2, 70), states=2, per_channel=True, dtype=torch.bfloat16):
    """Every input that has a gradient, with two value heads to a key head."""
    torch.manual_seed(0)
    gates = (4, 32) if per_channel else (4,)
    shapes = {"q": (2, 32), "k": (2, 32), "v": (4, 16), "g": gates, "beta": (4,)}
    x = {name: torch.randn(*rows, *shape).to(dtype) for name, shape in shapes.items()}
    x["state"] = (0.25 * torch.randn(states, 4, 32, 16)).mT
    x["A_log"], x["dt_bias"] = torch.randn(4) - 2, torch.randn(gates).flatten().to(dtype)
    return {name: each.to(device).requires_grad_() for name, each in x.items()}


def options(x):
    return {"state": x["state"], "decay": foveal.Softplus(x["A_log"], x["dt_bias"]), **FLAGS}


def layer(x, **more):
    return foveal.delta_rule(*(x[name] for name in ROWS), **options(x), **more)


def assert_gradients(x, d_out, d_state, **more):
    expected = reference.delta_rule_backward(
        d_out, *(x[name] for name in ROWS), d_final_state=d_state, **options(x), **more
    )
    bound = DELTA_GRADIENT_BOUNDS[dtype_name(x["q"].dtype)]
    for name, leaf in x.items():
        if not leaf.requires_grad:
            continue
        assert (leaf.grad.shape, leaf.grad.dtype) == (leaf.shape, leaf.dtype)
        allowance = 5 if name in ("A_log", "dt_bias") else 1  # of only four heads
        assert reference.relative_error(leaf.grad, expected[name]) <= allowance * bound, name


def train(function, x, **more):
    results = function(x, **more)
    gradients = [torch.randn_like(each) for each in results]
    torch.autograd.backward(results, gradients)
    assert_gradients(x, *gradients, **more)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
def test_every_input_gets_its_gradient(device, per_channel, dtype):
    offsets = torch.tensor([1, 71, 71, 90], device=device)
    train(layer, leaves(device, (93,), 3, per_channel, dtype), cu_seqlens=offsets)


@pytest.mark.parametrize("trained", ["v", "A_log", "state"])
def test_one_input_trains_alone(device, trained):
    x = {
        name: each.detach().requires_grad_(name == trained) for name, each in leaves(device).items()
    }
    train(layer, x)


def test_a_result_may_be_unused_and_its_gradient_broadcast(device):
    x = leaves(device)
    out, state = layer(x, output_final_state=False)
    assert state is None
    out.sum().backward()
    assert_gradients(x, torch.ones_like(out), None)

    x = leaves(device)
    out, state = layer(x)
    state.sum().backward()
    assert_gradients(x, torch.zeros_like(out), torch.ones_like(state))


def test_autograd_keeps_saved_and_not_the_results(device):
    x, kept = leaves(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        out, state = layer(x)
    (saved,) = [tensor for tensor in kept if not any(tensor is leaf for leaf in x.values())]
    assert saved.shape == (foveal.delta_saved_size(x["q"], x["v"], x["beta"]),)

    loss, results = out.sum() + state.sum(), [weakref.ref(out), weakref.ref(state)]
    del out, state
    assert [result() for result in results] == [None, None]
    loss.backward()


def test_eager_calls_take_the_direct_way(monkeypatch):
    monkeypatch.setattr(Operation, "_lend_and_call", lambda *_: pytest.fail("it took tvm-ffi"))
    x = leaves("cpu")
    with torch.no_grad():
        layer({name: each.detach() for name, each in x.items()})
    train(layer, x)


def test_a_sequence_trains_in_two_parts(device):
    x = leaves(device, dtype=torch.float32)

    def in_parts(x):
        first, state = layer(x | {name: x[name][:, :30] for name in ROWS})
        second, state = layer(x | {name: x[name][:, 30:] for name in ROWS} | {"state": state})
        return torch.cat([first, second], 1), state

    train(in_parts, x)


def test_checkpointing_gives_the_same_bits(device):
    from torch.utils.checkpoint import checkpoint

    plain, again = leaves(device), leaves(device)
    layer(plain)[0].float().square().sum().backward()
    checkpoint(layer, again, use_reentrant=False)[0].float().square().sum().backward()
    assert all(torch.equal(plain[name].grad, again[name].grad) for name in plain)


@pytest.mark.parametrize("packed", [False, True])
def test_one_compiled_graph_trains_at_any_length(device, packed):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens, count in ((70, 5), (131, 7)):
            if packed:
                offsets = torch.linspace(0, tokens, count + 1, device=device).int()
                train(compiled, leaves(device, (tokens,), count), cu_seqlens=offsets)
            else:
                train(compiled, leaves(device, (count, tokens), count, per_channel=False))


def test_a_graph_that_was_exported_without_gradients_trains():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return layer(x)

    x = leaves("cpu")
    program = torch.export.export(Layer(), ({name: each.detach() for name, each in x.items()},))
    train(program.module(), x)


def test_the_explicit_backward_pass_compiles(device):
    x = {name: each.detach() for name, each in leaves(device).items()}

    def backward(x):
        rows = [x[name] for name in ROWS]
        saved = x["q"].new_empty(foveal.delta_saved_size(x["q"], x["v"], x["beta"]))
        out, _ = foveal.delta_rule(*rows, saved=saved, **options(x))
        return foveal.delta_rule_backward(out, *rows, saved=saved, **options(x))

    torch.compiler.reset()
    compiled = torch.compile(backward, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x), backward(x)))


@pytest.mark.parametrize(
    "name", ["state_slots", "accepted_tokens", "step_states", "chunk_states", "out", "saved"]
)
def test_pools_drafts_and_buffers_refuse_a_gradient(name):
    x = leaves("cpu", (2, 1))
    steps = {"step_slots": torch.arange(2)[:, None]}
    more = {
        "state_slots": {name: torch.arange(2)},
        "accepted_tokens": {name: torch.ones(2, dtype=torch.int32), **steps},
        "step_states": {name: torch.zeros(2, 4, 16, 32), **steps},
        "chunk_states": {name: torch.zeros(2, 4, 16, 32)},
        "out": {name: torch.zeros_like(x["v"])},
        "saved": {name: torch.zeros(0, dtype=torch.bfloat16)},
    }[name]
    with pytest.raises(
        NotImplementedError, match=f"^q requires a gradient, but a call with {name}"
    ):
        layer(x, **more)
    with torch.no_grad():
        layer(x, **more)


def test_a_second_derivative_is_refused():
    x = leaves("cpu")
    with pytest.raises(NotImplementedError, match="create_graph is True"):
        torch.autograd.grad(layer(x)[0].sum(), x["q"], create_graph=True)
