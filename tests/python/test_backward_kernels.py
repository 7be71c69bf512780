"""The GPU's backward kernels on unchecked indices, and at the ends of the number range."""

import numpy as np
import pytest

import foveal
from foveal import BlockMask, reference
from foveal.check.attention_case import AttentionCase
from foveal.check.case import arrays_of, read_results
from foveal.check.compare import GRADIENT_BOUNDS
from foveal.check.memory import ROW_MAJOR, Placed
from support import reports


@pytest.fixture(params=["best", "portable"])
def either_path(request, kernels, monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    monkeypatch.setenv("FOVEAL_KERNELS", request.param)
    return kernels


@pytest.mark.parametrize("block", [5, 64])
@pytest.mark.parametrize(("dtype", "huge"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 1)])
def test_bad_columns_are_skipped_and_bad_lengths_clamped(either_path, block, dtype, huge):
    shape = (3 * block, 4 * block)
    q, k, v = either_path.qkv((1, shape[0]), (1, shape[1]), heads=2, kv_heads=1)
    lists = either_path.put([[[[4, 0, huge, 3], [1, 2, 0, 3], [1, 1, 2, -huge]]]], dtype)
    counts = either_path.put([[[4, -1, huge]]], dtype)
    sizes = either_path.put([block + 1, huge, -1, 1], dtype)
    mask = BlockMask.from_indices(lists, counts, kv_blocks=4, block=block, kv_block_sizes=sizes)

    keep = np.array([[[[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]]]], bool)
    meant = reference.mask_from_blocks(
        keep, shape=shape, block=block, kv_block_sizes=[block, block, 0, 1]
    )
    results = reference.attention(q, k, v, mask=meant, return_lse=True)
    expected = reference.attention_backward(q, q, k, v, *results, mask=meant)
    d_out, out, lse = (either_path.put(x, np.float32) for x in (reference.to_numpy(q), *results))
    with reports("attention_backward", "kv_block_sizes"):
        gradients = foveal.attention_backward(d_out, q, k, v, out, lse, mask=mask)
    for actual, wanted in zip(gradients[:3], expected[:3], strict=True):
        assert reference.relative_error(actual, wanted) <= GRADIENT_BOUNDS["bfloat16"]


@pytest.mark.parametrize("deterministic", [False, True])
def test_wild_offsets_and_lengths_stay_in_bounds(either_path, deterministic):
    """Around every array is NaN, which a stray read would spread and a stray write would spoil."""
    arrays = AttentionCase("wild", queries=[70, 3, 90], keys=[100, 9, 64], heads=1).inputs()
    arrays |= {"d_out": arrays["q"], "out": arrays["q"]}
    lse = np.full(arrays["q"].shape[:-1], 5, np.float32)
    wild = [-(2**31), 2**31 - 1, 2**30, -1, 0, 1, 65, 131, 170, 10**6]
    rng = np.random.default_rng(0)
    for trial in range(6):
        for name, count in {
            "cu_seqlens_q": 4,
            "cu_seqlens_k": 4,
            "q_lens": 3,
            "kv_lens": 3,
        }.items():
            arrays[name] = rng.choice(wild, count).astype(np.int32)
        inputs = {name: Placed(either_path.device, x, ROW_MAJOR) for name, x in arrays.items()}
        inputs["lse"] = Placed(either_path.device, lse, ROW_MAJOR, per_row=True)
        outputs = {
            f"d_{name}": Placed(either_path.device, np.zeros_like(arrays[name]), ROW_MAJOR)
            for name in "qkv"
        }
        with reports("attention_backward", "cu_seqlens_[qk]"):
            foveal.attention_backward(
                **arrays_of(inputs),
                causal=trial % 2 == 1,
                deterministic=deterministic,
                grads=tuple(arrays_of(outputs).values()),
            )
        for gradient in read_results(inputs, outputs).values():
            assert np.isfinite(reference.to_numpy(gradient)).all()


def test_a_video_tile_may_end_in_nan_queries_after_padding_that_counts(either_path):
    d_out, q, k, v = np.random.default_rng(0).standard_normal((4, 1, 128, 1, 64))
    d_out[:, 50:64] = 0
    options = {
        "blocks": either_path.put([[[[0, 1], [1, 0]]]], np.int32),
        "q_block_sizes": either_path.put([40, 64], np.int32),
        "kv_block_sizes": either_path.put([64, 30], np.int32),
    }

    def gradients(padding):
        q[:, 50:64] = padding
        inputs = [either_path.put(x, np.float16) for x in (d_out, q, k, v)]
        results = foveal.video_sparse_attention(*inputs[1:], return_lse=True, **options)
        return foveal.video_sparse_attention_backward(*inputs, *results, **options)[:3]

    for actual, wanted in zip(gradients(np.nan), gradients(0), strict=True):
        assert reference.relative_error(actual, wanted) <= GRADIENT_BOUNDS["float16"]


def test_a_share_without_keys_has_the_whole_gradient_of_the_sinks(kernels):
    q, k, v = kernels.qkv((1, 9), (1, 20))
    sinks = kernels.put([0, 1, 2, 3], np.float32)
    results = foveal.attention(q, k, v, sinks=sinks, return_lse=True)
    share = foveal.attention_backward(q, q, k[:, :0], v[:, :0], *results, sinks=sinks)
    whole = reference.attention_backward(q, q, k, v, *results, sinks=sinks)
    assert reference.relative_error(share.sinks, whole.sinks) < 1e-4
    assert not reference.to_numpy(share.q).any()


@pytest.mark.gpu
def test_deterministic_gradients_repeat_on_a_full_card():
    """A race between a copy and the loads before it shows only when shared memory is busy."""
    torch = pytest.importorskip("torch")
    generator = torch.Generator("cuda").manual_seed(0)
    d_out, q, k, v = torch.randn(4, 1, 8192, 32, 128, device="cuda", generator=generator).bfloat16()
    inputs = (d_out, q, k, v, *foveal.attention(q, k, v, return_lse=True))
    first = foveal.attention_backward(*inputs, deterministic=True)[:3]
    for _ in range(20):
        again = foveal.attention_backward(*inputs, deterministic=True)[:3]
        assert all(map(torch.equal, again, first))


def test_nan_in_queries_that_see_no_key_between_queries_that_do(either_path):
    """The window crosses the padding of the first block of keys."""
    d_out, q, k, v = np.random.default_rng(0).standard_normal((4, 1, 128, 1, 64))
    sizes = either_path.put([40, 64], np.int32)
    keep = either_path.put(np.ones((1, 1, 2, 2), bool))
    mask = BlockMask.from_blocks(keep, block=64, kv_block_sizes=sizes)
    options = {"mask": mask, "window": (2, 2), "q_offset": 30}

    def gradients(padding):
        q[:, 12:32], d_out[:, 12:32] = padding, padding
        inputs = [either_path.put(x, np.float16) for x in (d_out, q, k, v)]
        results = foveal.attention(*inputs[1:], return_lse=True, **options)
        return foveal.attention_backward(*inputs, *results, **options)[:3]

    for actual, wanted in zip(gradients(np.nan), gradients(0), strict=True):
        assert reference.relative_error(actual, wanted) <= GRADIENT_BOUNDS["float16"]
