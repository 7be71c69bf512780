"""The whole operator, on padded tiles."""

from collections.abc import Sequence

from torch import Tensor

from foveal._tracing import takes_op
from foveal._video import VideoCall
from foveal.compat._tensors import require_tensor, with_contiguous_rows
from foveal.compat.fastvideo_kernel._layout import BHSD, BSHD, native_inputs, tokens_first
from foveal.compat.fastvideo_kernel.vsa_utils import TILES, tile_volume


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """Takes and returns [B, H, S, D]. `block_size` is a tile, its volume, or the side of a cube."""
    sizes = (variable_block_sizes, q_variable_block_sizes)
    return _run(BHSD, q, k, v, *sizes, topk, block_size, compress_attn_weight)


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """As `video_sparse_attn`, in [B, S, H, D]."""
    sizes = (variable_block_sizes, q_variable_block_sizes)
    return _run(BSHD, q, k, v, *sizes, topk, block_size, compress_attn_weight)


def _run(
    layout: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_sizes: Tensor,
    q_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int],
    gate: Tensor | None,
) -> Tensor:
    inputs = native_inputs(q, k, v, layout)
    heads, kv_heads = inputs["q"].shape[2], inputs["k"].shape[2]
    if kv_heads != heads:
        raise ValueError(
            f"k must have q's {heads} heads, got {kv_heads}. "
            "foveal.video_sparse_attention takes grouped heads."
        )
    if isinstance(block_size, int):
        block_size = TILES.get(block_size, (block_size,) * 3)
    if gate is not None:
        gate = with_contiguous_rows("compress_attn_weight", gate)
        gate = tokens_first(gate[(None,) * (4 - gate.ndim)], layout)
    call = VideoCall(
        *inputs.values(),
        tile=TILES[tile_volume("block_size", block_size)],
        topk=topk,
        gate=gate,
        q_block_sizes=require_tensor("q_variable_block_sizes", q_sizes),
        kv_block_sizes=require_tensor("variable_block_sizes", kv_sizes),
    )
    if takes_op(call.inputs):
        out, _, _ = call.compute(deterministic=False, heads_first=layout == BHSD)
        return tokens_first(out, layout)
    out = q.new_empty(q.shape)
    call.run(tokens_first(out, layout), return_lse=False, return_blocks=False)
    return out
