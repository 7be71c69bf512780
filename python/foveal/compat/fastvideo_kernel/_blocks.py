"""What the block-sparse functions share."""

import torch
from torch import Tensor

from foveal import BlockMask, _layouts
from foveal.compat._tensors import require_tensor
from foveal.compat.fastvideo_kernel._layout import BHSD, native_inputs, tokens_first


def attend(layout: str, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> tuple[Tensor, Tensor]:
    inputs = native_inputs(q, k, v, layout)
    out, lse = _layouts.attend(**inputs, mask=mask, heads_first=layout == BHSD, return_lse=True)
    return tokens_first(out, layout), lse


def batched_map(block_map: Tensor) -> Tensor:
    """Boolean [B, H, Nq, Nk]. FastVideo lets a single batch entry go without its axis."""
    keep = require_tensor("block_map", block_map).bool()
    return keep[None] if keep.ndim == 3 else keep


def as_indices(name: str, tensor: Tensor) -> Tensor:
    """FastVideo takes any integer type. An int64 stays, or a bad one could wrap to a good one."""
    return tensor if require_tensor(name, tensor).dtype == torch.int64 else tensor.int()


def map_mask(block_map: Tensor, sizes: Tensor, block: int) -> BlockMask:
    return BlockMask.from_blocks(batched_map(block_map), block=block, kv_block_sizes=sizes)
