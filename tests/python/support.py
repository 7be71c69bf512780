"""Ways to reach each back end, and small helpers that the tests share."""

import contextlib
import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from foveal import _frameworks, _library, reference
from foveal.check.case import gaussian
from foveal.check.compare import BOUNDS
from foveal.check.memory import Device, Host, Layout, Placed, TorchDevice

EMULATED_LIBRARY = _library.Library(
    _library.current.path.resolve().with_name("libfoveal_ffi_emulated.so")
)


@dataclass
class BackEnd:
    name: str
    device: Device

    def put(self, values, dtype=None):
        """A copy where this back end can use it, with poison around it."""
        return Placed(self.device, np.asarray(values, dtype), Layout()).array

    def qkv(self, *args, **kwargs):
        return [self.put(array) for array in qkv(*args, **kwargs)]


def leaving_no_error(back_end):
    """A bad index that the test did not expect fails it, and never the next one."""
    try:
        yield back_end
    finally:
        foveal.raise_pending_errors()


@contextlib.contextmanager
def reports(operation, argument):
    """The calls inside raise nothing, and leave the device with an error about this argument."""
    yield
    with pytest.raises(ValueError, match=f"earlier call of {operation} on cuda:0, {argument} "):
        foveal.raise_pending_errors()


def has_hopper_kernels():
    return any(device.endswith("Hopper's kernels") for device in foveal.info().devices[:1])


@contextlib.contextmanager
def takes(back_end, route):
    """A call inside must take this route, if the back end has it."""
    with foveal.trace() as launches:
        yield launches
    if back_end.name != "cpu" and ("sm90" not in route or has_hopper_kernels()):
        assert route in {launch.route for launch in launches}


@contextlib.contextmanager
def plain_cpu():
    yield BackEnd("cpu", Host())


@contextlib.contextmanager
def emulated():
    """NumPy arrays go through the GPU's launchers and kernels. Scratch is poisoned and guarded."""
    if not EMULATED_LIBRARY.path.is_file():
        pytest.skip("the emulated library is not built (FOVEAL_BUILD_TESTS)")
    blocks = []

    def scratch(_, size):
        blocks.append(Placed(Host(), np.full(size // 4 + 1, np.nan, np.float32), Layout()))
        return blocks[-1].array

    with _library.using(EMULATED_LIBRARY), mock.patch.object(_frameworks.NumPy, "scratch", scratch):
        yield from leaving_no_error(BackEnd("emulator", Host()))
    for block in blocks:
        block.read("scratch")


@contextlib.contextmanager
def on_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch cannot use the GPU")
    yield from leaving_no_error(BackEnd("gpu", TorchDevice()))
    torch.cuda.synchronize()


class Wrapped:
    """An array library that offers DLPack and little else."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __mul__(self, other):
        return Wrapped(self.array * other.array)

    def __array_namespace__(self):
        return Wrapped

    @staticmethod
    def from_dlpack(source):
        return Wrapped(sys.modules["torch"].from_dlpack(source))


def zeros(*shape, dtype=bfloat16):
    return np.zeros(shape, dtype)


def indices(*values, dtype=np.int32):
    return np.array(values, dtype)


def qkv(rows=(2, 40), kv_rows=(2, 70), heads=4, kv_heads=2, head_dim=64, dtype="bfloat16", seed=0):
    rng = np.random.default_rng(seed)
    q = gaussian(rng, (*rows, heads, head_dim), dtype)
    k, v = (gaussian(rng, (*kv_rows, kv_heads, head_dim), dtype) for _ in "kv")
    return q, k, v


def assert_close(actual, expected, dtype="bfloat16"):
    assert reference.relative_error(actual, expected) <= BOUNDS[dtype]


def assert_same(actual, expected):
    np.testing.assert_array_equal(reference.to_numpy(actual), reference.to_numpy(expected))


def assert_lse_close(actual, expected):
    np.testing.assert_allclose(
        reference.to_numpy(actual), reference.to_numpy(expected), rtol=0, atol=3e-5, equal_nan=False
    )


def assert_refuses(back_end, function, arguments, error, message):
    """The call, with its NumPy arrays put on the back end, raises and leaves `out` as it was."""
    arguments = arguments | {"out": np.full_like(arguments["out"], 3)}
    arguments = {
        name: back_end.put(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }
    with pytest.raises(error, match=message):
        function(**arguments)
    assert (reference.to_numpy(arguments["out"]) == 3).all()


def assert_attends(q, k, v, **options):
    """Calls the public function, checks both its results against the reference and returns them."""
    out, lse = foveal.attention(q, k, v, return_lse=True, **options)
    expected_out, expected_lse = reference.attention(q, k, v, return_lse=True, **options)
    assert_close(out, expected_out, _frameworks.dtype_name(q.dtype))
    assert_lse_close(lse, expected_lse)
    return out, lse
