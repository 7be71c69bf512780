"""A GPU records the bad indices that the CPU refuses, and no others. A later call raises them."""

import os
import re

import numpy as np
import pytest

import foveal
from foveal import _library, reference
from index_calls import CALLS, JUNK, append, delta, delta_decode, paged, pool, selection
from support import assert_same, reports

CPU_LIBRARY = _library.current
TABLES = {"blocks", "block_table"}
TRIALS = 50 if os.environ.get("FOVEAL_ALL_CASES") == "1" else 3


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)


def refused_on_the_cpu(call, dtype):
    """The argument's name, or None."""
    try:
        with _library.using(CPU_LIBRARY):
            call.run(lambda x: x, dtype)
    except ValueError as error:
        name = re.match(r"(?:keys\.)?(\w+)", str(error))[1]
        return "seq_lens" if name == "ends" else name
    return None


def reported(call, put, dtype):
    call.run(put, dtype)
    try:
        foveal.raise_pending_errors()
    except ValueError as error:
        return re.match(rf"in an earlier call of {call.operation} on cuda:0, (\w+)", str(error))[1]
    return None


def changed(rng, call, name, dtype):
    """One index becomes a neighbour, another of the tensor, a likely limit, or an extreme."""
    values = np.array(call.indices[name], np.int64)
    place = rng.integers(values.size)
    limits = np.iinfo(dtype)
    choices = [
        values.flat[place] + np.array([-1, 1]),
        values.ravel(),
        [-1, 2, 3, 4, 128, 129, 256, 257, 384, 385, 512, 513],
        [limits.min, limits.max, 2**32 if dtype == np.int64 else 2**30],
    ]
    values.flat[place] = rng.choice(choices[rng.integers(len(choices))])
    return call.with_indices(**{name: values})


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_device_reports_what_the_cpu_refuses(kernels, call):
    assert refused_on_the_cpu(call, np.int32) is None
    assert reported(call, kernels.put, np.int32) is None
    rng = np.random.default_rng(0)
    for name in call.indices:
        trials = refusals = 0
        while trials < TRIALS or refusals == 0:
            dtype = (np.int32, np.int64)[trials % 2]
            other = changed(rng, call, name, dtype)
            refused = refused_on_the_cpu(other, dtype)
            blamed = reported(other, kernels.put, dtype)
            # A greater length can expose junk in both, and then either may come first.
            both = name not in TABLES and {blamed, refused} == TABLES
            assert blamed == refused or both, (name, other.indices[name])
            trials += 1
            refusals += refused is not None


def with_entry(call, name, place, value):
    values = np.array(call.indices[name])
    values[place] = value
    return call.with_indices(**{name: values})


# A valid call, and the one index that spoils it.
FAULTS = [
    (CALLS["padded-many"], "kv_lens", 36, 10),
    (CALLS["packed"], "cu_seqlens_q", ..., [3, 0, 5, 2]),  # lengths
    (CALLS["packed"], "cu_seqlens_k", 3, 13),
    (CALLS["lists-64"], "kv_block_sizes", 2, 65),
    (CALLS["decode-lists"], "seq_lens", 1, 513),
    (CALLS["decode-lists"], "blocks", (2, 1, 2), 4),
    (CALLS["decode-lists"], "block_table", (0, 2), 3),
    (CALLS["drafts-lists"], "seq_lens", 1, -1),
    (CALLS["drafts-lists"], "blocks", (3, 1, 1), 4),
    (CALLS["drafts-lists"], "block_table", (0, 2), -1),
    (paged(17, [1100], page_size=1), "block_table", (0, 1099), 3),
    (selection(1, [130] * 9), "block_table", (8, 1), 3),
    (append(1024), "slots", 1023, 1027),
    (CALLS["conv-decode"], "state_slots", 69, 0),
    (delta_decode(70), "state_slots", 69, 0),
    (CALLS["delta-drafts"], "step_slots", (1, 0), 1),
    (CALLS["delta-drafts-in-place"], "accepted_tokens", 2, 3),
]


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(("call", "name", "place", "value"), FAULTS, ids=[f[1] for f in FAULTS])
def test_a_lone_fault_is_found(kernels, call, name, place, value):
    with reports(call.operation, name):
        with_entry(call, name, place, value).run(kernels.put)


@pytest.mark.parametrize(("tokens", "states"), [(3, 0), (3, 1), (130, 0), (130, 3)])
def test_too_few_chunk_states(kernels, tokens, states):
    call = delta((tokens,), {"chunk_states": pool(states)}, {"cu_seqlens": [0, 1, tokens]})
    with reports("delta_rule", "chunk_states"):
        call.run(kernels.put)


def test_a_step_saved_where_another_sequence_starts(kernels):
    state = pool(4)
    indices = {"state_slots": [0, 1], "step_slots": [[2], [0]]}
    call = delta((2, 1), {"state": state, "step_states": state}, indices, output_final_state=False)
    with reports("delta_rule", "step_slots"):
        call.run(kernels.put)


def test_a_size_is_held_to_the_block_as_given(kernels):
    """A block that covers all keys runs as a smaller one."""
    q, k, v = kernels.qkv()

    def attend(size):
        keep, sizes = kernels.put([[[[True]]]]), kernels.put([size], np.int32)
        mask = foveal.BlockMask.from_blocks(keep, block=1000, kv_block_sizes=sizes)
        foveal.attention(q, k, v, mask=mask)

    attend(1000)
    foveal.raise_pending_errors()
    with reports("attention", "kv_block_sizes"):
        attend(1001)


def test_queries_without_heads_keep_their_offsets(kernels):
    call = CALLS["backward-packed"]
    arrays = call.arrays | {name: call.arrays[name][:, :0] for name in ("q", "out", "d_out", "lse")}
    assert reported(type(call)(**vars(call) | {"arrays": arrays}), kernels.put, np.int32) is None


def record_a_bad_slot(back_end, put=None):
    with_entry(CALLS["append"], "slots", 0, JUNK).run(put or back_end.put)
    if back_end.name == "gpu":
        pytest.importorskip("torch").cuda.synchronize()


BAD_SLOT = "^in an earlier call of append_kv on cuda:0, slots named a slot past"


def later_calls(back_end):
    """Each function takes its output."""
    q, k, v = back_end.qkv()
    yield q.shape, lambda out: foveal.attention(q, k, v, out=out)
    for name in ("decode", "prefill", "video", "delta-decode"):
        arguments = CALLS[name].place(back_end.put)
        shape = arguments["q"].shape
        yield shape, lambda out, f=CALLS[name].function, a=arguments: f(**a | {"out": out})


def test_a_later_call_raises_once_and_before_it_writes(kernels):
    for shape, call in later_calls(kernels):
        out = kernels.put(np.full(shape, 3), "bfloat16")
        record_a_bad_slot(kernels)
        with pytest.raises(ValueError, match=BAD_SLOT):
            call(out)
        assert (reference.to_numpy(out) == 3).all()
        call(out)
        assert (reference.to_numpy(out) != 3).all()


@pytest.mark.parametrize("name", ["padded", "decode", "select", "rank", "append"])
def test_the_short_path_of_plain_tensors_raises_too(kernels, name):
    torch = pytest.importorskip("torch")

    def put(x):
        if kernels.name == "gpu":
            return kernels.put(x)
        if x.dtype == "bfloat16":
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x)

    record_a_bad_slot(kernels, put)
    with pytest.raises(ValueError, match=BAD_SLOT):
        CALLS[name].run(put)
    CALLS[name].run(put)


def test_nothing_is_stored_through_a_bad_slot(kernels):
    call = with_entry(append(3), "slots", ..., [4, 2, -1])
    call.arrays["k"][...] = call.arrays["v"][...] = 1
    arguments = call.place(kernels.put)
    with reports("append_kv", "slots"):
        foveal.append_kv(**arguments)
    for name in ("k_cache", "v_cache"):
        assert_same(reference.to_numpy(arguments[name])[0, :, 0, 0], [0, 0, 1, 0])


def test_the_ways_to_name_a_device(kernels):
    torch = pytest.importorskip("torch")
    for device in (None, 0, "cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0)):
        record_a_bad_slot(kernels)
        with pytest.raises(ValueError, match=BAD_SLOT):
            foveal.raise_pending_errors(device)


def test_the_cpu_has_no_pending_errors():
    assert foveal.raise_pending_errors("cpu") is None
    assert foveal.raise_pending_errors(pytest.importorskip("jax").devices("cpu")[0]) is None


@pytest.mark.parametrize(
    ("device", "error"), [("mps", ValueError), (-1, ValueError), (0.5, TypeError)]
)
def test_a_bad_device(device, error):
    with pytest.raises(error, match=r"^device is"):
        foveal.raise_pending_errors(device)
