"""Bad input raises an error that names the argument, before anything is written."""

import numpy as np
import pytest

import foveal
from foveal import State, reference
from foveal.check.attention_case import AttentionCase
from foveal.check.case import arrays_of
from support import assert_attends, assert_refuses, emulated, indices, qkv, reports, zeros

GOOD = {"q": zeros(2, 5, 4, 16), "k": zeros(2, 7, 2, 16), "v": zeros(2, 7, 2, 16)}
PACKED = {
    "q": zeros(10, 4, 16),
    "k": zeros(14, 2, 16),
    "v": zeros(14, 2, 16),
    "cu_seqlens_q": indices(0, 5, 10),
    "cu_seqlens_k": indices(0, 7, 14),
}

# The arguments that differ from GOOD, and what the message must say.
BAD_VALUES = [
    ({"q": zeros(5, 16)}, r"^q .*\[5, 16\]"),
    ({"q": zeros(1, 1, 1, 1, 1, 1, 16)}, r"^q .*rank 7"),
    ({"q": zeros(2, 5, 3, 16)}, r"^q .*3 heads"),
    ({"q": zeros(2, 5, 4, 257), "k": zeros(2, 7, 2, 257)}, r"^q .*257.*1 to 256"),
    ({"v": zeros(2, 7, 2, 264)}, r"^v .*264.*256"),
    ({"k": zeros(2, 7, 2, 24)}, r"^k .*24"),
    ({"k": zeros(3, 7, 2, 16), "v": zeros(3, 7, 2, 16)}, r"^k .*3"),
    ({"v": zeros(2, 6, 2, 16)}, r"^v .*\[2, 6, 2, 16\]"),
    ({"out": zeros(2, 5, 4, 8)}, r"^out .*\[2, 5, 4, 8\]"),
    ({"mask": zeros(5, 7, dtype=bool)}, r"^mask .*\[5, 7\]"),
    ({"mask": zeros(1, 2, 5, 7, dtype=bool)}, r"^mask .*broadcast"),
    ({"sinks": zeros(2)}, r"^sinks .*\[2\]"),
    ({"kv_lens": indices(1, 2, 3)}, r"^kv_lens .*\[3\]"),
    ({"q_lens": indices(1)}, r"^q_lens .*\[1\]"),
    ({"window": (-2, 0)}, r"^window .*-2"),
    ({"scale": float("nan")}, r"^scale .*nan"),
    ({"softcap": -1.0}, r"^softcap .*-1"),
    ({"q_offset": 2**62}, rf"^q_offset .*{2**62}"),
    ({"cu_seqlens_q": indices(0, 5, 10)}, r"^q .*cu_seqlens_q"),
    (PACKED | {"cu_seqlens_k": indices(0, 14)}, r"^cu_seqlens_k .*1 sequence"),
    (PACKED | {"cu_seqlens_q": indices()}, r"^cu_seqlens_q is empty"),
    (PACKED | {"mask": zeros(1, 1, 1, 1, dtype=bool)}, r"^mask .*packed"),
]
BAD_TYPES = [
    ({"q": [[1.0]]}, r"^q .*list"),
    ({"k": None}, r"^k .*None"),
    ({"v": 3}, r"^v must be .*, got (int|3)$"),
    ({"kv_lens": [7, 7]}, r"^kv_lens .*list"),
    ({"q": zeros(2, 5, 4, 16, dtype=np.float64)}, r"^q .*float64"),
    ({"q": zeros(2, 5, 4, 16, dtype=np.int32)}, r"^q .*int32"),
    ({"k": zeros(2, 7, 2, 16, dtype=np.float16)}, r"^k .*float16"),
    ({"mask": zeros(1, 1, 5, 7, dtype=np.int64)}, r"^mask .*int64"),
    ({"mask": zeros(1, 1, 5, 7, dtype=np.uint8)}, r"^mask .*uint8"),
    ({"kv_lens": indices(7, 7, dtype=np.float32)}, r"^kv_lens .*float32"),
    ({"out": zeros(2, 5, 4, 16, dtype=np.int32)}, r"^out .*int32"),
    ({"out_dtype": "int8"}, r"^out_dtype .*int8"),
    ({"out_dtype": "float16"}, r"^out_dtype .*bfloat16.*float16"),
    ({"window": 5}, r"^window .*5"),
    ({"window": (1.5, 0)}, r"^window.*1\.5"),
    ({"causal": "yes"}, r"^causal .*string"),
    ({"scale": "1"}, r"^scale .*string"),
    ({"q_offset": 0.5}, r"^q_offset .*0\.5"),
]
BAD_INDICES = [
    ({"kv_lens": indices(7, 8)}, r"^kv_lens\[1\] is 8"),
    ({"kv_lens": indices(-1, 7)}, r"^kv_lens\[0\] is -1"),
    ({"q_lens": indices(2**40, 0, dtype=np.int64)}, rf"^q_lens\[0\] is {2**40}"),
    (PACKED | {"cu_seqlens_q": indices(0, 6, 5)}, r"^cu_seqlens_q\[2\] is 5 after 6"),
    (PACKED | {"cu_seqlens_k": indices(0, 7, 15)}, r"^cu_seqlens_k\[2\] is 15"),
    (PACKED | {"cu_seqlens_k": indices(-1, 7, 14)}, r"^cu_seqlens_k\[0\] is -1"),
    (PACKED | {"kv_lens": indices(8, 0)}, r"^kv_lens\[0\] is 8"),
]


def assert_refused(back_end, changes, error, message):
    rows = (10,) if changes.get("q") is PACKED["q"] else (2, 5)
    arguments = GOOD | {"out": zeros(*rows, 4, 16)} | changes
    assert_refuses(back_end, foveal.attention, arguments, error, message)


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_a_bad_value(back_end, changes, message):
    assert_refused(back_end, changes, ValueError, message)


@pytest.mark.parametrize(("changes", "message"), BAD_TYPES)
def test_a_bad_type(back_end, changes, message):
    assert_refused(back_end, changes, TypeError, message)


@pytest.mark.parametrize(("changes", "message"), BAD_INDICES)
def test_a_bad_index_where_indices_are_checked(back_end, changes, message, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "0" if back_end.name == "cpu" else "1")
    assert_refused(back_end, changes, ValueError, message)


def test_good_indices_pass_the_check(kernels, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    assert_attends(*kernels.qkv(), kv_lens=kernels.put([70, 0, 9, 0], np.int64)[::2])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "shape",
    [
        {"queries": [70, 3, 140, 20], "keys": [200, 9, 64, 130]},
        {"queries": [1, 2], "keys": [1500, 900], "heads": 1},
        {"queries": 70, "keys": 200, "batch": 4},
    ],
    ids=["packed", "split", "batched"],
)
def test_unchecked_wild_indices_stay_in_bounds(kernels, shape, dtype, monkeypatch):
    """Around the inputs is NaN, so a read outside them would show in the output."""
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    case = AttentionCase("wild", index_dtype=dtype, **shape)
    arrays = case.inputs()
    batch = shape.get("batch") or len(shape["queries"])
    arrays |= {name: np.zeros(batch, dtype) for name in ("q_lens", "kv_lens")}
    limits = np.iinfo(dtype)
    wild = [limits.min, limits.max, limits.max // 2, -1, 0, 1, 2, 65, 131, 233, 404, 2000, 10**6]
    rng = np.random.default_rng(0)
    for trial in range(8):
        for name in ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_lens"):
            if name in arrays:
                arrays[name][:] = rng.choice(wild, arrays[name].shape)
        inputs, outputs = case.place(kernels.device, arrays)
        outputs["out"].array[...] = 0
        with reports("attention", r"\w+"):
            foveal.attention(**arrays_of(inputs), out=outputs["out"].array, causal=trial % 2)
        assert np.isfinite(reference.to_numpy(outputs["out"].read("out"))).all()
        for name, placed in inputs.items():
            placed.require_unchanged(name)


def test_the_last_axis_must_be_contiguous(back_end):
    q, k, v = back_end.qkv()
    with pytest.raises(ValueError, match=r"^v .*last axis"):
        foveal.attention(q, k, v[..., ::2])


def test_an_output_must_not_overlap_an_input(back_end):
    q, k, v = back_end.qkv()
    with pytest.raises(ValueError, match=r"^out overlaps q"):
        foveal.attention(q, k, v, out=q)


def test_the_gpu_takes_no_fp32(kernels):
    with pytest.raises(TypeError, match=r"^q .*float32"):
        foveal.attention(*kernels.qkv(dtype="float32"))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("setting", "value", "error", "message"),
    [
        ("EMULATOR_CAPABILITY", "75", NotImplementedError, r"q is on .*capability 7\.5.*8\.0"),
        ("EMULATOR_ARCHITECTURES", "80", NotImplementedError, r"9\.0.*only for 80 .*TURES=90a"),
        (
            "KERNELS",
            "fast",
            ValueError,
            "FOVEAL_KERNELS is 'fast'.*'best', 'general' or 'portable'",
        ),
    ],
)
def test_a_gpu_without_kernels(setting, value, error, message, monkeypatch):
    with emulated() as back_end:
        monkeypatch.setenv(f"FOVEAL_{setting}", value)
        assert_refused(back_end, {}, error, message)


@pytest.mark.emulator
def test_a_failing_allocator_is_reported(monkeypatch):
    def scratch(_, size):
        raise MemoryError("no room")

    with emulated(), monkeypatch.context() as patch:
        patch.setattr("foveal._frameworks.NumPy.scratch", scratch)
        with pytest.raises(MemoryError, match="no room"):
            foveal.attention(*qkv((1, 1), (1, 4000), kv_heads=1))


def test_bad_states(back_end):
    state = foveal.attention_state(*back_end.qkv())
    shorter = foveal.attention_state(*back_end.qkv(rows=(2, 39)))
    with pytest.raises(ValueError, match=r"^states .*none"):
        foveal.merge([])
    with pytest.raises(TypeError, match=r"^states .*State"):
        foveal.merge(state)
    with pytest.raises(TypeError, match=r"^states\[1\] .*tuple"):
        foveal.merge([state, (state.out, state.lse)])
    with pytest.raises(ValueError, match=r"^states\[1\]\.acc .*39"):
        foveal.merge([state, shorter])
    with pytest.raises(ValueError, match=r"^states\[0\]\.row_max "):
        foveal.merge([State.from_output(state.out, state.lse.swapaxes(1, 2))])
    with pytest.raises(TypeError, match="sinks"):
        foveal.attention_state(*back_end.qkv(), sinks=state.lse[0, 0])
