"""States merge alike however the keys are split. The soak test has the other random calls."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal import reference
from support import assert_close, assert_lse_close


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
