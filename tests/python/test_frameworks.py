"""Arrays of each kind go in, and the same kind comes out."""

import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from foveal import State, _library, reference
from foveal.__main__ import main
from support import (
    Wrapped,
    assert_attends,
    assert_close,
    assert_lse_close,
    assert_same,
    emulated,
    qkv,
)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def tensors(torch, dtype="bfloat16", **shape):
    return [torch.from_numpy(x).to(getattr(torch, dtype)) for x in qkv(dtype="float32", **shape)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_results_have_the_inputs_kind_and_type(kind, dtype):
    q, k, v = qkv(dtype=dtype) if kind == "numpy" else tensors(pytest.importorskip(kind), dtype)
    out, lse = assert_attends(q, k, v[..., :24])
    assert (type(out), type(lse), out.dtype) == (type(q), type(q), q.dtype)

    state = foveal.merge([foveal.attention_state(q, k, v)])
    for array in (state.acc, state.row_max, state.row_sum, state.out, state.lse):
        assert (type(array), array.dtype) == (type(q), lse.dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_another_dlpack_library(torch, dtype):
    q, k, v = tensors(torch, dtype)
    out, lse = foveal.attention(*map(Wrapped, (q, k, v)), return_lse=True)
    merged = foveal.merge([foveal.attention_state(*map(Wrapped, (q, k, v)))])
    expected = reference.attention_state(q, k, v)
    assert out.dtype == q.dtype
    assert_close(out.array, expected.out, dtype)
    assert_lse_close(lse.array, expected.lse)
    assert_close(merged.out.array, expected.out, dtype)


def test_every_spelling_of_a_type(torch):
    q, k, v = qkv()
    for spelling in ("float16", np.float16, np.dtype("float16"), torch.float16):
        assert foveal.attention(q, k, v, out_dtype=spelling).dtype == np.float16
    assert foveal.attention_state(q, k, v, acc_dtype=bfloat16).out.dtype == bfloat16


def test_out_is_filled_and_returned(back_end):
    q, k, v = back_end.qkv()
    out = back_end.put(np.full(q.shape, np.nan), np.float32)
    assert foveal.attention(q, k, v, out=out) is out
    assert_close(out, reference.attention(q, k, v))


def test_a_state_from_an_output(back_end):
    q, k, v = back_end.qkv(rows=(2, 80))
    out, lse = foveal.attention(q, k, v, causal=True, return_lse=True)
    state = State.from_output(out, lse)
    assert state.acc is out
    assert_same(state.out, out)
    assert_lse_close(state.lse, lse)
    assert_same(state.row_sum, np.isfinite(reference.to_numpy(lse)))


def test_numpy_scalars_and_none_in_a_window():
    assert_attends(*qkv(), window=(np.int64(9), None), q_offset=np.int32(3), scale=np.float32(0.25))


def test_read_only_arrays_are_inputs_only():
    q, k, v = qkv()
    assert_attends(q, np.broadcast_to(k[:1], k.shape), v)
    with pytest.raises(ValueError, match=r"^out .*read-only"):
        foveal.attention(q, k, v, out=np.broadcast_to(q.copy(), q.shape))


def test_kinds_do_not_mix(torch):
    q, k, v = tensors(torch)
    with pytest.raises(TypeError, match=r"^kv_lens .*torch.Tensor.*numpy.ndarray"):
        foveal.attention(q, k, v, kv_lens=np.array([1, 2]))


def test_a_tensor_without_memory_is_refused(torch):
    q, k, v = tensors(torch)
    with pytest.raises(NotImplementedError, match=r"^k .*meta"):
        foveal.attention(q, k.to("meta"), v)


@pytest.mark.parametrize("shape", [(), (64,)])
def test_a_tensor_of_too_low_a_rank_is_refused(torch, shape):
    q, k, v = tensors(torch)
    with pytest.raises(ValueError, match=r"^q .*rank 4"):
        foveal.attention(q.new_zeros(shape), k, v, return_lse=True)
    with pytest.raises(ValueError, match=r"^v .*rank 4"):
        foveal.attention(q, k, v.new_zeros(shape))


def test_a_transposed_query_gives_a_row_major_output(torch):
    q, k, v = tensors(torch)
    out, _ = assert_attends(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
    assert out.is_contiguous()


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks"])
def test_an_input_that_needs_a_gradient(torch, name):
    arrays = dict(zip("qkv", tensors(torch), strict=True))
    arrays |= {"mask": torch.zeros(1, 1, 1, 70), "sinks": torch.zeros(4)}
    arrays[name] = torch.nn.Parameter(arrays[name])
    with pytest.raises(NotImplementedError, match=rf"^{name} requires a gradient.*given buffer"):
        foveal.attention(**arrays, out=torch.empty(2, 40, 4, 64))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_attends(**arrays)


def test_autograd_notices_that_out_was_overwritten(torch):
    q, k, v = tensors(torch, "float32")
    out = torch.ones_like(q)
    loss = (out * torch.ones((), requires_grad=True)).sum()
    foveal.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": (9, None), "q_offset": 3, "scale": 0.3, "softcap": 5},
        {"kv_lens": [70, 9], "q_lens": [3, 40], "sinks": [0.0, 1, 2, 3], "mask": [[[[0.5]]]]},
    ],
    ids=["plain", "numbers", "tensors"],
)
def test_plain_tensors_go_straight_to_cpp_and_leak_nothing(torch, options, monkeypatch):
    q, k, v = tensors(torch)
    options = {n: torch.tensor(x) if isinstance(x, list) else x for n, x in options.items()}
    foveal.attention(q, k, v)
    monkeypatch.setattr(_library.current, "attention", None)
    references = sys.getrefcount(q)
    heads_first = q.transpose(1, 2).contiguous().transpose(1, 2)
    for query, value in ((q, v), (q, v[..., :8]), (heads_first, v)):
        results = [weakref.ref(x) for x in assert_attends(query, k, value, **options)]
        assert [result() for result in results] == [None, None]
    assert sys.getrefcount(q) == references


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "mask", "kv_lens"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_lazily_negated_input_keeps_its_sign(torch, name, needs_gradient):
    arguments = dict(zip("qkv", tensors(torch, "float32"), strict=True))
    arguments |= {"sinks": torch.arange(4.0), "mask": torch.arange(70.0).view(1, 1, 1, 70) / 30}
    arguments["kv_lens"] = torch.tensor([70, 9])
    expected = reference.attention(**arguments)
    arguments[name] = torch._neg_view(-arguments[name])
    arguments["q"].requires_grad_(needs_gradient)
    assert_close(foveal.attention(**arguments).detach(), expected, "float32")


def test_a_conjugates_imaginary_part_keeps_its_sign(torch):
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    gates = torch.complex(torch.rand(1, 5, 2), torch.rand(1, 5, 2)).conj()
    expected, _ = reference.delta_rule(q, k, v, gates.imag.resolve_neg(), gates.real)
    assert_close(foveal.delta_rule(q, k, v, gates.imag, gates.real)[0], expected, "float32")


def test_a_lazily_negated_output_is_refused(torch):
    q, k, v = tensors(torch, "float32")
    out = torch.zeros_like(q)
    with pytest.raises(ValueError, match=r"^out must be writeable, got a lazily negated view"):
        foveal.attention(q, k, v, out=torch._neg_view(out))
    assert not out.any()


def test_bad_input_with_plain_tensors_is_explained(torch):
    q, k, v = tensors(torch)
    foveal.attention(q, k, v)
    with pytest.raises(ValueError, match=r"^kv_lens\[1\] is 71"):
        foveal.attention(q, k, v, kv_lens=torch.tensor([1, 71]), return_lse=True)
    with pytest.raises(TypeError, match=r"^scale .*array"):
        foveal.attention(q, k, v, scale=torch.tensor(1.0))
    with pytest.raises((TypeError, OverflowError)):
        foveal.attention(q, k, v, q_offset=2**64)
    with pytest.raises(NotImplementedError, match=r"^mask .*sparse"):
        foveal.attention(q, k, v, mask=torch.ones(1, 1, 1, 70).to_sparse())


@pytest.mark.emulator
def test_small_scratch_requests_share_an_allocation_but_no_bytes(torch):
    """A mask's summary, a counter and partial states, each small, are all in use at once."""
    q, k, v = tensors(torch, rows=(2, 1), kv_rows=(2, 4000), kv_heads=1)
    mask = torch.from_numpy(np.random.default_rng(0).random((2, 1, 1, 4000)) < 0.5)
    with emulated():
        assert_attends(q, k, v, mask=mask)


@pytest.mark.emulator
def test_torch_supplies_scratch(torch):
    q, k, v = tensors(torch, rows=(1, 1), kv_rows=(1, 4000), kv_heads=1)  # the keys are split
    with emulated():
        assert_attends(q, k, v)


def test_calls_from_several_threads(back_end):
    inputs = [back_end.qkv(seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda arrays: foveal.attention(*arrays), inputs))
    for arrays, out in zip(inputs, outputs, strict=True):
        assert_close(out, reference.attention(*arrays))


def test_python_runs_while_the_cpu_works():
    """Only if the GIL is released can this thread see the output half written."""
    q, k, v = qkv((1, 4096), (1, 4096), dtype="float32")
    out = np.full_like(q, np.nan)
    call = threading.Thread(target=foveal.attention, args=(q, k, v), kwargs={"out": out})
    call.start()
    saw_progress = False
    while call.is_alive() and not saw_progress:
        unwritten = np.isnan(out[..., 0])
        saw_progress = unwritten.any() and not unwritten.all()
    call.join()
    assert saw_progress


def run_python(code, library=None):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(foveal.__file__).parents[1]), *sys.path]),
        "FOVEAL_LIBRARY": str(library or foveal.info().library),
    }
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_it_works_where_torch_is_absent():
    hide = "import sys; sys.modules['torch'] = None"
    run = run_python(
        f"{hide}; from foveal.__main__ import main; main('check dsv4 --device cpu'.split())"
    )
    assert "1 passed" in run.stdout, run.stderr


def test_importing_and_cpu_calls_do_not_ask_about_cuda(torch):
    """Even to count the devices starts the driver, which a forked child then cannot use."""
    run = run_python(
        """
import os, torch
asked = []
for name in ("is_available", "device_count", "_lazy_init"):
    setattr(torch.cuda, name, lambda *_: asked.append(1))
environment = dict(os.environ)
import foveal
from foveal.compat import fastvideo_kernel, fla, flash_attn, flash_attn_interface, flashinfer, vllm
foveal.attention(*torch.ones(3, 1, 2, 2, 64))
assert not asked and os.environ == environment
"""
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.gpu
def test_a_forked_child_can_use_the_gpu(gpu):
    run = run_python(
        """
import os, torch, foveal
x = torch.ones(1, 2, 2, 64, dtype=torch.bfloat16)
foveal.attention(x, x, x)
if os.fork() == 0:
    x = x.cuda()
    os._exit(0 if torch.equal(foveal.attention(x, x, x), x) else 1)
assert os.wait()[1] == 0
"""
    )
    assert run.returncode == 0, run.stderr


def test_a_missing_library_is_explained(tmp_path):
    run = run_python("import foveal; foveal.info()", tmp_path / "absent.so")
    assert "absent.so" in run.stderr
    assert "FOVEAL_LIBRARY" in run.stderr


def test_info(capsys):
    info = foveal.info()
    assert info.version == foveal.__version__
    assert bool(info.kernels) == info.cuda
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in (info.cpu_instruction_set, *info.kernels, *info.devices))
