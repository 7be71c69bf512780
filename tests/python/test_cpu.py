"""What the CPU back end does exactly, where a GPU only comes close, on each instruction set."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from delta_support import assert_near, inputs, states
from foveal import BlockMask, State, reference
from foveal._delta_rule import delta_rule_into
from foveal._state import merge_into
from foveal.check import cases_for
from foveal.check.case import FP8_TYPES
from foveal.check.memory import Host
from support import assert_close, assert_same, qkv

pytestmark = pytest.mark.usefixtures("instruction_set")
each_kernel = pytest.mark.parametrize("queries", [3, 53], ids=["few rows", "many rows"])


def repeated(x, tokens):
    return np.broadcast_to(x, (len(x), tokens, *x.shape[2:]))


@each_kernel
@pytest.mark.parametrize("poisoned", "kv")
@pytest.mark.parametrize("by", ["window", "blocks"])
def test_nan_reaches_only_the_rows_that_see_it(queries, poisoned, by):
    arrays = dict(zip("qkv", qkv((2, queries), (2, queries), dtype="float32"), strict=True))
    arrays[poisoned][:, 1] = np.nan
    keep = np.ones((1, 1, queries, queries), bool)
    keep[..., 1] = np.arange(queries) == 1
    hiding = (
        {"window": (0, 0)} if by == "window" else {"mask": BlockMask.from_blocks(keep, block=1)}
    )
    is_nan = np.isnan(foveal.attention(**arrays, **hiding))
    assert (is_nan == keep[..., 1, None, None]).all()


@each_kernel
def test_the_row_maximum_is_exact(queries):
    q, k, v = (np.round(8 * x) for x in qkv((2, queries), (2, 300), dtype="float32"))
    assert_same(foveal.attention_state(q, k, v).row_max, reference.attention_state(q, k, v).row_max)


@each_kernel
def test_error_does_not_grow_with_a_million_equal_keys(queries):
    q, k, v = qkv((1, queries), (1, 1), heads=1, kv_heads=1, head_dim=8, dtype="float32")
    out = foveal.attention(q, repeated(k, 2**20), repeated(v, 2**20))
    assert_close(out, repeated(v, queries), "float32")


def test_work_and_memory_follow_the_blocks_present():
    queries, keys = 2**14, 2**23
    q, k, v = qkv((1, queries), (1, 1), heads=1, kv_heads=1, head_dim=8, dtype="float32")
    lists = np.random.default_rng(0).integers(keys, size=(1, 1, queries, 3))
    mask = BlockMask.from_indices(lists, kv_blocks=keys, block=1)
    out = foveal.attention(q, repeated(k, keys), repeated(v, keys), mask=mask)
    assert_close(out, repeated(v, queries), "float32")


@each_kernel
@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_every_fp8_number_is_read_exactly(queries, dtype):
    q, k, _ = qkv((1, queries), (1, 1), heads=1, kv_heads=1, head_dim=8, dtype=dtype)
    v = np.arange(256, dtype=np.uint8).view(FP8_TYPES[dtype]).reshape(1, 1, 1, 256)
    assert_same(foveal.attention(q, k, v, out_dtype="float32"), repeated(v, queries))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_number_is_read_exactly_and_ties_round_to_even(dtype):
    def assert_converts(values, target):
        """A merge of one state copies it."""
        values = values.reshape(256, 1, 256)
        out = np.full(values.shape, 7, target)
        merge_into([State.from_output(values, np.zeros((256, 1), np.float32))], out=out)
        assert_same(out, values.astype(target))

    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        assert_converts(numbers, np.float32)
        assert_converts(numbers, dtype)
        wide = numbers.astype(np.float32)
        steps = np.roll(wide, -1) - wide
        steps = np.where(np.isinf(steps), np.roll(steps, 1), steps)  # past the largest number
        for share in (0.499, 0.5, 0.501):
            assert_converts(wide + share * steps, dtype)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_merge_may_overwrite_one_of_its_states_or_give_the_lse_alone(stacked):
    rng = np.random.default_rng(0)
    stack = [rng.uniform(1, 9, (2, 40, 4, *last)).astype(np.float32) for last in ([24], [], [])]
    expected = reference.merge(map(reference.State, *(x.astype(float) for x in stack)))
    given = [State(*stack)] if stacked else list(map(State, *stack))
    lse = np.full((40, 4), np.nan, np.float32)
    merge_into(given, lse=lse)
    assert_close(lse, expected.lse, "float32")
    merge_into(given, out=stack[0][1], row_max=stack[1][1], row_sum=stack[2][1])
    for actual, name in zip(stack, ("acc", "row_max", "row_sum"), strict=True):
        assert_close(actual[1], getattr(expected, name), "float32")


@pytest.mark.parametrize(
    ("parts", "merged"),
    [
        # Each step up is too small to erase the state before it, but -150 counts for nothing.
        ([(np.nan, -np.inf), (np.nan, np.inf), (np.nan, -150), (1, -75), (5, 0)], (5, 0)),
        ([], (0, -np.inf)),
    ],
)
def test_a_merge_skips_states_of_no_weight(parts, merged):
    values, lses = np.array(parts, np.float32).reshape(-1, 2).T.reshape(2, -1, 1, 1)
    out, lse = np.full((1, 1, 8), np.nan, np.float32), np.full((1, 1), np.nan, np.float32)
    merge_into([State(values[..., None].repeat(8, -1), lses, None)], out=out, lse=lse)
    assert (*set(out.flat), *lse.flat) == merged


@pytest.mark.parametrize(
    ("dots", "dtype", "chosen"),
    [
        ([np.nan, -np.inf, np.nan, -3, np.inf], bfloat16, [1, 3, 4]),
        ([np.nan, np.nan, np.nan, 0], bfloat16, [0, 3]),
        ([-(2**-24), 0], np.float16, [0]),  # the first score rounds to -0
        ([1.453125, 1.4609375], bfloat16, [0]),  # over sqrt(8), these round to one score
        ([1.453125, 1.4609375], np.float16, [1]),
    ],
)
def test_ties_go_to_the_lower_video_tile_and_nan_ranks_lowest(dots, dtype, chosen):
    q, k = np.zeros((1, 64, 1, 8), dtype), np.zeros((1, 64 * len(dots), 1, 8), dtype)
    q[0, 0, 0, 0], k[0, ::64, 0, 0] = 1, dots
    sizes = {"q_block_sizes": np.ones(1, int), "kv_block_sizes": np.ones(len(dots), int)}
    _, blocks = foveal.video_sparse_attention(
        q, k, k, topk=len(chosen), return_blocks=True, **sizes
    )
    assert blocks.ravel().tolist() == chosen


def test_more_scores_than_the_scratch_holds_give_the_same_lists():
    q, cache, _ = qkv((300,), (200, 128), heads=8, kv_heads=1, head_dim=8, dtype="float32")
    batch = np.random.default_rng(0).integers(200, size=(1, 1000)), np.array([128_000])
    whole, last = (
        foveal.select_blocks(q[-rows:], cache, *batch, topk=8, request_tokens=rows)
        for rows in (300, 60)
    )
    assert_same(whole[-60:], last)


def test_fp32_gradients_are_as_exact_as_an_output():
    wanted = ("head-256-16", "window-63-64", "lse-sinks", "packed-causal", "bsr-inner-5x3")
    cases = {case.name: case for case in cases_for("cpu")}
    for name in wanted:
        assert cases[f"backward-{name}/fp32"].run(Host()) <= 2e-6


def test_a_pool_past_32_bits_may_be_only_written_or_read_twice():
    arrays = inputs((2, 5), dtype="float32")
    memory = np.zeros((5, 2**30), np.float16)  # pages that are never touched take no memory
    pool = memory[:, : 2 * 64 * 64].reshape(5, 2, 64, 64)
    out = np.empty_like(arrays["v"])
    pool[[2, 4]] = states(2)
    delta_rule_into(**arrays, out=out, state=pool, state_slots=np.array([4, 4]))
    assert_near(out, reference.delta_rule(**arrays, state=pool[[4, 4]])[0], "float32")
    delta_rule_into(**arrays, out=out, final_state=pool, state_slots=np.array([4, 2]))
    assert_near(pool[[4, 2]], reference.delta_rule(**arrays)[1])


def test_the_number_of_threads_can_be_set():
    before = foveal.info().cpu_threads
    foveal.set_cpu_threads(5)
    after = foveal.info().cpu_threads
    foveal.set_cpu_threads(before)
    assert after == 5
