"""Faults that other libraries' paged top-k attention has had in public."""

import pytest

import foveal
from support import assert_close, assert_same
from torch_support import torch
from vllm_support import MODES, Batch, integers, vllm

each_mode = pytest.mark.parametrize("mode", MODES)


@each_mode
def test_lists_in_a_transposed_buffer(device, mode):
    batch = Batch(device, [(5, 3005)], mode == "prefill")
    buffer = torch.full((8, 2, 16), -77, dtype=torch.int32, device=device)
    lists = batch.select(16, out=buffer.transpose(0, 1))
    assert lists.data_ptr() == buffer.data_ptr()
    assert_same(lists, batch.expected_lists(16))
    assert (buffer[5:] == -77).all()
    output = batch.attend(lists)
    assert_same(output, batch.attend(lists.contiguous()))
    assert_close(output, batch.expected_output(lists))

    with pytest.raises(ValueError, match=r"out must have heads first.*got shape \[8, 2, 16\]"):
        batch.select(16, out=buffer)
    with pytest.raises(ValueError, match="topk_idx must have heads first"):
        batch.attend(buffer)


@pytest.mark.parametrize("rows", [1, 4])
def test_padded_decode_rows_are_zero(device, rows):
    batch = Batch(device, [(rows, 300), (rows, 0)], prefill=False)
    lists = batch.select(16)
    assert (lists[:, rows:] == -1).all()
    output = batch.attend(lists)
    assert not output[rows:].any()
    assert_close(output, batch.expected_output(lists))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("rows", [1, 130], ids=["decode", "prefill"])
def test_nan_in_the_unused_tail_of_the_last_page(device, rows, dtype):
    def results(filler):
        batch = Batch(device, [(rows, 130)], prefill=rows > 1)
        last_page = int(batch.table[0, 1])
        scale = torch.full((2, 2, 128), 0.5, device=device)
        batch.kv_cache[last_page, :, 2:] = batch.index_cache[last_page, 2:] = filler
        scale[:, last_page, 2:] = filler
        batch.kv_cache = batch.kv_cache.to(dtype)
        lists = batch.select(16, local_blocks=0)
        return lists, batch.attend(lists, k_scale=scale.flatten(1), v_scale=scale.flatten(1))

    for among_nan, among_zeros in zip(results(torch.nan), results(0), strict=True):
        assert among_nan.isfinite().all()
        assert_same(among_nan, among_zeros)


@pytest.mark.parametrize(("keys", "forced"), [(4096, [0, 30, 31]), (8192, [0, 62, 63])])
def test_a_head_count_that_is_no_power_of_two(device, keys, forced):
    batch = Batch(device, [(1, keys)] * 2, prefill=False, kv_heads=6, group=16)
    lists = batch.select(32, init_blocks=1, local_blocks=2)
    assert (lists[..., :3] == integers(forced, device)).all()
    assert_same(lists, batch.expected_lists(32, init_blocks=1, local_blocks=2))
    if keys == 4096:
        assert_close(batch.attend(lists), batch.expected_output(lists))


def far_apart(tensor):
    """A copy whose last entry along the first axis starts 2^32 bytes or more after its first.

    The gaps are never touched, so on the CPU they take no memory.
    """
    stride = -(-(2**32) // (len(tensor) - 1) // 256) * 256 // tensor.itemsize
    inner = tensor.contiguous().stride()[1:]
    return tensor.new_empty_strided(tensor.shape, (stride, *inner)).copy_(tensor)


def layer_results(arrays, with_lists):
    """Appends one token, and then selects and attends."""
    k, v = (foveal.Quantized(arrays[f"{x}_cache"], arrays[f"{x}_scale"]) for x in "kv")
    if arrays["k_cache"].itemsize > 1:
        k, v = k.data, v.data
    foveal.append_kv(arrays["new"], arrays["new"], k, v, integers([2 * 128 + 5], k[0].device))
    batch = (arrays["table"], arrays["seq_lens"])
    rows = {"request_tokens": len(arrays["q"])}
    lists = foveal.select_blocks(
        arrays["index_q"], arrays["index_cache"], *batch, topk=2, out=arrays["lists"], **rows
    )
    blocks = lists if with_lists else None
    out = foveal.paged_attention(
        arrays["q"], k, v, *batch, blocks=blocks, out=arrays["out"], **rows
    )
    return lists, out


FAR_ARRAYS = {
    "cache": ["k_cache", "index_cache"],
    "FP8 cache": ["v_cache"],
    "FP8 scale": ["k_scale", "v_scale"],
    "queries": ["q", "index_q"],
    "results": ["out", "lists"],
}


@pytest.mark.parametrize("far", FAR_ARRAYS)
@pytest.mark.parametrize("with_lists", [False, True])
@pytest.mark.parametrize("rows", [2, 130], ids=["decode", "prefill"])
def test_offsets_past_32_bits(device, rows, with_lists, far):
    def arrays():
        batch = Batch(device, [(rows, 380)], prefill=False, kv_heads=1)
        cache = batch.kv_cache.to(torch.float8_e4m3fn if "FP8" in far else torch.bfloat16)
        named = dict(zip(("k_cache", "v_cache"), cache.transpose(1, 2).chunk(2, -1), strict=True))
        named = {name: half.contiguous() for name, half in named.items()}
        for name in ("k_scale", "v_scale"):
            named[name] = torch.linspace(0.5, 1, 384, device=device).view(3, 128, 1, 1)
        named |= {"q": batch.q, "index_q": batch.idx_q, "index_cache": batch.index_cache}
        named |= {"table": batch.table, "seq_lens": batch.seq_lens, "new": batch.idx_q[:1] * 4}
        return named | {
            "out": torch.zeros_like(batch.q),
            "lists": batch.table.new_zeros(rows, 1, 2),
        }

    spread = {name: far_apart(x) if name in FAR_ARRAYS[far] else x for name, x in arrays().items()}
    compact = layer_results(arrays(), with_lists)
    for actual, expected in zip(layer_results(spread, with_lists), compact, strict=True):
        assert_same(actual, expected)


TIES = {"equal": (0, [4095, *range(15)]), "one bit apart": (1, list(range(4095, 4079, -1)))}


@pytest.mark.parametrize("requests", [1, 3])
@pytest.mark.parametrize("scores", TIES)
def test_ties_in_given_scores(device, scores, requests):
    step, expected = TIES[scores]
    score = (1 + torch.arange(4096, device=device) * step * 2**-23).repeat(2, requests, 1)
    rows = integers(range(requests + 1), device), integers([2**19 - 1] * requests, device)
    for _ in range(20 if device == "cuda" else 1):
        lists = vllm.minimax_m3_index_topk(score, *rows, 1, 16, 0, 1)
        assert (lists == integers(expected, device)).all()


@pytest.mark.parametrize("scores", TIES)
def test_ties_in_fused_scores(device, scores):
    """Block c scores 1 + step * c * 2^-23, from two digits of c."""
    step, expected = TIES[scores]
    blocks = integers(range(4096), device)
    cache = torch.zeros(4096, 128, 16, dtype=torch.bfloat16, device=device)
    cache[:, 77, :3] = torch.stack([torch.ones_like(blocks), blocks // 64, blocks % 64], dim=1)
    on_gpu = device == "cuda"
    for requests in (1, 3) if on_gpu else (1,):
        q = cache.new_zeros(requests, 1, 16)
        q[..., :3] = cache.new_tensor([1, step * 2**-17, step * 2**-23])
        batch = blocks.expand(requests, -1), integers([2**19] * requests, device)
        for _ in range(20 if on_gpu else 1):
            lists = foveal.select_blocks(q, cache, *batch, topk=16)
            assert (lists == integers(expected, device)).all()
