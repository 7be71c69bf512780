"""Attention on the cache of transformers' continuous batching.

For each group of layers, transformers lists the slot of every key that a step reads, and copies
those keys out. Where foveal can read the pages in place, the same list holds only their numbers.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import foveal

STEP = "foveal_step"  # the keyword that takes a `Step` to each layer
STORED_LAYER = "foveal_layer"  # set where a layer has called `update` itself, as from 5.25


@dataclass(frozen=True)
class Group:
    """Layers that share an allocator. With a window, a request's pages are a ring of that size."""

    allocator: Any
    window: int | None
    stride: int  # the pages that transformers' slots count for each of a layer's own
    trash_slot: int  # where padding is written
    pages: dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values, if they fit our kernels

    @property
    def kind(self) -> str:
        return "full_attention" if self.window is None else "sliding_attention"

    def keys(self, tokens: int) -> int:
        return tokens if self.window is None else min(tokens, self.window)


class Pages:
    """What foveal keeps with one cache: its layout, and how the batch at hand will read it."""

    def __init__(self, cache: Any, gathered_layers: frozenset[int], least_columns: int) -> None:
        self.is_old = not hasattr(cache, "cache_allocators")  # before 5.20
        self.groups: list[Group] = []
        self.group_of: dict[int, int] = {}
        for index, (group, layers) in enumerate((_old_groups if self.is_old else _groups)(cache)):
            if not gathered_layers.isdisjoint(layers):
                group.pages.clear()
            self.groups.append(group)
            self.group_of |= dict.fromkeys(layers, index)
        allocator = self.groups[0].allocator
        self.page_size: int = allocator.block_size if self.is_old else allocator.tokens_per_page
        self._least_columns = least_columns
        # For each group, the width of the batch's table, or 0 if its keys are gathered.
        self.columns: tuple[int, ...] = ()
        self.is_decode = False

    @property
    def never_gathers(self) -> bool:
        return all(group.pages and group.window is None for group in self.groups)

    def plan(self, requests: list[Any]) -> None:
        """The order of a ring's keys matters to several queries, which also overwrite some."""
        self.is_decode = all(request.query_length == 1 for request in requests)
        longest = max(request.state.position_offset + request.query_length for request in requests)
        # Each width has its own graph, so widths only double.
        width = self._least_columns
        while width * self.page_size < longest:
            width *= 2
        self.columns = tuple(
            -(-group.keys(width * self.page_size) // self.page_size)
            if group.pages and (group.window is None or self.is_decode)
            else 0
            for group in self.groups
        )

    def extend_indices(
        self, request: str, past: int, tokens: int, reads: list[list[int]], writes: list[list[int]]
    ) -> None:
        for group, columns, read, write in zip(
            self.groups, self.columns, reads, writes, strict=True
        ):
            write += group.allocator.get_write_indices(request, past, tokens)
            if columns:
                count = -(-group.keys(past + tokens) // self.page_size)
                read += group.allocator.block_table[request][:count]
            else:
                read += group.allocator.get_read_indices(request, past, tokens)


def _groups(cache: Any) -> list[tuple[Group, list[int]]]:
    """Each block holds pages of all its group's layers, and transformers' views span them all."""
    groups = []
    for each in cache.cache_allocators.values():
        stride = each.block_physical_stride // each.tokens_per_page
        views = getattr(each, "_kv_page_views", {})  # a cache of latents has none
        pages = {layer: (k[::stride], v[::stride]) for layer, (k, v) in views.items()}
        window = getattr(each, "sliding_window", None)
        group = Group(each, window, stride, each.write_trash_index, pages)
        groups.append((group, each.layer_indices))
    return groups


def _old_groups(cache: Any) -> list[tuple[Group, list[int]]]:
    groups = []
    for index, allocator in enumerate(cache.group_cache_managers):
        pages = {
            layer: tuple(
                each[place].unflatten(0, (-1, cache.block_size))
                for each in (cache.key_cache, cache.value_cache)
            )
            for layer, (group, place) in cache.layer_index_to_group_indices.items()
            if group == index
        }
        window = getattr(allocator, "sliding_window", None)
        groups.append((Group(allocator, window, 1, cache.write_trash_index, pages), list(pages)))
    return groups


@dataclass
class Step:
    """One forward pass. It stands in for the cache, so that no layer gathers what need not be."""

    cache: Any
    pages: Pages
    cu_seqlens_q: Tensor
    cu_seqlens_k: dict[str, Tensor]
    reads: Tensor  # [groups, entries]
    writes: list[Tensor]
    _tables: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key: Tensor, value: Tensor, layer: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        kwargs[STORED_LAYER] = layer
        if self.pages.columns[self.pages.group_of[layer]]:
            return key, value
        return self._gathered(key, value, layer, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        layer: int,
        states: tuple[Tensor, Tensor, Tensor],
        kwargs: dict[str, Any],
        **options: Any,
    ) -> Tensor:
        """Takes [1, H, T, D] and returns [T, H, D]."""
        query, key, value = states
        index = self.pages.group_of[layer]
        group, in_place = self.pages.groups[index], self.pages.columns[index] > 0
        if not in_place and STORED_LAYER not in kwargs:
            kwargs = kwargs | {"cu_seq_lens_k": self.cu_seqlens_k}
            key, value = self._gathered(key, value, layer, kwargs)
        q, k, v = (packed(each, value.dtype) for each in (query, key, value))
        if not in_place:
            return foveal.attention(  # type: ignore[no-any-return]
                q,
                k,
                v,
                cu_seqlens_q=self.cu_seqlens_q,
                cu_seqlens_k=self.cu_seqlens_k[group.kind],
                causal=True,
                window=None if group.window is None else (group.window - 1, 0),
                **options,
            )
        # A step runs again to be captured, so the first layer must not find a table from before.
        if layer == next(iter(group.pages)) or index not in self._tables:
            self._tables[index] = self._table(index)
        table, lengths, slots = self._tables[index]
        foveal.append_kv(k, v, *group.pages[layer], slots)
        has_a_row_each = self.pages.is_decode and len(q) == len(lengths)
        offsets = None if has_a_row_each else self.cu_seqlens_q
        return foveal.paged_attention(  # type: ignore[no-any-return]
            q, *group.pages[layer], table, lengths, cu_seqlens_q=offsets, **options
        )

    def _table(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """The group's table, lengths and slots. Entries past a request's length are not read."""
        group, listed, size = self.pages.groups[index], self.reads[index], self.pages.page_size
        lengths = self.cu_seqlens_k[group.kind].diff()
        counts = (lengths + (size - 1)) // size
        columns = torch.arange(self.pages.columns[index], device=listed.device)
        places = ((counts.cumsum(0) - counts)[:, None] + columns).clamp_(max=len(listed) - 1)
        written = self.writes[index]
        slots = written // (group.stride * size) * size + written % size
        return listed[places].int(), lengths, slots.masked_fill_(written == group.trash_slot, -1)

    def _gathered(
        self, key: Tensor, value: Tensor, layer: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        if not self.pages.is_old:
            return self.cache.update(key, value, layer, kwargs)  # type: ignore[no-any-return]
        k, v = self.cache.update(key, value, layer, kwargs["read_index"], self.writes)
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]


def packed(states: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, H, T, D] as [T, H, D]."""
    rows = states[0].transpose(0, 1).to(dtype)
    return rows if rows.stride(-1) == 1 else rows.contiguous()
