"""vLLM's operations for MiniMax-M3, for torch tensors on the GPU or the CPU.

Lists and scores have heads first, [Hkv, T, ...], and a cache is [pages, Hkv, 128, 2 D] with K and
then V in each row. `max_query_len` and `max_decode_query_len` only size vLLM's grids.
"""

import torch
from torch import Tensor

from foveal import Quantized
from foveal._paged import paged_attention_into, rank_blocks_into, select_blocks_into
from foveal.compat._tensors import require_axes, require_tensor, with_contiguous_rows

__all__ = [
    "SPARSE_BLOCK_SIZE",
    "minimax_m3_index_decode",
    "minimax_m3_index_decode_score",
    "minimax_m3_index_score",
    "minimax_m3_index_topk",
    "minimax_m3_sparse_attn",
    "minimax_m3_sparse_attn_decode",
]

SPARSE_BLOCK_SIZE = 128
_SCORE_COLUMN_MULTIPLE = 16
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class _MismatchError(ValueError, AssertionError):
    """vLLM asserts these conditions, so its callers may catch either type."""


@torch.no_grad()
def minimax_m3_sparse_attn(
    q: Tensor,
    kv_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_query_len: int,
    num_kv_heads: int,
    sm_scale: float,
    output: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Prefill. Rows of `output` past the last request are left as they are."""
    q = _queries("q", q)
    k_cache, v_cache = _caches(kv_cache, num_kv_heads, k_scale, v_scale, output)
    paged_attention_into(
        q,
        k_cache,
        v_cache,
        _table(block_table, seq_lens),
        seq_lens,
        out=output,
        cu_seqlens_q=require_tensor("cu_seqlens_q", cu_seqlens_q),
        prefix_lens=require_tensor("prefix_lens", prefix_lens),
        blocks=_tokens_first("topk_idx", topk_idx, num_kv_heads, len(q)),
        scale=sm_scale,
        stop_at_live_count=True,
        keep_padding=True,
    )


@torch.no_grad()
def minimax_m3_sparse_attn_decode(
    q: Tensor,
    kv_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    num_kv_heads: int,
    sm_scale: float,
    output: Tensor,
    decode_query_len: int,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    token_to_req_indices: Tensor | None = None,
) -> None:
    """Decode. `token_to_req_indices` follows from `query_start_loc`, so it is not read."""
    q = _queries("q", q)
    if query_start_loc is None:
        _require_decode_rows("q", q, seq_lens, decode_query_len)
    k_cache, v_cache = _caches(kv_cache, num_kv_heads, k_scale, v_scale, output)
    paged_attention_into(
        q,
        k_cache,
        v_cache,
        _table(block_table, seq_lens),
        seq_lens,
        out=output,
        cu_seqlens_q=query_start_loc,
        request_tokens=decode_query_len if query_start_loc is None else 1,
        blocks=_tokens_first("topk_idx", topk_idx, num_kv_heads, len(q)),
        scale=sm_scale,
        stop_at_live_count=True,
    )


@torch.no_grad()
def minimax_m3_index_score(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_query_len: int,
    max_seq_len: int,
    num_kv_heads: int,
) -> Tensor:
    """Unforced scores. Only the columns of the blocks that a token can see are written."""
    idx_q = _index_queries(idx_q, num_kv_heads)
    score = _empty_scores(idx_q, max_seq_len)
    select_blocks_into(
        idx_q,
        index_kv_cache,
        _table(block_table, seq_lens),
        seq_lens,
        scores=score.transpose(0, 1),
        cu_seqlens_q=require_tensor("cu_seqlens_q", cu_seqlens_q),
        prefix_lens=require_tensor("prefix_lens", prefix_lens),
    )
    return score


@torch.no_grad()
def minimax_m3_index_topk(
    score: Tensor,
    cu_seqlens_q: Tensor,
    prefix_lens: Tensor,
    max_query_len: int,
    topk: int,
    init_blocks: int,
    local_blocks: int,
    out: Tensor | None = None,
) -> Tensor:
    """Lists from unforced scores. With `out`, the result is a view of its first T rows."""
    scores = require_axes("score", score, "Hkv, T, blocks").transpose(0, 1)
    lists = _lists(scores, topk, out)
    rank_blocks_into(
        scores,
        prefix_lens,
        out=lists,
        cu_seqlens_q=require_tensor("cu_seqlens_q", cu_seqlens_q),
        topk=topk,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
    )
    return lists.transpose(0, 1)


@torch.no_grad()
def minimax_m3_index_decode_score(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    init_blocks: int,
    local_blocks: int,
    num_kv_heads: int,
    decode_query_len: int,
    max_decode_query_len: int,
    score_out: Tensor | None = None,
) -> Tensor:
    """Scores in which the initial blocks have 1e30 and the local ones 1e29."""
    idx_q = _decode_queries(idx_q, seq_lens, num_kv_heads, decode_query_len, max_decode_query_len)
    score = _empty_scores(idx_q, max_seq_len) if score_out is None else score_out
    select_blocks_into(
        idx_q,
        index_kv_cache,
        _table(block_table, seq_lens),
        seq_lens,
        scores=_score_buffer(score, idx_q, max_seq_len),
        request_tokens=decode_query_len,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
        force_scores=True,
    )
    return score


@torch.no_grad()
def minimax_m3_index_decode(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    topk: int,
    init_blocks: int,
    local_blocks: int,
    num_kv_heads: int,
    decode_query_len: int,
    max_decode_query_len: int,
    out: Tensor | None = None,
    score_out: Tensor | None = None,
) -> Tensor:
    """Lists, as `minimax_m3_index_topk` returns them. `score_out` gets the forced scores."""
    idx_q = _decode_queries(idx_q, seq_lens, num_kv_heads, decode_query_len, max_decode_query_len)
    lists = _lists(idx_q, topk, out)
    select_blocks_into(
        idx_q,
        index_kv_cache,
        _table(block_table, seq_lens),
        seq_lens,
        out=lists,
        scores=None if score_out is None else _score_buffer(score_out, idx_q, max_seq_len),
        request_tokens=decode_query_len,
        topk=topk,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
        force_scores=True,
    )
    return lists.transpose(0, 1)


def _queries(name: str, q: Tensor) -> Tensor:
    return with_contiguous_rows(name, require_axes(name, q, "T, H, D"))


def _index_queries(idx_q: Tensor, kv_heads: int) -> Tensor:
    idx_q = _queries("idx_q", idx_q)
    if idx_q.shape[1] != kv_heads:
        raise _MismatchError(
            f"idx_q must have num_kv_heads = {kv_heads} heads, got {idx_q.shape[1]}"
        )
    return idx_q.bfloat16() if idx_q.dtype in _FP8_TYPES else idx_q  # which is exact


def _decode_queries(idx_q: Tensor, seq_lens: Tensor, kv_heads: int, rows: int, most: int) -> Tensor:
    if rows > most:
        raise _MismatchError(
            f"decode_query_len must be at most max_decode_query_len = {most}, got {rows}"
        )
    idx_q = _index_queries(idx_q, kv_heads)
    _require_decode_rows("idx_q", idx_q, seq_lens, rows)
    return idx_q


def _require_decode_rows(name: str, q: Tensor, seq_lens: Tensor, rows: int) -> None:
    requests = len(require_axes("seq_lens", seq_lens, "B"))
    if len(q) != requests * rows:
        raise _MismatchError(
            f"{name} must have decode_query_len = {rows} rows for each of {requests} requests, "
            f"got {len(q)} rows"
        )


def _table(block_table: Tensor, seq_lens: Tensor) -> Tensor:
    """vLLM reads the first rows of a table that has more."""
    requests = len(require_axes("seq_lens", seq_lens, "B"))
    return require_axes("block_table", block_table, "B, columns")[:requests]


def _tokens_first(name: str, tensor: Tensor, heads: int, tokens: int) -> Tensor:
    """[T, Hkv, n], from a buffer that has heads first and may have spare rows."""
    shape = list(require_tensor(name, tensor).shape)
    if len(shape) != 3 or shape[0] != heads or shape[1] < tokens:
        raise ValueError(
            f"{name} must have heads first, [{heads}, at least {tokens}, n], got shape {shape}"
        )
    return tensor.transpose(0, 1)[:tokens]


def _lists(rows: Tensor, topk: int, out: Tensor | None) -> Tensor:
    """A buffer [T, Hkv, topk] for `rows` [T, Hkv, ...]."""
    tokens, heads, _ = rows.shape
    if out is None:
        out = rows.new_empty(heads, tokens, max(topk, 0), dtype=torch.int32)
    return _tokens_first("out", out, heads, tokens)


def _empty_scores(idx_q: Tensor, max_seq_len: int) -> Tensor:
    tokens, heads, _ = idx_q.shape
    multiples = max(-(-max_seq_len // (SPARSE_BLOCK_SIZE * _SCORE_COLUMN_MULTIPLE)), 1)
    return idx_q.new_empty(heads, tokens, multiples * _SCORE_COLUMN_MULTIPLE, dtype=torch.float32)


def _score_buffer(score_out: Tensor, idx_q: Tensor, max_seq_len: int) -> Tensor:
    scores = _tokens_first("score_out", score_out, idx_q.shape[1], len(idx_q))
    if scores.shape[2] * SPARSE_BLOCK_SIZE < max_seq_len:
        raise ValueError(
            f"score_out must have a column for each block of max_seq_len = {max_seq_len} tokens, "
            f"got {scores.shape[2]} columns"
        )
    return scores


def _caches(
    kv_cache: Tensor, kv_heads: int, k_scale: Tensor | None, v_scale: Tensor | None, output: Tensor
) -> tuple[Tensor, Tensor] | tuple[Quantized, Quantized]:
    shape = list(require_tensor("kv_cache", kv_cache).shape)
    if len(shape) != 4 or shape[1:3] != [kv_heads, SPARSE_BLOCK_SIZE] or shape[3] % 2:
        raise ValueError(
            f"kv_cache must be [pages, {kv_heads}, {SPARSE_BLOCK_SIZE}, 2 D], got shape {shape}"
        )
    k, v = kv_cache.transpose(1, 2).tensor_split(2, dim=-1)
    if kv_cache.itemsize > 1 or (k_scale is None and v_scale is None):  # as in vLLM
        return k, v
    if k_scale is None or v_scale is None:
        missing = "k_scale" if k_scale is None else "v_scale"
        raise ValueError(f"k_scale and v_scale must be given together, but {missing} is None")
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if require_tensor(name, scale).device != require_tensor("output", output).device:
            raise ValueError(
                f"{name} must be on output's device, {output.device}, got {scale.device}"
            )
    if k_scale.numel() == v_scale.numel() == 1:
        return Quantized(k, k_scale.reshape(())), Quantized(v, v_scale.reshape(()))

    slots = shape[0] * SPARSE_BLOCK_SIZE
    fits = k_scale.ndim == 2 and len(k_scale) == kv_heads and k_scale.shape[1] >= slots
    if not fits or k_scale.shape != v_scale.shape:
        raise ValueError(
            f"k_scale and v_scale must have one element each, or one shape [{kv_heads}, at least "
            f"{slots}], got shapes {list(k_scale.shape)} and {list(v_scale.shape)}"
        )
    return Quantized(k, _by_slot(k_scale, k)), Quantized(v, _by_slot(v_scale, v))


def _by_slot(scale: Tensor, cache: Tensor) -> Tensor:
    """[Hkv, slots] as a view [pages, 128, Hkv, 1]."""
    pages, page_size, heads, _ = cache.shape
    return scale.T[: pages * page_size].view(pages, page_size, heads, 1)
