"""`alibi_slopes` through the public functions. The cases of `foveal.check` cover the kernels."""

import pytest

import foveal
from foveal import reference
from foveal.check.compare import GRADIENT_BOUNDS
from foveal.compat import flash_attn
from support import assert_close
from torch_support import gaussians, relative_error, torch

BATCH, HEADS, QUERIES, KEYS = 2, 4, 40, 64


def inputs(device):
    shapes = [(BATCH, tokens, HEADS, 64) for tokens in (QUERIES, KEYS, KEYS)]
    slopes = 2.0 ** -torch.arange(1, BATCH * HEADS + 1, device=device).view(BATCH, HEADS)
    return *gaussians(device, *shapes), slopes


def formula(q, k, v, slopes, causal=False):
    """As FlashAttention documents it: -slope * |i + Lk - Lq - j|."""
    queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    ahead = keys - (queries[:, None] + len(keys) - len(queries))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 8
    scores = scores - slopes[..., None, None] * ahead.abs()
    if causal:
        scores = scores.masked_fill(ahead > 0, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double())


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_the_formula(causal):
    q, k, v, slopes = inputs("cpu")
    for given in (slopes, slopes[1]):
        actual = reference.attention(q, k, v, alibi_slopes=given, causal=causal)
        assert reference.relative_error(actual, formula(q, k, v, given, causal)) < 1e-12


@pytest.mark.parametrize("attention", [foveal.attention, flash_attn.flash_attn_func])
def test_outputs_and_gradients(device, attention):
    *qkv, slopes = inputs(device)
    qkv = [x.requires_grad_() for x in qkv]
    out, expected = attention(*qkv, alibi_slopes=slopes), formula(*qkv, slopes)
    assert_close(out.detach(), expected.detach())
    d_out = qkv[0].detach().flip(1)
    gradients = (torch.autograd.grad(x, qkv, d_out.to(x.dtype)) for x in (out, expected))
    for actual, wanted in zip(*gradients, strict=True):
        assert relative_error(actual, wanted) < 2 * GRADIENT_BOUNDS["bfloat16"]


def test_it_compiles_in_one_graph():
    q, k, v, slopes = inputs("cpu")
    compiled = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    assert_close(compiled(q, k, v, alibi_slopes=slopes), formula(q, k, v, slopes))


def test_states_over_parts_of_the_keys_merge(device):
    q, k, v, slopes = inputs(device)
    states = [
        foveal.attention_state(
            q, k[:, part], v[:, part], alibi_slopes=slopes, q_offset=KEYS - QUERIES - part.start
        )
        for part in (slice(0, 30), slice(30, KEYS))
    ]
    assert_close(foveal.merge(states).out, formula(q, k, v, slopes))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (QUERIES, True), (5, False)])
def test_flash_attention_s_caches(device, paged, queries, causal):
    q, k, v, slopes = inputs(device)
    q, caches, table = q[:, :queries], (k, v), None
    if paged:
        caches = (x.view(-1, 16, HEADS, 64) for x in caches)
        table = torch.arange(BATCH * KEYS // 16, dtype=torch.int32, device=device).view(BATCH, -1)
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=50, block_table=table, causal=causal, alibi_slopes=slopes
    )
    assert_close(out, formula(q, k[:, :50], v[:, :50], slopes, causal))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alibi_slopes": torch.ones(HEADS + 1)}, ValueError, "alibi_slopes has shape"),
        ({"alibi_slopes": torch.ones(BATCH + 1, HEADS)}, ValueError, "alibi_slopes has shape"),
        ({"alibi_slopes": torch.ones(1, 1, HEADS)}, ValueError, "alibi_slopes has shape"),
        ({"alibi_slopes": torch.ones(HEADS).half()}, TypeError, "alibi_slopes"),
        ({"alibi_slopes": torch.ones(HEADS), "q_offset": 2**40}, ValueError, "q_offset .* alibi"),
    ],
)
def test_bad_slopes_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        foveal.attention(*inputs("cpu")[:3], **options)


def test_slopes_that_need_a_gradient_are_refused():
    q, k, v, slopes = inputs("cpu")
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        foveal.attention(q, k, v, alibi_slopes=slopes.requires_grad_()).sum().backward()
