"""Head sizes that are no multiple of 8, beyond the cases of `foveal.check`."""

import pytest

import foveal
from torch_support import gaussians, integers, relative_error, torch


def test_packed_sequences_train(device):
    shapes = (30, 4, 20), (41, 2, 20), (41, 2, 13), (30, 4, 13)
    *inputs, d_out = gaussians(device, *shapes)
    offsets = {"cu_seqlens_q": [0, 9, 9, 28], "cu_seqlens_k": [1, 20, 25, 41]}
    options = {name: integers(values, device) for name, values in offsets.items()}
    results = foveal.reference.attention(*inputs, causal=True, return_lse=True, **options)
    gradients = foveal.reference.attention_backward(
        d_out, *inputs, *results, causal=True, **options
    )
    leaves = [x.requires_grad_() for x in inputs]
    out = foveal.attention(*leaves, causal=True, **options)
    actual = out, *torch.autograd.grad(out, leaves, d_out)
    for ours, expected in zip(actual, (results[0], *gradients[:3]), strict=True):
        assert relative_error(ours.cpu(), torch.from_numpy(expected)) < 6e-3


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_an_empty_side_gives_zeros(device, queries, keys):
    leaves = gaussians(device, (2, queries, 3, 11), *[(2, keys, 3, 11)] * 2)
    out = foveal.attention(*(x.requires_grad_() for x in leaves))
    assert out.shape == leaves[0].shape
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_video_attention_does_not_pad(device):
    (x,) = gaussians(device, (1, 64, 1, 20))
    with pytest.raises(ValueError, match=r"^q has head size 20.*multiple of 8"):
        foveal.video_sparse_attention(x, x, x, grid=(4, 4, 4), topk=1)
