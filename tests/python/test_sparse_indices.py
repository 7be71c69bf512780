"""Block masks and video attention with indices out of range, and heads that share their tiles."""

import numpy as np
import pytest

import foveal
from foveal import BlockMask, reference
from foveal.check.patterns import uneven
from foveal.check.video_case import VideoCase
from support import assert_close, reports


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("choice", [{"topk": 0}, {"blocks": uneven(1, "")}], ids=["none", "given"])
def test_grouped_heads_that_share_their_tiles_keep_their_own_coarse_output(kernels, choice):
    VideoCase(name="shared", heads=4, kv_heads=1, grid=(3, 5, 6), **choice).run(kernels.device)


# Unless FOVEAL_CHECK is set, the kernels report a bad index, and skip or clamp it. Every array here
# lies amid NaN and huge indices, so a stray read spoils the result.
each_path = pytest.mark.parametrize("block", [2, 64])


@pytest.fixture
def unchecked(kernels, monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    return kernels


@each_path
@pytest.mark.parametrize(("dtype", "huge"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 1)])
def test_bad_columns_are_skipped_and_bad_lengths_clamped(unchecked, block, dtype, huge):
    shape = (3 * block, 4 * block)
    q, k, v = unchecked.qkv((2, shape[0]), (2, shape[1]))
    lists, counts, sizes = (
        unchecked.put(values, dtype)
        for values in (
            [[[[4, 0, huge, 3], [1, 2, 0, 3], [2, 1, 5, -huge]]]],
            [[[4, -1, huge]]],
            [block + 1, huge, -1, 1],
        )
    )
    mask = BlockMask.from_indices(lists, counts, kv_blocks=4, block=block, kv_block_sizes=sizes)
    keep = np.array([[[[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]]]], bool)
    meant = {"shape": shape, "block": block, "kv_block_sizes": [block, block, 0, 1]}
    expected = reference.attention(q, k, v, mask=reference.mask_from_blocks(keep, **meant))
    with reports("attention", "kv_block_sizes"):
        assert_close(foveal.attention(q, k, v, mask=mask), expected)


@each_path
@pytest.mark.parametrize("with_inner", [False, True])
def test_offsets_that_fall_or_overshoot_are_clamped(unchecked, block, with_inner):
    geometry = {"shape": (4 * block, 4 * block), "block": block}
    q, k, v = unchecked.qkv((2, 4 * block), (2, 4 * block))
    indptr, indices = (unchecked.put(x, np.int32) for x in ([-5, 4, 1, 3, 2**30], [3, 4, 0, 2, 1]))
    inner = unchecked.put(np.ones((5, block, block), bool)) if with_inner else None
    mask = BlockMask.from_bsr(indptr, indices, inner=inner, **geometry)
    keep = np.array([[[[1, 0, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0]]]], bool)
    expected = reference.attention(q, k, v, mask=reference.mask_from_blocks(keep, **geometry))
    with reports("attention", "indptr"):
        assert_close(foveal.attention(q, k, v, mask=mask), expected)


def test_bad_tiles_are_skipped_and_bad_tile_sizes_clamped(unchecked):
    q, k, v = unchecked.qkv((1, 128), (1, 192))
    given = {
        "blocks": [[[[3, 0, 2**31 - 1], [2, 1, 64]]]],
        "q_block_sizes": [65, -1],
        "kv_block_sizes": [2**30, -64, 9],
    }
    meant = {"blocks": [[[[0], [2]]]], "q_block_sizes": [64, 0], "kv_block_sizes": [64, 0, 9]}
    with reports("video_sparse_attention", "q_block_sizes"):
        out = foveal.video_sparse_attention(
            q, k, v, **{name: unchecked.put(x, np.int32) for name, x in given.items()}
        )
    meant = {name: np.array(x) for name, x in meant.items()}
    assert_close(out, reference.video_sparse_attention(q, k, v, **meant))
