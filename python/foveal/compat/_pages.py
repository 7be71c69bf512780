"""Attention on other libraries' pages, whose sizes and heads may not be those of our kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._paged import paged_attention
from foveal.compat._indices import IndexCheck
from foveal.compat._parts import attend_in_parts, chunks_of, shaped_like, spans_of
from foveal.compat._tensors import widened

_STEP = 16  # of the paged kernels' head sizes, and of their larger pages


def has_paged_heads(k: Tensor, v: Tensor) -> bool:
    return k.shape[-1] % _STEP == 0 and v.shape[-1] % _STEP == 0 and v.shape[-1] <= k.shape[-1]


def is_page_size(size: int) -> bool:
    return size % _STEP == 0 or size in (1, 2, 4, 8)


class Pages(NamedTuple):
    k: Tensor  # [pages, page_size, Hkv, D]
    v: Tensor
    table: Tensor

    def in_place(self, multiple: int = 0) -> "Pages | None":
        """A view for the paged kernels, whose page size divides `multiple`, if there is one."""
        k, v, table = self
        count, size = k.shape[:2]
        if not has_paged_heads(k, v):
            return None
        if count == 0 or size == 0 or (is_page_size(size) and multiple % size == 0):
            return self
        part = math.gcd(size, multiple)
        part = part if is_page_size(part) else part & -part
        # Every part of every page starts at a multiple of one stride, so each has a number.
        steps = [(x.stride(0), part * x.stride(1)) for x in (k, v)]
        units = [math.gcd(*each) or 1 for each in steps]
        of_k, of_v = ((a // unit, b // unit) for (a, b), unit in zip(steps, units, strict=True))
        if of_k != of_v:
            return None
        per_page, per_part = of_k
        parts = size // part
        total = (count - 1) * per_page + (parts - 1) * per_part + 1
        k, v = (
            x.as_strided((total, part, *x.shape[2:]), (unit, *x.stride()[1:]))
            for x, unit in zip((k, v), units, strict=True)
        )
        table = table.long()[..., None]
        entries = table * per_page + torch.arange(parts, device=table.device) * per_part
        return Pages(k, v, entries.masked_fill((table < 0) | (table >= count), -1).flatten(1))

    def used(self, check: IndexCheck, first_keys: Tensor | int, lengths: Tensor) -> Tensor:
        """The table, with page 0 wherever a page has none of these keys."""
        count, size = self.k.shape[:2]
        if count == 0 or size == 0:
            raise ValueError(f"the cache must have a page, got shape {list(self.k.shape)}")
        starts = torch.arange(self.table.shape[1], device=self.table.device)[:, None] * size
        is_used = (starts < lengths) & (starts + size > first_keys)
        return check.within("the pages in block_table", self.table * is_used.T, count - 1)

    def gathered(self, table: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        k, v = (widened(x[table].flatten(1, 2), dtype) for x in (self.k, self.v))
        return k, v


def first_seen(
    lengths: Tensor, rows: Tensor | int, left: int, chunk: int, leftpad: Tensor | None
) -> Tensor:
    """The first key that any of each sequence's last `rows` tokens can see."""
    skipped = 0 if leftpad is None else leftpad.long()
    positions = lengths.long() - rows - skipped
    first = positions // chunk * chunk if chunk else torch.zeros_like(positions)
    return (first if left < 0 else first.maximum(positions - left)).clamp(min=0) + skipped


def attend_pages(
    q: Tensor,
    pages: Pages,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    return_lse: bool,
    options: dict[str, Any],
    chunk: int = 0,
    leftpad: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """q is [B, Lq, H, D], or packed with `cu_seqlens_q`. The LSE has heads before tokens."""
    tokens = q.shape[1] if cu_seqlens_q is None else 1
    view = pages.in_place(chunk) if leftpad is None and tokens > 0 else None
    if view is None:
        check = IndexCheck()
        rows = tokens if cu_seqlens_q is None else cu_seqlens_q.diff()
        firsts = first_seen(lengths, rows, options["window_left"], chunk, leftpad)
        k, v = pages.gathered(pages.used(check, firsts, lengths), q.dtype)
        sequences = {"cu_seqlens_q": cu_seqlens_q, "kv_lens": check.if_failed(-1, lengths)}
        return attend_in_parts(
            q, k, v, chunk, leftpad, return_lse=return_lse, **sequences, **options
        )
    if chunk and len(lengths) and view.table.shape[1]:
        view, lengths, cu_seqlens_q = _in_chunks(q, view, lengths, cu_seqlens_q, chunk)
    results = paged_attention(
        q.flatten(0, -3),
        *view,
        lengths,
        cu_seqlens_q=cu_seqlens_q,
        request_tokens=tokens if cu_seqlens_q is None else 1,
        causal=options["causal"] or (cu_seqlens_q is None and tokens == 1),
        window=(options["window_left"], options["window_right"]),
        scale=options["scale"],
        softcap=options["softcap"],
        alibi_slopes=options.get("alibi_slopes"),
        return_lse=return_lse,
    )
    return shaped_like(q, results[0], results[1].T) if return_lse else shaped_like(q, results, None)


def _in_chunks(
    q: Tensor, pages: Pages, lengths: Tensor, cu_seqlens_q: Tensor | None, chunk: int
) -> tuple[Pages, Tensor, Tensor]:
    """Each chunk becomes a request, with its own columns of the table."""
    check, size, width = IndexCheck(), pages.k.shape[1], pages.table.shape[1]
    spans = spans_of(check, "cu_seqlens_q", q, cu_seqlens_q)
    lengths = check.within("cache_seqlens", lengths, width * size)
    chunks = chunks_of(spans.offsets, spans.lengths, lengths, spans.rows, chunk)
    columns = torch.arange(min(chunk // size, width), device=q.device)
    columns = (chunks.first_keys[:, None] // size + columns).clamp(max=width - 1)
    pages = pages._replace(table=pages.table[chunks.sequences[:, None], columns])
    return pages, check.if_failed(-1, chunks.kv_lens), chunks.cu_seqlens_q
