"""Rows whose LSE has lost its sum, and fp16 gradients under loss scaling."""

import functools
import os

import numpy as np
import pytest

import foveal
from foveal import reference
from large_logits import assert_match, differentiate, inputs, lift, math_attention, row_bias
from torch_support import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LOWEST = torch.finfo(FP32).min

attention = functools.partial(foveal.attention, return_lse=True)


@pytest.fixture(params=["best", "portable"])
def each_path(request, back_end, monkeypatch):
    if back_end.name == "cpu" and request.param == "portable":
        pytest.skip("the CPU has one set of kernels")
    monkeypatch.setenv("FOVEAL_KERNELS", request.param)


def check(tensors, attend=attention, slack=0.0, own_options=None, **options):
    actual = differentiate(attend, *tensors, **options | (own_options or {}))
    expected = differentiate(math_attention, *tensors, **options)
    assert_match(actual, expected, tensors[0].dtype, slack)


@pytest.mark.parametrize(
    ("dtype", "level"),
    [(BF16, LOWEST), (BF16, -1e9), (BF16, 1e6), (FP16, -65504), (FP16, -LOWEST)],
)
def test_rows_under_a_huge_bias(each_path, device, dtype, level):
    tensors = inputs(device, dtype)
    check(tensors, mask=row_bias(level, tensors[1], 150))


@pytest.mark.parametrize("level", [LOWEST, -1e9, -1e4, -300, 1e6])
def test_fp32_rows_under_a_huge_bias(level):
    tensors = inputs("cpu", FP32)
    check(tensors, mask=row_bias(level, tensors[1], 150), causal=True)


@pytest.mark.parametrize("level", [LOWEST, -1e9, 1e9])
def test_a_sink_ties_with_huge_logits_and_the_lse_has_a_gradient(device, level):
    tensors = inputs(device, BF16, 40, 41, heads=(3, 1))
    options = {
        "mask": row_bias(level, tensors[1], 41),
        "sinks": torch.tensor([level, 0.5, -torch.inf], device=device),
        "d_lse": tensors[0][..., 0].float(),
    }
    check(tensors, causal=True, **options)


def test_a_softcap_under_a_huge_bias(device):
    tensors = inputs(device, BF16)
    check(tensors, mask=row_bias(-1e9, tensors[1], 150), softcap=2.0, causal=True, slack=2**-10)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("sign", [1, -1])
def test_queries_and_keys_that_are_all_3000(each_path, device, dtype, sign):
    d_out, q, k, v = inputs(device, dtype, 4, 4, head_dim=128)
    check([d_out, torch.full_like(q, 3000), torch.full_like(k, 3000 * sign), v])


@pytest.mark.parametrize(("queries", "head_dim"), [(3, 128), (70, 256)])
def test_huge_random_scores_choose_one_key(each_path, device, queries, head_dim):
    d_out, q, k, v = inputs(device, BF16, queries, queries, heads=(2, 2), head_dim=head_dim)
    check([d_out, q * 3001, k * 2999, v], causal=True)


@pytest.mark.parametrize(("sign", "deterministic"), [(1, False), (-1, True)])
def test_a_few_rows_with_huge_scores(each_path, device, sign, deterministic):
    tensors = inputs(device, BF16, 140, 140, batch=2)
    lift(*tensors[1:3], sign, rows=slice(66, 100))
    tensors[0][:, :66] /= 256  # or their d_q, which feels the keys' mean, would hide the others'
    tensors[0][:, 100:] /= 256
    check(tensors, causal=True, own_options={"deterministic": deterministic})


def test_huge_scores_when_blocks_share_the_keys(device, monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")
    tensors = inputs(device, BF16, 5, 1100, heads=(1, 1))
    lift(*tensors[1:3])
    check(tensors, sinks=torch.tensor([16390.0], device=device))


@pytest.mark.parametrize("block", [(16, 16), (64, 128), (128, 64)])
def test_huge_scores_under_a_block_mask(each_path, device, block):
    d_out, q, k, v = tensors = inputs(device, BF16, 140, 200)
    lift(q, k)
    rows, columns = -(-140 // block[0]), -(-200 // block[1])
    keep = (torch.arange(2 * rows * columns, device=device) % 3 != 1).view(1, 2, rows, columns)
    sizes = torch.full((columns,), block[1], device=device)
    sizes[0] = 11
    keys = torch.arange(200, device=device)
    real = keys % block[1] < sizes[keys // block[1]]
    dense = keep.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)[..., :140, :200]
    expected = differentiate(math_attention, *tensors, mask=dense & real)

    k[:, ~real], v[:, ~real] = torch.nan, torch.nan
    mask = foveal.BlockMask.from_blocks(keep, block=block, kv_block_sizes=sizes)
    assert_match(differentiate(attention, d_out, q, k, v, mask=mask), expected, BF16)


def test_huge_scores_in_packed_sequences(each_path, device):
    tensors = inputs(device, BF16, 140, 140)
    lift(*tensors[1:3])
    offsets = torch.tensor([0, 37, 37, 140], device=device)
    first = torch.arange(140, device=device) < 37

    def packed(q, k, v, mask):
        out, lse = attention(q[0], k[0], v[0], cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        return out[None], lse[None]

    check(tensors, packed, mask=first[:, None] == first)


def in_two_states(q, k, v, mask, sinks):
    parts = [slice(0, 50), slice(50, None)]
    states = [foveal.attention_state(q, k[:, at], v[:, at], mask=mask[..., at]) for at in parts]
    state = foveal.merge(states, sinks=sinks)
    return state.out, state.lse


def sdpa(q, k, v, mask):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out = foveal.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    return out.transpose(1, 2), None


@pytest.mark.parametrize("level", [LOWEST, -1e9])
@pytest.mark.parametrize("compiled", [False, True])
def test_merged_states(device, level, compiled):
    tensors = inputs(device, BF16)
    attend = in_two_states
    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    sinks = torch.tensor([level, 0.5], device=device)
    mask = row_bias(level, tensors[1], 150)
    check(tensors, attend, mask=mask, sinks=sinks, d_lse=tensors[0][..., 0].float())


def test_sdpa_agrees_with_the_math_back_end(device):
    tensors = inputs(device, BF16, 150, 150)
    mask = row_bias(torch.finfo(BF16).min, tensors[1], 150).to(BF16)

    def in_pytorch(q, k, v, mask):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, mask, enable_gqa=True
            )
        return out.transpose(1, 2), None

    expected = differentiate(in_pytorch, *(x.float() for x in tensors), mask=mask.float())
    assert_match(differentiate(sdpa, *tensors, mask=mask), expected, BF16)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax(platform):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX cannot use the GPU")
    import foveal.jax as fj

    tensors = inputs("cpu", BF16)
    mask = row_bias(LOWEST, tensors[1], 150)

    @jax.jit
    def gradients(mask, d_out, *qkv):
        return jax.vjp(functools.partial(fj.attention, mask=mask), *qkv)[1](d_out)

    with jax.default_device(jax.devices(platform)[0]):
        arrays = [jax.numpy.asarray(x.float().numpy(), "bfloat16") for x in tensors]
        actual = dict(zip("qkv", map(np.asarray, gradients(mask.numpy(), *arrays)), strict=True))
    assert_match(actual, differentiate(math_attention, *tensors, mask=mask), BF16)


@pytest.mark.parametrize(("level", "with_statistics"), [(-1e4, False), (-1e6, True), (-1e9, True)])
def test_shares_of_the_keys(device, level, with_statistics):
    d_out, q, k, v = tensors = inputs(device, BF16)
    mask = row_bias(level, q, 150)
    state = foveal.attention_state(q, k, v, mask=mask)
    options = {"row_max": state.row_max, "row_sum": state.row_sum} if with_statistics else {}
    shares = [
        foveal.attention_backward(
            d_out.float(), q, k[:, at], v[:, at], state.out, state.lse,
            mask=mask[..., at], grad_dtype=FP32, **options,
        )
        for at in (slice(0, 50), slice(50, None))
    ]  # fmt: skip
    d_q, d_k, d_v, _ = zip(*shares, strict=True)
    actual = {"q": sum(d_q), "k": torch.cat(d_k, 1), "v": torch.cat(d_v, 1)}
    assert_match(actual, differentiate(math_attention, *tensors, mask=mask), BF16)


def test_sinks_and_statistics_on_each_instruction_set(instruction_set):
    test_a_sink_ties_with_huge_logits_and_the_lse_has_a_gradient("cpu", -1e9)
    test_shares_of_the_keys("cpu", -1e9, with_statistics=True)


def test_the_reference_under_the_lowest_bias():
    d_out, q, k, v = tensors = inputs("cpu", FP32)
    options = {"mask": row_bias(LOWEST, q, 150), "sinks": torch.tensor([LOWEST, 0.5])}
    results = reference.attention(q, k, v, return_lse=True, **options)
    actual = reference.attention_backward(d_out, q, k, v, *results, **options)._asdict()
    assert_match(actual, differentiate(math_attention, *tensors, **options), FP32)


def test_statistics_are_checked():
    d_out, q, k, v = inputs("cpu", FP32, 3, 3)
    out, lse = attention(q, k, v)
    with pytest.raises(ValueError, match="row_max and row_sum go together"):
        foveal.attention_backward(d_out, q, k, v, out, lse, row_sum=lse)
    with pytest.raises(ValueError, match="row_sum has shape"):
        foveal.attention_backward(d_out, q, k, v, out, lse, row_max=lse, row_sum=lse[:, :2])


@pytest.mark.parametrize(
    ("loss_scale", "value_size", "head_dim", "deterministic"),
    [(2048, 16, 128, False), (4096, 8, 256, True), (4096, 8192, 64, False)],
)
def test_fp16_gradients_whose_scores_overflow(
    each_path, device, loss_scale, value_size, head_dim, deterministic
):
    """dS passes 65504 by far, but small queries and keys keep the gradients finite."""
    d_out, q, k, v = inputs(device, FP16, 70, 70, heads=(1, 1), head_dim=head_dim)
    tensors = [d_out * loss_scale, q / value_size, k / value_size, v * value_size]
    check(tensors, causal=True, own_options={"deterministic": deterministic})


@pytest.mark.parametrize("fault", ["lse", "overflow"])
def test_a_single_pass_over_many_keys_is_repeated_with_care(each_path, device, fault):
    d_out, q, k, v = inputs(device, FP16, 40, 600, (3, 3), 128, 30 if device == "cuda" else 1)
    if fault == "lse":
        lift(q, k)
    else:
        d_out, q, k, v = d_out * 2**13, q / 512, k / 512, v * 512
    check([d_out, q, k, v], scale=1 / 8)  # which keeps the logits exact


@pytest.mark.parametrize("huge_bias", [False, True])
def test_an_fp32_d_out_beyond_fp16(each_path, device, huge_bias):
    """Each of 400 keys gets a small part of it."""
    d_out, q, k, v = inputs(device, FP16, 3, 400)
    k, v, d_out = k / 8, v / 64, d_out.float() * 2**17
    options = {"sinks": torch.tensor([1.0, 2.0], device=device), "d_lse": d_out[..., 0] / 256}
    if huge_bias:
        options["mask"] = row_bias(-1e9, q, 400, rows=[1])
    attend = functools.partial(attention, out_dtype=FP32)
    actual = differentiate(attend, d_out, q, k, v, **options)
    assert_match(actual, differentiate(math_attention, d_out, q, k, v, **options), FP16)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_inexact_huge_scores_on_a_full_card(kernel_set, dtype, head_dim):
    """Each row's weights sum to 1 only if all passes round its scores alike, on real hardware."""
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = torch.randn(3, 2, 2001, 8, head_dim, device="cuda", generator=generator)
    q, k, v = (x.to(dtype) for x in (q * 3000, k * 3000, v))
    out, lse = attention(q, k, v, causal=True)
    d_out = torch.ones_like(out)
    d_v = foveal.attention_backward(d_out, q, k, v, out, lse, causal=True, grad_dtype=FP32).v
    assert (d_v.double().sum(1) - 2001).abs().max() < 0.05


def test_a_rise_of_one_last_place_leaves_fp16_weights_finite(device):
    """At 2^27 that is 16, and e^16 is past fp16's range."""
    q, k = torch.zeros(2, 1, 128, 1, 64, dtype=FP16)
    v = torch.randn(q.shape, generator=torch.Generator().manual_seed(0)).to(FP16)
    q[..., 0], q[..., 1], k[..., 0], k[:, 0, :, 1] = 16384, 4, 8192, 4
    out = foveal.attention(*(x.to(device) for x in (q, k, v)), scale=1.0)
    torch.testing.assert_close(out.cpu(), v[:, :1].expand_as(v), atol=1e-3, rtol=1e-3)
