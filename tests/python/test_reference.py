"""The reference, against results worked by hand and against PyTorch's fp64 attention."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from foveal import Quantized, reference
from support import qkv


def seen_keys(queries, keys, **options):
    """With equal scores and one-hot values, a row's output shows which keys it sees."""
    v = np.eye(keys).reshape(1, keys, 1, keys)
    out = reference.attention(np.zeros((1, queries, 1, keys)), v, v, **options)
    return [np.flatnonzero(row).tolist() for row in out[0, :, 0]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"causal": True}, [[0, 1, 2], [0, 1, 2, 3]]),
        ({"causal": True, "q_offset": 0}, [[0], [0, 1]]),
        ({"causal": True, "q_offset": -1}, [[], [0]]),
        ({"window": (1, 0)}, [[1, 2], [2, 3]]),
        ({"window": (0, -1)}, [[2, 3], [3]]),
        ({"window": (0, 5), "causal": True}, [[2], [3]]),
        ({"causal": True, "kv_lens": [2]}, [[0], [0, 1]]),
        ({"causal": True, "q_lens": [1]}, [[0, 1, 2, 3], []]),
        ({"mask": np.array([[[[True, False, False, True]]]])}, [[0, 3], [0, 3]]),
    ],
)
def test_visibility(options, expected):
    assert seen_keys(2, 4, **options) == expected


def test_softcap_sink_and_state_by_hand():
    q, k, v = (np.reshape(x, (1, -1, 1, 1)) for x in ([2.0], [1.0, 3.0], [10.0, 20.0]))
    x = 4 * np.tanh(np.array([1, 3]) / 4)
    state = reference.attention_state(q, k, v, scale=0.5, softcap=4)
    first = np.exp(x[0] - x[1])
    assert [state.acc.item(), state.row_max.item(), state.row_sum.item()] == pytest.approx(
        [10 * first + 20, x[1], first + 1]
    )
    out, lse = reference.attention(q, k, v, scale=0.5, softcap=4, sinks=[1.5], return_lse=True)
    total = np.exp([*x, 1.5]).sum()
    assert [out.item(), lse.item()] == pytest.approx([np.exp(x) @ [10, 20] / total, np.log(total)])


def test_against_pytorch():
    torch = pytest.importorskip("torch")
    q, k, v = (torch.from_numpy(x).double() for x in qkv(dtype="float32"))
    bias = torch.from_numpy(np.random.default_rng(1).standard_normal((2, 1, 40, 70)))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), attn_mask=bias, enable_gqa=True
    )
    actual = reference.attention(q, k, v, mask=bias)
    assert reference.relative_error(actual, expected.transpose(1, 2)) < 1e-14


def test_packed_sequences_are_separate_calls():
    q, k, v = qkv((9,), (20,))
    out = reference.attention(q, k, v, causal=True, cu_seqlens_q=[1, 4, 8], cu_seqlens_k=[0, 5, 20])
    second = reference.attention(q[None, 4:8], k[None, 5:], v[None, 5:], causal=True)
    assert reference.relative_error(out[4:8], second[0]) < 1e-14
    assert not out[[0, 8]].any()


def test_merged_parts_are_the_whole():
    q, k, v = qkv()
    parts = [reference.attention_state(q, k[:, s], v[:, s]) for s in np.s_[:9, 9:9, 9:]]
    merged, whole = reference.merge(parts), reference.attention_state(q, k, v)
    for field in ("acc", "row_max", "row_sum"):
        assert reference.relative_error(getattr(merged, field), getattr(whole, field)) < 1e-14


def test_block_masks_by_hand():
    lists = np.array([[[[2, -1, 0, 2], [1, 0, 0, 0]]]])
    sized = {"shape": (3, 5), "block": 2, "kv_block_sizes": [1, 2, 2]}
    mask = reference.mask_from_indices(lists, [[[4, 1]]], kv_blocks=3, **sized)
    assert seen_keys(3, 5, mask=mask) == [[0, 4], [0, 4], [2, 3]]

    inner = np.array([[[1, 0], [0, 0]], [[1, 1], [1, 1]], [[0, 1], [1, 0]], [[1, 1], [0, 0]]], bool)
    mask = reference.mask_from_bsr([0, 3, 4], [1, -1, 1, 2], shape=(3, 5), block=2, inner=inner)
    assert seen_keys(3, 5, mask=mask) == [[2, 3], [2], [4]]


def test_quantize_by_hand():
    x = np.array([[[896, 34, 38, np.inf]], [[-0.001, np.nan, 1, -np.inf]]], np.float32)
    data, scale = reference.quantize(x)
    assert scale.tolist() == [[[2]]]
    np.testing.assert_array_equal(data[:, 0], [[448, 16, 20, np.nan], [0, np.nan, 0.5, np.nan]])


def test_video_attention_against_pytorch():
    """FastVideo's steps on zero-padded tiles, in bf16 wherever they decide the selection."""
    torch = pytest.importorskip("torch")
    from foveal.compat.fastvideo_kernel import build_vsa_metadata

    tiling = build_vsa_metadata((5, 6, 7), device="cpu")
    slots = tiling["non_pad_index"][tiling["reverse_tile_partition_indices"]]
    sizes = tiling["variable_block_sizes"][:, None]
    raster = torch.randn(4, 1, 210, 1, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
    q, k, v, gate = tiled = raster.new_zeros(4, 512, 40).index_copy(1, slots, raster[:, 0, :, 0])
    q_means, k_means, v_means = (tiled[:3].float().view(3, 8, 64, 40).sum(2) / sizes).bfloat16()
    scores = q_means @ k_means.T / 40**0.5
    chosen = scores.argsort(descending=True, stable=True)[:, :3]
    keep = torch.zeros(8, 8, dtype=torch.bool).scatter(1, chosen, True)
    visible = (keep[..., None] & (torch.arange(64) < sizes)).flatten(1).repeat_interleave(64, 0)
    fine = torch.nn.functional.scaled_dot_product_attention(
        *(x.double() for x in (q, k, v)), visible
    )
    coarse = (scores.double().softmax(1) @ v_means.double()).repeat_interleave(64, 0)

    actual = reference.video_sparse_attention(*raster[:3], grid=(5, 6, 7), topk=3, gate=raster[3])
    assert reference.relative_error(actual[0, :, 0], (gate * coarse + fine)[slots]) < 1e-14


def test_paged_attention_is_causal_attention_on_the_gathered_keys():
    q, k, v = qkv((7,), (6, 4))
    options = {"window": (5, 0), "softcap": 3.0, "sinks": np.arange(4.0)}
    table = np.array([[9, 9, 9], [4, 0, 2]])
    out = reference.paged_attention(q, k, v, table, [0, 10], cu_seqlens_q=[0, 1, 6], **options)
    gathered = (x[[4, 0, 2]].reshape(1, 12, 2, 64)[:, :10] for x in (k, v))
    expected = reference.attention(q[None, 1:6], *gathered, causal=True, **options)
    assert reference.relative_error(out[1:6], expected[0]) < 1e-14
    assert not out[[0, 6]].any()


def test_block_lists_by_hand():
    """Equal scores, and values that name their page: a row shows how many keys it saw of each."""
    v = np.broadcast_to(np.eye(3)[:, None, None], (3, 128, 1, 3))
    lists = np.array([[[2, 0, 0]], [[2, -1, 1]], [[-1, -1, -1]]])
    out, lse = reference.paged_attention(
        np.zeros((3, 1, 3)),
        v,
        v,
        [[1, 2, 0]],
        [258],
        request_tokens=3,
        blocks=lists,
        return_lse=True,
    )
    assert (out * np.exp(lse)[..., None]).round()[:, 0].tolist() == [
        [0, 128, 0],
        [1, 0, 128],
        [0, 0, 0],
    ]


def test_select_blocks_by_hand():
    cache = np.zeros((5, 128, 1))
    cache[:, 0, 0], cache[4, 1] = [1, 3, 3, np.nan, 2], 9
    batch = (np.ones((2, 1, 1)), cache, np.array([[0, 1, 2, 3, 4]]), [514])

    def lists(**options):
        return reference.select_blocks(*batch, request_tokens=2, **options)[:, 0].tolist()

    assert lists(topk=6, local_blocks=0) == [[1, 2, 4, 0, 3, -1], [4, 1, 2, 0, 3, -1]]
    assert lists(topk=4, init_blocks=1, local_blocks=2) == [[0, 3, 4, 1]] * 2


def test_appended_by_hand():
    x, data = np.array([[[896.0, 34]], [[5, 5]]]), np.ones((2, 2, 1, 2), float8_e4m3fn)
    stored, scale = reference.appended(x, Quantized(data, np.ones((2, 2, 1, 1))), [2, -1])
    assert stored.ravel().tolist() == [1, 1, 1, 1, 448, 16, 1, 1]
    assert scale.ravel().tolist() == [1, 1, 2, 1]
    stored, _ = reference.appended(x, Quantized(data, 0.5), [3, 0])
    assert stored.ravel().tolist() == [10, 10, 1, 1, 1, 1, 448, 64]
