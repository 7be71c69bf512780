"""`dropout` through the public functions. The cases of `foveal.check` cover the kernels."""

import numpy as np
import pytest

import foveal
from autograd_support import assert_same_gradients, dtype_on
from foveal import reference
from foveal._dropout import new_seed
from foveal.compat import flash_attn
from torch_support import captured, gaussians, on_each_device, torch

BATCH, HEADS, QUERIES, KEYS, RATE = 2, 4, 40, 64, 0.25


def inputs(device, dtype=torch.bfloat16):
    shapes = [(BATCH, tokens, HEADS, 64) for tokens in (QUERIES, KEYS, KEYS)]
    return gaussians(device, *shapes, dtype=dtype)


def kept(seed):
    def of(sequence, head):
        return reference.dropout_mask(RATE, seed, sequence, head, QUERIES, KEYS)

    return torch.as_tensor(np.array([[of(b, h) for h in range(HEADS)] for b in range(BATCH)]))


def formula(seed):
    def attend(q, k, v):
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights * kept(seed).to(q.device), v) / (1 - RATE)

    return attend


def next_seed(device):
    """The seed that a call will now draw."""
    torch.manual_seed(5)
    seed = new_seed(torch.empty(0, device=device))
    torch.manual_seed(5)
    return seed


def test_the_reference_is_the_formula():
    qkv = [x.requires_grad_() for x in inputs("cpu", torch.float64)]
    expected = formula(3)(*qkv)
    out, lse = reference.attention(*qkv, dropout=RATE, seed=3, return_lse=True)
    gradients = reference.attention_backward(qkv[0], *qkv, out, lse, dropout=RATE, seed=3)
    wanted = torch.autograd.grad(expected, qkv, qkv[0])
    for actual, exact in zip((out, *gradients[:3]), (expected, *wanted), strict=True):
        assert reference.relative_error(actual, exact) < 1e-12


@pytest.mark.parametrize("seed", [0, -3, 2**63 + 5])
def test_the_library_drops_exactly_the_references_weights(device, seed):
    q, k, v = inputs(device)
    identity = torch.eye(KEYS, device=device)[None, :, None].expand(v.shape).to(v.dtype)
    weights = foveal.attention(q, k, identity, dropout=RATE, seed=seed)
    assert torch.equal(weights.transpose(1, 2).cpu() != 0, kept(seed))


def through_sdpa(*qkv):
    return foveal.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in qkv), None, RATE
    ).transpose(1, 2)


def through_varlen(*qkv):
    offsets = [torch.arange(BATCH + 1, device=x.device) * x.shape[1] for x in qkv[:2]]
    packed = (x.flatten(0, 1) for x in qkv)
    out = flash_attn.flash_attn_varlen_func(*packed, *offsets, QUERIES, KEYS, RATE)
    return out.view(qkv[0].shape)


INTERFACES = {
    "attention": lambda *qkv: foveal.attention(*qkv, dropout=RATE),
    "state": lambda *qkv: foveal.attention_state(*qkv, dropout=RATE).out,
    "sdpa": through_sdpa,
    "flash_attn": lambda *qkv: flash_attn.flash_attn_func(*qkv, RATE),
    "varlen": through_varlen,
}


@on_each_device
@pytest.mark.parametrize("name", INTERFACES)
def test_a_seed_comes_from_the_devices_generator(device, name):
    qkv = inputs(device, dtype_on(device))
    assert_same_gradients(INTERFACES[name], formula(next_seed(device)), qkv)
    assert not torch.equal(INTERFACES[name](*qkv), INTERFACES[name](*qkv))


@on_each_device
@pytest.mark.parametrize("name", ["attention", "sdpa", "flash_attn"])
def test_it_compiles_in_one_graph(device, name):
    compiled = torch.compile(INTERFACES[name], fullgraph=True, backend="aot_eager")
    qkv = inputs(device, dtype_on(device))
    assert_same_gradients(compiled, formula(next_seed(device)), qkv)


def test_one_graph_serves_every_seed():
    def attend(q, k, v, seed):
        return foveal.attention(q, k, v, dropout=RATE, seed=seed)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    qkv = inputs("cpu")
    compiled(*qkv, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*qkv, 77), attend(*qkv, 77))


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    gradients = []
    for run in (lambda f, *x: f(*x), lambda *x: checkpoint(*x, use_reentrant=reentrant)):
        qkv = [x.requires_grad_() for x in inputs(device)]
        torch.manual_seed(1)
        run(INTERFACES["attention"], *qkv).square().sum().backward()
        gradients.append(qkv[2].grad)
    assert torch.equal(*gradients)


@pytest.mark.gpu
def test_a_graphs_replays_follow_the_generator():
    qkv = inputs("cuda")
    replay = captured(lambda: [INTERFACES["attention"](*qkv)])
    torch.manual_seed(2)
    expected = [INTERFACES["attention"](*qkv) for _ in range(2)]
    torch.manual_seed(2)
    assert all(torch.equal(replay()[0], each) for each in expected)
    assert not torch.equal(*expected)


def test_without_dropout_the_generator_is_left_alone():
    qkv, state = inputs("cpu"), torch.get_rng_state()
    assert torch.equal(foveal.attention(*qkv, dropout=0, seed=4), foveal.attention(*qkv))
    foveal.scaled_dot_product_attention(*qkv[1:], qkv[2])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": -0.1}, ValueError, "dropout must be from 0 to 1, got -0.1"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
        ({"dropout": float("nan")}, ValueError, "dropout must be from 0 to 1"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a number"),
        ({"dropout": torch.tensor(0.1)}, TypeError, "dropout must be a number"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": 2**64}, ValueError, "seed must fit 64 bits"),
        ({"seed": torch.ones(2, dtype=torch.int64)}, ValueError, "seed_array has shape"),
        ({"seed": torch.ones(1, dtype=torch.int32)}, ValueError, "seed_array has shape"),
        ({"seed": torch.ones(1)}, TypeError, "seed_array has dtype"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        foveal.attention(*inputs("cpu"), **{"dropout": RATE} | options)


def test_calls_that_cannot_draw_a_seed_or_drop_are_refused():
    q, k, v = inputs("cpu", torch.float32)
    with pytest.raises(ValueError, match=r"^seed must be given"):
        foveal.attention(q.numpy(), k.numpy(), v.numpy(), dropout=RATE)
    with pytest.raises(ValueError, match=r"^seed must be the forward call's"):
        foveal.attention_backward(q, q, k, v, q, q[..., 0], dropout=RATE)
    with pytest.raises(NotImplementedError, match=r"^dropout .* FP8"):
        foveal.attention(*map(foveal.quantize, (q, k, v)), dropout=RATE)
    offsets, table = torch.tensor([0, 3]), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match=r"^dropout_p must be 0 with block_table"):
        flash_attn.flash_attn_varlen_func(
            q[0], k, v, offsets, offsets, 3, 3, RATE, block_table=table
        )
