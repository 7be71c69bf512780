"""Video attention on numbers that strain 16 bits: large scores, loss scaling and large gates."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.reference.video import tilings, top_blocks
from support import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("kernel_set")

RASTER = {"grid": (4, 5, 8)}
PADDED = {"q_block_sizes": np.array([64, 20, 0]), "kv_block_sizes": np.array([64, 33, 64])}
in_both_layouts = pytest.mark.parametrize("tiling", [RASTER, PADDED], ids=["raster", "padded"])


def normals(count, tiling, heads=1, head_dim=128):
    tokens = np.prod(tiling["grid"]) if "grid" in tiling else 64 * len(tiling["q_block_sizes"])
    return np.random.default_rng(0).standard_normal((count, 1, tokens, heads, head_dim))


def typed(dtype, *arrays):
    return [x.astype(FLOAT_TYPES[dtype]) for x in arrays]


def put_all(back_end, options):
    return {n: back_end.put(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}


def gradients_of(back_end, d_out, q, k, v, topk=2, **options):
    """The back end's, from its own forward call, and the reference's."""
    inputs, placed = [back_end.put(x) for x in (q, k, v)], put_all(back_end, options)
    out, lse, blocks = foveal.video_sparse_attention(
        *inputs, topk=topk, return_lse=True, return_blocks=True, **placed
    )
    actual = foveal.video_sparse_attention_backward(
        back_end.put(d_out), *inputs, out, lse, blocks=blocks, **placed
    )
    expected = reference.video_sparse_attention_backward(d_out, q, k, v, blocks=blocks, **options)
    return actual, expected


def errors_of(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return np.array([reference.relative_error(*pair) for pair in pairs if pair[1] is not None])


@pytest.mark.parametrize(("k", "v"), [(23, 23), (-23, 1), (3000, 1), (-3000, 1)])
def test_fp16_scores_have_range(back_end, k, v):
    inputs = [back_end.put(np.full((1, 64, 1, 128), x, np.float16)) for x in (abs(k), k, v)]
    out = foveal.video_sparse_attention(*inputs, grid=(4, 4, 4), topk=1)
    assert_same(out, np.full(out.shape, 2 * v))


def tiles_of_whole_numbers(sizes, tiles, head_dim):
    """Each tile is one token, so the means are exact. So are the sums, in any order."""
    rng = np.random.default_rng(1)
    return rng.integers(-8, 9, (1, tiles, 1, head_dim)) * rng.choice(sizes, (1, tiles, 1, 1))


@pytest.mark.parametrize("head_dim", [40, 128])
def test_fp16_scores_out_of_range_select_and_weigh(back_end, head_dim):
    """Rows of every size share a block of the kernel, and scores of every size share a row."""
    q, k = typed(
        "float16",
        tiles_of_whole_numbers([2**-12, 2**-3, 16, 4096], 12, head_dim).repeat(64, axis=1),
        tiles_of_whole_numbers([2**-3, 16, 512], 21, head_dim).repeat(64, axis=1),
    )
    v = np.random.default_rng(2).standard_normal(k.shape).astype(np.float16)
    options = {"q_block_sizes": np.full(12, 1), "kv_block_sizes": np.full(21, 1)}
    inputs, placed = [back_end.put(x) for x in (q, k, v)], put_all(back_end, options)
    scores = reference.coarse_scores(q, k, *tilings(None, (4, 4, 4), **options))
    assert 65504 < np.abs(scores).max() < np.inf

    for topk in (3, 11, 19):
        _, blocks = foveal.video_sparse_attention(*inputs, topk=topk, return_blocks=True, **placed)
        assert_same(blocks, top_blocks(scores, topk))
    coarse = foveal.video_sparse_attention(*inputs, topk=0, **placed)
    assert_close(coarse, reference.video_sparse_attention(q, k, v, topk=0, **options), "float16")


def test_the_reference_has_fastvideos_scores_where_those_are_finite():
    dots = np.random.default_rng(0).standard_normal(10**4) * np.logspace(-9, 5, 10**4)
    with np.errstate(over="ignore"):
        peer = (dots.astype(np.float16).astype(np.float64) / np.sqrt(128)).astype(np.float16)
    scores, finite = reference.video.scores_of(dots, 128, np.float16), np.isfinite(peer)
    assert_same(scores[finite], peer[finite])
    assert not finite.all()
    np.testing.assert_allclose(scores[~finite], dots[~finite] / np.sqrt(128), rtol=2**-10)


@in_both_layouts
@pytest.mark.parametrize("mean", [2048, 0])
def test_fp16_gradients_under_loss_scaling(back_end, tiling, mean):
    d_out, q, k, v = normals(4, tiling, heads=2)
    d_out = mean + d_out * (64 if mean else 8192)
    d_out[:, :, 1] /= 1024  # each head has a range of its own
    actual, expected = gradients_of(back_end, *typed("float16", d_out, q, k, v), **tiling)
    for head in range(2):
        errors = errors_of(*([x[:, :, head] for x in each[:3]] for each in (actual, expected)))
        assert (errors < 1e-3).all(), errors


def test_an_overflow_in_d_out_still_reaches_the_loss_scaler(back_end):
    d_out, q, k, v = typed("float16", *normals(4, RASTER, head_dim=64))
    d_out[0, 7, 0, 3] = np.inf
    with np.errstate(invalid="ignore"):
        actual, _ = gradients_of(back_end, d_out, q, k, v, **RASTER)
    assert not any(np.isfinite(reference.to_numpy(x)).all() for x in actual[:3])


@in_both_layouts
@pytest.mark.parametrize(
    ("dtype", "size", "bound"),
    [
        ("bfloat16", 1, 2.5e-2),
        ("bfloat16", 8, 2.5e-2),
        ("bfloat16", 30, 2.5e-2),
        ("float16", 30, 3e-3),
    ],
)
def test_a_large_coarse_term_does_not_spoil_d_q(back_end, tiling, dtype, size, bound):
    d_out, q, k, v, gate = normals(5, tiling)
    *arrays, gate = typed(dtype, d_out, q, k + 1, v + 1, size * gate)
    errors = errors_of(*gradients_of(back_end, *arrays, gate=gate, **tiling))
    assert errors[0] < bound
    assert (errors[1:] < bound / 4).all(), errors


def test_only_some_tiles_have_a_large_coarse_term(back_end):
    d_out, q, k, v, gate = (x.reshape(2, -1, 2, 32) for x in normals(5, {"grid": (8, 5, 8)}, 2, 32))
    gate[0, :, 0] /= 100
    gate[1, np.arange(160) % 8 < 4, 1] /= 100
    *arrays, gate = typed("bfloat16", d_out, q, k[:, :, :1] + 1, v[:, :, :1] + 1, 30 * gate)
    blocks = np.array([[[[0, 3], [1, -1], [2, 2], [3, 1]]]])
    inputs, options = [back_end.put(x) for x in arrays], {"gate": gate, "blocks": blocks, **RASTER}
    placed = put_all(back_end, options)
    results = foveal.video_sparse_attention(*inputs[1:], return_lse=True, **placed)
    actual = foveal.video_sparse_attention_backward(*inputs, *results, **placed)
    assert (
        errors_of(actual, reference.video_sparse_attention_backward(*arrays, **options))[0] < 2e-2
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_nan_in_padded_queries_that_have_no_d_out(back_end, dtype):
    """Even between padded queries that have one. Padded keys hold the largest finite number."""
    d_out, q, k, v, gate = typed(dtype, *normals(5, PADDED, head_dim=64))
    idle = np.r_[84:128:2, 128:192:3]
    d_out[:, idle] = 0
    q[:, idle] = gate[:, idle] = np.nan
    k[:, 97:128] = v[:, 97:128] = 65280
    actual, _ = gradients_of(back_end, d_out, q, k, v, gate=gate, **PADDED)
    q[:, idle] = gate[:, idle] = k[:, 97:128] = v[:, 97:128] = 0
    _, expected = gradients_of(back_end, d_out, q, k, v, gate=gate, **PADDED)
    assert (errors_of(actual, expected) < (6e-3 if dtype == "bfloat16" else 1e-3)).all()


@in_both_layouts
def test_fp16_gradients_that_fit_although_those_of_the_scores_do_not(back_end, tiling):
    d_out, q, k, v = normals(4, tiling, heads=2, head_dim=64)
    arrays = typed("float16", 2048 * d_out, q / 64, k[:, :, :1] / 64, 512 * v[:, :, :1])
    actual, expected = gradients_of(back_end, *arrays, topk=1, **tiling)
    assert 10**4 < max(np.abs(x).max() for x in expected[:3]) < 65504
    assert (errors_of(actual, expected) < 1e-3).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("size", [8, 23, 3000])
def test_gradients_through_large_coarse_scores(back_end, dtype, size):
    """With no tile selected they are the coarse branch's alone. Rounding leaves many ties."""
    tiling = {"q_block_sizes": np.full(6, 1), "kv_block_sizes": np.full(6, 1)}
    d_out, q, k, v = normals(4, tiling)
    arrays = typed(dtype, d_out / 64, size * (1 + q / 8), size * (1 + k / 256), v)
    actual, expected = gradients_of(back_end, *arrays, topk=0, **tiling)
    assert np.isfinite(reference.to_numpy(actual.q)).all()
    assert (errors_of(actual[1:], expected[1:]) < (6e-3 if dtype == "bfloat16" else 1e-3)).all()


@pytest.mark.parametrize(("k", "v"), [(23, 23), (-23, 1), (3000, 1)])
def test_gradients_of_equal_fp16_tokens(back_end, k, v):
    """Both branches weigh all keys alike, so each gives a value the mean of d_out."""
    d_out = normals(1, {"grid": (4, 4, 8)})[0]
    arrays = typed("float16", d_out, *(np.full(d_out.shape, x) for x in (abs(k), k, v)))
    actual, _ = gradients_of(back_end, *arrays, grid=(4, 4, 8))
    assert all(np.isfinite(reference.to_numpy(x)).all() for x in actual[:2])
    means = reference.to_numpy(arrays[0]).mean(axis=1, keepdims=True)
    assert reference.relative_error(actual.v, np.broadcast_to(2 * means, d_out.shape)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "mean", "size", "bound"), [("float16", 2048, 1, 4e-3), ("bfloat16", 0, 30, 3e-2)]
)
def test_more_tiles_than_multiprocessors(gpu, dtype, mean, size, bound):
    """Loss scaling, and gates that are large in every other tile of a head."""
    tiling = {"grid": (9, 18, 22)}
    d_out, q, k, v, gate = normals(5, tiling, heads=4)
    gate[:, np.arange(9 * 18 * 22) % 22 // 4 % 2 == 0] *= size
    shared = 0 if mean else 1
    *arrays, gate = typed(dtype, mean + d_out, q, k + shared, v + shared, gate)
    errors = errors_of(*gradients_of(gpu, *arrays, topk=7, gate=gate, **tiling))
    assert (errors < bound).all(), errors
