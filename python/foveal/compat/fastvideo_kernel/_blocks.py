"""What the block-sparse functions share."""

import torch
from torch import Tensor

from foveal import BlockMask
from foveal._attention import attention_into
from foveal.compat._tensors import require_tensor
from foveal.compat.fastvideo_kernel._layout import native_inputs, tokens_first


def attend(layout: str, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> tuple[Tensor, Tensor]:
    inputs = native_inputs(q, k, v, layout)
    batch, tokens, heads, _ = inputs["q"].shape
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    lse = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    attention_into(**inputs, mask=mask, out=tokens_first(out, layout), lse=lse.mT)
    return out, lse


def batched_map(block_map: Tensor) -> Tensor:
    """Boolean [B, H, Nq, Nk]. FastVideo lets a single batch entry go without its axis."""
    keep = require_tensor("block_map", block_map).bool()
    return keep[None] if keep.ndim == 3 else keep


def map_mask(block_map: Tensor, sizes: Tensor, block: int) -> BlockMask:
    return BlockMask.from_blocks(batched_map(block_map), block=block, kv_block_sizes=sizes)
