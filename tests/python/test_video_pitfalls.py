"""Faults that FastVideo's users have reported, and FastVideo's own forward test."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.video_case import VideoCase
from support import assert_close, assert_same
from torch_support import attention_in_fp64, gaussians, relative_error, torch

# isort: split
import foveal.compat.fastvideo_kernel as fastvideo


def padded_slots(sizes, block):
    return (torch.arange(block, device=sizes.device) >= sizes[:, None]).flatten()


@pytest.mark.parametrize("very_negative", [False, True])
def test_padded_keys_do_not_leak(device, very_negative):
    """Beside real logits near -181, a padded key's logit of 0 would take all the weight."""
    q, k, v = gaussians(device, *[(1, 2, 192, 128)] * 3)
    if very_negative:
        q[...], k[...] = 4, -4
    sizes = torch.tensor([64, 16, 40], device=device)
    padding = padded_slots(sizes, 64)
    k[:, :, padding] = v[:, :, padding] = 0
    out, lse = fastvideo.block_sparse_attn(q, k, v, torch.ones(2, 3, 3, device=device), sizes)
    real = (x.transpose(1, 2) for x in (q, k[:, :, ~padding], v[:, :, ~padding]))
    expected = reference.attention_state(*real)
    assert_close(out.transpose(1, 2), expected.out)
    assert_close(lse.mT, expected.lse, "float32")


@pytest.mark.gpu
def test_rows_that_all_choose_the_same_blocks_do_not_race(gpu):
    q, k, v = gaussians("cuda", *[(1, 4096, 16, 128)] * 3)
    lists = torch.arange(0, 64, 2, device="cuda").expand(1, 16, 64, 32)
    mask = foveal.BlockMask.from_indices(lists, kv_blocks=64, block=64)
    first = foveal.attention(q, k, v, mask=mask)
    chosen = torch.arange(4096, device="cuda") // 64 % 2 == 0
    assert relative_error(first[0], attention_in_fp64(q[0], k[0, chosen], v[0, chosen])) < 3e-3
    assert all(torch.equal(foveal.attention(q, k, v, mask=mask), first) for _ in range(50))


def test_any_number_of_blocks_in_successive_calls(back_end):
    most = 15 if back_end.name == "emulator" else 455
    for blocks in (1, 3, most, 5, 7):
        sizes = {"q_sizes": [64] * blocks, "kv_sizes": [64] * blocks}
        VideoCase("blocks", topk=2, heads=1, head_dim=128, **sizes).run(back_end.device)


def test_sparsity_counts_tiles_and_not_tokens(back_end):
    q, k, v = back_end.qkv((1, 5120), (1, 5120), heads=1, kv_heads=1, head_dim=8)
    options = {"grid": (5, 32, 32), "sparsity": 0.75, "return_blocks": True}
    _, blocks = foveal.video_sparse_attention(q, k, v, **options)
    assert tuple(blocks.shape) == (1, 1, 128, 32)
    assert (np.diff(reference.to_numpy(blocks)) > 0).all()


def test_a_grid_that_the_tile_does_not_divide(device):
    tiling = fastvideo.build_vsa_metadata((5, 6, 7), device=device)
    sizes, slots = tiling["variable_block_sizes"], tiling["non_pad_index"]
    assert sizes.tolist() == [64, 48, 32, 24, 16, 12, 8, 6]
    raster = torch.stack(gaussians(device, *[(1, 210, 2, 128)] * 3))
    tiled = raster.new_zeros(3, 1, 512, 2, 128)
    tiled[:, :, slots] = raster[:, :, tiling["tile_partition_indices"]]
    untile = slots[tiling["reverse_tile_partition_indices"]]
    assert_same(tiled[:, :, untile], raster)

    dense = reference.attention(*raster)
    out = fastvideo.video_sparse_attn_bshd(*tiled, sizes, sizes, 8, 64, torch.zeros_like(tiled[0]))
    assert_close(out[:, untile], dense)
    assert_close(foveal.video_sparse_attention(*raster, grid=(5, 6, 7), topk=8, gate=0), dense)


@pytest.mark.gpu
def test_no_scratch_outlives_a_call(gpu):
    q, k, v, gate = gaussians("cuda", *[(1, 9 * 14 * 14, 2, 128)] * 4)
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        x = q
        for _ in range(4):
            x = foveal.video_sparse_attention(x, k, v, grid=(9, 14, 14), sparsity=0.8, gate=gate)
        del x
        assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("padded", [False, True])
def test_fastvideos_own_case_of_256_token_blocks(back_end, device, padded):
    heads = 1 if back_end.name == "emulator" else 8
    q, k, v, gate = gaussians(device, *((1, heads, count * 256, 128) for count in (8, 12, 12, 8)))
    q_sizes = torch.full((8,), 256, device=device)
    kv_sizes = (
        torch.linspace(16, 256, 12, device=device) if padded else q_sizes[0].repeat(12)
    ).int()
    padding = padded_slots(kv_sizes, 256)
    k[:, :, padding] = v[:, :, padding] = 0
    out = fastvideo.video_sparse_attn(q, k, v, kv_sizes, q_sizes, 2, (4, 8, 8), gate)

    q, k, v, gate, out = (x.transpose(1, 2) for x in (q, k, v, gate, out))
    options = {"tile": (4, 8, 8), "q_block_sizes": q_sizes, "kv_block_sizes": kv_sizes}
    expected = reference.video_sparse_attention(q, k, v, topk=2, gate=gate, **options)
    errors = np.abs(reference.to_numpy(out) - expected)
    assert errors.mean() < 1e-3
    assert errors.max() < 0.2 * np.abs(expected).mean()
    assert_close(out, expected)
