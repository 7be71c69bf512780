"""The FastVideo drop-in."""

import numpy as np
import pytest

from foveal import reference
from foveal.reference.video import Tiles
from support import assert_close, assert_lse_close, assert_same
from torch_support import assert_does_not_synchronise, coin_flips, gaussians, parameters_of, torch

# isort: split
import foveal.compat.fastvideo_kernel as fastvideo
from foveal.compat.fastvideo_kernel import block_sparse_attn_256 as large_blocks
from foveal.compat.fastvideo_kernel.block_sparse_attn import block_sparse_attn
from foveal.compat.fastvideo_kernel.triton_kernels.fused_compress_topk import (
    fused_block_mean,
    fused_topk_mask,
)
from foveal.compat.fastvideo_kernel.triton_kernels.index import invert_indices, map_to_index

TILES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}
OPERATOR = (
    "q k v variable_block_sizes q_variable_block_sizes topk block_size=64 compress_attn_weight=None"
)
SIGNATURES = {
    fastvideo.video_sparse_attn: OPERATOR,
    fastvideo.video_sparse_attn_bshd: OPERATOR,
    fastvideo.block_sparse_attn: "q k v block_map variable_block_sizes",
    fastvideo.block_sparse_attn_from_indices: "q k v q2k_idx q2k_num variable_block_sizes",
    fastvideo.block_sparse_attn_varlen: (
        "q k v cu_seqlens_q cu_seqlens_kv q2k_idx_list q2k_num_list variable_block_sizes_list "
        "q_variable_block_sizes_list=None block_size=64"
    ),
    fastvideo.get_tile_partition_indices: "dit_seq_shape tile_size device",
    fastvideo.get_reverse_tile_partition_indices: "dit_seq_shape tile_size device",
    fastvideo.construct_variable_block_sizes: "dit_seq_shape num_tiles device tile_size=(4,4,4)",
    fastvideo.get_non_pad_index: "variable_block_sizes max_block_size",
    fastvideo.build_vsa_metadata: "dit_seq_shape tile_size=(4,4,4) device='cuda'",
    large_blocks.block_sparse_attn_128_bshd: (
        "q k v logical_block_map_128 logical_variable_block_sizes_128"
    ),
    large_blocks.block_sparse_attn_256: (
        "q k v logical_block_map_256 logical_variable_block_sizes_256"
    ),
    map_to_index: "block_map",
    invert_indices: "q2k_idx q2k_num num_kv_blocks",
    fused_block_mean: "x variable_block_sizes block_elements",
    fused_topk_mask: "scores topk",
}


def tiled(device, block=64, batch=2):
    """q of two blocks and k and v of three, as [B, H, S, D], with the keys' and queries' sizes."""
    q, k, v = gaussians(device, *((batch, 2, count * block, 64) for count in (2, 3, 3)))
    sizes = [torch.tensor(x, device=device).int() for x in ([block, 9, block - 3], [block, 20])]
    padding = (torch.arange(block, device=device) >= sizes[0][:, None]).flatten()
    k[:, :, padding] = v[:, :, padding] = torch.nan
    return q, k, v, *sizes


def swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def assert_block_sparse(results, q, k, v, keep, sizes, block=64):
    shape = (q.shape[2], k.shape[2])
    mask = reference.mask_from_blocks(keep, shape=shape, block=block, kv_block_sizes=sizes)
    expected = reference.attention_state(*swapped(q, k, v), mask=mask)
    assert_close(results[0], expected.out.swapaxes(1, 2))
    assert_lse_close(results[1], expected.lse.swapaxes(1, 2))
    assert results[1].is_contiguous()


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_parameters_are_the_peers(function):
    assert parameters_of(function) == SIGNATURES[function]


@pytest.mark.parametrize(
    ("volume", "block_size", "gate_shape"),
    [
        (64, (4, 4, 4), (2, 2, 128, 64)),
        (64, 4, (2, 1, 1)),
        (128, 128, None),
        (256, (4, 8, 8), (512, 64)),
    ],
)
def test_the_operator_in_both_layouts(device, volume, block_size, gate_shape):
    q, k, v, kv_sizes, q_sizes = tiled(device, volume)
    gate = gate_shape and gaussians(device, gate_shape, seed=1)[0]
    out = fastvideo.video_sparse_attn(q, k, v, kv_sizes, q_sizes, 2, block_size, gate)

    full_gate = gate_shape and gate.expand(q.shape).transpose(1, 2)
    options = {"q_block_sizes": q_sizes, "kv_block_sizes": kv_sizes, "tile": TILES[volume]}
    expected = reference.video_sparse_attention(
        *swapped(q, k, v), topk=2, gate=full_gate, **options
    )
    assert_close(out, expected.swapaxes(1, 2))
    assert out.is_contiguous()
    arguments = (*swapped(q, k, v), kv_sizes.long(), q_sizes.long(), 2, block_size, full_gate)
    assert_close(fastvideo.video_sparse_attn_bshd(*arguments), expected)


def test_a_map_without_a_batch_axis_and_lists_of_the_same_blocks(device):
    q, k, v, sizes, _ = tiled(device, batch=1)
    keep = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 1]]], device=device)
    assert_block_sparse(block_sparse_attn(q, k, v, keep, sizes), q, k, v, keep[None] > 0, sizes)

    lists = torch.tensor([[[[2, 0, 2], [9, 9, 9]], [[1, 0, -1], [2, 0, 1]]]], device=device)
    counts = torch.tensor([[[3, 0], [1, 3]]], device=device)
    results = fastvideo.block_sparse_attn_from_indices(q, k, v, lists, counts, sizes)
    assert_block_sparse(results, q, k, v, keep[None] > 0, sizes)


@pytest.mark.parametrize("block", [128, 256])
def test_large_blocks_in_both_layouts(device, block):
    q, k, v, sizes, _ = tiled(device, block)
    keep = coin_flips(device, (2, 2, 2, 3), 0.6)
    results = getattr(large_blocks, f"block_sparse_attn_{block}")(q, k, v, keep, sizes)
    assert_block_sparse(results, q, k, v, keep, sizes, block)
    function = getattr(large_blocks, f"block_sparse_attn_{block}_bshd")
    out, lse = function(*swapped(q, k, v), keep, sizes)
    assert_block_sparse((out.transpose(1, 2), lse), q, k, v, keep, sizes, block)


def packed_arguments(device, q_sizes, kv_sizes):
    """The arguments of the varlen function up to the key sizes, and each sequence's map."""
    lengths = [np.cumsum([0, *map(sum, sizes)]) for sizes in (q_sizes, kv_sizes)]
    q, k, v = gaussians(device, *((lengths[side][-1], 2, 64) for side in (0, 1, 1)))
    maps = [
        coin_flips(device, (1, 2, len(rows), len(columns)), 0.7, seed)
        for seed, (rows, columns) in enumerate(zip(q_sizes, kv_sizes, strict=True))
    ]
    lists, counts = map(list, zip(*map(map_to_index, maps), strict=True))
    offsets = [torch.tensor(x, device=device).int() for x in lengths]
    sizes = [torch.tensor(x, device=device).int() for x in kv_sizes]
    return [q, k, v, *offsets, lists, counts, sizes], maps


@pytest.mark.parametrize("q_sizes_given", [False, True])
def test_packed_sequences(device, q_sizes_given):
    q_sizes = [[30, 64], [], [64, 1, 7]] if q_sizes_given else [[64, 30], [], [64, 64, 7]]
    kv_sizes = [[64, 5, 40], [12], [17, 64, 0, 64]]
    arguments, maps = packed_arguments(device, q_sizes, kv_sizes)
    q, k, v, q_offsets, kv_offsets = arguments[:5]
    k[109:121] = v[109:121] = torch.nan  # the sequence that has no queries
    given = [torch.tensor(x, device=device).int() for x in q_sizes] if q_sizes_given else None

    out = fastvideo.block_sparse_attn_varlen(*arguments, given)

    visible = np.zeros((1, 2, len(q), len(k)), bool)
    for index in (0, 2):
        rows, keys = (slice(*x[index : index + 2].tolist()) for x in (q_offsets, kv_offsets))
        keep = reference.to_numpy(maps[index])
        visible[:, :, rows, keys] = keep.repeat(q_sizes[index], 2).repeat(kv_sizes[index], 3)
    assert_close(out, reference.attention(q[None], k[None], v[None], mask=visible)[0])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (3, torch.tensor([0, 95]), "cu_seqlens_q must be from 0 to 94, got 95"),
        (3, torch.tensor([9, 0]), "the lengths in cu_seqlens_q .* got -9"),
        (7, [torch.tensor([64, 4])], "the number of tokens in cu_seqlens_kv that no block .* 1"),
        (7, [torch.tensor([65, 4])], "the block sizes for cu_seqlens_kv must be from 0 to 64"),
    ],
)
def test_blocks_must_cover_their_packed_sequence(place, value, message):
    arguments, _ = packed_arguments("cpu", [[64, 30]], [[64, 5]])
    arguments[place] = value
    with pytest.raises(ValueError, match=f"^{message}"):
        fastvideo.block_sparse_attn_varlen(*arguments)


def test_packed_queries_without_keys_have_a_gradient():
    (q, *others), _ = packed_arguments("cpu", [[30]], [[0]])
    out = fastvideo.block_sparse_attn_varlen(q.requires_grad_(), *others)
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), q)[0].any()


def test_an_index_past_its_sequence_does_not_reach_the_next():
    arguments, _ = packed_arguments("cpu", [[64], [64]], [[64], [64]])
    arguments[5][0][...] = arguments[6][0][...] = 1
    with pytest.raises(ValueError, match="indices"):
        fastvideo.block_sparse_attn_varlen(*arguments)


@pytest.mark.gpu
def test_calls_do_not_synchronise(gpu):
    q, k, v, kv_sizes, q_sizes = tiled("cuda")
    keep = coin_flips("cuda", (2, 2, 2, 3), 0.6)
    packed, _ = packed_arguments("cuda", [[64, 30], [7]], [[64, 5], [17, 64]])

    def work():
        fastvideo.video_sparse_attn(q, k, v, kv_sizes, q_sizes, 2, compress_attn_weight=q)
        fastvideo.block_sparse_attn(q, k, v, keep, kv_sizes)
        fastvideo.block_sparse_attn_from_indices(q, k, v, *map_to_index(keep), kv_sizes)
        fastvideo.block_sparse_attn_varlen(*packed)

    assert_does_not_synchronise(work)


@pytest.mark.parametrize("tile", TILES.values())
def test_tiling(device, tile):
    tiling = fastvideo.build_vsa_metadata((5, 9, 11), tile, device)
    tiles = Tiles.of_grid((5, 9, 11), tile)
    assert_same(tiling["tile_partition_indices"], tiles.slots[tiles.real])
    assert_same(tiling["reverse_tile_partition_indices"], tiles.slots[tiles.real].argsort())
    assert_same(tiling["variable_block_sizes"], tiles.sizes)
    assert_same(tiling["non_pad_index"], np.flatnonzero(tiles.real))
    assert (np.prod(tiling["num_tiles"]), tiling["max_block_size"]) == tiles.slots.shape
    sizes = tiling["variable_block_sizes"]
    assert_same(fastvideo.get_non_pad_index(sizes, np.prod(tile).item()), tiling["non_pad_index"])
    assert (sizes.dtype, tiling["non_pad_index"].dtype) == (torch.int32, torch.int64)


def test_the_peers_submodules_can_be_imported():
    from foveal.compat.fastvideo_kernel.block_sparse_attn_varlen import (
        BLOCK_SIZE,
        block_sparse_attn_varlen,
    )
    from foveal.compat.fastvideo_kernel.ops import video_sparse_attn
    from foveal.compat.fastvideo_kernel.vsa_utils import build_vsa_metadata

    assert (block_sparse_attn_varlen, BLOCK_SIZE) == (fastvideo.block_sparse_attn_varlen, 64)
    assert video_sparse_attn is fastvideo.video_sparse_attn
    assert build_vsa_metadata is fastvideo.build_vsa_metadata


def test_tilings_are_remembered_for_each_current_gpu(monkeypatch):
    def on_gpu(index):
        monkeypatch.setattr(torch.cuda, "current_device", lambda: index)
        return fastvideo.get_tile_partition_indices((4, 4, 4), (4, 4, 4), "cpu")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert on_gpu(0) is on_gpu(0) is not on_gpu(1)


def test_maps_and_lists():
    lists, counts = map_to_index(torch.tensor([[[0, 1, 1], [0, 0, 0], [1, 0, 1]]]))
    assert lists.tolist() == [[[[1, 2, -1], [-1, -1, -1], [0, 2, -1]]]]
    assert (counts.tolist(), counts.dtype, lists.dtype) == ([[[2, 0, 2]]], *[torch.int32] * 2)
    lists[0, 0, 1] = 0  # past the count
    rows, counts = invert_indices(lists, counts, 4)
    assert rows.tolist() == [[[[2, -1, -1], [0, -1, -1], [0, 2, -1], [-1, -1, -1]]]]
    assert counts.tolist() == [[[1, 1, 2, 0]]]


def test_pooling_and_selection_alone():
    _, k, _, sizes, _ = tiled("cpu")
    means = Tiles.padded(sizes, TILES[64]).means(reference.to_numpy(k.transpose(1, 2)), 2)
    assert_close(fused_block_mean(k, sizes, 64), means)
    scores = torch.tensor([[[[1, -0.0, 0, 0, -1.5]]]], dtype=torch.bfloat16)
    assert fused_topk_mask(scores, 2).flatten().tolist() == [True, True, False, False, False]
    assert fused_topk_mask(scores, 9).all()


BAD_INPUT = {
    "fewer heads": (lambda a: {"k": a["k"][:, :1], "v": a["v"][:, :1]}, "^k must have q's 2 heads"),
    "another batch": (lambda a: {"k": a["k"][:1], "v": a["v"][:1]}, "^k "),
    "a short v": (lambda a: {"v": a["v"][:, :, :128]}, "^v "),
    "a partial block": (lambda a: {"q": a["q"][:, :, :100]}, "100"),
    "too few sizes": (lambda a: {"variable_block_sizes": a["variable_block_sizes"][:2]}, "sizes"),
    "another volume": (lambda a: {"block_size": 8}, r"^block_size .*\(8, 8, 8\)"),
    "three axes": (lambda a: {"q": a["q"][0]}, r"^q must be \[B, H, S, D\]"),
}


@pytest.mark.parametrize("fault", BAD_INPUT)
def test_bad_input(fault):
    arguments = dict(zip(OPERATOR.split(), (*tiled("cpu"), 2), strict=False))
    change, message = BAD_INPUT[fault]
    with pytest.raises(ValueError, match=message):
        fastvideo.video_sparse_attn(**(arguments | change(arguments)))
