"""Faults that users have reported of other latent kernels, and batch invariance."""

import mmap

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import foveal
from foveal import Latents, reference
from latent_support import SCALE, assert_matches, attend, cache_of, moved, normal
from support import assert_close, assert_same, indices


def test_fp32_scales_need_not_be_powers_of_two(back_end):
    scales = np.array([0.75, 1.5, 3, 0.375], np.float32)
    row = np.concatenate([np.full(512, 0x38, np.uint8), scales.view(np.uint8), np.zeros(128, "u1")])
    keys = Latents(row.reshape(1, 1, 1, 656), indices([0]), indices(1))
    out, _ = attend(back_end, normal(1, 8, 576), keys)
    assert_same(out[0], np.tile(scales.repeat(128), (8, 1)))


@pytest.mark.parametrize(("entries", "count"), [([1, 2, 2**31 - 1], 1), ([-1, 1], 2)])
def test_padding_and_entries_past_a_count_are_not_read(back_end, entries, count):
    cache = cache_of(pages=3, page_size=1)
    cache[[0, 2]] = 255
    keys = Latents(cache, tokens=indices(*[entries] * 65), counts=indices(*[count] * 65))
    out, _ = attend(back_end, normal(65, 2, 576), keys)
    assert_close(out, np.broadcast_to(reference.latent_values(cache)[1, 0, :512], out.shape))


def test_a_padded_request_gives_zeros(back_end):
    lists = np.random.default_rng(0).integers(69, size=(4, 40), dtype=np.int32)
    lists[2:] = 2**31 - 1
    q, table = normal(4, 8, 576), indices([4, 1, 3, 0, 2], [-1] * 5)
    keys = Latents(cache_of(), table, indices(70, 0), tokens=lists)
    out, lse = attend(back_end, q, keys, request_tokens=2)
    assert not out[2:].any()
    assert np.isneginf(lse[2:]).all()
    alone = Latents(keys.cache, table[:1], indices(70), tokens=lists[:2])
    assert_matches((out[:2], lse[:2]), q[:2], alone, request_tokens=2)


@pytest.mark.parametrize("listed", [False, True])
def test_a_large_batch_writes_every_row(back_end, listed):
    count = 65536 if back_end.name == "gpu" else 600
    cache, rows = cache_of(576, 7, 1), np.arange(count, dtype=np.int32)[:, None] % 7
    keys, options = Latents(cache, rows, np.ones(count, np.int32)), {}
    if listed:
        keys = Latents(cache, indices(np.arange(count) % 7), indices(count), tokens=rows)
        options = {"request_tokens": count}
    out, _ = attend(back_end, np.tile(normal(1, 1, 576), (count, 1, 1)), keys, **options)
    assert_same(out, cache[rows[:, 0], 0, :, :512])


def test_pages_may_lie_far_apart(back_end):
    pages, q = cache_of(pages=3), normal(1, 8, 576)
    shape, strides, size = pages.shape, (2**31, 656, 656, 1), 2**32 + pages[0].size
    if back_end.name == "gpu":
        torch = pytest.importorskip("torch")
        cache = torch.empty(size, dtype=torch.uint8, device="cuda").as_strided(shape, strides)
    else:  # only the pages that are touched take memory
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        cache = np.ndarray(shape, np.uint8, mmap.mmap(-1, size, flags), 0, strides)
    cache[2] = back_end.put(pages[2])
    batch = indices([2]), indices(13)
    keys = Latents(cache, *map(back_end.put, batch))
    results = foveal.latent_attention(back_end.put(q), keys, scale=SCALE, return_lse=True)
    assert_matches(results, q, Latents(pages, *batch))


def test_complete_lists_give_what_a_dense_call_does(back_end):
    q, offsets = normal(6, 12, 576), indices(0, 5, 6)
    table = indices([3, 1, 4, 0, 5, 9, 2], [6, 8, 7, 10, 11, 0, 0])
    dense = Latents(cache_of(), table, indices(105, 70))
    lists = np.tile(np.arange(105, dtype=np.int32), (6, 1))
    for keys in (dense, Latents(dense.cache, table, dense.seq_lens, tokens=lists)):
        results = attend(back_end, q, keys, cu_seqlens_q=offsets)
        assert_matches(results, q, dense, cu_seqlens_q=offsets)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, float8_e4m3fn])
def test_a_packed_cache_may_have_any_type_of_byte(back_end, dtype):
    q, keys = normal(1, 8, 512), Latents(cache_of(584), indices([1, 0]), indices(20))
    typed = Latents(keys.cache.view(dtype)[:, :, 0], keys.block_table, keys.seq_lens)
    assert_matches(attend(back_end, q, typed), q, keys)


@pytest.mark.parametrize("last", [576, 656, 584])
def test_a_row_that_is_not_a_number_reaches_those_who_see_it(back_end, last):
    cache = cache_of(last, page_size=2)
    cache[1].view(np.uint8).flat[3] = 255
    cache[1].view(np.uint8).flat[2] = 255
    keys = Latents(cache, tokens=indices([0, 2, 5], [0, 1, 5]))
    out, lse = attend(back_end, normal(2, 4, 512 if last == 584 else 576), keys)
    assert np.isnan(out[0]).all()
    assert np.isnan(lse[0]).all()
    assert np.isfinite(out[1]).all()


@pytest.mark.parametrize("last", [512, 584])
def test_huge_logits_choose_one_row(back_end, last):
    q = (normal(1, 8, 512, dtype="float32") * 1e9).astype(bfloat16)
    keys = Latents(cache_of(last), indices([3, 1, 2, 0, 4]), indices(77))
    assert_close(attend(back_end, q, keys)[0], reference.latent_attention(q, keys, scale=SCALE))


@pytest.mark.parametrize("last", [512, 584])
@pytest.mark.parametrize("listed", [False, True])
def test_batch_invariance(back_end, last, listed):
    """A prompt's last tokens, in a batch with others, and then each by itself."""
    q, table = normal(7, 8, 512), indices(range(12), range(11, -1, -1))
    lists = np.random.default_rng(0).integers(40, size=(7, 35), dtype=np.int32)
    raw, pooled = cache_of(last), cache_of(last, seed=2)

    def results(rows, requests, lengths, **batch):
        pages = table[requests], indices(*lengths)
        extra = Latents(pooled, *pages, ratio=4, tokens=lists[rows] if listed else None)
        keys = Latents(raw, *pages, window=(99, 0))
        return attend(back_end, q[rows], keys, extra, batch_invariant=True, **batch)

    together = results(slice(None), [0, 1], [190, 170], cu_seqlens_q=indices(0, 2, 7))
    for row in range(2, 7):
        alone = results([row], [1], [164 + row])
        for whole, part in zip(together, alone, strict=True):
            assert_same(whole[row], part[0])


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths(gpu):
    torch = pytest.importorskip("torch")
    q, table = normal(2, 16, 576), np.arange(160, dtype=np.int32).reshape(2, 80)
    host = Latents(cache_of(pages=160, page_size=64), table, indices(60, 60))
    queries, keys, graph = gpu.put(q), moved(host, gpu.put), torch.cuda.CUDAGraph()
    foveal.latent_attention(queries, keys, scale=SCALE)
    with torch.cuda.graph(graph):
        results = foveal.latent_attention(queries, keys, scale=SCALE, return_lse=True)
    for lengths in ([5000, 1], [0, 300]):
        host.seq_lens[:] = lengths
        keys.seq_lens.copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches(results, q, host)
        assert torch.equal(results[0], foveal.latent_attention(queries, keys, scale=SCALE))
