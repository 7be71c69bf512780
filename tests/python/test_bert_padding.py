"""FlashAttention-2's `bert_padding`."""

import pytest

from torch_support import torch

from foveal.compat.flash_attn import bert_padding  # isort: skip

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 1, 1]])


def states():
    return torch.arange(1.0, 25).view(3, 4, 2).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_padding_undoes_unpadding(dtype):
    x = states()
    packed, places, offsets, longest, used = bert_padding.unpad_input(x, MASK.to(dtype))
    assert torch.equal(packed, x[MASK.bool()])
    assert (places.tolist(), offsets.tolist(), longest) == ([0, 1, 8, 10, 11], [0, 2, 2, 5], 3)
    assert (used.tolist(), used.dtype, offsets.dtype) == ([2, 0, 3], torch.int32, torch.int32)
    padded = bert_padding.pad_input(packed, places, 3, 4)
    assert torch.equal(padded, x * MASK[..., None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)


def test_unused_tokens_are_packed_but_not_counted():
    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, _, offsets, _, used = bert_padding.unpad_input(states(), MASK, unused)
    assert (offsets.tolist(), used.tolist()) == ([0, 3, 4, 7], [2, 0, 3])


def test_concatenated_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    _, places, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        states(), lengths
    )
    assert (places.tolist(), offsets.tolist(), longest) == (
        [0, 1, 2, 8, 9, 10, 11],
        [0, 2, 3, 7],
        4,
    )


def test_a_residual_adds_its_gradient():
    x = states()
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (gradient,) = torch.autograd.grad(rows.sum() + residual.sum(), x)
    assert gradient[:, 0, 0].tolist() == [1, 1, 2]


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"^attention_mask must"):
        bert_padding.unpad_input(states(), MASK.T)
