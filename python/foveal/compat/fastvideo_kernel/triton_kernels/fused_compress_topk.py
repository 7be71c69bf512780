"""The pooling and the selection of Video Sparse Attention, each alone."""

import torch
from torch import Tensor

from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import require_axes, require_tensor

__all__ = ["fused_block_mean", "fused_topk_mask"]


def fused_block_mean(x: Tensor, variable_block_sizes: Tensor, block_elements: int) -> Tensor:
    """The mean of each block's real tokens, [B, H, blocks, D]. An empty block gives 0.

    On a GPU, a size out of range makes every mean NaN.
    """
    sizes = require_axes("variable_block_sizes", variable_block_sizes, "blocks")[:, None]
    tokens = require_axes("x", x, "B, H, S, D").shape[2]
    if tokens != len(sizes) * block_elements:
        raise ValueError(
            f"x must have {len(sizes)} blocks of {block_elements} tokens, got {tokens}"
        )
    check = IndexCheck()
    sizes = check.within("variable_block_sizes", sizes, block_elements)
    divisors = check.if_failed(torch.nan, sizes.clamp(min=1).float())
    real = torch.arange(block_elements, device=x.device) < sizes
    blocks = torch.where(real[..., None], x.unflatten(2, real.shape), 0)
    return (blocks.sum(3, dtype=torch.float32) / divisors).to(x.dtype)


def fused_topk_mask(scores: Tensor, topk: int) -> Tensor:
    """True at each row's `topk` largest scores. Of equal scores, the earlier wins."""
    if topk < 0:
        raise ValueError(f"topk must be at least 0, got {topk}")
    unsigned_zeros = require_tensor("scores", scores) + 0.0
    best = unsigned_zeros.argsort(dim=-1, descending=True, stable=True)[..., :topk]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
