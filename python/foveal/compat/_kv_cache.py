"""FlashAttention-2's caches: a row for each sequence, or pages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._integers import integer
from foveal._layouts import attend, attend_any_size
from foveal._paged import append_kv, paged_attention
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import (
    require_axes,
    require_integers,
    require_shape,
    with_contiguous_rows,
)

LARGEST_HEAD = 256
NO_BACKWARD = "attention on a cache has no backward pass"
_PAGED_HEAD_STEP = 16


class Cache:
    """The keys and values of the sequences of q, [B, Lq, H, D].

    If any index is bad, nothing is stored, and attention gets lengths of -1 to refuse.
    """

    def __init__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: int | Tensor | None,
        rows: Tensor | None,
        leftpad: Tensor | None,
        table: Tensor | None,
    ) -> None:
        batch, _, heads, channels = q.shape
        _, slots, kv_heads, _ = require_axes("k_cache", k_cache, "B, Lk, Hkv, D").shape
        require_shape("k_cache", k_cache, (*k_cache.shape[:3], channels))
        require_shape("v_cache", v_cache, k_cache.shape)
        if kv_heads == 0 or heads % kv_heads:
            raise ValueError(f"k_cache must have a divisor of {heads} heads, got {kv_heads}")
        self._q, self._k, self._v, self._table = q, k_cache, v_cache, table
        self._require_like_q(k_cache=k_cache, v_cache=v_cache)

        if table is not None:
            if rows is not None or leftpad is not None:
                name = "cache_batch_idx" if leftpad is None else "cache_leftpad"
                raise ValueError(f"{name} must be None when block_table is given")
            slots *= require_table(table, batch).shape[1]
        elif rows is None and len(k_cache) < batch:
            raise ValueError(f"k_cache must have at least {batch} rows, got {len(k_cache)}")
        self._capacity, self.check = slots, IndexCheck()
        if not isinstance(lengths, Tensor):
            length = slots if lengths is None else integer("cache_seqlens", lengths)
            if not 0 <= length <= slots:
                raise ValueError(f"cache_seqlens must be from 0 to {slots}, got {length}")
            lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
        self._lengths = self._per_sequence("cache_seqlens", lengths)
        if lengths.is_cpu:  # attention would refuse them too, by another name
            self.check.within("cache_seqlens", lengths, slots)
        self._rows = self._leftpad = None
        if rows is not None:
            if len(k_cache) == 0 < batch:
                raise ValueError("k_cache must have a row for cache_batch_idx to name, got none")
            rows = self._per_sequence("cache_batch_idx", rows)
            self._rows = self.check.within("cache_batch_idx", rows, len(k_cache) - 1)
        if leftpad is not None:
            leftpad = self._per_sequence("cache_leftpad", leftpad)
            self._leftpad = self.check.within("cache_leftpad", leftpad, slots)

    def require_new_rows(self, k: Any, v: Any) -> tuple[Tensor, Tensor]:
        batch, tokens = len(self._lengths), require_axes("k", k, "B, new, Hkv, D").shape[1]
        require_shape("k", k, (batch, tokens, *self._k.shape[2:]))
        require_shape("v", v, k.shape)
        self._require_like_q(k=k, v=v)
        # Attention would refuse these too, but only after the cache is written.
        types = (torch.bfloat16, torch.float16, *([] if k.is_cuda else [torch.float32]))
        if k.dtype not in types:
            raise TypeError(f"q must be {' or '.join(map(str, types))}, got {k.dtype}")
        if k.shape[-1] > LARGEST_HEAD:
            raise ValueError(f"q must have heads of at most {LARGEST_HEAD}, got {k.shape[-1]}")
        if tokens > self._capacity:
            raise ValueError(f"k must fit the cache's {self._capacity} tokens, got {tokens}")
        self._lengths = self.check.within("cache_seqlens", self._lengths, self._capacity - tokens)
        return with_contiguous_rows("k", k), with_contiguous_rows("v", v)

    def next_positions(self, count: int) -> Tensor:
        """[B, count]"""
        first = self._lengths[:, None]
        return first if count == 1 else first + torch.arange(count, device=first.device)

    def append(self, k: Tensor, v: Tensor, window_left: int) -> None:
        batch, tokens = k.shape[:2]
        positions, lengths = self.next_positions(tokens), self._lengths + tokens
        caches = self._k, self._v
        if self._table is not None:
            last, page_size = max(tokens, self._q.shape[1]), self._k.shape[1]
            table = _used_pages(self.check, self._table, self._k, lengths, last, window_left)
            positions = positions.long()
            pages = table.gather(1, positions // page_size)
            self._store(k, v, caches, (positions % page_size).add(pages, alpha=page_size))
        elif self._rows is None and k.numel() > 0 and _are_pages_of_one_slot(*caches):
            starts = torch.arange(0, batch * self._capacity, self._capacity, device=k.device)
            slot_pages = [cache.view(-1, 1, *k.shape[2:]) for cache in caches]
            self._store(k, v, slot_pages, starts[:, None] + positions)
        else:
            rows = torch.arange(batch, device=k.device) if self._rows is None else self._rows
            places, failed = (rows[:, None], positions), self.check.failed
            for cache, new in zip(caches, (k, v), strict=True):
                cache[places] = new if failed is None else cache[places].where(failed, new)
        self._lengths = lengths

    def _store(self, k: Tensor, v: Tensor, pages: Sequence[Tensor], slots: Tensor) -> None:
        slots = self.check.if_failed(-1, slots.flatten())
        append_kv(k.flatten(0, 1), v.flatten(0, 1), pages[0], pages[1], slots)

    def attend(self, q: Tensor, return_lse: bool, options: dict[str, Any]) -> tuple[Tensor, Any]:
        lengths = self.check.if_failed(-1, self._lengths)
        if self._table is not None:
            return attend_pages(
                q, self._k, self._v, self._table, lengths, None, return_lse, options
            )
        rows: Any = slice(len(q)) if self._rows is None else self._rows
        mask = None
        if self._leftpad is not None:
            keys = torch.arange(self._capacity, device=q.device)
            mask = keys >= self._leftpad[:, None, None, None]
        k, v = self._k[rows], self._v[rows]
        return attend_any_size(
            q, k, v, kv_lens=lengths, mask=mask, return_lse=return_lse, **options
        )

    def _per_sequence(self, name: str, values: Tensor) -> Tensor:
        q = self._q
        if require_integers(name, require_shape(name, values, (len(q),))).device != q.device:
            raise ValueError(f"{name} must be on q's device {q.device}, got {values.device}")
        return values

    def _require_like_q(self, **tensors: Tensor) -> None:
        q = self._q
        for name, tensor in tensors.items():
            if tensor.dtype != q.dtype:
                raise TypeError(f"{name} must have q's type {q.dtype}, got {tensor.dtype}")
            if tensor.device != q.device:
                raise ValueError(f"{name} must be on q's device {q.device}, got {tensor.device}")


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
        return_lse=return_lse,
    )
    if not return_lse:
        return results.view(q.shape), None
    return results[0].view(q.shape), results[1].view(q.shape[:-1]).mT.contiguous()


class Rotary:
    """Tables [positions, pairs] that turn the first 2 * pairs channels."""

    def __init__(self, cos: Any, sin: Any, interleaved: bool, channels: int) -> None:
        require_shape("rotary_sin", sin, require_axes("rotary_cos", cos, "positions, pairs").shape)
        if 2 * cos.shape[1] > channels or len(cos) == 0:
            raise ValueError(
                f"rotary_cos must be [at least 1, at most {channels // 2}], "
                f"got shape {list(cos.shape)}"
            )
        self._cos, self._sin, self._interleaved = cos, sin, interleaved

    def rotate(self, x: Tensor, positions: Tensor, check: IndexCheck) -> Tensor:
        """x is [B, L, H, D], and `positions` [B, L or 1]."""
        count, pairs = self._cos.shape
        positions = check.within("the positions in rotary_cos", positions, count - 1)
        cos, sin = (table[positions][:, :, None].float() for table in (self._cos, self._sin))
        axis, shape = (-1, (pairs, 2)) if self._interleaved else (-2, (2, pairs))
        a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)


def _are_pages_of_one_slot(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether `append_kv` takes them so. Its one kernel then does the work of six of torch's."""
    is_dense = k_cache.is_contiguous() and v_cache.is_contiguous()
    return is_dense and k_cache is not v_cache and k_cache.shape[-1] % _PAGED_HEAD_STEP == 0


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
