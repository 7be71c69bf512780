"""`scaled_dot_product_attention`, against PyTorch's own in fp64."""

import pytest

from autograd_support import BOUNDS, assert_same_gradients, dtype_on
from torch_support import coin_flips, gaussians, on_each_device, relative_error, torch

# isort: split
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveal import scaled_dot_product_attention

# The leading axes of query, key and value, the mask's shape, and the options.
CASES = {
    "plain": ((2, 4), (2, 4), (2, 4), None, {}),
    "top-left": ((2, 4), (2, 4), (2, 4), None, {"is_causal": True, "scale": 0.2}),
    "matrices": ((), (), (), (20, 33), {}),
    "no batch": ((4,), (4,), (4,), (4, 1, 33), {}),
    "five axes": ((2, 3, 4), (1, 3, 4), (2, 1, 4), (3, 1, 20, 33), {}),
    "shared keys": ((2, 4), (), (1, 1), (2, 1, 1, 33), {}),
    "shared queries": ((1,), (2, 4), (2, 4), (20, 1), {}),
    "grouped": ((2, 4), (2, 2), (2, 2), (4, 20, 33), {"enable_gqa": True}),
    "unequal groups": ((1, 6), (1, 2), (1, 3), None, {"enable_gqa": True}),
}


def stock(query, key, value, mask=None, **options):
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            query.double(), key.double(), value.double(), mask, **options
        )


def inputs_of(device, axes=((2, 4),) * 3, rows=20):
    sizes = (rows, 64), (33, 64), (33, 32)
    shapes = (outer + inner for outer, inner in zip(axes, sizes, strict=True))
    return gaussians(device, *shapes, dtype=dtype_on(device))


@on_each_device
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(device, case):
    *axes, mask_shape, options = CASES[case]
    inputs, masks = inputs_of(device, axes), [None]
    if mask_shape:
        masks = [coin_flips(device, mask_shape, 0.6), *gaussians(device, mask_shape)]
    for mask in masks:
        assert_same_gradients(
            lambda *x, mask=mask: scaled_dot_product_attention(*x, mask, **options),
            lambda *x, mask=mask: stock(*x, mask, **options),
            inputs,
        )
        out = scaled_dot_product_attention(*inputs, mask, **options)
        assert relative_error(out, stock(*inputs, mask, **options)) < BOUNDS[out.dtype]


@on_each_device
@pytest.mark.parametrize(("size", "v_size"), [(20, 20), (16, 3)])
def test_heads_that_are_not_multiples_of_8(device, size, v_size):
    shapes = (2, 1, 4, 20, size), (2, 1, 4, 33, size), (2, 1, 4, 33, v_size)
    inputs = gaussians(device, *shapes, dtype=dtype_on(device))
    assert_same_gradients(scaled_dot_product_attention, stock, inputs)
    assert scaled_dot_product_attention(*inputs).is_contiguous()


def test_a_padded_head_may_be_broadcast():
    query, key, value = gaussians("cpu", (1, 8, 1), (6, 3, 8), (6, 3, 5), dtype=torch.float32)
    assert_same_gradients(scaled_dot_product_attention, stock, [query.permute(0, 2, 1), key, value])


def test_padding_does_not_hide_unequal_heads():
    query, key = torch.zeros(4, 20), torch.zeros(4, 22)
    with pytest.raises(ValueError, match=r"\b2[02]\b"):
        scaled_dot_product_attention(query, key, key)


@pytest.mark.parametrize("rows", [20, 33, 50])
def test_causal_masks(rows):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    inputs = inputs_of("cpu", rows=rows)
    masks = {0: {"is_causal": True}}, {0: {"attn_mask": causal_upper_left(rows, 33)}}
    if rows <= 33:  # or else torch warns
        masks += ({33 - rows: {"attn_mask": causal_lower_right(rows, 33)}},)
    for diagonal, options in (each.popitem() for each in masks):
        expected = stock(*inputs, torch.ones(rows, 33).tril(diagonal).bool())
        assert relative_error(scaled_dot_product_attention(*inputs, **options), expected) < 2e-6


@pytest.mark.parametrize("learns", [False, True])
def test_the_output_lies_as_the_query_does(learns):
    query, key, value = inputs_of("cpu")
    query.requires_grad_(learns)
    assert scaled_dot_product_attention(query, key.mT.contiguous().mT, value).is_contiguous()
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    assert scaled_dot_product_attention(query, key, value).transpose(1, 2).is_contiguous()
    assert scaled_dot_product_attention(key[:, :, :0], key, value).shape == (2, 4, 0, 32)
    assert (scaled_dot_product_attention(query, key[:, :, :0], value[:, :, :0]) == 0).all()


def test_autocast():
    inputs = inputs_of("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(*inputs)
    assert torch.equal(out, scaled_dot_product_attention(*(x.bfloat16() for x in inputs)))
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(TypeError, match="float64"):
        scaled_dot_product_attention(*(x.double() for x in inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dropout_p": 1.1}, ValueError, "dropout_p must be from 0 to 1"),
        ({"key": torch.zeros(2, 2, 33, 64)}, ValueError, "key has 2 heads.*enable_gqa"),
        ({"key": torch.zeros(2, 3, 33, 64), "enable_gqa": True}, ValueError, "key has 3 heads"),
        ({"value": torch.zeros(3, 4, 33, 64)}, ValueError, "value has shape.*broadcast"),
        ({"query": torch.zeros(64)}, ValueError, "query must be"),
        ({"query": None}, TypeError, "query must be a torch.Tensor"),
        ({"attn_mask": torch.zeros(2, 20, 33)}, ValueError, "attn_mask has shape"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(("query", "key", "value"), inputs_of("cpu"), strict=True))
    with pytest.raises(error, match=f"^{message}"):
        scaled_dot_product_attention(**arguments | change)
