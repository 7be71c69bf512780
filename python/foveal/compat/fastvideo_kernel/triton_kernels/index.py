"""Between block maps and lists of blocks."""

import torch
from torch import Tensor

from foveal.compat._indices import IndexCheck
from foveal.compat.fastvideo_kernel._blocks import batched_map

__all__ = ["invert_indices", "map_to_index"]


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's columns, ascending and followed by -1, and how many it has. Both are int32."""
    absent, order = (~batched_map(block_map)).to(torch.uint8).sort(dim=-1, stable=True)
    listed = absent == 0
    indices = torch.where(listed, order, -1).int().contiguous()
    return indices, listed.sum(-1, dtype=torch.int32).contiguous()


def invert_indices(q2k_idx: Tensor, q2k_num: Tensor, num_kv_blocks: int) -> tuple[Tensor, Tensor]:
    """For each key block, the query blocks that list it, and how many they are.

    On a GPU, a bad entry or count makes every count -1, which attention refuses.
    """
    check, entries = IndexCheck(), q2k_idx.shape[-1]
    places = torch.arange(entries, device=q2k_idx.device)
    listed = (places < check.within("q2k_num", q2k_num, entries)[..., None]) & (q2k_idx >= 0)
    columns = check.within("q2k_idx", q2k_idx * listed, max(num_kv_blocks - 1, 0))
    keep = listed.new_zeros((*q2k_num.shape, num_kv_blocks + 1))
    keep.scatter_(-1, torch.where(listed, columns, num_kv_blocks).long(), True)
    rows, counts = map_to_index(keep[..., :-1].mT)
    return rows, check.if_failed(-1, counts)
