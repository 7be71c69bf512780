"""The lightning indexer."""

from typing import Any

import ml_dtypes
import numpy as np

from foveal.reference.arrays import Floats, to_numpy
from foveal.reference.paged import Integers

CHANNELS, PACKED_BYTES = 128, 132


def index_rows(cache: Any) -> tuple[Floats, Floats]:
    """A cache's stored rows, [pages, page_size, 128], and their scales, [pages, page_size]."""
    data, scale = cache if hasattr(cache, "scale") else (cache, 1.0)
    pages, page_size = data.shape[:2]
    if data.shape[-1] != PACKED_BYTES:
        rows = to_numpy(data).reshape(pages, page_size, CHANNELS)
        return rows, np.full((pages, page_size), to_numpy(scale).item())
    if hasattr(data, "detach"):  # torch
        data = data.view(data.new_empty(0).byte().dtype).cpu()
    stored = np.asarray(data).view(np.uint8).reshape(pages, -1)
    codes, scales = np.split(stored, [page_size * CHANNELS], axis=1)
    rows = to_numpy(codes.copy().view(ml_dtypes.float8_e4m3fn))
    return rows.reshape(pages, page_size, CHANNELS), to_numpy(scales.copy().view(np.float32))


def token_scores(index_q: Any, weights: Any, rows: Any, scales: Any) -> Floats:
    """One token's scores: index_q is [H, 128], weights [H], rows [N, 128] and scales [N]."""
    with np.errstate(invalid="ignore"):
        products = np.maximum(to_numpy(rows) @ to_numpy(index_q).T, 0)
        scores: Floats = products @ to_numpy(weights) * to_numpy(scales)
    return scores


def best_tokens(scores: Floats, topk: int) -> Integers:
    """The places of the largest scores, ascending, and then -1. NumPy sorts NaN last."""
    best = np.sort(np.argsort(-scores, kind="stable")[:topk])
    return np.pad(best, (0, topk - len(best)), constant_values=-1)


def select_tokens(
    index_q: Any,
    weights: Any,
    keys: Any,
    *,
    topk: int,
    cu_seqlens_q: Any = None,
    request_tokens: int = 1,
) -> Integers:
    """As `foveal.select_tokens`."""
    index_q, weights = to_numpy(index_q), to_numpy(weights)
    rows, scales = index_rows(keys.cache)
    table, lengths = to_numpy(keys.block_table), to_numpy(keys.seq_lens).tolist()
    equal_offsets = np.arange(len(lengths) + 1) * request_tokens
    offsets = (equal_offsets if cu_seqlens_q is None else to_numpy(cu_seqlens_q)).tolist()
    lists = np.full((len(index_q), topk), -1)
    for request, length in enumerate(lengths):
        first, end = offsets[request : request + 2]
        if first == end:
            continue
        columns, places = np.divmod(np.arange(length // keys.ratio), rows.shape[1])
        slots = table[request, columns], places
        own_rows, own_scales = rows[slots], scales[slots]
        for token in range(first, end):
            seen = slice(max(length - (end - 1 - token), 0) // keys.ratio)
            scores = token_scores(index_q[token], weights[token], own_rows[seen], own_scales[seen])
            lists[token] = best_tokens(scores, topk)
    return lists
