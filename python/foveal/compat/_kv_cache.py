"""FlashAttention's caches: a row for each sequence, or pages."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from foveal import _library
from foveal._extend_cache import CHECK_CACHE, EXTEND
from foveal._integers import integer
from foveal._layouts import attend
from foveal._tracing import is_traced, note_write
from foveal.compat._indices import IndexCheck
from foveal.compat._pages import Pages, attend_pages, first_seen, has_paged_heads, is_page_size
from foveal.compat._parts import attend_in_parts, spans_of
from foveal.compat._ragged_append import Rotary, rotated, store
from foveal.compat._tensors import (
    require_axes,
    require_indices,
    require_shape,
    require_tensor,
    with_contiguous_rows,
)

NO_BACKWARD = "attention on a cache has no backward pass"

# cache_seqlens, cache_batch_idx, cache_leftpad and block_table.
Indices: TypeAlias = tuple[int | Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Cache(NamedTuple):
    """The keys and values of the sequences of q.

    On a GPU a bad index gives lengths of -1, for attention to refuse.
    """

    k: Tensor
    v: Tensor
    lengths: Tensor
    table: Tensor | None = None
    leftpad: Tensor | None = None

    def attend(
        self,
        q: Tensor,
        return_lse: bool,
        options: dict[str, Any],
        cu_seqlens_q: Tensor | None = None,
        chunk: int = 0,
    ) -> tuple[Tensor, Any]:
        """Only the paged kernels read FP8 for 16-bit queries, so such rows become pages."""
        k, v, lengths, table, leftpad = self
        batch = lengths.shape[0]
        if table is None and k.dtype != q.dtype:
            table = torch.arange(batch, device=q.device)[:, None]
        if table is not None:
            pages = Pages(k, v, table)
            return attend_pages(
                q, pages, lengths, cu_seqlens_q, return_lse, options, chunk, leftpad
            )
        if k.shape[0] != batch:
            k, v = k[:batch], v[:batch]
        sequences = {"cu_seqlens_q": cu_seqlens_q, "kv_lens": lengths}
        return attend_in_parts(
            q, k, v, chunk, leftpad, return_lse=return_lse, **sequences, **options
        )


def usual_step(
    q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any, lengths: Any, options: dict[str, Any]
) -> Tensor | None:
    """Appends to rows and attends, in the least host time. For anything else it returns None."""
    if not (
        type(q) is type(k) is type(v) is type(k_cache) is type(lengths) is Tensor
        and not is_traced()
        and q.ndim == k.ndim == v.ndim == k_cache.ndim == 4
        and q.stride(3) == k.stride(3) == v.stride(3) == lengths.ndim == 1
        and lengths.dtype is torch.int32
        and lengths.is_cuda is q.is_cuda
        and q.shape[0] == k_cache.shape[0] == lengths.shape[0]
    ):
        return None
    direct, new_lengths = _library.current.direct, torch.empty_like(lengths)
    call = {
        "q": q, "k": k, "v": v, "cache_seqlens": lengths, "k_cache": k_cache, "v_cache": v_cache,
        "new_seqlens": new_lengths, "cache_length": 0, "window_left": options["window_left"],
    }  # fmt: skip
    if not direct["extend_cache"](call):
        return None
    note_write((k_cache, v_cache))
    return direct["attention"](options, False, q=q, k=k_cache, v=v_cache, kv_lens=new_lengths)  # type: ignore[no-any-return]


def updated(
    q: Tensor,
    new: tuple[Any, Any],
    caches: tuple[Tensor, Tensor],
    indices: Indices,
    rotary: Rotary,
    options: dict[str, Any],
) -> tuple[Tensor, Cache]:
    """Stores any new keys and values, unless an index is bad. Returns q, rotated as k was."""
    table, k_cache = indices[3], require_tensor("k_cache", caches[0])
    is_paged = table is not None and k_cache.ndim == 4
    if is_paged and not (has_paged_heads(k_cache, k_cache) and is_page_size(k_cache.shape[1])):
        return updated_in_torch(q, new, caches, indices, rotary, options)
    if not _has_new(new, indices, rotary):
        return q, _checked(q, caches, indices, options)
    call = _call(q, caches, indices, options)
    call["k"], call["v"] = map(with_contiguous_rows, "kv", new)
    call["new_seqlens"] = lengths = q.new_empty(q.shape[0], dtype=torch.int32)
    if rotary.cos is not None or rotary.sin is not None:
        q = torch.empty_like(q) if q.is_contiguous() else q.new_empty(q.shape)
        call |= {
            "rotary_cos": _rotary_table("rotary_cos", rotary.cos),
            "rotary_sin": _rotary_table("rotary_sin", rotary.sin),
            "rotated_q": q, "rotary_interleaved": bool(rotary.interleaved),
            "queries_advance": _is_local(options),
        }  # fmt: skip
    note_write(caches)
    EXTEND.run(call)
    return q, _cache(caches, lengths, indices)


def updated_in_torch(
    q: Tensor,
    new: tuple[Any, Any],
    caches: tuple[Tensor, Tensor],
    indices: Indices,
    rotary: Rotary,
    options: dict[str, Any],
    offsets: tuple[Tensor | None, Tensor | None] = (None, None),
    chunk: int = 0,
) -> tuple[Tensor, Cache]:
    """As `updated`, for any cache. With `offsets`, q and the new keys are packed."""
    check, has_new = IndexCheck(), _has_new(new, indices, rotary)
    batch = (
        len(q) if offsets[0] is None else len(require_axes("cu_seqlens_q", offsets[0], "B + 1")) - 1
    )
    lengths, rows, leftpad, table = _shaped(check, q, caches, indices, batch)
    capacity = caches[0].shape[1] * (1 if table is None else table.shape[1])
    if leftpad is not None:
        leftpad = check.within("cache_leftpad", leftpad, capacity)
    if has_new:
        k, v = _require_new(q, new, caches, offsets[1], batch)
        queries = spans_of(check, "cu_seqlens_q", q, offsets[0])
        keys = spans_of(check, "cu_seqlens_k_new", k, offsets[1])
        held = check.within("cache_seqlens", lengths, capacity)
        lengths = check.within("cache_seqlens plus the new keys", held + keys.lengths, capacity)
        if batch and (rotary.cos is not None or rotary.sin is not None):
            q = rotated(check, q, queries, rotary, held, _is_local(options) or chunk > 0)
            k = rotated(check, k, keys, rotary, held, True)
        if table is None:
            places = (torch.arange(batch, device=q.device) if rows is None else rows)[:, None]
        else:
            firsts = first_seen(lengths, queries.lengths, options["window_left"], chunk, leftpad)
            places = Pages(*caches, table).used(check, firsts.minimum(held), lengths)
        if batch and keys.rows and capacity:
            store(check, (k, v), keys, caches, places, held)
    return q, _cache(caches, check.if_failed(-1, lengths), (None, rows, leftpad, table))


def _has_new(new: tuple[Any, Any], indices: Indices, rotary: Rotary) -> bool:
    if new[0] is not None or new[1] is not None:
        if indices[0] is None:
            raise ValueError("cache_seqlens must say where k and v go, got None")
        return True
    if rotary.cos is not None or rotary.sin is not None:
        raise ValueError("rotary_cos and rotary_sin need new keys and values, but k and v are None")
    return False


def _is_local(options: dict[str, Any]) -> bool:
    return bool(options["causal"] or max(options["window_left"], options["window_right"]) >= 0)


def _shaped(
    check: IndexCheck, q: Tensor, caches: tuple[Tensor, Tensor], indices: Indices, batch: int
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The indices with one entry for each sequence. The rows are safe, and None with a table."""
    lengths, rows, leftpad, table = indices
    entries, slots, heads, _ = require_axes("k_cache", caches[0], "rows, slots, Hkv, D").shape
    size = require_axes("v_cache", caches[1], "rows, slots, Hkv, Dv").shape[-1]
    require_shape("v_cache", caches[1], (entries, slots, heads, size))
    for name, cache in zip(("k_cache", "v_cache"), caches, strict=True):
        _require_like(name, cache, q)
    if table is not None:
        table = require_table(table, batch if rows is None else None, q)
        entries, slots = table.shape[0], slots * table.shape[1]
    if entries < (least := batch if rows is None else min(batch, 1)):
        raise ValueError(f"k_cache must have at least {least} rows, got {entries}")
    if rows is not None:
        rows = require_indices("cache_batch_idx", rows, (batch,), q)
        rows = check.within("cache_batch_idx", rows, entries - 1)
        rows, table = (rows, None) if table is None else (None, table[rows])
    if leftpad is not None:
        require_indices("cache_leftpad", leftpad, (batch,), q)
    if not isinstance(lengths, Tensor):
        length = slots if lengths is None else integer("cache_seqlens", lengths)
        if not 0 <= length <= slots:
            raise ValueError(f"cache_seqlens must be from 0 to {slots}, got {length}")
        lengths = q.new_full((batch,), length, dtype=torch.int32)
    return require_indices("cache_seqlens", lengths, (batch,), q), rows, leftpad, table


def _require_new(
    q: Tensor, new: tuple[Any, Any], caches: tuple[Tensor, Tensor], offsets: Any, batch: int
) -> tuple[Tensor, Tensor]:
    """Also refuses what attention would, which would be too late for the cache."""
    k = require_axes("k", new[0], "B, new, Hkv, D" if offsets is None else "total, Hkv, D")
    if offsets is not None:
        require_shape("cu_seqlens_k_new", offsets, (batch + 1,))
    outer = (batch, k.shape[1]) if offsets is None else k.shape[:1]
    for name, x, cache in zip("kv", new, caches, strict=True):
        _require_like(name, require_shape(name, x, (*outer, *cache.shape[2:])), q)
        if cache.stride(-1) != 1:
            raise ValueError(f"{name}_cache must have adjacent channels, got {cache.stride()}")
    attend(*(x.new_empty(0, 1, *x.shape[-2:]) for x in (q, *caches)))
    return new


def _require_like(name: str, x: Tensor, q: Tensor) -> None:
    if x.dtype != q.dtype:
        raise TypeError(f"{name} must be {q.dtype}, as q is, got {x.dtype}")
    if x.device != q.device:
        raise ValueError(f"{name} must be on q's device {q.device}, got {x.device}")


def _checked(
    q: Tensor, caches: tuple[Tensor, Tensor], indices: Indices, options: dict[str, Any]
) -> Cache:
    """For a call without new keys."""
    lengths, _, _, table = indices
    if lengths is None:
        lengths = require_axes("k_cache", caches[0], "B, Lk, Hkv, D").shape[1]
        lengths *= 1 if table is None else require_table(table, q.shape[0], q).shape[1]
    call = _call(q, caches, (lengths, *indices[1:]), options)
    # A compiled graph would drop a call that has no result.
    if not isinstance(lengths, Tensor) or is_traced():
        call["new_seqlens"] = lengths = q.new_empty(q.shape[0], dtype=torch.int32)
    CHECK_CACHE.run(call)
    return _cache(caches, lengths, indices)


def _call(
    q: Tensor, caches: tuple[Tensor, Tensor], indices: Indices, options: dict[str, Any]
) -> dict[str, Any]:
    lengths, rows, leftpad, table = indices
    is_common = not isinstance(lengths, Tensor)
    return {
        "q": q, "cache_seqlens": None if is_common else lengths, "cache_batch_idx": rows,
        "cache_leftpad": leftpad, "block_table": table,
        "k_cache": caches[0], "v_cache": require_tensor("v_cache", caches[1]),
        "cache_length": integer("cache_seqlens", lengths) if is_common else 0,
        "window_left": options["window_left"],
    }  # fmt: skip


def _cache(caches: tuple[Tensor, Tensor], lengths: Tensor, indices: Indices) -> Cache:
    """A chosen row is a request's only page."""
    _, rows, leftpad, table = indices
    if rows is None and leftpad is None:
        return Cache(*caches, lengths, table)
    check, (entries, slots) = IndexCheck(), caches[0].shape[:2]
    if rows is not None:
        table = check.within("cache_batch_idx", rows, entries - 1)[:, None]
    if leftpad is not None:
        columns = 1 if table is None else table.shape[1]
        leftpad = check.within("cache_leftpad", leftpad, slots * columns)
    return Cache(*caches, check.if_failed(-1, lengths), table, leftpad)


def _rotary_table(name: str, table: Tensor) -> Tensor:
    table = with_contiguous_rows(name, table)
    return table.float() if table.dtype is torch.float64 else table


def require_table(table: Tensor, batch: int | None, q: Tensor) -> Tensor:
    rows, columns = require_axes("block_table", table, "B, columns").shape
    return require_indices("block_table", table, (rows if batch is None else batch, columns), q)
