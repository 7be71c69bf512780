"""What only a real GPU shows of the delta rule: graphs, and sizes past 16 and 32 bits."""

import numpy as np
import pytest

import foveal
from delta_support import assert_near, inputs, put, states
from foveal import reference
from support import assert_same, on_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

# A call's token axes, and the indices of each replay.
REPLAYS = {
    "decode": ((3, 1), [{"state_slots": s} for s in ([0, 1, 2], [7, -1, 0], [-1, -1, -1])]),
    "prefill": (
        (900,),
        [
            {"cu_seqlens": [0, 300, 600, 900], "state_slots": [0, 1, 2]},
            {"cu_seqlens": [0, 1, 1, 870], "state_slots": [2, 7, 5]},
            {"cu_seqlens": [0, 65, 66, 66], "state_slots": [5, -1, -1]},
        ],
    ),
    "drafts": (
        (2, 3),
        [
            {"step_slots": [[0, 1, 2], [5, 4, 3]], "accepted_tokens": accepted}
            for accepted in ([1, 1], [3, 2], [0, 3])
        ],
    ),
}


@pytest.fixture
def gpu():
    with on_gpu() as back_end:
        yield back_end


@pytest.mark.parametrize("kind", REPLAYS)
def test_a_graph_replays_with_new_tokens_and_indices(gpu, kind):
    rows, replays = REPLAYS[kind]
    arrays = put(gpu, inputs(rows, key_dim=128) | replays[0])
    pool = arrays["state"] = gpu.put(states(8, 2, 128, 128))
    if kind == "drafts":
        arrays["step_states"] = pool
    foveal.delta_rule(**arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = foveal.delta_rule(**arrays, output_final_state=kind != "drafts")

    for seed, indices in enumerate(replays, 1):
        for name, values in put(gpu, inputs(rows, key_dim=128, seed=seed) | indices).items():
            arrays[name].copy_(values)
        before, expected = reference.to_numpy(pool), reference.delta_rule_results(**arrays)
        out.fill_(torch.nan)
        graph.replay()
        after, wanted = reference.to_numpy(pool), expected.get("step_states", expected["state"])
        untouched = (wanted == before).all(axis=(1, 2, 3))
        assert_near(out, expected["out"])
        assert_near(after[~untouched], wanted[~untouched])
        assert_same(after[untouched], before[untouched])


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_slot_past_32_bits(gpu, tokens):
    """https://github.com/flashinfer-ai/flashinfer/pull/3230"""
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GB of free GPU memory")
    arrays = put(gpu, inputs((1, tokens), heads=32, key_dim=128))
    small = gpu.put(states(1, 32, 128, 128)).bfloat16()
    large = small.new_zeros(4097, 32, 128, 128)
    large[4096] = small[0]
    expected_out, expected_state = reference.delta_rule(**arrays, state=small)
    out, _ = foveal.delta_rule(**arrays, state=large, state_slots=gpu.put([4096], np.int32))
    assert_near(out, expected_out)
    assert_near(large[4096:], expected_state)
    assert not large[:4096].any()


def test_more_heads_in_all_than_a_grid_axis_holds(gpu):
    """https://github.com/fla-org/flash-linear-attention/issues/1096"""
    few = put(gpu, inputs((5, 1), heads=32) | {"state": states(5, 32)})
    many = {name: torch.cat([array] * 410) for name, array in few.items()}
    for actual, wanted in zip(foveal.delta_rule(**many), reference.delta_rule(**few), strict=True):
        copies = actual.unflatten(0, (410, 5))
        assert_near(copies[-1], wanted)
        assert (copies == copies[-1]).all()
