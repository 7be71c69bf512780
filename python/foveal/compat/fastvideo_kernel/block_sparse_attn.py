"""Block-sparse attention over blocks of 64 tokens, in [B, H, S, D]. Both return (out, lse)."""

from torch import Tensor

from foveal import BlockMask
from foveal.compat._tensors import require_axes
from foveal.compat.fastvideo_kernel._blocks import as_indices, attend, map_mask
from foveal.compat.fastvideo_kernel._layout import BHSD

__all__ = ["block_sparse_attn", "block_sparse_attn_from_indices"]


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return attend(BHSD, q, k, v, map_mask(block_map, variable_block_sizes, 64))


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    mask = BlockMask.from_indices(
        as_indices("q2k_idx", q2k_idx),
        as_indices("q2k_num", q2k_num),
        kv_blocks=len(require_axes("variable_block_sizes", variable_block_sizes, "Nk")),
        block=64,
        kv_block_sizes=variable_block_sizes,
    )
    return attend(BHSD, q, k, v, mask)
