"""What the emulator cannot show of reported indices: graphs, timing and other frameworks."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import foveal
from index_calls import CALLS, JUNK

pytestmark = pytest.mark.gpu

# An index of each call that junk spoils.
SPOILED = {
    "padded": "kv_lens",
    "bsr-64": "indptr",
    "backward-packed": "cu_seqlens_k",
    "decode": "seq_lens",
    "decode-lists": "block_table",
    "prefill-lists": "blocks",
    "select": "block_table",
    "append": "slots",
    "delta-decode": "state_slots",
    "delta-chunked": "cu_seqlens",
}


@pytest.fixture
def torch(gpu, monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    return pytest.importorskip("torch")


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(("name", "argument"), SPOILED.items())
def test_each_replay_reports_its_own_indices(gpu, torch, name, argument):
    arguments = CALLS[name].place(gpu.put)
    good = arguments[argument].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        CALLS[name].function(**arguments)
    for _ in range(2):
        arguments[argument].fill_(JUNK)
        graph.replay()
        with pytest.raises(ValueError, match=f"{CALLS[name].operation} on cuda:0, {argument} "):
            foveal.raise_pending_errors()
        arguments[argument].copy_(good)
        graph.replay()
        foveal.raise_pending_errors()


@pytest.mark.parametrize(("name", "argument"), SPOILED.items())
def test_a_call_does_not_wait_and_reads_indices_in_stream_order(gpu, torch, name, argument):
    arguments = CALLS[name].place(gpu.put)
    good = arguments[argument].clone()
    CALLS[name].function(**arguments)
    arguments[argument].fill_(JUNK)
    torch.cuda._sleep(2 * 10**8)
    arguments[argument].copy_(good)
    CALLS[name].function(**arguments)
    arguments[argument].fill_(JUNK)
    assert not torch.cuda.current_stream().query()
    foveal.raise_pending_errors()


def test_a_call_that_goes_on_recording_is_blamed_once(torch):
    q = torch.zeros(4096, 8, 128, device="cuda", dtype=torch.bfloat16)
    cache = torch.zeros(64, 128, 8, 128, device="cuda", dtype=torch.bfloat16)
    table = torch.arange(1, 65, device="cuda", dtype=torch.int32).repeat(4096, 1)
    lengths = torch.full((4096,), 8192, device="cuda", dtype=torch.int32)
    small, errors = q[None, :1], 0
    foveal.attention(small, small, small)
    foveal.paged_attention(q, cache, cache, table, lengths)
    while not torch.cuda.current_stream().query() and errors == 0:
        try:
            foveal.attention(small, small, small)
        except ValueError:
            errors += 1
    try:
        foveal.raise_pending_errors()
    except ValueError:
        errors += 1
    assert errors == 1


def test_the_first_call_of_a_process_may_be_captured(torch):
    program = """
        import pytest, torch, foveal
        q = torch.ones(1, 4, 1, 64, device="cuda", dtype=torch.bfloat16)
        lengths = torch.tensor([5], device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = foveal.attention(q, q, q, kv_lens=lengths)
        foveal.raise_pending_errors()
        graph.replay()
        with pytest.raises(ValueError, match="kv_lens"):
            foveal.raise_pending_errors()
        assert (out == 1).all()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_cupy(torch):
    cupy = pytest.importorskip("cupy")
    q = cupy.asarray(np.ones((1, 4, 1, 64), np.float16))
    foveal.attention(q, q, q, kv_lens=cupy.asarray([5]))
    with pytest.raises(ValueError, match="kv_lens"):
        foveal.raise_pending_errors(q.device)


def test_jax(torch):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX cannot use the GPU")
    import foveal.jax

    q = jax.numpy.ones((1, 4, 1, 64), "bfloat16")
    attend = jax.jit(lambda lengths: foveal.jax.attention(q, q, q, kv_lens=lengths))
    out = attend(jax.numpy.array([5])).block_until_ready()
    with pytest.raises(ValueError, match="kv_lens"):
        foveal.raise_pending_errors(out.device)
    attend(jax.numpy.array([5])).block_until_ready()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="kv_lens"):
        attend(jax.numpy.array([4])).block_until_ready()
