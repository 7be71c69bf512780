"""The FlashAttention-2 drop-in."""

import pytest

from autograd_support import BOUNDS, assert_same_gradients, dtype_on, plain_attention
from torch_support import (
    assert_does_not_synchronise,
    gaussians,
    integers,
    on_each_device,
    parameters_of,
    relative_error,
    torch,
)

# isort: split
from foveal.compat import flash_attn

OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_kvpacked_func": f"q kv {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv {OPTIONS}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    ),
}


def window_mask(rows, keys, left, right, device):
    visible = torch.ones(rows, keys, device=device)
    visible = visible if right < 0 else visible.tril(keys - rows + right)
    return visible if left < 0 else visible.triu(keys - rows - left)


def test_parameters_are_the_peers():
    names = flash_attn.__all__
    assert {name: parameters_of(getattr(flash_attn, name)) for name in names} == SIGNATURES


@on_each_device
@pytest.mark.parametrize("form", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_each_form_and_its_gradient(device, form, varlen):
    function = getattr(flash_attn, f"flash_attn_{varlen}{form}func")
    offsets = integers([0, 40, 80], device)

    def ours(qkv):
        x = qkv.flatten(0, 1) if varlen else qkv
        kv = x.narrow(-3, 1, 2)
        arguments = {"": x.unbind(-3), "kvpacked_": (x.select(-3, 0), kv), "qkvpacked_": (x,)}[form]
        if varlen:
            arguments += (offsets, 40) if form == "qkvpacked_" else (offsets, offsets, 40, 40)
        out, lse, _ = function(*arguments, 0.0, 0.2, False, (9, 3), 5.0, None, False, True)
        assert lse.is_contiguous()
        return out.view(2, 40, 2, 64), lse.T.reshape(2, 40, 2) if varlen else lse.mT

    def formula(qkv):
        visible = window_mask(40, 40, 9, 3, device)
        return plain_attention(*qkv.unbind(2), visible=visible, scale=0.2, softcap=5.0)

    assert_same_gradients(
        ours, formula, gaussians(device, (2, 40, 3, 2, 64), dtype=dtype_on(device))
    )


def test_a_row_that_sees_no_key_has_an_lse_of_plus_infinity():
    q, k = gaussians("cpu", (1, 5, 2, 64), (1, 2, 2, 64))
    out, lse, _ = flash_attn.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert (out[:, :3] == 0).all()
    assert (lse[..., :3] == torch.inf).all()
    assert lse[..., 3:].isfinite().all()


@on_each_device
def test_heads_that_are_not_multiples_of_8(device):
    q, k, v = gaussians(device, *[(2, 9, 2, 20)] * 3, dtype=dtype_on(device))
    expected, _ = plain_attention(q.double(), k.double(), v.double())
    assert relative_error(flash_attn.flash_attn_func(q, k, v), expected) < BOUNDS[q.dtype]
    caches = torch.full((2, 2, 16, 2, 20), torch.nan, dtype=q.dtype, device=device)
    out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    assert relative_error(out, expected) < BOUNDS[q.dtype]


def rotated(x, turns, interleaved):
    """As products of complex numbers. x is [L, H, D], and `turns` [L or 1, pairs]."""
    pairs, x = turns.shape[-1], x.double().clone()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    product = torch.complex(x[..., real], x[..., imaginary]) * turns[:, None]
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@on_each_device
@pytest.mark.parametrize("layout", ["rows", "chosen rows", "pages"])
@pytest.mark.parametrize(
    ("rows", "causal", "window", "interleaved"),
    [
        (1, False, (-1, -1), None),
        (3, True, (20, -1), True),
        (3, False, (-1, -1), False),
        (3, False, (9, 1), True),
    ],
)
def test_the_cache(device, layout, rows, causal, window, interleaved):
    dtype, lengths = dtype_on(device), [255, 30]
    q, k, v, k_rows, v_rows = gaussians(
        device, (2, rows, 4, 64), *[(2, rows, 2, 64)] * 2, *[(2, 512, 2, 64)] * 2, dtype=dtype
    )
    starts = [7, 0] if layout == "chosen rows" else [0, 0]
    for cache in (k_rows, v_rows):
        for row, start, length in zip(cache, starts, lengths, strict=True):
            row[:start] = row[length:] = torch.nan
    options = {"cache_seqlens": integers(lengths, device), "causal": causal, "window_size": window}
    place = torch.clone
    if layout == "chosen rows":
        options["cache_batch_idx"] = integers([1, 0], device)
        options["cache_leftpad"] = integers(starts, device)
        place = lambda x: x.flip(0)  # noqa: E731
    elif layout == "pages":
        options["block_table"] = integers([[3, 2], [1, -1]], device)
        place = lambda x: x.view(4, 256, 2, 64).flip(0)  # noqa: E731
    if interleaved is not None:
        (angles,) = gaussians(device, (512, 16), dtype=torch.float32)
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        options["rotary_interleaved"], turns = interleaved, (1j * angles.double()).exp()
    caches = place(k_rows), place(v_rows)

    def call():
        return flash_attn.flash_attn_with_kvcache(
            q, *caches, k, v, return_softmax_lse=True, **options
        )

    out, lse = call()
    if device == "cuda":
        assert_does_not_synchronise(call)
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        query, key, end = q[index], k[index], length + rows
        if interleaved is not None:
            moves = causal or window != (-1, -1)
            query = rotated(query, turns[length : end if moves else length + 1], interleaved)
            key = rotated(key, turns[length:end], interleaved)
        k_rows[index, length:end], v_rows[index, length:end] = key, v[index]
        inputs = query.to(dtype), k_rows[index, start:end], v_rows[index, start:end]
        visible = window_mask(rows, end - start, *window, device)
        expected = plain_attention(
            *(x[None].double() for x in inputs), visible=visible, causal=causal
        )
        assert relative_error(out[index], expected[0][0]) < BOUNDS[dtype]
        assert relative_error(lse[index].T, expected[1][0]) < BOUNDS[dtype]
    for cache, expected in zip(caches, (k_rows, v_rows), strict=True):
        torch.testing.assert_close(cache, place(expected), equal_nan=True)


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
def test_packed_queries_on_pages(device, causal):
    q, k, v = gaussians(device, (9, 4, 64), *[(3, 256, 2, 64)] * 2, dtype=dtype_on(device))
    offsets = integers([0, 2, 9], device), integers([0, 300, 310], device)
    table = integers([[2, 0], [1, 99]], device)
    out = flash_attn.flash_attn_varlen_func(
        q, k, v, *offsets, 7, 300, causal=causal, block_table=table
    )
    for rows, pages, length in ((slice(2), [2, 0], 300), (slice(2, 9), [1], 10)):
        inputs = q[rows], *(x[pages].flatten(0, 1)[:length] for x in (k, v))
        expected, _ = plain_attention(*(x[None].double() for x in inputs), causal=causal)
        assert relative_error(out[rows], expected[0]) < BOUNDS[q.dtype]


def test_only_the_pages_that_a_query_reaches_must_exist():
    q, pages = gaussians("cpu", (2, 2, 64), (1, 16, 2, 64))
    offsets = torch.tensor([0, 2]), torch.tensor([0, 20])

    def call(left):
        options = {"window_size": (left, 1), "block_table": torch.tensor([[-1, 0, 9]])}
        return flash_attn.flash_attn_varlen_func(q, pages, pages, *offsets, 2, 20, **options)

    keys = pages[:, :4]
    assert torch.equal(
        call(2), flash_attn.flash_attn_func(q[None], keys, keys, 0, None, False, (2, 1))[0]
    )
    with pytest.raises(ValueError, match=r"^block_table\[0, 0\] is -1"):
        call(3)


PAST_THE_PAGES = {"block_table": torch.tensor([[1, 0]]), "cache_seqlens": 20}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"alibi_slopes": torch.ones(5)}, ValueError, "alibi_slopes"),
        ({"alibi_slopes": torch.ones(1, 2).double()}, TypeError, "alibi_slopes"),
        ({"cache_seqlens": 15}, ValueError, "cache_seqlens must be from 0 to 14, got 15"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must say"),
        ({"cache_batch_idx": torch.tensor([1])}, ValueError, "cache_batch_idx must be from"),
        ({"v": None}, TypeError, "v must be a torch.Tensor"),
        ({"q": torch.ones(1, 2, 3, 64)}, ValueError, "q has 3 heads, but .* k_cache's 2"),
        ({"k": torch.ones(1, 2, 2, 64).half()}, TypeError, "k has dtype float16, but .* as q is"),
        ({"cache_seqlens": 2**32}, ValueError, "cache_seqlens must be from 0 to 14"),
        ({"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}, ValueError, "the pos"),
        ({"softmax_scale": torch.nan}, ValueError, "softmax_scale"),
        ({"softmax_scale": torch.tensor(0.1)}, TypeError, "softmax_scale must be a number"),
        ({"softcap": torch.inf}, ValueError, "softcap must be finite"),
        ({"cache_seqlens": 3.5}, TypeError, "cache_seqlens must be an integer"),
        ({"block_table": torch.zeros(1, 1)}, TypeError, "block_table .* must be int32"),
        (PAST_THE_PAGES, ValueError, "the pages in block_table must be from 0 to 0, got 1"),
        (PAST_THE_PAGES | {"causal": True}, ValueError, "the pages in block_table"),
        ({"window_size": (-5, 0)}, ValueError, "window_size"),
    ],
)
def test_bad_input_leaves_the_cache_alone(change, error, message):
    cache, new = torch.zeros(2, 1, 16, 2, 64), torch.ones(1, 2, 2, 64)
    arguments = {"q": new, "k_cache": cache[0], "v_cache": cache[1], "k": new, "v": new}
    with pytest.raises(error, match=f"^{message}"):
        flash_attn.flash_attn_with_kvcache(**arguments | {"cache_seqlens": 3} | change)
    assert not cache.any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_cache": torch.zeros(1, 16, 2, 32)}, ValueError, "v_cache has shape"),
        ({"k_cache": torch.zeros(1, 16, 2, 64).half()}, TypeError, "k_cache has dtype"),
        ({"cache_seqlens": 17}, ValueError, "cache_seqlens must be from 0 to 16"),
        ({"cache_seqlens": torch.tensor([3, 3])}, ValueError, "cache_seqlens has shape"),
        (PAST_THE_PAGES | {"cache_leftpad": torch.tensor([1])}, ValueError, "cache_leftpad"),
    ],
)
def test_bad_input_without_new_keys(change, error, message, compiled):
    cache, function = torch.zeros(1, 16, 2, 64), flash_attn.flash_attn_with_kvcache
    function = torch.compile(function, backend="aot_eager") if compiled else function
    with pytest.raises(error, match=f"^{message}"):
        function(**{"q": cache[:, :1], "k_cache": cache, "v_cache": cache} | change)


@pytest.mark.parametrize(
    ("dtype", "size", "error"), [(torch.float64, 64, TypeError), (torch.float32, 264, ValueError)]
)
def test_a_refused_head_leaves_the_cache_alone(dtype, size, error):
    cache, new = torch.zeros(1, 16, 2, size, dtype=dtype), torch.ones(1, 2, 2, size, dtype=dtype)
    with pytest.raises(error, match=r"^q .*must"):
        flash_attn.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=3)
    assert not cache.any()


def test_a_wrong_rate_and_a_wrong_packing_are_refused():
    qkv = torch.zeros(1, 4, 3, 2, 64)
    with pytest.raises(ValueError, match=r"^dropout_p must be from 0 to 1"):
        flash_attn.flash_attn_qkvpacked_func(qkv, -0.1)
    with pytest.raises(ValueError, match=r"^kv must be \[B, Lk, 2, Hkv, D\]"):
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)
