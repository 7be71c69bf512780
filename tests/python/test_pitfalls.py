"""Faults that users of other attention libraries have reported."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from foveal import State, reference
from support import assert_close, assert_lse_close, assert_same, qkv


def test_rows_that_see_no_key_give_zero_and_minus_infinity(back_end):
    _, k, _ = back_end.qkv((1, 34), (1, 1), heads=32, kv_heads=32)
    q = back_end.put(np.zeros((1, 34, 32, 64)), bfloat16)
    v = back_end.put(np.ones((1, 1, 32, 64)), bfloat16)
    out, lse = map(reference.to_numpy, foveal.attention(q, k, v, causal=True, return_lse=True))
    assert (out[0, :33] == 0).all()
    assert (lse[0, :33] == -np.inf).all()
    assert (out[0, 33] == 1).all()
    assert (lse[0, 33] == 0).all()


@pytest.mark.parametrize("parts", [2, 11])
def test_merging_empty_results_is_empty_and_changes_no_other(back_end, parts):
    nothing = back_end.put(np.zeros((1, 1, 64)), np.float16), back_end.put([[-np.inf]], np.float32)
    empty = foveal.merge([State.from_output(*nothing)] * parts)
    assert_same(empty.out, nothing[0])
    assert_same(empty.lse, nothing[1])

    out, _, _ = back_end.qkv((1,), heads=1, dtype="float16")
    lse = back_end.put([[1.25]], np.float32)
    merged = foveal.merge([empty, State.from_output(out, lse)])
    assert_same(merged.out, out)
    assert_lse_close(merged.lse, lse)


@pytest.mark.parametrize("block", [1, 4, 16, 64])
@pytest.mark.parametrize("dtype", ["bfloat16", "e4m3"])
def test_nan_in_absent_blocks_does_not_reach_the_output(back_end, block, dtype):
    """Every tile of keys has both present and absent blocks."""
    q, k, v = qkv((1, 64), (1, 384), dtype=dtype)
    present = np.arange(384) // block % 3 != 1
    expected = reference.attention(q, k[:, present], v[:, present])
    k[:, ~present] = v[:, ~present] = np.nan
    keep = back_end.put(np.tile(present[::block], (1, 1, 64 // block, 1)))
    mask = foveal.BlockMask.from_blocks(keep, block=block)
    assert_close(foveal.attention(*map(back_end.put, (q, k, v)), mask=mask), expected, dtype)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_packed_neighbours_nan_stays_its_own(back_end, poison):
    q, k, v = qkv((150,), (150,))
    offsets = [0, 50, 70, 150]
    expected = reference.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    q[50:70] = k[50:70] = v[50:70] = poison
    offsets = back_end.put(offsets, np.int32)
    out = foveal.attention(
        *map(back_end.put, (q, k, v)), cu_seqlens_q=offsets, cu_seqlens_k=offsets
    )
    healthy = np.r_[:50, 70:150]
    assert_close(reference.to_numpy(out)[healthy], expected[healthy])


@pytest.mark.parametrize("head_dim", [72, 80, 96, 136])
def test_unusual_fp8_head_sizes_are_right(back_end, head_dim):
    q, k, v = back_end.qkv(head_dim=head_dim, dtype="e4m3")
    assert_close(foveal.attention(q, k, v), reference.attention(q, k, v), "e4m3")


def test_error_does_not_grow_with_the_number_of_keys(back_end):
    keys = 2**17
    q = back_end.put(np.zeros((1, 2, 1, 8)), np.float16)
    ones = back_end.put(np.ones((1, keys, 1, 8)), np.float16)
    out, lse = foveal.attention(q, ones, ones, return_lse=True)
    assert_same(out, np.ones(q.shape))
    assert_lse_close(lse, np.full(q.shape[:-1], np.log(keys)))


def test_dsv4(back_end):
    """Its arrays are [L, D, 1], and it wants the un-normalised output in a bf16 buffer."""
    arrays = qkv((128,), (128,), heads=1, kv_heads=1)
    q, k, v = (back_end.put(x.reshape(128, 64, 1)) for x in arrays)
    o = back_end.put(np.full((128, 64, 1), np.nan), bfloat16)
    q, k, v, acc = (x.swapaxes(1, 2)[None] for x in (q, k, v, o))

    state = foveal.attention_state(q, k, v, out=acc)

    expected = reference.attention_state(q, k, v)
    assert state.acc is acc
    assert_close(o[:, :, 0], expected.acc[0, :, 0])
    assert_lse_close(state.row_max, expected.row_max)
    assert_lse_close(state.lse, expected.lse)
    normalised = reference.to_numpy(acc) / reference.to_numpy(state.row_sum)[..., None]
    assert_close(normalised, expected.out)


def test_a_nan_query_is_not_merged_into_an_empty_row(back_end):
    q, k, v = qkv((1, 2), (1, 3000), heads=1, kv_heads=1)
    q[0, 1] = np.nan
    q, k, v = map(back_end.put, (q, k, v))
    for out in (foveal.attention(q, k, v), foveal.merge([foveal.attention_state(q, k, v)]).out):
        values = reference.to_numpy(out)
        assert np.isfinite(values[0, 0]).all()
        assert np.isnan(values[0, 1]).all()


@pytest.mark.parametrize("size", [100, 700, 2000])
def test_huge_equal_logits_weigh_alike_in_every_tile(back_end, size):
    q, k, v = qkv((1, 640), (1, 640), heads=4, kv_heads=4)
    q[...] = k[...] = size
    mean = np.broadcast_to(v.astype(np.float64).mean(1, keepdims=True), v.shape)
    assert_close(foveal.attention(*map(back_end.put, (q, k, v))), mean)
