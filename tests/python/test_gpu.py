"""What only a real GPU shows: streams, graphs, synchronisation and huge tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from foveal import reference
from support import assert_attends, assert_close, assert_lse_close, qkv

torch = pytest.importorskip("torch")

from torch_support import assert_does_not_synchronise, occupy_stream  # noqa: E402

pytestmark = pytest.mark.gpu

# With one query the keys are split, which takes scratch and a second kernel.
SHAPES = {"prefill": ((2, 300), (2, 300)), "decode": ((2, 1), (2, 3000))}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def attend_late_on_a_side_stream(q, k, v):
    """The queries are NaN until the stream gets to them, so a call on any other stream fails."""
    late = torch.full_like(q, torch.nan)
    foveal.attention(q, k, v)  # loading a kernel may wait for the device
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        occupy_stream()
        late.copy_(q)
        out = foveal.attention(late, k, v)
    stream.synchronize()
    return out


@each_shape
def test_a_side_stream(gpu, shape):
    q, k, v = gpu.qkv(*shape)
    assert_close(attend_late_on_a_side_stream(q, k, v), reference.attention(q, k, v))


def test_a_side_stream_in_a_second_thread(gpu):
    q, k, v = gpu.qkv()
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(attend_late_on_a_side_stream, q, k, v).result()
    assert_close(out, reference.attention(q, k, v))


def test_a_threads_first_cuda_call(gpu):
    q, k, v = gpu.qkv()
    out = torch.full_like(q, torch.nan)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(foveal.attention, q, k, v, out=out).result()
    assert_close(out, reference.attention(q, k, v))


def test_two_streams_at_once(gpu):
    inputs = [gpu.qkv((4, 700), (4, 700), heads=2, seed=seed) for seed in range(2)]
    streams = [torch.cuda.Stream() for _ in inputs]
    alone = [foveal.attention(*arrays, causal=True) for arrays in inputs]
    torch.cuda.synchronize()
    together = []
    for stream, arrays in zip(streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            occupy_stream()
            together.append([foveal.attention(*arrays, causal=True) for _ in range(20)])
    torch.cuda.synchronize()
    for expected, outputs in zip(alone, together, strict=True):
        assert all(torch.equal(out, expected) for out in outputs)


@each_shape
def test_calls_do_not_synchronise(gpu, shape):
    q, k, v = gpu.qkv(*shape)
    mask = torch.ones(1, 1, 1, k.shape[1], dtype=torch.bool, device="cuda")
    lens = gpu.put([5, 200], np.int64)

    def work():
        states = [foveal.attention_state(q, k, v, **o) for o in ({"mask": mask}, {"kv_lens": lens})]
        return foveal.merge(states).out

    assert_does_not_synchronise(work)


def assert_replays(q, k, v, buffers, updates):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = foveal.attention(q, k, v, causal=True, return_lse=True, **buffers)
    for update in updates:
        for name, values in update.items():
            buffers[name].copy_(torch.as_tensor(values))
        out.fill_(torch.nan)
        lse.fill_(torch.nan)
        graph.replay()
        expected = reference.attention_state(q, k, v, causal=True, **buffers)
        assert_close(out, expected.out)
        assert_lse_close(lse, expected.lse)


@each_shape
def test_a_graph_replays_with_new_lengths_and_masks(gpu, shape):
    q, k, v = gpu.qkv(*shape)
    keys = np.arange(k.shape[1]).reshape(1, 1, 1, -1)
    buffers = {"kv_lens": gpu.put([1, 1], np.int32), "mask": gpu.put(keys < 0)}
    updates = [
        {"kv_lens": [keys.size, 17], "mask": keys >= 0},
        {"kv_lens": [0, 290], "mask": keys >= 200},
        {"kv_lens": [129, keys.size], "mask": keys % 3 == 0},
    ]
    assert_replays(q, k, v, buffers, updates)


def test_a_graph_replays_with_new_offsets(gpu):
    q, k, v = gpu.qkv((500,), (800,))
    buffers = {name: gpu.put([0] * 4, np.int32) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    updates = [
        {"cu_seqlens_q": [0, 100, 101, 500], "cu_seqlens_k": [0, 300, 400, 800]},
        {"cu_seqlens_q": [0, 0, 450, 460], "cu_seqlens_k": [0, 5, 790, 791]},
    ]
    assert_replays(q, k, v, buffers, updates)


@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_past_32_bits(gpu, far_axis):
    elements = 2**32 + 2**26
    if torch.cuda.mem_get_info()[0] < 3 * elements:
        pytest.skip("needs 13 GB of free GPU memory")
    inputs = gpu.qkv((2, 130), (2, 130), heads=2)
    shape, strides = inputs[0].shape, list(inputs[0].stride())
    strides[far_axis] = (2**32 // (shape[far_axis] - 1) // 2**18 + 1) * 2**18
    storage = torch.empty(elements, dtype=torch.bfloat16, device="cuda")
    q, k, v, out = (storage.as_strided(shape, strides, 2**16 * i) for i in range(4))
    for view, values in zip((q, k, v, out), (*inputs, inputs[0] * torch.nan), strict=True):
        view.copy_(values)
    foveal.attention(q, k, v, causal=True, out=out)
    assert_close(out.contiguous(), reference.attention(*inputs, causal=True))


def test_devices_do_not_mix(gpu):
    q, k, v = gpu.qkv()
    with pytest.raises(ValueError, match=r"^kv_lens is on device cpu.*cuda:0"):
        foveal.attention(q, k, v, kv_lens=torch.tensor([1, 2]))


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    out, _ = assert_attends(*(x.to("cuda:1") for x in gpu.qkv(*SHAPES["decode"])))
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each_shape
def test_cupy_on_its_current_stream(shape, dtype):
    cupy = pytest.importorskip("cupy")
    if dtype == "bfloat16" and int(cupy.__version__.split(".")[0]) < 14:
        pytest.skip("this CuPy has no bfloat16")
    arrays = qkv(*shape, dtype=dtype)
    q, k, v = (cupy.asarray(x.view(np.uint16)).view(x.dtype) for x in arrays)
    late = cupy.zeros(q.shape, np.uint16).view(q.dtype)
    foveal.attention(q, k, v)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            occupy_stream()
        late.data.copy_from_device_async(q.data, q.nbytes, stream)
        out = foveal.attention(late, k, v)
    stream.synchronize()
    assert (type(out), out.dtype) == (cupy.ndarray, q.dtype)
    assert_close(out, reference.attention(*arrays), dtype)


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip("cupy")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX cannot use the GPU")
    arrays = qkv()
    out = foveal.attention(*map(jax.device_put, arrays))
    assert isinstance(out, jax.Array)
    assert out.dtype == bfloat16
    assert_close(out, reference.attention(*arrays))
