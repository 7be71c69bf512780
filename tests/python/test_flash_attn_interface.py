"""The FlashAttention-3 drop-in."""

import inspect

import pytest

from foveal import reference
from support import assert_close, assert_lse_close, qkv

torch = pytest.importorskip("torch")

from foveal.compat.flash_attn_interface import (  # noqa: E402
    flash_attn_combine,
    flash_attn_func,
    flash_attn_varlen_func,
)

OPTIONS = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
    "num_splits pack_gqa deterministic sm_margin return_attn_probs"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"


def tensors(device, *shape):
    return [torch.from_numpy(x).to(device, torch.bfloat16) for x in qkv(*shape, dtype="float32")]


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (flash_attn_func, f"q k v {OPTIONS}"),
        (flash_attn_varlen_func, f"q k v {LENGTHS} {OPTIONS}"),
        (flash_attn_combine, "out_partial lse_partial out out_dtype"),
    ],
)
def test_parameters_are_in_the_peers_order(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_fixed_length(device):
    q, k, v = tensors(device)
    out, lse = flash_attn_func(q, k, v, 0.2, True, window_size=(20, -1), return_attn_probs=True)
    expected = reference.attention_state(q, k, v, scale=0.2, causal=True, window=(20, -1))
    assert_close(out, expected.out)
    assert_lse_close(lse, expected.lse.swapaxes(1, 2))
    assert lse.is_contiguous()


def test_softcap_hints_and_a_strided_last_axis(device):
    q, k, v = tensors(device)
    columns_first = v.mT.contiguous().mT
    out = flash_attn_func(
        q, k, columns_first, softcap=2.0, num_splits=4, pack_gqa=True, sm_margin=8
    )
    assert_close(out, reference.attention(q, k, v, softcap=2.0))


def test_variable_length(device):
    q, k, v = tensors(device, (100,), (200,))
    names = ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_lens")
    values = ([0, 30, 30, 100], [0, 50, 60, 200], [25, 0, 70], [50, 3, 90])
    indices = [torch.tensor(x, dtype=torch.int32, device=device) for x in values]
    out, lse = flash_attn_varlen_func(
        q, k, v, *indices[:2], 70, 140, *indices[2:], causal=True, return_attn_probs=True
    )
    expected = reference.attention_state(
        q, k, v, causal=True, **dict(zip(names, values, strict=True))
    )
    assert_close(out, expected.out)
    assert_lse_close(lse, expected.lse.T)
    assert lse.is_contiguous()


def test_combine(device):
    q, k, v = tensors(device)
    cuts = (slice(0, 30), slice(30, 30), slice(30, 70))
    parts = [reference.attention_state(q, k[:, cut], v[:, cut]) for cut in cuts]
    outs = torch.stack([torch.from_numpy(part.out) for part in parts]).to(device, torch.float32)
    lses = torch.stack([torch.from_numpy(part.lse) for part in parts]).to(device, torch.float32)
    lses = lses.mT.contiguous().mT  # as FlashAttention lays them out
    expected = reference.attention_state(q, k, v)

    out, lse = flash_attn_combine(outs, lses)
    assert_close(out, expected.out, "float32")
    assert_lse_close(lse, expected.lse)
    assert flash_attn_combine(outs, lses, out_dtype=torch.float16)[0].dtype == torch.float16
    buffer = torch.full_like(q, torch.nan)
    assert flash_attn_combine(outs, lses, buffer)[0] is buffer
    assert_close(buffer, expected.out)


def test_a_window_may_be_a_tensor(device):
    q, k, v = tensors(device)
    expected = reference.attention(q, k, v, window=(20, 3))
    window = torch.tensor([20, 3])
    for form in (window, window.to(device), (window[0], 3)):
        assert_close(flash_attn_func(q, k, v, window_size=form), expected)
        packed = flash_attn_varlen_func(q, k, v, None, None, 40, 70, window_size=form)
        assert_close(packed, expected)
    with pytest.raises(TypeError, match=r"^window_size must be an integer"):
        flash_attn_func(q, k, v, window_size=window.float())


@pytest.mark.parametrize("packed", [False, True])
def test_fp8_descales(device, packed):
    stored = [(8 * x).to(torch.float8_e4m3fn) for x in tensors(device)]
    descales = torch.linspace(0.05, 0.25, 12, device=device).view(2, 3, 2).unbind(1)
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    if packed:
        offsets = [torch.tensor([0, n, 2 * n], device=device) for n in (40, 70)]
        flat = (x.flatten(0, 1) for x in stored)
        out = flash_attn_varlen_func(*flat, *offsets, 40, 70, **options).unflatten(0, (2, 40))
    else:
        out = flash_attn_func(*stored, **options)
    real = [
        (x.double().unflatten(2, (2, -1)) * descale[:, None, :, None, None]).flatten(2, 3)
        for x, descale in zip(stored, descales, strict=True)
    ]
    assert out.dtype == torch.bfloat16
    assert_close(out, reference.attention(*real), "e4m3")


def test_a_descale_for_each_query_head_is_refused():
    stored = [x.to(torch.float8_e4m3fn) for x in tensors("cpu")]
    with pytest.raises(ValueError, match=r"^q_descale must be \[B, 2\], got shape \[2, 4\]"):
        flash_attn_func(*stored, q_descale=torch.ones(2, 4))


@pytest.mark.parametrize("name", ["qv", "q_descale", "k_descale", "v_descale"])
def test_what_would_change_the_result_is_refused(name):
    q, k, v = tensors("cpu")
    option = {name: torch.ones(2, 2)}
    with pytest.raises(NotImplementedError, match=f"^{name} "):
        flash_attn_func(q, k, v, **option)
    with pytest.raises(NotImplementedError, match=f"^{name} "):
        flash_attn_varlen_func(q, k, v, None, None, 40, 70, **option)
