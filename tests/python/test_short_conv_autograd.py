"""`short_conv` under autograd, against PyTorch's own convolution in fp64."""

import itertools

import pytest

from torch_support import (
    assert_does_not_synchronise,
    captured,
    gaussians,
    integers,
    on_each_device,
    relative_error,
    torch,
)

# isort: split
import foveal
from foveal import reference

OFFSETS = [0, 2, 2, 19, 20, 31]


def in_torch(x, weight, bias, state):
    """Packed sequences, one at a time."""
    outs, finals = [], []
    for before, (first, end) in zip(state, itertools.pairwise(OFFSETS), strict=True):
        line = torch.cat([before, x[first:end].T], 1)
        sums = torch.nn.functional.conv1d(line, weight[:, None], bias, groups=len(weight))
        outs.append(torch.nn.functional.silu(sums[:, 1:]).T)
        finals.append(line[:, -before.shape[1] :])
    return torch.cat(outs), torch.stack(finals)


def leaves(device, dtype=torch.float32):
    shapes = (OFFSETS[-1], 16), (16, 4), (16,), (len(OFFSETS) - 1, 16, 4)
    return [each.requires_grad_() for each in gaussians(device, *shapes, dtype=dtype)]


def ours(x, weight, bias, state, **options):
    if "cu_seqlens" not in options:  # copying them to a GPU waits for it
        options["cu_seqlens"] = integers(OFFSETS, x.device)
    return foveal.short_conv(x, weight, bias=bias, state=state, **options)


def test_the_reference_agrees_with_torch():
    x, weight, bias, state = inputs = leaves("cpu", torch.float64)
    results = in_torch(*inputs)
    d_out, d_final = gaussians("cpu", x.shape, state.shape, dtype=torch.float64, seed=1)
    gradients = torch.autograd.grad(results, inputs, (d_out, d_final))
    options = {"bias": bias, "state": state, "cu_seqlens": OFFSETS}
    actual = (
        *reference.short_conv(x, weight, **options),
        *reference.short_conv_backward(d_out, x, weight, d_final_state=d_final, **options).values(),
    )
    assert max(map(reference.relative_error, actual, (*results, *gradients))) < 1e-14


@on_each_device
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, state: out.square().sum() + state.square().sum(),
        lambda out, state: out.sum(),  # its gradient has no strides
        lambda out, state: out.mul_(2).T.contiguous().square().sum(),
        lambda out, state: state.square().sum() + 0 * out.detach().sum(),
    ],
    ids=["both", "broadcast", "overwritten", "state"],
)
def test_gradients(device, loss):
    inputs = leaves(device)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    actual = torch.autograd.grad(loss(*ours(*inputs)), inputs)
    expected = torch.autograd.grad(loss(*in_torch(*exact)), exact, materialize_grads=True)
    for gradient, wanted in zip(actual, expected, strict=True):
        assert relative_error(gradient, wanted) < 2e-6 if wanted.any() else not gradient.any()


@on_each_device
def test_channels_first_views_and_fp32_weights(device):
    (x,) = gaussians(device, (2, 16, 21))
    (weight,) = gaussians(device, (16, 1, 3), dtype=torch.float32)
    inputs = x.requires_grad_(), weight.requires_grad_()
    out, state = foveal.short_conv(x.mT, weight[:, 0], activation=None, output_final_state=False)
    exact = torch.nn.functional.conv1d(x.double(), weight.double(), padding=2, groups=16)
    exact = exact[..., :21].mT
    assert state is None
    assert relative_error(out, exact) < 3e-3
    actual = torch.autograd.grad(out, inputs, out.detach())
    expected = torch.autograd.grad(exact, inputs, out.detach().double())
    assert [each.dtype for each in actual] == [torch.bfloat16, torch.float32]
    assert max(map(relative_error, actual, expected)) < 3e-3


def test_a_pool_or_a_buffer_refuses_a_gradient():
    x, weight, bias, state = leaves("cpu")
    pool, slots = state.detach().clone(), integers(range(len(state)), "cpu")
    for options in ({"state_slots": slots}, {"out": torch.empty_like(x)}):
        with pytest.raises(NotImplementedError, match=r"^x requires a gradient"):
            ours(x, weight, bias, pool, **options)
    assert torch.equal(pool, state)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_replays_with_new_offsets_and_slots():
    x, weight, bias, pool = leaves("cuda", torch.bfloat16)
    where = {"cu_seqlens": integers(OFFSETS, "cuda"), "state_slots": integers(range(5), "cuda")}
    assert_does_not_synchronise(lambda: ours(x, weight, bias, pool, **where))
    replay = captured(lambda: ours(x, weight, bias, pool, **where)[:1])
    where["cu_seqlens"].copy_(integers([1, 9, 10, 10, 13, 29], "cuda"))
    where["state_slots"].copy_(integers([4, -1, 0, 2, 1], "cuda"))
    wanted, wanted_pool = reference.short_conv(x, weight, bias=bias, state=pool, **where)
    assert reference.relative_error(replay()[0], wanted) < 3e-3
    assert reference.relative_error(pool, wanted_pool) == 0
