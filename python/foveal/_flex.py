"""Turns a FlexAttention mask into lists of blocks, with inner masks for the partial ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask, noop_mask
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from foveal._frameworks import Array
from foveal._tracing import is_traced

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_LARGEST_TILE = 256  # of any kernel
_CHUNK_SCORES = 1 << 22  # mask_mod's temporaries may take many bytes for each


@dataclass(frozen=True)
class PartialBlocks:
    mask_mod: MaskMod
    block: tuple[int, ...]
    lengths: tuple[int, ...]
    places: Tensor  # [blocks, 4]: the batch entry, the head, the row and the column

    def chunks(self) -> Iterator["PartialBlocks"]:
        for places in self.places.split(max(_CHUNK_SCORES // (self.block[0] * self.block[1]), 1)):
            yield self.at(places)

    def at(self, places: Tensor) -> "PartialBlocks":
        return PartialBlocks(self.mask_mod, self.block, self.lengths, places)

    def positions(self, side: int) -> Tensor:
        """Of each block's queries (0) or keys (1). The last token stands in for later ones."""
        within = torch.arange(self.block[side], device=self.places.device)
        first = self.places[:, 2 + side, None] * self.block[side]
        return (first + within).clamp(max=self.lengths[side] - 1)

    def masks(self) -> Tensor:
        if is_traced():  # their number may be unknown, and vmap treats 0 and 1 apart
            return self.at(torch.cat([self.places.new_zeros(2, 4), self.places]))._run()[2:]
        return torch.cat([chunk._run() for chunk in self.chunks()])

    def _run(self) -> Tensor:
        batches, heads = self.places[:, 0], self.places[:, 1]
        queries, keys = self.positions(0), self.positions(1)

        def in_block(index: Tensor, _: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return self.mask_mod(
                batches[index], heads[index], queries[index, row], keys[index, key]
            )

        count, (rows, columns) = self.places.shape[0], self.block
        return create_mask(in_block, count, 1, rows, columns, self.places.device)[:, 0]


@dataclass(frozen=True)
class SharedBlocks:
    """Partial blocks that all batch entries or heads share, though `mask_mod` tells them apart.

    FlexAttention gives it the true indices, whose range only a call knows.
    """

    blocks: PartialBlocks
    by_batch: bool
    by_head: bool
    _made: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def inner_for(
        self, batch: int, heads: int, inner: Array, inner_indices: Array
    ) -> tuple[Tensor, Tensor]:
        """`inner` and `inner_indices` for a call, from those for the first entry and head."""
        sizes = (batch if self.by_batch else 1, heads if self.by_head else 1)
        if sizes[0] * sizes[1] <= 1:
            return inner, inner_indices
        if is_traced():
            return self._spread(*sizes, inner_indices)
        if sizes in self._made:
            return self._made[sizes]
        with torch.inference_mode(False):  # a later call may have to save them for its gradient
            made = self._spread(*sizes, inner_indices)
        if not (inner.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._made[sizes] = made
        return made

    def _spread(self, batch: int, heads: int, inner_indices: Tensor) -> tuple[Tensor, Tensor]:
        places = self.blocks.places
        copies = torch.arange(batch * heads, device=places.device)
        shifts = torch.stack([copies // heads, copies % heads, 0 * copies, 0 * copies], -1)
        inner = self.blocks.at((shifts[:, None] + places).flatten(0, 1)).masks()
        firsts = (copies * places.shape[0]).view(batch, heads, 1, 1)
        return inner, torch.where(inner_indices < 0, -1, inner_indices + firsts)


class Lists(NamedTuple):
    """The fields of a `BlockMask`."""

    block: tuple[int, ...]
    indices: Tensor
    inner: Tensor | None = None
    inner_indices: Tensor | None = None
    shape: tuple[int, ...] | None = None
    shared: SharedBlocks | None = None
    clear_diagonals: tuple[int, int] | None = None


def lists_of(flex: Any, block: tuple[int, ...]) -> Lists:
    partial = _padded(flex.kv_indices, flex.kv_num_blocks)
    full = partial[..., :0]
    if flex.full_kv_num_blocks is not None:
        full = _padded(flex.full_kv_indices, flex.full_kv_num_blocks)
    if flex.mask_mod is noop_mask:
        return Lists(block, torch.cat([partial, full], -1))

    lengths = tuple(flex.seq_lengths)
    block = tuple(_trimmed(side, length) for side, length in zip(block, lengths, strict=True))
    entries = (partial >= 0).nonzero().unbind(-1)
    places = torch.stack([*entries[:3], partial[entries].long()], -1)
    blocks = PartialBlocks(flex.mask_mod, block, lengths, places)
    if not is_traced() and len(places) == 0:
        return _sorted(Lists(block, full, shape=lengths))

    # A compiler cannot look at what mask_mod reads, nor at what it gives.
    inner, reads = (blocks.masks(), [True, True]) if is_traced() else _watched_masks(blocks)
    by_batch, by_head = (reads[axis] and partial.shape[axis] == 1 for axis in range(2))
    numbers = torch.arange(places.shape[0], dtype=partial.dtype, device=partial.device)
    shared = clear_diagonals = None
    if by_batch or by_head:
        shared = SharedBlocks(blocks, by_batch, by_head)
    elif not is_traced():
        shows, hides = inner.flatten(1).any(1), ~inner.flatten(1).all(1)
        partial = partial.index_put(entries, torch.where(shows, partial[entries], -1))
        cut = shows & hides
        numbers = torch.where(cut, cut.cumsum(0, dtype=partial.dtype) - 1, -1)
        inner = inner[cut]
        if len(inner) == 0:
            return _sorted(Lists(block, torch.cat([partial, full], -1), shape=lengths))
        clear_diagonals = _clear_diagonals(blocks.at(places[cut]), inner)

    indices = torch.cat([partial, full], -1)
    inner_indices = torch.full_like(indices, -1).index_put(entries, numbers)
    lists = Lists(block, indices, inner, inner_indices, lengths, shared, clear_diagonals)
    return lists if is_traced() else _sorted(lists)


def _trimmed(side: int, length: int) -> int:
    """A block that covers the whole sequence acts the same at any size."""
    return (
        side
        if side <= max(length, _LARGEST_TILE)
        else -(-max(length, 1) // _LARGEST_TILE) * _LARGEST_TILE
    )


def _padded(indices: Tensor, counts: Tensor) -> Tensor:
    if not is_traced() and counts.numel():  # FlexAttention leaves room for every column
        indices = indices[..., : max(int(counts.max()), 1)]
    entries = torch.arange(indices.shape[-1], device=indices.device)
    return indices.masked_fill(entries >= counts[..., None], -1)[(None,) * (4 - indices.ndim)]


def _sorted(lists: Lists) -> Lists:
    """With the padding last, and no more of it than the longest row needs."""
    pads = lists.indices < 0
    longest = int((~pads).sum(-1).max()) if pads.numel() else 0
    order = lists.indices.masked_fill(pads, torch.iinfo(torch.int32).max).argsort()[..., :longest]
    lists = lists._replace(indices=lists.indices.gather(-1, order))
    if lists.inner_indices is None:
        return lists
    return lists._replace(inner_indices=lists.inner_indices.gather(-1, order))


def _clear_diagonals(blocks: PartialBlocks, inner: Tensor) -> tuple[int, int] | None:
    """A range of key - query in which `inner` hides nothing, around one visible score."""
    first = blocks.at(blocks.places[:1])
    row, key = inner[0].nonzero()[0]
    middle = int(first.positions(1)[0, key] - first.positions(0)[0, row])
    lowest, highest = 1 - blocks.lengths[0], blocks.lengths[1] - 1
    done = 0
    for chunk in blocks.chunks():
        diagonals = chunk.positions(1).int()[:, None] - chunk.positions(0).int()[..., None]
        visible = inner[done : done + len(diagonals)]
        done += len(diagonals)
        lowest = int(diagonals.masked_fill(visible | (diagonals > middle), lowest - 1).max()) + 1
        highest = int(diagonals.masked_fill(visible | (diagonals < middle), highest + 1).min()) - 1
        if lowest > highest:
            return None
    return lowest, highest


def _watched_masks(blocks: PartialBlocks) -> tuple[Tensor, list[bool]]:
    """The masks, and whether `mask_mod` reads the batch index and the head index."""
    reads = [False, False]

    def watched(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        with _Watch((batch, head), reads):
            return blocks.mask_mod(batch, head, query, key)

    return PartialBlocks(watched, blocks.block, blocks.lengths, blocks.places).masks(), reads


class _Watch(TorchFunctionMode):
    """Notes in `reads` which of `tensors` have their values used."""

    # and_masks and or_masks begin with the first two.
    _BLIND = (Tensor.new_ones, Tensor.new_zeros, torch.ones_like, torch.zeros_like)

    def __init__(self, tensors: tuple[Tensor, ...], reads: list[bool]) -> None:
        super().__init__()
        self._tensors, self._reads = tensors, reads

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in self._BLIND and not isinstance(result, (torch.device, torch.dtype)):
            leaves = tree_leaves((args, kwargs))
            for place, tensor in enumerate(self._tensors):
                self._reads[place] |= any(leaf is tensor for leaf in leaves)
        return result
