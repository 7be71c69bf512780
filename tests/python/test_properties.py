"""Properties over random shapes and options."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal import reference
from foveal.check import masks
from foveal.check.attention_case import AttentionCase
from foveal.check.memory import Layout
from support import assert_close, assert_lse_close, assert_same, qkv

head_sizes = st.integers(1, 32).map(lambda eighths: 8 * eighths)
layouts = st.builds(
    Layout,
    swapped=st.sampled_from([(-1, -1), (-3, -2)]),
    gap=st.sampled_from([0, 0, 1, 8]),
    shift=st.sampled_from([0, 0, 3]),
)
some_masks = st.sampled_from(
    [masks.random(), masks.left_padding, masks.additive("float32", masks.random("qk"))]
)


@st.composite
def cases(draw):
    batch = draw(st.integers(1, 3))
    packed = draw(st.booleans())
    fields = {}
    for tokens, lens, longest in (("queries", "q_lens", 140), ("keys", "kv_lens", 400)):
        if packed:
            fields[tokens] = limits = [draw(st.integers(0, longest)) for _ in range(batch)]
        else:
            fields[tokens] = draw(st.integers(3, longest))
            limits = [fields[tokens]] * batch
        fields[lens] = draw(st.none() | st.tuples(*(st.integers(0, n) for n in limits)))
    kv_heads = draw(st.integers(1, 2))
    state = draw(st.booleans())
    return AttentionCase(
        name=f"seed {draw(st.integers(0, 1000))}",
        dtype=draw(st.sampled_from(["bfloat16", "float16"])),
        out_dtype="float32",  # a 16-bit output's own rounding varies too much over a few elements
        state=state,
        batch=batch,
        margins=draw(st.tuples(st.integers(0, 3), st.integers(0, 3))),
        heads=kv_heads * draw(st.integers(1, 5)),
        kv_heads=kv_heads,
        head_dim=draw(head_sizes),
        value_dim=draw(head_sizes),
        index_dtype=draw(st.sampled_from(["int32", "int64"])),
        causal=draw(st.booleans()),
        window=draw(st.none() | st.tuples(st.integers(-1, 200), st.integers(-1, 200))),
        q_offset=draw(st.none() | st.integers(-50, 300)),
        softcap=draw(st.sampled_from([None, None, 10.0])),
        sinks=None if state else draw(st.sampled_from([None, "float32"])),
        mask=None if packed else draw(st.none() | some_masks),
        q_layout=draw(layouts),
        kv_layout=draw(layouts),
        out_layout=draw(layouts),
        **fields,
    )


@given(case=cases())
def test_any_mix_of_options_matches_the_reference(back_end, case):
    case.run(back_end.device)


@settings(max_examples=12)
@given(cuts=st.lists(st.integers(0, 300), max_size=4), causal=st.booleans(), data=st.data())
def test_merging_any_split_of_the_keys_gives_the_whole(back_end, cuts, causal, data):
    q, k, v = back_end.qkv((1, 60), (1, 300))
    sinks = back_end.put([-3, 0, 2, 6], np.float32)
    states = [
        foveal.attention_state(q, k[:, a:b], v[:, a:b], causal=causal, q_offset=240 - a)
        for a, b in itertools.pairwise([0, *sorted(cuts), 300])
    ]
    first, *rest = data.draw(st.permutations(states))
    merged = foveal.merge([foveal.merge(rest), first] if rest else [first], sinks=sinks)
    out, lse = reference.attention(q, k, v, causal=causal, sinks=sinks, return_lse=True)
    assert_close(merged.out, out)
    assert_lse_close(merged.lse, lse)


@pytest.mark.parametrize(("rows", "kv_rows"), [((3, 300), (3, 300)), ((1, 1), (1, 3000))])
def test_results_repeat_bit_for_bit(back_end, rows, kv_rows, monkeypatch):
    q, k, v = back_end.qkv(rows, kv_rows)
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", "random")
    results = []
    for seed in range(3):
        monkeypatch.setenv("FOVEAL_EMULATOR_SEED", str(seed))
        results.append(foveal.attention(q, k, v, causal=True, return_lse=True, out_dtype="float32"))
    for out, lse in results[1:]:
        assert_same(out, results[0][0])
        assert_same(lse, results[0][1])


def test_cpu_results_do_not_depend_on_the_thread_count():
    q, k, v = qkv((1, 300), (1, 900), dtype="float32")
    before = foveal.info().cpu_threads
    try:
        foveal.set_cpu_threads(1)
        alone = foveal.attention(q, k, v)
        foveal.set_cpu_threads(5)
        assert foveal.info().cpu_threads == 5
        assert_same(foveal.attention(q, k, v), alone)
    finally:
        foveal.set_cpu_threads(before)
