"""Keys and values that no query of their sequence sees, in any head of their group, hold NaN."""

import numpy as np
import pytest

import foveal
from foveal import BlockMask, reference
from foveal.check.compare import BOUNDS, GRADIENT_BOUNDS
from foveal.check.patterns import Pattern, uneven
from foveal.reference.visibility import sequences
from support import qkv


def assert_unseen_keys_do_not_count(back_end, inputs, mask, elements, state=False, **options):
    """`elements` is the array that `mask` stands for. Returns the number of keys with NaN."""
    q, k, v = inputs
    dtype = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}.get(q.dtype.name, q.dtype.name)
    expected = reference.attention(q, k, v, mask=elements, return_lse=True, **options)
    seen = np.zeros(k.shape[:-1], bool)
    for sequence in sequences(q.shape, k.shape, mask=elements, **options):
        by_head = np.broadcast_to(sequence.visible, (q.shape[2], *sequence.visible.shape[1:])).any(
            1
        )
        seen[sequence.keys] = by_head.reshape(k.shape[2], q.shape[2] // k.shape[2], -1).any(1).T
    spoiled = [np.where(seen[..., None], x, np.array(np.nan).astype(x.dtype)) for x in (k, v)]

    placed = [back_end.put(x) for x in (q, *spoiled)]
    given = {n: back_end.put(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    given["mask"] = mask
    if state:
        result = foveal.attention_state(*placed, **given)
        out, lse = result.out, result.lse
    else:
        out, lse = foveal.attention(*placed, return_lse=True, **given)
    assert reference.relative_error(out, expected[0]) <= 1.5 * BOUNDS[dtype]
    np.testing.assert_allclose(reference.to_numpy(lse), expected[1], rtol=0, atol=0.05)

    if dtype in GRADIENT_BOUNDS and not state:
        d_out = q[:, ::-1].copy()
        actual = foveal.attention_backward(back_end.put(d_out), *placed, out, lse, **given)
        wanted = reference.attention_backward(d_out, q, k, v, out, lse, mask=elements, **options)
        for name in ("q", "k", "v"):
            a, b = reference.to_numpy(getattr(actual, name)), getattr(wanted, name)
            # Gradients that cancel have no relative error to speak of.
            assert np.linalg.norm(a - b) <= GRADIENT_BOUNDS[dtype] * np.linalg.norm(b) + 1e-3
    return int((~seen).sum())


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def block_mask(rng, back_end, shape, pattern):
    arrays = pattern.arrays(rng, shape, "int32")
    if pattern.inner:  # few enough to leave whole keys unseen
        arrays["inner"] &= rng.random(arrays["inner"].shape) < pick(rng, 1, 2 / pattern.block[0])
    placed = {name: back_end.put(array) for name, array in arrays.items()}
    return pattern.block_mask(placed, shape[2:]), pattern.element_mask(arrays, shape[2:])


def random_mask(rng, back_end, shape, kind):
    if kind in ("boolean", "additive"):
        shape = [pick(rng, 1, side, side) for side in shape[:3]] + [shape[3]]
        elements = rng.random(shape) < pick(rng, 0.5, 1 / shape[2] / 2, 0.02)
        if kind == "additive":
            elements = np.where(elements, rng.standard_normal(shape), -np.inf).astype(np.float32)
        return back_end.put(elements), elements
    block = pick(rng, 1, 5, 16, 16, 64, 64, 128), pick(rng, 3, 16, 16, 48, 64, 64, 128)
    keep = uneven(pick(rng, 0.1, 0.3, 0.6), pick(rng, "", "b", "bh"))
    if kind == "inner":
        return block_mask(rng, back_end, shape, Pattern(block, "bsr", keep, inner=True))
    form = pick(rng, "map", "lists", "counted", "bsr")
    padded = form != "bsr" and rng.random() < 0.3
    return block_mask(rng, back_end, shape, Pattern(block, form, keep, padded=padded))


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("kind", ["blocks", "inner", "boolean", "additive"])
def test_any_mask(back_end, kind):
    spoiled = 0
    for seed in range((3 if kind == "blocks" else 1) * (40 if back_end.name == "gpu" else 12)):
        rng = np.random.default_rng([seed, len(kind)])
        queries, keys = int(rng.integers(20, 260)), int(rng.integers(60, 400))
        kv_heads = pick(rng, 1, 2)
        heads = kv_heads * pick(rng, 1, 1, 2, 3)
        dtype = pick(rng, "bfloat16", "float16", "e4m3", "bfloat16", "e5m2")
        inputs = qkv(
            (2, queries), (2, keys), heads, kv_heads, pick(rng, 32, 80, 144, 64), dtype, seed
        )
        options = {
            "causal": rng.random() < 0.4,
            "window": pick(rng, None, (3, 0), (20, 9), (70, -1), (170, 30)),
            "q_offset": pick(rng, None, None, 0, 37),
            "q_lens": pick(rng, None, rng.integers(queries // 2, queries, 2)),
            "kv_lens": pick(rng, None, None, rng.integers(keys // 2, keys, 2)),
        }
        masks = random_mask(rng, back_end, (2, heads, queries, keys), kind)
        state = rng.random() < 0.3
        try:
            spoiled += assert_unseen_keys_do_not_count(back_end, inputs, *masks, state, **options)
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error
    assert spoiled > 1000


@pytest.mark.parametrize("dtype", ["bfloat16", "e4m3"])
@pytest.mark.parametrize("block", [16, 64])
@pytest.mark.parametrize("window", [(-1, 0), (200, 0), (7, 3)], ids=str)
def test_selected_blocks_that_a_window_cuts(back_end, dtype, block, window):
    """Every other row of blocks has one block, on its diagonal: few enough to be gathered."""
    rows = 256 // block
    columns = (np.arange(rows) * block + 232) // 256
    lists = np.where(np.arange(rows) % 2 == 0, columns, -1).reshape(1, 1, rows, 1)
    geometry = {"kv_blocks": 8, "block": (block, 256)}
    mask = BlockMask.from_indices(back_end.put(lists, np.int32), **geometry)
    elements = reference.mask_from_indices(lists, shape=(256, 2048), **geometry)
    inputs = qkv((1, 256), (1, 2048), 1, 1, dtype=dtype)
    assert_unseen_keys_do_not_count(back_end, inputs, mask, elements, window=window, q_offset=232)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("heads", [2, 32])
def test_keys_that_only_inner_masks_hide(back_end, heads):
    shape = (9, 1906)
    rng = np.random.default_rng(0)
    pattern = Pattern((1, 16), "bsr", lambda rng, shape: rng.random(shape) < 0.03, inner=True)
    masks = block_mask(rng, back_end, (1, heads, *shape), pattern)
    inputs = qkv((1, shape[0]), (1, shape[1]), heads, 1, head_dim=128)
    assert_unseen_keys_do_not_count(back_end, inputs, *masks)
