"""The drop-in for vLLM's MiniMax-M3 operations."""

import numpy as np
import pytest

from support import assert_close, assert_same
from torch_support import gaussians, parameters_of, torch
from vllm_support import MODES, UNWRITTEN, Batch, integers, vllm

each_mode = pytest.mark.parametrize("mode", MODES)
E4M3 = torch.float8_e4m3fn

SIGNATURES = {
    "sparse_attn": "q kv_cache topk_idx block_table cu_seqlens_q seq_lens prefix_lens "
    "max_query_len num_kv_heads sm_scale output k_scale=None v_scale=None",
    "sparse_attn_decode": "q kv_cache topk_idx block_table seq_lens num_kv_heads sm_scale output "
    "decode_query_len k_scale=None v_scale=None query_start_loc=None token_to_req_indices=None",
    "index_score": "idx_q index_kv_cache block_table cu_seqlens_q seq_lens prefix_lens "
    "max_query_len max_seq_len num_kv_heads",
    "index_topk": "score cu_seqlens_q prefix_lens max_query_len topk init_blocks local_blocks "
    "out=None",
    "index_decode_score": "idx_q index_kv_cache block_table seq_lens max_seq_len init_blocks "
    "local_blocks num_kv_heads decode_query_len max_decode_query_len score_out=None",
    "index_decode": "idx_q index_kv_cache block_table seq_lens max_seq_len topk init_blocks "
    "local_blocks num_kv_heads decode_query_len max_decode_query_len out=None score_out=None",
}


def test_signatures():
    for name, parameters in SIGNATURES.items():
        assert parameters_of(getattr(vllm, f"minimax_m3_{name}")) == parameters
    assert vllm.SPARSE_BLOCK_SIZE == 128


@each_mode
@pytest.mark.parametrize("order", ["HND", "NHD"])
def test_a_layer(device, mode, order):
    batch = Batch.of(device, mode)
    if order == "NHD":
        batch.kv_cache = batch.kv_cache.transpose(1, 2).contiguous().transpose(1, 2)
    with torch.inference_mode():
        lists = batch.select(init_blocks=1)
        output = batch.attend(lists)
    assert lists.dtype == torch.int32
    assert_same(lists, batch.expected_lists(init_blocks=1))
    assert_close(output, batch.expected_output(lists))


def test_the_prefill_part_of_a_mixed_batch_is_a_slice(device):
    batch = Batch(device, [(0, 90), (80, 500), (3, 200)], prefill=True)
    lists = batch.expected_lists()
    expected = batch.expected_output(lists)
    for name in ("offsets", "seq_lens", "prefix_lens", "table"):
        setattr(batch, name, getattr(batch, name)[1:])
    assert_same(batch.select(), lists)
    assert_close(batch.attend(lists), expected)


@each_mode
def test_entries_past_the_live_count_are_not_read(device, mode):
    batch = Batch(device, [(70 if mode == "prefill" else 1, 250)], mode == "prefill")
    lists = integers([1, 1, 0, 2**30], device).expand(2, len(batch.q), 4)
    assert_close(batch.attend(lists), batch.expected_output(lists[..., :2]))


def test_prefill_leaves_rows_of_no_request_alone(device):
    batch = Batch.of(device, "prefill", padding=3)
    lists = batch.expected_lists()
    output = batch.attend(lists)
    assert (output[-3:] == UNWRITTEN).all()
    assert_close(output[:-3], batch.expected_output(lists)[:-3])


def test_ragged_decode(device):
    batch = Batch(device, [(3, 600), (1, 129), (0, 0), (2, 257)], prefill=False, padding=2)
    lists, owners = batch.expected_lists(), integers([0, 0, 0, 1, 3, 3, 0, 0], device)
    output = batch.attend(lists, query_start_loc=batch.offsets, token_to_req_indices=owners)
    assert_close(output, batch.expected_output(lists))
    assert not output[-2:].any()


@each_mode
def test_only_decodes_scores_are_forced(device, mode):
    batch = Batch.of(device, mode)
    score = batch.score(init_blocks=1, local_blocks=2)
    assert (score.shape, score.dtype) == ((2, len(batch.q), 16), torch.float32)
    expected, counts = batch.expected_scores()
    for token, count in enumerate(counts):
        wanted = expected[token, :, :count]
        if mode == "decode":
            wanted[:, :1], wanted[:, -2:] = 1e30, 1e29
        assert_same(score[:, token, :count], wanted.astype(np.float32))


def test_a_score_buffer_is_filled_through_its_strides(device):
    batch = Batch(device, [(2, 700)], prefill=False)
    buffers = torch.zeros(2, 7, 2, 2, device=device).permute(0, 3, 2, 1)
    first, second = buffers[0], buffers[1]
    assert batch.score(score_out=first) is first
    assert_same(batch.select(score_out=second), batch.expected_lists())
    assert_same(second, first)
    assert_same(first[..., :6], batch.score()[..., :6])
    assert not first[..., 6].any()


def test_top_k_leaves_the_scores_as_they_were_and_reads_only_visible_ones(device):
    nan, inf = torch.nan, torch.inf
    score = torch.tensor([[[nan, 2.0, -inf, 5.0, 0.0, inf, inf]]], device=device)
    before, rows = score.clone(), (integers([0, 1], device), integers([600], device), 1)
    assert vllm.minimax_m3_index_topk(score, *rows, 6, 0, 1).tolist() == [[[4, 3, 1, 0, 2, -1]]]
    assert vllm.minimax_m3_index_topk(score, *rows, 2, 2, 1).tolist() == [[[0, 1]]]
    assert_same(score, before)


@pytest.mark.parametrize("form", ["scalar", "per token"])
@pytest.mark.parametrize("requests", [[(17, 17)], [(1, 64), (1, 128)]], ids=list(MODES))
def test_vllms_own_cases_of_fp8_scales(device, requests, form):
    batch = Batch(device, requests, prefill=len(requests) == 1, kv_heads=1, group=2)
    batch.table.zero_()
    multipliers = torch.tensor([0.25, 0.5], device=device)
    by_channel = multipliers.bfloat16().repeat_interleave(128)
    stored = (batch.kv_cache[:1] / by_channel).to(E4M3)
    k_scale, v_scale = (
        multipliers if form == "scalar" else multipliers[:, None, None].repeat(1, 1, 128)
    )
    lists = integers(0, device).expand(1, len(batch.q), 1)

    batch.kv_cache = stored.bfloat16() * by_channel
    widened = batch.attend(lists)
    batch.kv_cache = stored
    scaled, unscaled = batch.attend(lists, k_scale=k_scale, v_scale=v_scale), batch.attend(lists)
    torch.testing.assert_close(scaled, widened, rtol=2e-2, atol=2e-2)
    assert not torch.allclose(unscaled, widened, rtol=0.1, atol=0.1)
    assert_close(scaled, batch.expected_output(lists, 0.25, 0.5))
    assert_close(unscaled, batch.expected_output(lists))


@each_mode
def test_a_per_token_scale_belongs_to_a_physical_slot(device, mode):
    batch = Batch.of(device, mode)
    batch.kv_cache = batch.kv_cache.to(torch.float8_e5m2)
    pages, lists = len(batch.kv_cache), batch.expected_lists()
    scales = [
        x.sigmoid() for x in gaussians(device, *[(pages + 1, 128, 2, 1)] * 2, dtype=torch.float32)
    ]
    k_scale, v_scale = (x.view(-1, 2).T for x in scales)
    output = batch.attend(lists, k_scale=k_scale, v_scale=v_scale.contiguous())
    assert_close(output, batch.expected_output(lists, *(x[:pages] for x in scales)))


def test_scales_do_not_apply_to_a_16_bit_cache():
    batch = Batch.of("cpu", "decode")
    lists = batch.expected_lists()
    assert_same(batch.attend(lists, k_scale=torch.tensor(7.0)), batch.attend(lists))


@each_mode
def test_an_fp32_indexer_keeps_every_bit(device, mode):
    batch = Batch.of(device, mode, head_dim=16)
    batch.idx_q, batch.index_cache = gaussians(
        device, batch.idx_q.shape, batch.index_cache.shape, dtype=torch.float32
    )
    scores, counts = batch.expected_scores()
    got = batch.score(local_blocks=0).transpose(0, 1).cpu()
    for token, count in enumerate(counts):
        np.testing.assert_allclose(got[token, :, :count], scores[token, :, :count], atol=1e-5)
    assert_same(batch.select(6), batch.expected_lists(6))


@each_mode
def test_an_fp8_indexer(device, mode):
    batch = Batch.of(device, mode, head_dim=16)
    batch.idx_q, batch.index_cache = batch.idx_q.to(E4M3), batch.index_cache.to(E4M3)
    assert_same(batch.select(6), batch.expected_lists(6))


@each_mode
@pytest.mark.parametrize(
    ("k_scale", "v_scale", "message"),
    [
        (torch.ones(()), None, "v_scale is None"),
        (torch.ones(()), torch.ones((), device="meta"), "v_scale must be on output's device"),
        (torch.ones(3, 9999), torch.ones(3, 9999), r"\[2, at least \d+\], got shapes \[3, 9999\]"),
        (torch.ones(2, 9999), torch.ones(2, 9998), r"and \[2, 9998\]"),
        (torch.ones(2, 128), torch.ones(2, 128), r"got shapes \[2, 128\]"),
        (torch.ones(2), torch.ones(2), r"got shapes \[2\]"),
    ],
)
def test_bad_scales(mode, k_scale, v_scale, message):
    batch = Batch.of("cpu", mode)
    batch.kv_cache = batch.kv_cache.to(E4M3)
    with pytest.raises(ValueError, match=message):
        batch.attend(batch.expected_lists(), k_scale=k_scale, v_scale=v_scale)


@pytest.mark.parametrize("error", [AssertionError, ValueError])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rows", 3, "decode_query_len = 3 rows for each of 2 requests, got 4"),
        ("rows", 9, "at most max_decode_query_len = 8, got 9"),
        ("kv_heads", 4, "num_kv_heads = 4 heads, got 2"),
    ],
)
def test_what_vllm_asserts(name, value, message, error):
    batch = Batch.of("cpu", "decode")
    setattr(batch, name, value)
    with pytest.raises(error, match=message):
        batch.select()


def test_bad_buffers():
    batch = Batch.of("cpu", "decode")
    lists = batch.expected_lists()
    with pytest.raises(ValueError, match="max_seq_len = 700 tokens, got 5 columns"):
        batch.score(score_out=torch.empty(2, 4, 5))
    with pytest.raises(ValueError, match="out has shape"):
        batch.select(topk=3, out=lists)
    batch.kv_cache = batch.kv_cache.transpose(1, 2)
    with pytest.raises(ValueError, match=r"kv_cache must be \[pages, 2, 128, 2 D\]"):
        batch.attend(lists)
    assert_same(lists, batch.expected_lists())
