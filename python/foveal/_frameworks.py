"""What differs between array libraries: lending arrays to C++, allocating, and the stream."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from foveal import _library
from foveal._tracing import Tensor, is_transformed, note_write, torch

Array: TypeAlias = Any
DType: TypeAlias = Any
Shape: TypeAlias = Sequence[int]
# A stream's address, and a function from a byte count to scratch. None lets tvm-ffi supply either.
Context: TypeAlias = tuple[int | None, Callable[[int], Array] | None]

FLOAT_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
FP8_TYPES = {"float8_e4m3fn": ml_dtypes.float8_e4m3fn, "float8_e5m2": ml_dtypes.float8_e5m2}
_RESULT_TYPES = FLOAT_TYPES | FP8_TYPES | {"int32": np.int32}
# The types that NumPy cannot export: an integer type of their size, and DLPack's code for them.
_RELABELLED = {
    np.dtype(ml_dtypes.bfloat16): (np.uint16, 4),
    np.dtype(ml_dtypes.float8_e4m3fn): (np.uint8, 10),
    np.dtype(ml_dtypes.float8_e5m2): (np.uint8, 12),
}
_DLPACK_CPU = 1
_DLPACK_CUDA = 2


def dtype_name(dtype: DType) -> str:
    """The name of a torch, NumPy or array-API element type. A name stands for itself."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def float_type_name(argument: str, dtype: DType) -> str:
    name = dtype_name(dtype)
    if name not in FLOAT_TYPES:
        raise TypeError(f"{argument} must be bfloat16, float16 or float32, got {dtype!r}")
    return name


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")


def refuse_transformed(name: str, tensor: Array) -> None:
    if is_transformed(tensor):
        raise NotImplementedError(
            f"{name} is inside a torch.func transform, but foveal supports none. "
            "Use the batch axis for vmap, and torch.autograd for gradients."
        ) from None


def _is_a(array: object, kind: str) -> bool:
    """`kind` is a type's full name. This imports nothing."""
    module, _, name = kind.rpartition(".")
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


class Framework(ABC):
    """One kind of array. All the arrays of a call are of one kind."""

    array_type: Any

    @abstractmethod
    def lend(self, names: Sequence[str], arrays: Sequence[Array], written: int) -> Sequence[Any]:
        """The arrays as tvm-ffi takes them, with None passed through.

        The call will write to the last `written` of them.
        """

    @abstractmethod
    def empty(self, like: Array, shape: Shape, dtype: str | None) -> Array:
        """A row-major buffer on the device of `like`, and of its type if `dtype` is None."""

    def empty_output(self, q: Array, v: Array, dtype: str | None) -> Array:
        """Shaped like q with v's last axis. The default type is q's, or bfloat16 for FP8."""
        self.require("v", v)
        if dtype is None and self.is_fp8(q):
            dtype = "bfloat16"
        return self.empty(q, tuple(q.shape)[:-1] + tuple(v.shape)[-1:], dtype)

    def empty_per_row(self, like: Array) -> Array:
        """An fp32 buffer shaped like `like` without its last axis."""
        return self.empty(like, tuple(like.shape)[:-1], "float32")

    def is_fp8(self, array: Array) -> bool:
        return bool(array.dtype.itemsize == 1)  # C++ refuses the other types of this size

    def full(self, like: Array, shape: Shape, dtype: str | None, value: float) -> Array:
        """An array of the caller's kind, filled on the device without a synchronisation."""
        buffer = self.empty(like, shape, dtype)
        buffer.fill(value)
        return self.result(like, buffer)

    @abstractmethod
    def from_numpy(self, like: Array, array: Array) -> Array:
        """`array`, of the kind of `like` and on its device. It waits for a copy to a GPU."""

    @abstractmethod
    def with_channels(self, array: Array, channels: int) -> Array:
        """`array`, whose last axis broadcasts to `channels`, with that many adjacent elements."""

    @abstractmethod
    def context(self, like: Array) -> Context:
        """Where work on the device of `like` is queued, and gets its scratch."""

    def call(self, export: str, arguments: Sequence[Any]) -> None:
        """Runs a function of src/binding on arrays from `lend`."""
        getattr(_library.current, export)(*arguments)

    def call_or_explain(
        self, export: str, arguments: Sequence[Any], names: Sequence[str], arrays: Sequence[Array]
    ) -> None:
        """As `call`. `names` and `arrays` are what `lend` was given."""
        try:
            self.call(export, arguments)
        except (BufferError, RuntimeError):
            self.explain_failure(names, arrays)
            raise

    def result(self, like: Array, buffer: Array) -> Array:
        """A buffer from `empty`, once written, as the kind of array that the caller passed."""
        return buffer

    def adopt_output(self, name: str, array: Array) -> None:
        """The caller has passed `array` to be overwritten."""
        self.require(name, array)

    def explain_failure(self, names: Sequence[str], arrays: Sequence[Array]) -> None:  # noqa: B027
        """Raises a clearer error, if a call failed because an array has no DLPack form."""

    def require(self, name: str, array: object) -> None:
        if not isinstance(array, self.array_type):
            raise TypeError(
                f"{name} must be a {_type_name(self.array_type)} like the other arrays, "
                f"got {_type_name(type(array))}"
            )


class Torch(Framework):
    """tvm-ffi reads tensors, the current stream and the allocator straight from torch's C side."""

    def __init__(self) -> None:
        self.array_type = Tensor
        self._empty_like = torch.empty_like
        self._dtypes = {name: name and getattr(torch, name) for name in (None, *_RESULT_TYPES)}

    def lend(self, names: Sequence[str], arrays: Sequence[Array], written: int) -> Sequence[Any]:
        for array in arrays:
            if array is not None and (type(array) is not Tensor or array.is_neg()):
                return self._inspected(names, arrays, written)
        return arrays

    def _inspected(self, names: Sequence[str], arrays: Sequence[Array], written: int) -> list[Any]:
        """DLPack would drop the sign of a lazily negated view, such as `z.conj().imag`."""
        lent = list(arrays)
        for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
            if array is None:
                continue
            self.require(name, array)
            if array.is_neg():
                if index >= len(arrays) - written:
                    raise ValueError(f"{name} must be writeable, got a lazily negated view")
                lent[index] = array.resolve_neg()
        return lent

    def adopt_output(self, name: str, array: Array) -> None:
        self.require(name, array)
        note_write(array)

    # These three are shaped by speed: slicing a torch.Size, or passing a shape as one argument,
    # takes about as long as the allocation.
    def empty(self, like: Array, shape: Shape, dtype: str | None) -> Array:
        sizes: Sequence[Any] = shape or [()]
        return like.new_empty(*sizes, dtype=self._dtypes[dtype])

    def empty_output(self, q: Array, v: Array, dtype: str | None) -> Array:
        if dtype is None and type(v) is self.array_type and q.dtype.itemsize > 1:
            try:
                shape, value_dim = q.shape, v.shape[-1]
                if shape[-1] == value_dim and q.is_contiguous():
                    return self._empty_like(q)
                *rows, _ = shape
                return q.new_empty(*rows, value_dim)
            except IndexError:
                pass  # a scalar, which C++ will refuse by name
        return super().empty_output(q, v, dtype)

    def empty_per_row(self, like: Array) -> Array:
        sizes = [*like.shape][:-1] or [()]
        return like.new_empty(*sizes, dtype=torch.float32)

    def full(self, like: Array, shape: Shape, dtype: str | None, value: float) -> Array:
        return like.new_full(shape, value, dtype=self._dtypes[dtype])

    def from_numpy(self, like: Array, array: Array) -> Array:
        return torch.as_tensor(array, device=like.device)

    def with_channels(self, array: Array, channels: int) -> Array:
        array = array.expand(*array.shape[:-1], channels)
        return array if array.stride(-1) == 1 else array.contiguous()

    def explain_failure(self, names: Sequence[str], arrays: Sequence[Array]) -> None:
        for name, array in zip(names, arrays, strict=True):
            if array is None:
                continue
            refuse_transformed(name, array)
            if array.device.type not in ("cpu", "cuda") or array.layout != torch.strided:
                raise NotImplementedError(
                    f"{name} must be a strided tensor on the CPU or a CUDA device, "
                    f"got {array.layout} on {array.device}"
                ) from None

    def context(self, like: Array) -> Context:
        return None, None


class NumPy(Framework):
    array_type = np.ndarray

    def __init__(self) -> None:
        self._from_dlpack = _library.tvm_ffi.from_dlpack

    def lend(self, names: Sequence[str], arrays: Sequence[Array], written: int) -> Sequence[Any]:
        first_written = len(arrays) - written
        return [
            None if array is None else self._lend_one(name, array, index >= first_written)
            for index, (name, array) in enumerate(zip(names, arrays, strict=True))
        ]

    def _lend_one(self, name: str, array: Array, written: bool) -> Any:
        self.require(name, array)
        if written and not getattr(array.flags, "writeable", True):
            raise ValueError(f"{name} must be writeable, got a read-only array")
        try:
            return self.export(array)
        except BufferError as error:
            raise TypeError(f"{name}, of type {array.dtype}, has no DLPack form: {error}") from None

    def export(self, array: Array) -> Any:
        if array.dtype not in _RELABELLED:
            return self._from_dlpack(self._capsule(array))
        bits, code = _RELABELLED[array.dtype]
        tensor = self._from_dlpack(self._capsule(array.view(bits)))
        _library.current.relabel(tensor, code)
        return tensor

    def _capsule(self, array: Array) -> object:
        return array.__dlpack__(max_version=(1, 0))  # older versions exclude read-only arrays

    def empty(self, like: Array, shape: Shape, dtype: str | None) -> Array:
        return np.empty(shape, like.dtype if dtype is None else _RESULT_TYPES[dtype])

    def from_numpy(self, like: Array, array: Array) -> Array:
        return array

    def with_channels(self, array: Array, channels: int) -> Array:
        if array.shape[-1:] == (channels,) and array.strides[-1] == array.itemsize:
            return array
        buffer = self.empty(array, (*array.shape[:-1], channels), None)
        buffer[...] = array
        return buffer

    def context(self, like: Array) -> Context:
        return None, self.scratch

    def scratch(self, size: int) -> Array:
        return np.empty(size, np.uint8)


class CuPy(NumPy):
    def __init__(self) -> None:
        import cupy

        super().__init__()
        self.array_type = cupy.ndarray
        self._cupy = cupy

    def _capsule(self, array: Array) -> object:
        return array.__dlpack__(stream=-1)  # no ordering is needed: we run on CuPy's own stream

    def empty(self, like: Array, shape: Shape, dtype: str | None) -> Array:
        with like.device:
            return self._cupy.empty(shape, like.dtype if dtype is None else _RESULT_TYPES[dtype])

    def from_numpy(self, like: Array, array: Array) -> Array:
        with like.device:
            return self._cupy.asarray(array, blocking=True)

    def context(self, like: Array) -> Context:
        def scratch(size: int) -> Any:
            with like.device:
                return self.export(self._cupy.empty(size, np.uint8))

        with like.device:
            return self._cupy.cuda.get_current_stream().ptr, scratch


class Foreign(Framework):
    """Any other DLPack array. It may be immutable, and DLPack names no allocator or current stream.

    So results are computed in NumPy's buffers or, on a GPU, in CuPy's and on CuPy's stream, and are
    handed over with the library's `from_dlpack`, which orders the two streams.
    """

    def __init__(self, array_type: type) -> None:
        self.array_type = array_type
        self._from_dlpack = _library.tvm_ffi.from_dlpack

    @staticmethod
    def _stand_in(like: Array) -> tuple[Framework, Array]:
        """The framework that allocates for `like`, and an empty array of it on the same device."""
        device_type, index = like.__dlpack_device__()
        if device_type == _DLPACK_CPU:
            array = np.empty(0)
        elif device_type == _DLPACK_CUDA:
            try:
                import cupy
            except ImportError:
                raise NotImplementedError(
                    f"a {_type_name(type(like))} on a GPU needs CuPy, for a stream and an "
                    "allocator. Install it, or pass torch tensors."
                ) from None
            with cupy.cuda.Device(index):
                array = cupy.empty(0)
        else:
            raise NotImplementedError(
                f"arrays must be on the CPU or a CUDA device, got DLPack device type {device_type}"
            )
        return framework_of("array", array), array

    def lend(self, names: Sequence[str], arrays: Sequence[Array], written: int) -> Sequence[Any]:
        stream, _ = self.context(arrays[0])
        ordering = {} if stream is None else {"stream": stream or 1}  # DLPack's default stream is 1
        lent: list[Any] = []
        for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
            is_written = index >= len(arrays) - written
            if array is None:
                lent.append(None)
            elif not isinstance(array, self.array_type) and is_written:
                lent.extend(framework_of(name, array).lend([name], [array], 1))
            elif is_written and stream is not None:
                raise NotImplementedError(
                    f"{name} must be a torch or CuPy array on a GPU, got {_type_name(type(array))}"
                )
            elif is_written and _is_a(array, "jax.Array"):
                raise TypeError(
                    f"{name} must be writeable, got a JAX array. foveal.jax returns new arrays."
                )
            else:
                self.require(name, array)
                lent.append(self._from_dlpack(array.__dlpack__(**ordering)))
        return lent

    def empty(self, like: Array, shape: Shape, dtype: str | None) -> Array:
        framework, array = self._stand_in(like)
        return framework.empty(array, shape, dtype or float_type_name("the inputs", like.dtype))

    def is_fp8(self, array: Array) -> bool:
        return dtype_name(array.dtype) in FP8_TYPES

    def from_numpy(self, like: Array, array: Array) -> Array:
        framework, stand_in = self._stand_in(like)
        return self.result(like, framework.from_numpy(stand_in, array))

    def with_channels(self, array: Array, channels: int) -> Array:
        if tuple(array.shape)[-1:] == (channels,):
            return array
        return array * self.full(array, (channels,), None, 1)

    def context(self, like: Array) -> Context:
        framework, array = self._stand_in(like)
        return framework.context(array)

    def result(self, like: Array, buffer: Array) -> Array:
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules[type(like).__module__.partition(".")[0]]
        if isinstance(buffer, np.ndarray) and buffer.dtype in _RELABELLED:
            (buffer,) = framework_of("out", buffer).lend(["out"], [buffer], 1)
        return library.from_dlpack(buffer)


_by_type: dict[type, Framework] = {}
_TORCH: Any = torch and Torch()


def framework_of(name: str, array: object) -> Framework:
    if isinstance(array, Tensor):  # apart, so that a compiled graph does not depend on the table
        return _TORCH  # type: ignore[no-any-return]
    try:
        return _by_type[type(array)]
    except KeyError:
        framework = _by_type[type(array)] = _identify(name, array)
        return framework


def _identify(name: str, array: object) -> Framework:
    if isinstance(array, np.ndarray):
        return NumPy()
    if _is_a(array, "cupy.ndarray"):
        return CuPy()
    if _is_a(array, "jax.core.Tracer"):
        raise TypeError(f"{name} is being traced by JAX: call foveal.jax's function of this name")
    if hasattr(array, "__dlpack__"):
        return Foreign(type(array))
    raise TypeError(
        f"{name} must be a torch tensor, a NumPy array or another array with DLPack, "
        f"got {_type_name(type(array))}"
    )
