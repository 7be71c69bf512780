"""FlashAttention-2's caches: a row for each sequence, or pages."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from foveal import _library
from foveal._extend_cache import CHECK_CACHE, EXTEND
from foveal._integers import integer
from foveal._layouts import attend
from foveal._paged import paged_attention
from foveal._tracing import is_traced, note_write
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import (
    require_axes,
    require_integers,
    require_shape,
    require_tensor,
    with_contiguous_rows,
)

NO_BACKWARD = "attention on a cache has no backward pass"

# cache_seqlens, cache_batch_idx, cache_leftpad and block_table.
Indices: TypeAlias = tuple[int | Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Cache(NamedTuple):
    """The keys and values of the sequences of q, [B, Lq, H, D].

    On a GPU a bad index gives lengths of -1, for attention to refuse.
    """

    k: Tensor
    v: Tensor
    lengths: Tensor
    table: Tensor | None = None
    mask: Tensor | None = None

    def attend(self, q: Tensor, return_lse: bool, options: dict[str, Any]) -> tuple[Tensor, Any]:
        k, v, lengths, table, mask = self
        if table is not None:
            return attend_pages(q, k, v, table, lengths, None, return_lse, options)
        if k.shape[0] != (batch := q.shape[0]):
            k, v = k[:batch], v[:batch]
        if not return_lse and not is_traced():
            direct = _library.current.direct["attention"]
            out = direct(options, False, q=q, k=k, v=v, kv_lens=lengths, mask=mask)
            if out is not None:
                return out, None
        return attend(q, k, v, kv_lens=lengths, mask=mask, return_lse=return_lse, **options)


def extended(
    q: Tensor,
    k: Any,
    v: Any,
    k_cache: Tensor,
    v_cache: Tensor,
    indices: Indices,
    rotary: tuple[Any, Any, bool] | None,
    options: dict[str, Any],
) -> tuple[Tensor, Cache]:
    """Stores k and v, unless C++ finds a fault. Returns q, rotated as k was, and the cache."""
    if indices[0] is None:
        raise ValueError("cache_seqlens must say where k and v go, got None")
    call = _call(q, k_cache, v_cache, indices, options)
    call["k"], call["v"] = with_contiguous_rows("k", k), with_contiguous_rows("v", v)
    call["new_seqlens"] = lengths = q.new_empty(q.shape[0], dtype=torch.int32)
    if rotary is not None:
        cos, sin, interleaved = rotary
        is_local = options["causal"] or max(options["window_left"], options["window_right"]) >= 0
        q = torch.empty_like(q) if q.is_contiguous() else q.new_empty(q.shape)
        call |= {
            "rotary_cos": _rotary_table("rotary_cos", cos),
            "rotary_sin": _rotary_table("rotary_sin", sin),
            "rotated_q": q, "rotary_interleaved": bool(interleaved), "queries_advance": is_local,
        }  # fmt: skip
    note_write((k_cache, v_cache))
    EXTEND.run(call)
    return q, _cache(k_cache, v_cache, lengths, indices)


def checked(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Indices, options: dict[str, Any]
) -> Cache:
    """For a call without new keys."""
    lengths, _, _, table = indices
    if lengths is None:
        lengths = require_axes("k_cache", k_cache, "B, Lk, Hkv, D").shape[1]
        lengths *= 1 if table is None else require_table(table, q.shape[0]).shape[1]
    call = _call(q, k_cache, v_cache, (lengths, *indices[1:]), options)
    # A compiled graph would drop a call that has no result.
    if not isinstance(lengths, Tensor) or is_traced():
        call["new_seqlens"] = lengths = q.new_empty(q.shape[0], dtype=torch.int32)
    CHECK_CACHE.run(call)
    return _cache(k_cache, v_cache, lengths, indices)


def _call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Indices, options: dict[str, Any]
) -> dict[str, Any]:
    lengths, rows, leftpad, table = indices
    is_common = not isinstance(lengths, Tensor)
    return {
        "q": q, "cache_seqlens": None if is_common else lengths, "cache_batch_idx": rows,
        "cache_leftpad": leftpad, "block_table": table,
        "k_cache": require_tensor("k_cache", k_cache),
        "v_cache": require_tensor("v_cache", v_cache),
        "cache_length": integer("cache_seqlens", lengths) if is_common else 0,
        "window_left": options["window_left"],
    }  # fmt: skip


def _cache(k: Tensor, v: Tensor, lengths: Tensor, indices: Indices) -> Cache:
    """Chosen rows are copied, and a mask hides the padding."""
    _, rows, leftpad, table = indices
    if rows is None and leftpad is None:
        return Cache(k, v, lengths, table)
    check, (entries, slots), mask = IndexCheck(), k.shape[:2], None
    if rows is not None:
        rows = check.within("cache_batch_idx", rows, entries - 1)
        k, v = k[rows], v[rows]
    if leftpad is not None:
        leftpad = check.within("cache_leftpad", leftpad, slots)
        mask = torch.arange(slots, device=k.device) >= leftpad[:, None, None, None]
    return Cache(k, v, check.if_failed(-1, lengths), None, mask)


def _rotary_table(name: str, table: Tensor) -> Tensor:
    table = with_contiguous_rows(name, table)
    return table.float() if table.dtype is torch.float64 else table


def attend_pages(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    return_lse: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Any]:
    """q is [B, Lq, H, D], or packed with `cu_seqlens_q`. The LSE has heads before tokens."""
    left, right = options["window_left"], options["window_right"]
    tokens = q.shape[1] if cu_seqlens_q is None else 1
    is_decode = cu_seqlens_q is None and tokens == 1
    if tokens == 0 or not (options["causal"] or right == 0 or is_decode):
        # The paged kernels are causal, so the pages are gathered.
        rows = tokens if cu_seqlens_q is None else cu_seqlens_q.diff()
        check = IndexCheck()
        table = _used_pages(check, table, k_pages, lengths, rows, left)
        k, v = (pages[table].flatten(1, 2) for pages in (k_pages, v_pages))
        lengths = check.if_failed(-1, lengths)
        return attend(
            q, k, v, cu_seqlens_q=cu_seqlens_q, kv_lens=lengths, return_lse=return_lse, **options
        )
    results = paged_attention(
        q.flatten(0, -3),
        k_pages,
        v_pages,
        table,
        lengths,
        cu_seqlens_q=cu_seqlens_q,
        request_tokens=tokens,
        window=(left, None),
        scale=options["scale"],
        softcap=options["softcap"],
        alibi_slopes=options.get("alibi_slopes"),
        return_lse=return_lse,
    )
    if not return_lse:
        return results.view(q.shape), None
    return results[0].view(q.shape), results[1].view(q.shape[:-1]).mT.contiguous()


def require_table(table: Tensor, batch: int) -> Tensor:
    columns = require_axes("block_table", table, "B, columns").shape[1]
    return require_integers("block_table", require_shape("block_table", table, (batch, columns)))


def _used_pages(
    check: IndexCheck,
    table: Tensor,
    pages: Tensor,
    lengths: Tensor,
    rows: Tensor | int,
    left: int | None,
) -> Tensor:
    """The pages of each sequence's last `rows` tokens and of their window, and elsewhere page 0."""
    count, page_size = pages.shape[:2]
    if count == 0 or page_size == 0:
        raise ValueError(f"the cache must have a page, got shape {list(pages.shape)}")
    starts = torch.arange(0, table.shape[1] * page_size, page_size, device=table.device)
    is_used = starts < lengths[:, None]
    if left is not None and left >= 0:
        is_used &= starts > (lengths.long() - rows - left - page_size)[:, None]
    return check.within("the pages in block_table", table * is_used, count - 1)
