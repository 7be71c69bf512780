"""Block-sparse attention over packed sequences whose blocks are not padded.

The sequences become one, of padded blocks, under a block-diagonal mask. The lists' shapes give the
number of blocks, so no length is read back from the device.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

import foveal
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import require_axes, require_shape
from foveal.compat.fastvideo_kernel._blocks import as_indices

__all__ = ["BLOCK_SIZE", "block_sparse_attn_varlen"]

BLOCK_SIZE = 64


def block_sparse_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q2k_idx_list: Sequence[Tensor],
    q2k_num_list: Sequence[Tensor],
    variable_block_sizes_list: Sequence[Tensor],
    q_variable_block_sizes_list: Sequence[Tensor] | None = None,
    block_size: int = BLOCK_SIZE,
) -> Tensor:
    """Takes and returns [total, H, D], in tile order. Each list has a tensor for each sequence."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_axes(name, tensor, "total, H, D")
    require_shape("v", v, (*k.shape[:-1], v.shape[-1]))
    count = len(q2k_idx_list)
    require_shape("cu_seqlens_q", cu_seqlens_q, (count + 1,))
    require_shape("cu_seqlens_kv", cu_seqlens_kv, (count + 1,))
    for index, lists in enumerate(q2k_idx_list):
        require_axes(f"q2k_idx_list[{index}]", lists, "1, H, Nq, M")
    _require_each("q2k_num_list", q2k_num_list, [lists.shape[:3] for lists in q2k_idx_list])
    _require_each("variable_block_sizes_list", variable_block_sizes_list, [None] * count)
    rows = [lists.shape[2:3] for lists in q2k_idx_list]
    if q_variable_block_sizes_list is None:
        q_variable_block_sizes_list = [torch.full(n, block_size, device=q.device) for n in rows]
    _require_each("q_variable_block_sizes_list", q_variable_block_sizes_list, rows)

    if not count:
        return _zeros(q, k, v)
    check = IndexCheck()
    q_tokens, _ = _padded_blocks(
        "cu_seqlens_q", q, cu_seqlens_q, q_variable_block_sizes_list, block_size, check
    )
    kv_tokens, kv_sizes = _padded_blocks(
        "cu_seqlens_kv", k, cu_seqlens_kv, variable_block_sizes_list, block_size, check
    )
    if not (len(q) and len(k)):
        return _zeros(q, k, v)
    columns = [len(sizes) for sizes in variable_block_sizes_list]
    mask = foveal.BlockMask.from_indices(
        _joined_lists(q2k_idx_list, columns).to(q.device, non_blocking=True),
        _joined_counts(q2k_num_list, q2k_idx_list).to(q.device, non_blocking=True),
        kv_blocks=sum(columns),
        block=block_size,
        kv_block_sizes=check.if_failed(-1, kv_sizes),
    )
    q_rows, kv_rows = q_tokens.clamp(max=len(q) - 1), kv_tokens.clamp(max=len(k) - 1)
    padded = foveal.attention(q[q_rows][None], k[kv_rows][None], v[kv_rows][None], mask=mask)
    out = q.new_zeros((len(q) + 1, q.shape[1], v.shape[-1]))  # the extra row takes the padding
    return out.index_copy_(0, q_tokens, padded[0])[:-1]


def _zeros(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """With a gradient."""
    zeros: Tensor = foveal.attention(q[None], k[None, :0], v[None, :0])
    return zeros[0]


def _require_each(
    name: str, tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...] | None]
) -> None:
    """None stands for a vector of any length."""
    if len(tensors) != len(shapes):
        raise ValueError(f"{name} must hold {len(shapes)} tensors, got {len(tensors)}")
    for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if shape is None:
            require_axes(f"{name}[{index}]", tensor, "blocks")
        else:
            require_shape(f"{name}[{index}]", tensor, shape)


def _padded_blocks(
    name: str,
    x: Tensor,
    offsets: Tensor,
    sizes_list: Sequence[Tensor],
    block: int,
    check: IndexCheck,
) -> tuple[Tensor, Tensor]:
    """The token in each slot, or len(x) for padding; and the sizes, cut at each sequence's end."""
    offsets = check.within(name, offsets.to(x.device, non_blocking=True), len(x))
    check.within(f"the lengths in {name}", offsets.diff(), len(x))
    given = torch.cat([each.to(x.device, non_blocking=True) for each in sizes_list])
    given = check.within(f"the block sizes for {name}", given, block)
    starts, sizes = [], []
    for index, own in enumerate(given.split([len(each) for each in sizes_list])):
        starts.append(offsets[index] + own.cumsum(0) - own)
        sizes.append(torch.minimum(own, offsets[index + 1] - starts[-1]))
    all_sizes = torch.cat(sizes).clamp(min=0)
    left_over = offsets[-1] - offsets[0] - all_sizes.sum()
    check.within(f"the number of tokens in {name} that no block holds", left_over, 0)
    slots = torch.arange(block, device=x.device)
    tokens = torch.where(slots < all_sizes[:, None], torch.cat(starts)[:, None] + slots, len(x))
    return tokens.flatten(), all_sizes


def _joined_counts(counts: Sequence[Tensor], lists: Sequence[Tensor]) -> Tensor:
    """A count past its own list becomes -1, so that it is refused beside longer lists too."""
    longest = max(each.shape[-1] for each in lists)
    parts = [
        own if each.shape[-1] == longest else own.masked_fill(own > each.shape[-1], -1)
        for own, each in zip(counts, lists, strict=True)
    ]
    return as_indices("q2k_num_list", torch.cat(parts, dim=2))


def _joined_lists(lists_by_sequence: Sequence[Tensor], columns: Sequence[int]) -> Tensor:
    """An index past its own sequence goes past them all, so that it cannot reach a neighbour."""
    longest = max(lists.shape[-1] for lists in lists_by_sequence)
    *firsts, total = itertools.accumulate(columns, initial=0)
    parts = []
    for lists, first, count in zip(lists_by_sequence, firsts, columns, strict=True):
        lists = torch.nn.functional.pad(lists.long(), (0, longest - lists.shape[-1]), value=-1)
        shifted = torch.where(lists < count, lists + first, total)
        parts.append(torch.where(lists < 0, -1, shifted))
    return torch.cat(parts, dim=2)
