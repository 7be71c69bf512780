"""A CUDA graph replays block masks, video attention and FP8 with new contents in its buffers.

A capture also fails on any synchronisation.
"""

import numpy as np
import pytest

import foveal
from foveal import BlockMask, reference
from support import assert_close, assert_same
from torch_support import captured, coin_flips, gaussians, torch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("block", [4, 64, 128])
def test_new_lists_counts_and_sizes(gpu, block):
    q, k, v = gpu.qkv((2, 256), (2, 640))
    columns, rows = 640 // block, (2, 4, 256 // block)
    limits = {"indices": (columns, (*rows, columns)), "counts": (columns + 1, rows)}
    limits["kv_block_sizes"] = (block + 1, (columns,))
    buffers = {name: gpu.put(np.zeros(shape), np.int32) for name, (_, shape) in limits.items()}
    options = {"kv_blocks": columns, "block": block, **buffers}
    replay = captured(lambda: [foveal.attention(q, k, v, mask=BlockMask.from_indices(**options))])
    rng = np.random.default_rng(0)
    for _ in range(2):
        for name, (limit, shape) in limits.items():
            buffers[name].copy_(torch.from_numpy(rng.integers(limit, size=shape)))
        mask = reference.mask_from_indices(shape=(256, 640), **options)
        assert_close(*replay(), reference.attention(q, k, v, mask=mask))


@pytest.mark.parametrize("block", [1, 16])
def test_a_new_bsr_pattern_of_another_density(gpu, block):
    q, k, v = gpu.qkv((1, 128), (1, 512))
    rows, columns = 128 // block, 512 // block
    indptr, indices = (gpu.put(np.zeros(n), np.int32) for n in (rows + 1, rows * columns))
    geometry = {"shape": (128, 512), "block": block}
    mask = BlockMask.from_bsr(indptr, indices, **geometry)
    replay = captured(lambda: [foveal.attention(q, k, v, mask=mask)])
    for share in (0.9, 0.05):
        keep = coin_flips("cuda", (rows, columns), share)
        indptr[1:] = keep.sum(1).cumsum(0)
        indices[: int(keep.sum())] = keep.nonzero()[:, 1]
        visible = reference.mask_from_blocks(keep[None, None], **geometry)
        assert_close(*replay(), reference.attention(q, k, v, mask=visible))


def test_a_new_video_makes_a_new_selection(gpu):
    shapes = [(1, 315, 2, 128)] * 4
    q, k, v, gate = buffers = gaussians("cuda", *shapes)
    options = {"grid": (5, 7, 9), "gate": gate}
    replay = captured(
        lambda: foveal.video_sparse_attention(q, k, v, topk=3, return_blocks=True, **options)
    )
    for seed in (1, 2):
        for buffer, values in zip(buffers, gaussians("cuda", *shapes, seed=seed), strict=True):
            buffer.copy_(values)
        out, blocks = replay()
        _, eager = foveal.video_sparse_attention(q, k, v, topk=3, return_blocks=True, **options)
        assert_same(blocks, eager)
        assert_close(out, reference.video_sparse_attention(q, k, v, blocks=blocks, **options))


def test_new_values_get_new_fp8_scales(gpu):
    q, k, v = gpu.qkv((1, 200), (1, 300))
    replay = captured(lambda: [foveal.attention(*map(foveal.quantize, (q, k, v)))])
    for factor in (8, 1 / 64):  # down too, since a maximum must not survive from the last replay
        v *= factor
        stored = [foveal.Quantized(*reference.quantize(x)) for x in (q, k, v)]
        (out,) = replay()
        assert_close(out, reference.attention(*stored), "e4m3")
        assert_same(out, foveal.attention(*map(foveal.quantize, (q, k, v))))
