"""Block-sparse attention over blocks of 128 and 256 tokens. All four return (out, lse)."""

from torch import Tensor

from foveal.compat.fastvideo_kernel._blocks import attend, map_mask
from foveal.compat.fastvideo_kernel._layout import BHSD, BSHD

__all__ = [
    "block_sparse_attn_128",
    "block_sparse_attn_128_bshd",
    "block_sparse_attn_256",
    "block_sparse_attn_256_bshd",
]


def block_sparse_attn_128(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, Tensor]:
    return attend(
        BHSD, q, k, v, map_mask(logical_block_map_128, logical_variable_block_sizes_128, 128)
    )


def block_sparse_attn_128_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, Tensor]:
    return attend(
        BSHD, q, k, v, map_mask(logical_block_map_128, logical_variable_block_sizes_128, 128)
    )


def block_sparse_attn_256(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, Tensor]:
    return attend(
        BHSD, q, k, v, map_mask(logical_block_map_256, logical_variable_block_sizes_256, 256)
    )


def block_sparse_attn_256_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, Tensor]:
    return attend(
        BSHD, q, k, v, map_mask(logical_block_map_256, logical_variable_block_sizes_256, 256)
    )
