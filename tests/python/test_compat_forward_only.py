"""A drop-in that has no backward pass takes inputs that need a gradient, as its library does."""

import pytest

from torch_support import gaussians, integers, on_each_device, torch

# isort: split
from foveal.compat import flash_attn, flash_attn_interface, flashinfer, sglang


def fp8(x):
    return flash_attn_interface.flash_attn_func(*[x.to(torch.float8_e4m3fn)] * 3)


def descale(x):
    stored = x.detach().to(torch.float8_e4m3fn)
    return flash_attn_interface.flash_attn_func(*[stored] * 3, v_descale=x[:, 0, :, 0].float())


def cache(x):
    caches = (x.new_zeros(1, 32, 2, 64) for _ in "kv")
    return flash_attn.flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=0)


def pages(x):
    offsets, table = integers([0, 16], x.device), integers([[0]], x.device)
    return flash_attn.flash_attn_varlen_func(
        x[0], x, x, offsets, offsets, 16, 16, causal=True, block_table=table
    )


def wrapper(x):
    planned, indptr = flashinfer.BlockSparseAttentionWrapper(x, "cake"), integers([0, 1], x.device)
    planned.plan(indptr, indptr[:1], 16, 16, 16, 16, 2, 2, 64)
    return planned.run(x[0], x[0], x[0], return_lse=True)[1]


def delta_inputs(x):
    return x / 8, x / 8, x, -x.abs(), x[..., 0].sigmoid()


CALLS = {
    "fp8": fp8,
    "descale": descale,
    "cache": cache,
    "pages": pages,
    "combine": lambda x: flash_attn_interface.flash_attn_combine(x, x[..., 0].float())[0],
    "prefill": lambda x: flashinfer.single_prefill_with_kv_cache(x[0], x[0], x[0]),
    "wrapper": wrapper,
    "merge": lambda x: flashinfer.merge_state(*(x[0], x[0, ..., 0]) * 2)[0],
    "merges": lambda x: flashinfer.merge_states(x, x[..., 0])[1],
    "sglang": lambda x: sglang.chunk_kda(*delta_inputs(x)),
}


def assert_only_backward_raises(function, device):
    (x,) = gaussians(device, (1, 16, 2, 64))
    expected = function(x)
    result = function(x.requires_grad_())
    assert torch.equal(result, expected)
    with pytest.raises(NotImplementedError, match=r"^a gradient is needed, but .* backward pass"):
        result.sum().backward()
    assert x.grad is None


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_only_a_backward_pass_raises(device, name):
    assert_only_backward_raises(CALLS[name], device)


@pytest.mark.parametrize("name", ["fp8", "cache"])
def test_when_compiled_too(name):
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    assert_only_backward_raises(compiled, "cpu")


def test_a_cache_that_needs_a_gradient_is_written():
    (x,) = gaussians("cpu", (1, 1, 2, 64))
    caches = [torch.zeros(1, 4, 2, 64, dtype=x.dtype, requires_grad=True) for _ in "kv"]
    out = flash_attn.flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=0)
    assert all(torch.equal(each[:, :1], x) for each in (out, *caches))


def test_a_given_buffer_is_returned_itself():
    parts, buffer = torch.ones(2, 3, 2, 8, requires_grad=True), torch.zeros(3, 2, 8)
    assert flash_attn_interface.flash_attn_combine(parts, parts[..., 0], buffer)[0] is buffer
    assert (buffer == 1).all()
