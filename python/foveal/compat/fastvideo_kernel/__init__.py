"""FastVideo's `fastvideo_kernel` package, for torch tensors on the GPU or the CPU.

Padding may hold anything, a block listed twice counts once, and `aux` is always the natural-log LSE
as [B, H, S]. The variables that choose FastVideo's back end have no effect.
"""

# As in FastVideo, two functions hide the submodules of their names.
from foveal.compat.fastvideo_kernel.block_sparse_attn import (
    block_sparse_attn,
    block_sparse_attn_from_indices,
)
from foveal.compat.fastvideo_kernel.block_sparse_attn_varlen import block_sparse_attn_varlen
from foveal.compat.fastvideo_kernel.ops import video_sparse_attn, video_sparse_attn_bshd
from foveal.compat.fastvideo_kernel.vsa_utils import (
    VSA_TILE_SIZE,
    build_vsa_metadata,
    construct_variable_block_sizes,
    get_non_pad_index,
    get_reverse_tile_partition_indices,
    get_tile_partition_indices,
)

__all__ = [
    "VSA_TILE_SIZE",
    "block_sparse_attn",
    "block_sparse_attn_from_indices",
    "block_sparse_attn_varlen",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
    "video_sparse_attn",
    "video_sparse_attn_bshd",
]
