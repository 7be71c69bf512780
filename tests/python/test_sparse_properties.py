"""Block masks, video attention and FP8 over random options, and with indices out of range."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal import BlockMask, reference
from foveal.check.attention_case import AttentionCase
from foveal.check.patterns import FORMS, Pattern, uneven
from foveal.check.video_case import VideoCase
from support import assert_close, assert_same, reports

seeds = st.integers(0, 1000).map("seed {}".format)
block_sides = st.sampled_from([1, 4, 16, 64, 128]) | st.integers(1, 150)


@st.composite
def patterns(draw):
    form = draw(st.sampled_from([*FORMS, "bsr"]))
    keep = uneven(draw(st.sampled_from([0.03, 0.3, 1])), draw(st.sampled_from(["", "b", "bh"])))
    option = {"inner" if form == "bsr" else "padded": draw(st.booleans())}
    return Pattern(draw(st.tuples(block_sides, block_sides)), form, keep, **option)


@st.composite
def block_cases(draw):
    batch, kv_heads = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    queries, keys = draw(st.integers(30, 140)), draw(st.integers(1, 400))
    return AttentionCase(
        name=draw(seeds),
        dtype=draw(st.sampled_from(["bfloat16", "float16", "e4m3", "e5m2"])),
        out_dtype="float32",
        scales=draw(st.tuples(*[st.sampled_from([None, "", "h", "bh"])] * 3)),
        blocks=draw(patterns()),
        state=draw(st.booleans()),
        batch=batch,
        queries=queries,
        keys=keys,
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_dim=16 * draw(st.integers(1, 10)),
        kv_lens=draw(st.none() | st.tuples(*[st.integers(0, keys)] * batch)),
        index_dtype=draw(st.sampled_from(["int32", "int64"])),
        causal=draw(st.booleans()),
        window=draw(st.none() | st.tuples(st.integers(-1, 200), st.integers(-1, 200))),
    )


video_cases = st.builds(
    VideoCase,
    name=seeds,
    dtype=st.sampled_from(["bfloat16", "float16"]),
    batch=st.integers(1, 2),
    kv_heads=st.integers(1, 2),
    head_dim=st.integers(4, 16).map(lambda eighths: 8 * eighths),
    grid=st.tuples(st.integers(2, 6), st.integers(3, 9), st.integers(3, 11)),
    tile=st.sampled_from([(4, 4, 4), (4, 4, 8), (4, 8, 8), (1, 8, 8), (2, 16, 4)]),
    topk=st.integers(0, 6),
    gate=st.sampled_from([None, "blhd", "hd", "l"]),
)


@given(case=block_cases())
def test_any_block_mask_matches_the_reference(back_end, case):
    case.run(back_end.device)


@settings(max_examples=15)
@given(case=video_cases)
def test_any_video_matches_the_reference(back_end, case):
    case.run(back_end.device)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("choice", [{"topk": 0}, {"blocks": uneven(1, "")}], ids=["none", "given"])
def test_grouped_heads_that_share_their_tiles_keep_their_own_coarse_output(kernels, choice):
    VideoCase(name="shared", heads=4, kv_heads=1, grid=(3, 5, 6), **choice).run(kernels.device)


def masked_attention(block, dtype):
    def prepare(back_end):
        q, k, v = back_end.qkv((2, 200), (2, 512), dtype=dtype)
        shape = (2, 4, -(-200 // block), 512 // block)
        keep = back_end.put(np.random.default_rng(0).random(shape) < 0.4)
        options = {"mask": BlockMask.from_blocks(keep, block=block), "out_dtype": "float32"}
        return lambda: foveal.attention(q, k, v, return_lse=True, **options)

    return prepare


def video_attention(back_end):
    q, k, v = back_end.qkv((1, 315), (1, 315), heads=2)
    options = {"grid": (5, 7, 9), "topk": 4, "gate": q, "return_blocks": True}
    return lambda: foveal.video_sparse_attention(q, k, v, **options)


def quantization(back_end):
    x, _, _ = back_end.qkv((2, 700))
    return lambda: foveal.quantize(x)


CALLS = {
    "blocks-64": masked_attention(64, "bfloat16"),
    "blocks-4": masked_attention(4, "bfloat16"),
    "fp8-blocks-64": masked_attention(64, "e4m3"),
    "video": video_attention,
    "quantize": quantization,
}


@pytest.mark.parametrize("kind", CALLS)
def test_results_repeat_bit_for_bit(back_end, kind, monkeypatch):
    call = CALLS[kind](back_end)
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", "random")
    first = call()
    for seed in range(1, 20 if back_end.name == "gpu" else 3):
        monkeypatch.setenv("FOVEAL_EMULATOR_SEED", str(seed))
        for actual, expected in zip(call(), first, strict=True):
            assert_same(actual, expected)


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
