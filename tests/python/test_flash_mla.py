"""The drop-in for FlashMLA, against its definition in fp64."""

import pytest

from support import assert_close, assert_lse_close
from torch_support import gaussians, parameters_of, torch

# isort: split
import foveal
from foveal import reference
from foveal.compat import flash_mla

META = flash_mla.get_mla_metadata()[0]
INF = torch.inf


def packed(device, last, pages=6, page_size=16, seed=1):
    (rows,) = gaussians(device, (pages * page_size, 512 if last == 584 else 576), seed=seed)
    cache = torch.zeros(pages, page_size, 1, last, dtype=torch.uint8, device=device)
    foveal.append_latent(rows, cache, torch.arange(len(rows), device=device))
    return cache


def values_of(cache):
    return torch.from_numpy(reference.latent_values(cache)).flatten(0, 1)


def lists(device, *shape, slots=96):
    generator = torch.Generator().manual_seed(shape[-1])
    return torch.randint(-9, slots + 9, shape, generator=generator).int().to(device)


def listed_rows(cache, entries):
    values, entries = values_of(cache), entries.cpu()
    return values[entries[(entries >= 0) & (entries < len(values))]]


def assert_token(q, rows, sink, out, lse, max_logits=None):
    """FlashMLA's statistics leave the sink out, and its LSE of no key is +inf."""
    logits = q.cpu().double() @ rows.T * q.shape[-1] ** -0.5
    keys_lse = logits.logsumexp(-1)
    share = 1 if sink is None else torch.sigmoid(keys_lse - sink.cpu()).nan_to_num()[:, None]
    assert_close(out, logits.softmax(-1) @ rows[:, :512] * share)
    assert_lse_close(lse, keys_lse.where(keys_lse > -INF, INF))
    if max_logits is not None:
        assert_lse_close(max_logits, logits.amax(-1) if len(rows) else keys_lse)


def test_the_signatures_are_the_peers():
    assert parameters_of(flash_mla.flash_mla_with_kvcache).startswith(
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None "
        "softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None "
        "extra_k_cache=None extra_indices_in_kvcache=None topk_length=None extra_topk_length=None "
        "out=None enable_batch_invariant=False"
    )
    assert parameters_of(flash_mla.flash_mla_sparse_fwd) == (
        "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None out=None"
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_dense_decode(device, causal, fp8):
    q, cache = gaussians(device, (3, 2, 16, 576), (6, 16, 1, 576))
    table = torch.tensor([[4, 1, 5], [0, 2, 3], [-1, -1, -1]], device=device).int()
    lengths, options, real_q, rows = [40, 1, 0], {}, q, values_of(cache)
    if fp8:
        q, cache = q.to(torch.float8_e4m3fn), cache.to(torch.float8_e4m3fn)
        descale_q, descale_k = torch.tensor([[0.5], [1.5]], device=device)
        options = {"descale_q": descale_q, "descale_k": descale_k}
        real_q, rows = q.float() * 0.5, values_of(cache) * 1.5
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, torch.tensor(lengths, device=device).int(), 512, META, causal=causal,
        **options,
    )  # fmt: skip
    assert (out.shape, lse.shape) == ((3, 2, 16, 512), (3, 16, 2))
    for b, length in enumerate(lengths):
        own = rows.unflatten(0, (6, 16))[table[b].cpu()].flatten(0, 1)
        for s in range(2):
            seen = own[: max(length - causal * (1 - s), 0)]
            assert_token(real_q[b, s], seen, None, out[b, s], lse[b, :, s])


@pytest.mark.parametrize("last", [656, 584])
def test_sparse_decode(device, last):
    (q,) = gaussians(device, (3, 2, 12, 512 if last == 584 else 576))
    caches = packed(device, last), packed(device, last, 20, 2, seed=2)
    indices = lists(device, 3, 2, 70), lists(device, 3, 2, 33, slots=40)
    counts = torch.tensor([[70, 9, 0], [5, 99, 0]], device=device).int()
    sink = torch.tensor([INF, -INF, *range(10)], device=device)
    given = q.new_empty(3, 2, 12, 512)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, caches[0], None, None, 512, META, None, None, False, True, indices[0], sink, caches[1],
        indices[1], *counts, given, kv_format="V4" if last == 584 else "V32",
    )  # fmt: skip
    assert out is given
    for b in range(3):
        for s in range(2):
            parts = zip(caches, indices, counts, strict=True)
            rows = torch.cat([listed_rows(cache, x[b, s, : n[b]]) for cache, x, n in parts])
            assert_token(q[b, s], rows, sink, out[b, s], lse[b, :, s])


@pytest.mark.parametrize("channels", [576, 512])
def test_sparse_prefill(device, channels):
    q, kv = gaussians(device, (3, 40, channels), (96, 1, channels))
    indices, counts = lists(device, 3, 1, 400), torch.tensor([400, 0, 17], device=device).int()
    sink = torch.linspace(-3, 6, 40, device=device)
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, channels**-0.5, 512, sink, counts
    )
    for t in range(3):
        rows = listed_rows(kv, indices[t, 0, : counts[t]])
        assert_token(q[t], rows, sink, out[t], lse[t], max_logits[t])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"head_dim_v": 256}, NotImplementedError, "head_dim_v must be 512"),
        ({"causal": True}, ValueError, "causal is True"),
        ({"kv_format": "V41"}, NotImplementedError, "kv_format must be one of"),
        ({"kv_format": "V4"}, ValueError, "kv_format V4 has rows of 584"),
        ({"indices": None}, ValueError, "block_table and cache_seqlens must be given"),
        ({"indices": lists("cpu", 1, 2, 5)}, ValueError, "indices must have a list for each"),
        ({"extra_topk_length": torch.ones(2).int()}, ValueError, "go together"),
        ({"descale_q": torch.ones(1)}, ValueError, "descale_q is given"),
        ({"descale_k": torch.ones(1)}, ValueError, "only a plain e4m3 cache"),
        ({"out": torch.zeros(2, 4, 512)}, ValueError, "out must have shape"),
    ],
)
def test_decode_refuses(changes, error, message):
    arguments = {
        "head_dim_v": 512,
        "tile_scheduler_metadata": META,
        "indices": lists("cpu", 2, 1, 5),
    }
    (q,) = gaussians("cpu", (2, 1, 4, 576))
    with pytest.raises(error, match=message):
        flash_mla.flash_mla_with_kvcache(q, packed("cpu", 656), None, None, **arguments | changes)
