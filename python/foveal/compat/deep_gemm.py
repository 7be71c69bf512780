"""The indexer's scores, with the names and arguments of DeepGEMM. See docs/select_tokens.md."""

import torch
from torch import Tensor

from foveal._integers import integer
from foveal._select_tokens import score_tokens_into
from foveal.compat._forward_only import forward_only
from foveal.compat._tensors import require_axes, require_integers, require_shape, require_tensor

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_ROW_COLUMNS = 256  # rows are aligned to 1024 bytes
_NO_BACKWARD = "the indexer's scores have no backward pass"


@forward_only(_NO_BACKWARD)
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """fp32 [T, N], where row t is defined from its start to its end.

    Args:
        q: [T, H, 128].
        kv: e4m3 keys [N, 128], and their fp32 scales [N].
        clean_logits: the rest of each row is -inf.
        max_seqlen_k: unless it is 0, the result has this many columns, and a row begins with its
            start.
    """
    require_axes("q", q, "T, H, D")
    keys, scales = _pair("kv", kv)
    require_axes("kv[0]", keys, "N, D")
    require_tensor("kv[1]", scales)
    columns = _columns("max_seqlen_k", max_seqlen_k)
    scores = _new_scores(q, q.shape[0], columns or keys.shape[0], clean_logits)
    score_tokens_into(
        q,
        weights,
        scores,
        cache=keys,
        scale=scales,
        starts=_bounds("cu_seq_len_k_start", cu_seq_len_k_start, q.shape[:1]),
        ends=_bounds("cu_seq_len_k_end", cu_seq_len_k_end, q.shape[:1]),
        from_start=columns > 0,
    )
    return scores


@forward_only(_NO_BACKWARD)
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """fp32 [B * S, max_context_len], where each row is defined up to its token's length.

    Args:
        q: [B, S, H, 128].
        kv_cache: [pages, page_size, 1, 132] bytes.
        weights: [B * S, H].
        context_lens: [B, S], or [B] with the length of each request's last token.
        schedule_meta: it is not read, since each call plans on the device.
        clean_logits: the rest of each row is -inf.
    """
    if indices is not None:
        raise NotImplementedError("indices is for DeepGEMM's Blackwell kernels; pass None")
    requests, rows = require_axes("q", q, "B, S, H, D").shape[:2]
    if require_axes("block_table", block_table, "B, columns").shape[0] != requests:
        raise ValueError(f"block_table must have {requests} rows, got {list(block_table.shape)}")
    if require_tensor("context_lens", context_lens).ndim == 1:
        lengths = _bounds("context_lens", context_lens, (requests,))[:, None]
        if rows != 1:
            later = torch.arange(rows - 1, -1, -1, device=lengths.device, dtype=lengths.dtype)
            lengths = torch.maximum(lengths - later, lengths.clamp(max=0))
    else:
        lengths = _bounds("context_lens", context_lens, (requests, rows))
    columns = _columns("max_context_len", max_context_len)
    scores = _new_scores(q, requests * rows, columns, clean_logits)
    arrays = {"cache": kv_cache, "block_table": block_table, "ends": lengths.flatten()}
    score_tokens_into(q.flatten(0, 1), weights, scores, **arrays)
    return scores


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    *,
    clean_logits: bool = False,
) -> Tensor:
    """As `fp8_mqa_logits`, with `q` as (queries, None)."""
    spans = (cu_seq_len_k_start, cu_seq_len_k_end)
    return fp8_mqa_logits(_fp8_queries(q), kv, weights, *spans, clean_logits, max_seqlen_k)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """As `fp8_paged_mqa_logits`, with `q` as (queries, None)."""
    batch = (context_lens, block_table, schedule_meta, max_context_len)
    return fp8_paged_mqa_logits(_fp8_queries(q), kv_cache, weights, *batch, clean_logits, indices)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros with the shape of DeepGEMM's schedule, which callers copy into their buffers."""
    shape = (_columns("num_sms", num_sms) + 1, 2)
    return require_tensor("context_lens", context_lens).new_zeros(shape, dtype=torch.int32)


def get_num_sms() -> int:
    """Of the current GPU, or 1 if there is none."""
    if not torch.cuda.is_available():
        return 1
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def _pair(name: str, pair: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of values and scales, got {type(pair).__name__}")
    return pair  # type: ignore[return-value]


def _fp8_queries(q: tuple[Tensor, Tensor | None]) -> Tensor:
    values, scales = _pair("q", q)
    if scales is not None:
        raise NotImplementedError("q has scales, as FP4 on Blackwell does; pass (e4m3 q, None)")
    return values


def _columns(name: str, count: int) -> int:
    if (count := integer(name, count)) < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")
    return count


def _bounds(name: str, bounds: Tensor, shape: tuple[int, ...]) -> Tensor:
    return require_integers(name, require_shape(name, bounds, shape))


def _new_scores(like: Tensor, rows: int, columns: int, clean: bool) -> Tensor:
    pitch = -(-columns // _ROW_COLUMNS) * _ROW_COLUMNS
    scores = like.new_empty((rows, pitch), dtype=torch.float32)
    return (scores.fill_(-torch.inf) if clean else scores)[:, :columns]
