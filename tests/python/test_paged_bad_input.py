"""Bad input to the calls on a paged cache raises before any write, or on a GPU does no harm."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import foveal
from foveal import Quantized, reference
from foveal.check.case import arrays_of, gaussian, read_results
from foveal.check.memory import ROW_MAJOR, Layout, Placed
from support import assert_close, assert_same, indices, reports, zeros

CACHE = (4, 128, 2, 16)


def random(*shape, seed=0):
    return gaussian(np.random.default_rng(seed), shape, "bfloat16")


def caches(*shape, dtype=bfloat16):
    return {"k_cache": zeros(*shape, dtype=dtype), "v_cache": zeros(*shape, dtype=dtype)}


def fp8(scale, dtype=float8_e4m3fn):
    return {name: Quantized(data, scale) for name, data in caches(*CACHE, dtype=dtype).items()}


def scaled_index(scale, dtype=float8_e4m3fn):
    return {"index_cache": Quantized(zeros(4, 128, 16, dtype=dtype), scale)}


def good(function):
    """Two requests, of two rows and one."""
    stored = {"k_cache": random(*CACHE, seed=1), "v_cache": random(*CACHE, seed=2)}
    batch = {
        "block_table": indices([2, 0], [1, 3]),
        "seq_lens": indices(200, 130),
        "cu_seqlens_q": indices(0, 2, 3),
    }
    if function == "paged_attention":
        return {"q": random(3, 4, 16), "out": np.ones((3, 4, 16), bfloat16)} | stored | batch
    if function == "select_blocks":
        index = {"index_q": random(3, 2, 16), "index_cache": random(4, 128, 16, seed=1)}
        return index | batch | {"topk": 2, "out": np.ones((3, 2, 2), np.int32)}
    return {"k": random(3, 2, 16), "v": random(3, 2, 16), "slots": indices(5, 511, 0)} | stored


def lists(*entries):
    return {"blocks": np.tile(indices(*entries), (3, 2, 1))}


# The arguments that differ from a good call's, the error, and what its message must say.
BAD_BATCHES = [
    ({"seq_lens": indices([200, 130])}, ValueError, r"^seq_lens .*\[1, 2\]"),
    ({"seq_lens": [200, 130]}, TypeError, r"^seq_lens .*list"),
    ({"block_table": indices(0, 1)}, ValueError, r"^block_table .*\[2\].*rank 2"),
    ({"block_table": indices([0, 1])}, ValueError, r"^block_table .*\[1, 2\].*2 rows"),
    ({"block_table": indices([], [])}, ValueError, r"^block_table .*\[2, 0\].*1 to"),
    ({"block_table": zeros(2, 2)}, TypeError, r"^block_table .*bfloat16.*int32 or int64"),
    ({"cu_seqlens_q": indices(0, 3)}, ValueError, r"^cu_seqlens_q .*\[2\].*\[3\]"),
    ({"cu_seqlens_q": None}, ValueError, r"q has 3 tokens.*1 for each of 2 requests"),
    ({"cu_seqlens_q": None, "request_tokens": 2**62}, ValueError, r"^request_tokens is 46"),
    ({"request_tokens": 2}, ValueError, r"^request_tokens is 2.*cu_seqlens_q"),
    ({"request_tokens": 1.5}, TypeError, r"^request_tokens .*1.5"),
]
BAD_CACHES = [
    (caches(4, 128, 32), ValueError, r"^k_cache .*\[4, 128, 32\].*rank 4"),
    (caches(4, 24, 2, 16), ValueError, r"^k_cache has 4 pages of 24.*two or a multiple of 16"),
    (caches(4, 0, 2, 16), ValueError, r"^k_cache has 4 pages of 0"),
    ({"v_cache": zeros(4, 128, 32)}, ValueError, r"^v_cache .*\[4, 128, 32\].*rank 4"),
    ({"v_cache": zeros(4, 128, 2, 12)}, ValueError, r"^v_cache has head size 12"),
    (caches(0, 128, 2, 16), ValueError, r"^k_cache has 0 pages.*at least one"),
    (caches(4, 128, 2, 32), ValueError, r"^k_cache has head size 32.*16"),
    (caches(*CACHE, dtype=np.float16), TypeError, r"^k_cache .*float16.*bfloat16"),
    ({"v_cache": zeros(3, 128, 2, 16)}, ValueError, r"^v_cache .*\[3, 128, 2, 16\]"),
    ({"v_cache": zeros(4, 128, 2, 32)[..., ::2]}, ValueError, r"^v_cache .*contiguous"),
    ({"v_cache": zeros(*CACHE, dtype=float8_e5m2)}, TypeError, r"^v_cache .*e5m2.*bfloat16"),
    ({"k_cache": None}, TypeError, r"^k_cache .*None"),
    (fp8(1.0, bfloat16), TypeError, r"^k_cache has a scale and dtype bfloat16"),
    (fp8(np.ones(2, np.float32)), ValueError, r"^k_scale .*\[2\].*\[4, 128, 2, 1\]"),
    (fp8(np.ones((2, 1))), TypeError, r"^k_scale .*float64"),
    (fp8("big"), TypeError, r"^k_scale .*str"),
]
BAD_ARGUMENTS = {
    "paged_attention": [
        *BAD_BATCHES,
        *BAD_CACHES,
        ({"q": zeros(1, 3, 4, 16)}, ValueError, r"^q .*\[1, 3, 4, 16\].*\[T, H, D\]"),
        ({"q": zeros(), "out": None}, ValueError, r"^q .*\[\]"),
        ({"q": zeros(3, 3, 16)}, ValueError, r"^q has 3 heads.*k_cache's 2"),
        ({"q": zeros(3, 4, 16, dtype=float8_e4m3fn)}, TypeError, r"^q .*e4m3"),
        ({"out": zeros(3, 2, 16)}, ValueError, r"^out .*\[3, 2, 16\]"),
        ({"out": zeros(3, 4, 16, dtype=np.float32)}, TypeError, r"^out .*float32.*bfloat16"),
        ({"blocks": zeros(2, 3, 1, dtype=np.int32)}, ValueError, r"^blocks .*\[3, 2, 1\]"),
        (lists(), ValueError, r"^blocks .*\[3, 2, 0\].*at least one"),
        (lists(0) | caches(4, 256, 2, 16), ValueError, r"^k_cache has pages of 256.*128"),
        (lists(0) | {"causal": False}, ValueError, r"^causal is false.*blocks"),
        ({"causal": None}, TypeError, r"^causal .*True or False"),
        ({"batch_invariant": "yes"}, TypeError, r"^batch_invariant .*True or False"),
        ({"v_cache": zeros(4, 128, 2, 8)}, ValueError, r"^out .*\[3, 4, 16\].*\[3, 4, 8\]"),
        ({"v_cache": None, "out": None}, TypeError, r"^v_cache .*None"),
        ({"alibi_slopes": np.ones((3, 4), np.float32)}, ValueError, r"^alibi_slopes .*\[3, 4\]"),
        ({"window": (-2, 0)}, ValueError, r"^window is \(-2, 0\)"),
        ({"window": 5}, TypeError, r"^window .*pair"),
        ({"scale": np.nan}, ValueError, r"^scale is nan"),
        ({"softcap": -1}, ValueError, r"^softcap is -1"),
        ({"sinks": zeros(2)}, ValueError, r"^sinks .*\[2\].*\[4\]"),
    ],
    "select_blocks": [
        *BAD_BATCHES,
        ({"index_q": zeros(3, 16), "out": None}, ValueError, r"^index_q .*\[3, 16\]"),
        ({"index_cache": zeros(*CACHE)}, ValueError, r"^index_cache .*\[pages, 128, 1, D\]"),
        ({"index_cache": zeros(4, 64, 16)}, ValueError, r"^index_cache has pages of 64.*128"),
        ({"index_cache": zeros(4, 128, 8)}, ValueError, r"^index_cache has head size 8.*16"),
        (
            {"index_cache": zeros(4, 128, 16, dtype=np.float16)},
            TypeError,
            r"^index_cache .*float16",
        ),
        (scaled_index(1.0, bfloat16), TypeError, r"^index_cache has a scale and dtype bfloat16"),
        (scaled_index(np.ones((4, 128), np.float32)), ValueError, r"^index_scale .*\[4, 128\]"),
        (scaled_index(np.ones(1)), TypeError, r"^index_scale .*float64"),
        ({"topk": 0}, ValueError, r"^topk is 0.*from 1"),
        ({"topk": -1, "out": None}, ValueError, r"^topk is -1"),
        ({"topk": 2**40, "out": None}, ValueError, r"^topk is 1099"),
        ({"topk": 2.0}, TypeError, r"^topk .*2.0"),
        ({"topk": 3}, ValueError, r"^out .*\[3, 2, 2\].*\[3, 2, 3\]"),
        ({"init_blocks": -1}, ValueError, r"^init_blocks is -1"),
        ({"local_blocks": None}, TypeError, r"^local_blocks .*None"),
        ({"out": zeros(3, 2, 2, dtype=np.int64)}, TypeError, r"^out .*int64.*int32"),
    ],
    "append_kv": [
        *BAD_CACHES,
        ({"k": zeros(3, 4, 16)}, ValueError, r"^k .*\[3, 4, 16\].*\[3, 2, 16\]"),
        ({"v": zeros(2, 2, 16)}, ValueError, r"^v .*\[2, 2, 16\]"),
        ({"v": zeros(3, 2, 16, dtype=np.float16)}, TypeError, r"^v .*float16"),
        ({"v": zeros(3, 2, 8)}, ValueError, r"^v .*\[3, 2, 8\].*\[3, 2, 16\]"),
        ({"v": None}, ValueError, r"^v is absent"),
        ({"v_cache": None}, ValueError, r"^v_cache is absent"),
        ({"slots": indices(0, 1)}, ValueError, r"^slots .*\[2\].*\[3\]"),
        (dict.fromkeys(("k_cache", "v_cache"), zeros(*CACHE)), ValueError, r"^k_cache overlaps v_"),
        ({"v_cache": np.broadcast_to(zeros(), CACHE)}, ValueError, r"^v_cache must be writeable"),
    ],
}
BAD_BATCH_VALUES = [
    ({"cu_seqlens_q": indices(0, 2, 1)}, r"^cu_seqlens_q\[2\] is 1 after 2"),
    ({"cu_seqlens_q": indices(0, 2, 4)}, r"^cu_seqlens_q\[2\] is 4.*0 to 3"),
    ({"seq_lens": indices(200, 257)}, r"^seq_lens\[1\] is 257.*0 to 256"),
    ({"seq_lens": indices(-1, 130)}, r"^seq_lens\[0\] is -1"),
    ({"block_table": indices([2, 0], [1, 4])}, r"^block_table\[1, 1\] is 4.*0 to 3"),
    ({"block_table": indices([-1, 0], [1, 3])}, r"^block_table\[0, 0\] is -1"),
]
BAD_VALUES = {
    "paged_attention": [
        *BAD_BATCH_VALUES,
        (lists(0, 2), r"^blocks\[0, 0, 1\] is 2.*less than 2"),
        (lists(1) | {"block_table": indices([9, 0], [9, 8])}, r"^block_table\[1, 1\] is 8"),
    ],
    "select_blocks": BAD_BATCH_VALUES,
    "append_kv": [
        ({"slots": indices(0, 1, 512)}, r"^slots\[2\] is 512.*less than 512"),
        ({"slots": indices(7, 1, 7)}, r"^slots\[2\] is 7, as slots\[0\]"),
    ],
}


def flattened(table):
    return [(function, *entry) for function, entries in table.items() for entry in entries]


def assert_raises_and_writes_nothing(function, arguments, error, message):
    written = [x for name, x in arguments.items() if name == "out" or name.endswith("_cache")]
    written = [x.data if isinstance(x, Quantized) else x for x in written if x is not None]
    before = [reference.to_numpy(x).copy() for x in written]
    with pytest.raises(error, match=message):
        getattr(foveal, function)(**arguments)
    for array, values in zip(written, before, strict=True):
        assert_same(array, values)


def put(back_end, arguments):
    return {
        name: back_end.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()
    }


def run_guarded(back_end, function, arguments):
    """What the call wrote, having checked that it wrote nowhere else."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    read = {name: Placed(back_end.device, x, ROW_MAJOR) for name, x in arrays.items()}
    names = ("k_cache", "v_cache") if function == "append_kv" else ("out",)
    written = {name: read.pop(name) for name in names}
    getattr(foveal, function)(**arguments | arrays_of(read | written))
    return read_results(read, written)


def assert_right(function, out, arguments):
    expected = getattr(reference, function)(**{n: x for n, x in arguments.items() if n != "out"})
    (assert_close if function == "paged_attention" else assert_same)(out, expected)


@pytest.mark.parametrize(("function", "changes", "error", "message"), flattened(BAD_ARGUMENTS))
def test_a_bad_argument(function, changes, error, message):
    assert_raises_and_writes_nothing(function, good(function) | changes, error, message)


@pytest.mark.parametrize(("function", "changes", "message"), flattened(BAD_VALUES))
def test_a_bad_index_where_indices_are_checked(back_end, monkeypatch, function, changes, message):
    monkeypatch.setenv("FOVEAL_CHECK", "0" if back_end.name == "cpu" else "1")
    arguments = put(back_end, good(function) | changes)
    assert_raises_and_writes_nothing(function, arguments, ValueError, message)


@pytest.mark.parametrize("function", ["paged_attention", "select_blocks"])
def test_what_is_not_read_is_not_checked(back_end, monkeypatch, function):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    arguments = good(function) | {
        "block_table": indices([2, 99], [-5, 99], [99, 99]),
        "seq_lens": indices(128, 0, 0),
        "cu_seqlens_q": indices(0, 2, 3, 3),
    }
    if function == "paged_attention":
        arguments["blocks"] = np.repeat(indices([[1, 0]], [[0, -9]], [[99, 99]]), 2, axis=1)
    out = run_guarded(back_end, function, arguments | {"seq_lens": indices(128, 0, 999)})["out"]
    assert_right(function, out, arguments)


@pytest.mark.parametrize("function", ["paged_attention", "select_blocks"])
def test_a_batch_of_padding_alone(back_end, function):
    nothing = {"block_table": zeros(0, 2, dtype=np.int32), "seq_lens": indices()}
    out = run_guarded(back_end, function, good(function) | nothing | {"cu_seqlens_q": indices(0)})
    assert (out["out"] == (0 if function == "paged_attention" else -1)).all()


@pytest.mark.parametrize("function", BAD_ARGUMENTS)
def test_the_gpu_refuses_what_it_has_no_kernel_for(kernels, function):
    arguments = good(function)
    numbers = {name: x for name, x in arguments.items() if getattr(x, "dtype", None) == bfloat16}
    wide = {name: x.astype(np.float32) for name, x in numbers.items()}
    if function != "select_blocks":
        assert_raises_and_writes_nothing(
            function, put(kernels, arguments | wide), TypeError, "float32.*float16 or bfloat16"
        )
    narrow = {name: x[..., :8] for name, x in numbers.items()}
    assert_raises_and_writes_nothing(
        function, put(kernels, arguments | narrow), NotImplementedError, "size 8.*multiple of 16"
    )
    name = "index_cache" if function == "select_blocks" else "v_cache"
    for layout in (Layout(shift=1), Layout(gap=4)):
        unaligned = {name: Placed(kernels.device, arguments[name], layout).array}
        assert_raises_and_writes_nothing(
            function,
            put(kernels, arguments) | unaligned,
            NotImplementedError,
            f"^{name} .*16 bytes",
        )


@pytest.mark.parametrize("function", ["paged_attention", "select_blocks"])
@pytest.mark.parametrize(
    "changes",
    [
        {"seq_lens": np.array([2**40, -(2**40)])},
        {"seq_lens": indices(257, 2**31 - 1)},
        {"cu_seqlens_q": indices(2, 0, 3)},
        {"cu_seqlens_q": np.array([-7, 2**40, 1])},
    ],
    ids=str,
)
def test_on_the_gpu_wild_lengths_stay_in_bounds(kernels, function, changes):
    with reports(function, *changes):
        out = run_guarded(kernels, function, good(function) | changes)["out"]
    assert (np.abs(out.astype(float)) < 10).all()  # the guards hold NaN or a huge index
