"""An additive mask's gradient through the public functions. `foveal.check` covers the kernels."""

import numpy as np
import pytest

import foveal
from autograd_support import assert_same_gradients, dtype_on, plain_attention
from foveal import reference
from torch_support import gaussians, on_each_device, torch

ROWS, KEYS = (3, 20, 4, 64), (3, 70, 2, 64)
SHAPES = [(1, 4, 20, 70), (3, 1, 1, 70), (3, 4, 20, 70), (1, 1, 20, 70)]


def inputs(device, shape=SHAPES[0], dtype=None):
    return gaussians(device, ROWS, KEYS, KEYS, shape, dtype=dtype or dtype_on(device))


def attend(q, k, v, bias):
    return foveal.attention(q, k, v, mask=bias, causal=True, softcap=4.0, return_lse=True)


def formula(q, k, v, bias):
    return plain_attention(q, k, v, bias=bias, causal=True, softcap=4.0)


@pytest.mark.parametrize("shape", [*SHAPES, (3, 1, 20, 1)])
def test_the_reference_is_autograds(shape):
    *qkv, bias = inputs("cpu", shape, torch.float64)
    results, actual = formula(*qkv, bias.requires_grad_()), np.ones(shape)
    d_out, d_lse = qkv[0], qkv[0][..., 0]
    options = {"d_lse": d_lse, "mask": bias, "causal": True, "softcap": 4.0, "d_mask": actual}
    reference.attention_backward(d_out, *qkv, *results, **options)
    (expected,) = torch.autograd.grad(results, bias, (d_out, d_lse))
    assert reference.relative_error(actual, expected) < 1e-12


@on_each_device
@pytest.mark.parametrize("shape", SHAPES)
def test_autograd(device, shape):
    assert_same_gradients(attend, formula, inputs(device, shape))


@on_each_device
def test_only_an_expanded_mask_needs_a_gradient(device):
    *qkv, bias = inputs(device)
    exact = [x.double() for x in qkv]
    assert_same_gradients(
        lambda x: attend(*qkv, x.expand(3, -1, -1, -1)), lambda x: formula(*exact, x), [bias]
    )


@on_each_device
def test_a_state(device):
    assert_same_gradients(
        lambda q, k, v, bias: foveal.attention_state(q, k, v, mask=bias).out,
        lambda q, k, v, bias: plain_attention(q, k, v, bias=bias)[0],
        inputs(device),
    )


@on_each_device
def test_it_compiles_in_one_graph(device):
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled, formula, inputs(device))


@on_each_device
@pytest.mark.parametrize("shape", [(4, 20, 70), (70,), (3, 1, 20, 70)])
@pytest.mark.parametrize("outer_axes", [(), (None,)])
def test_sdpa(device, shape, outer_axes):
    def through(function):
        def call(*tensors):
            qkv = (x.transpose(1, 2)[outer_axes] for x in tensors[:3])
            return function(*qkv, tensors[3], enable_gqa=True)

        return call

    functions = (
        foveal.scaled_dot_product_attention,
        torch.nn.functional.scaled_dot_product_attention,
    )
    assert_same_gradients(*map(through, functions), inputs(device, shape))


@pytest.mark.gpu
def test_a_shared_mask_needs_no_array_of_all_scores():
    batch, tokens = 256, 512
    q, bias = gaussians("cuda", (batch, tokens, 1, 16), (1, 1, tokens, tokens))
    out = foveal.attention(q, q, q, mask=bias.requires_grad_())
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    out.backward(q)
    assert torch.cuda.max_memory_allocated() - held < batch * tokens**2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": None}, ValueError, "d_mask is given, but goes only with an additive mask"),
        ({"mask": torch.ones(SHAPES[0], dtype=torch.bool)}, ValueError, "d_mask is given, but"),
        ({"d_mask": torch.zeros(SHAPES[2])}, ValueError, "d_mask has shape"),
        ({"d_mask": torch.zeros(SHAPES[0], dtype=torch.int32)}, TypeError, "d_mask has dtype"),
        ({"d_mask": torch.zeros(70).expand(SHAPES[0])}, ValueError, "d_mask"),
        (dict.fromkeys(("mask", "d_mask"), torch.zeros(SHAPES[0])), ValueError, ".*overlap"),
    ],
)
def test_bad_input(change, error, message):
    q, k, v, bias = inputs("cpu")
    options = {"mask": bias, "d_mask": torch.zeros_like(bias)} | change
    with pytest.raises(error, match=f"^{message}"):
        foveal.attention_backward(q, q, k, v, q, q[..., 0], **options)
    assert not options["d_mask"].any()
