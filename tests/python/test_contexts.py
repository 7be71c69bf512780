"""A call leaves its thread's CUDA context as it was, and outlives a reset of the device."""

import ctypes
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from index_calls import CALLS

pytestmark = pytest.mark.gpu


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_thread_without_a_context_gets_none(gpu):
    call = CALLS["append"]
    arguments = call.place(gpu.put)
    call.function(**arguments)

    def in_a_new_thread():
        before = current_context()
        call.function(**arguments)
        return before, current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_a_new_thread).result() == (None, None)


# It uses no kernel of CuPy's, and no pool, since those would not outlive their context.
PROLOGUE = """
    import ctypes, cupy, numpy as np, pytest, foveal
    driver = ctypes.CDLL("libcuda.so.1")
    cupy.cuda.set_allocator(None)
    cupy.cuda.set_pinned_memory_allocator(None)

    def put(values):
        array = cupy.empty(values.shape, values.dtype)
        array.set(values)
        return array

    def attend():
        q = put(np.ones((1, 300, 1, 128), np.float16))
        out = foveal.attention(q, q, q, kv_lens=put(np.array([301])))
        with pytest.raises(ValueError, match="kv_lens"):
            foveal.raise_pending_errors()
        assert (out.get() == 1).all()
"""


def run_with_cupy(program):
    pytest.importorskip("cupy")
    source = textwrap.dedent(PROLOGUE) + textwrap.dedent(program)
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_callers_own_context_stays_current():
    run_with_cupy("""
        attend()
        own, current = ctypes.c_void_p(), ctypes.c_void_p()
        assert driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
        foveal.raise_pending_errors(0)  # a call with arrays would have CuPy select the device
        assert driver.cuCtxGetCurrent(ctypes.byref(current)) == 0
        assert current.value == own.value
    """)


def test_calls_work_after_a_reset():
    run_with_cupy("""
        attend()
        assert driver.cuDevicePrimaryCtxReset_v2(0) == 0
        primary = ctypes.c_void_p()
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0) == 0
        assert driver.cuCtxSetCurrent(primary) == 0
        attend()
    """)
