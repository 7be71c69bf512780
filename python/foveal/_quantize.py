"""FP8 arrays with their scales."""

import math
from typing import Any, NamedTuple

from foveal._frameworks import FP8_TYPES, Array, DType, Framework, dtype_name, framework_of
from foveal._operation import Arguments, Operation
from foveal._tracing import is_number, takes_op, torch

_SHORT_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
# One export, to which the scale is an output or an input.
QUANTIZE = Operation("quantize", ("x",), ("scale", "out"), "bool find_scale")
QUANTIZE_BY = Operation(
    "quantize_by", ("x", "scale"), ("out",), "bool find_scale", export="quantize"
)


class Quantized(NamedTuple):
    """The numbers data * scale, where `data` is FP8.

    `scale` is a number, or an fp32 array that broadcasts against `data` and is constant along the
    last axis. `attention` needs it constant along the tokens too.
    """

    data: Array
    scale: Any


def quantize(
    x: Array,
    dtype: DType = "e4m3",
    *,
    per: str | None = None,
    scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> Quantized:
    """x / scale, rounded to the nearest FP8 number.

    Too large a quotient gives the largest number, and an x that is not finite gives NaN.

    Args:
        x: [B, L, H, D], or packed [T, H, D].
        dtype: "e4m3" or "e5m2", or torch's or ml_dtypes' type.
        per: what shares a scale that is to be found: "tensor", "head" or "batch_head". The default
            is "batch_head", or "head" if x is packed. The scale is their largest finite |x| over
            the type's largest number.
        scale: one to use instead: a number, or an fp32 array that broadcasts against x and is
            constant along the last axis.
        out: a buffer for the data, or a `Quantized` with one for the scale to be found too.
    """
    framework = framework_of("x", x)
    name = _fp8_type_name(dtype)
    if per is None:
        per = "batch_head" if len(x.shape) == 4 else "head"
    scale_shape = _scale_shape(per, tuple(x.shape))
    find_scale = scale is None
    if is_number(scale) and not 0 < float(scale) < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale}")
    scale = scale_array(framework, x, scale)
    if out is None and takes_op((x, scale)):
        dtype = getattr(torch, name)
        if find_scale:
            call = {"x": x, "find_scale": True}
            scale, out = QUANTIZE.compute("quantize", call, dtype=dtype, scale_shape=scale_shape)
        else:
            out = QUANTIZE_BY.compute("quantize_by", {"x": x, "scale": scale}, dtype=dtype)
        return Quantized(out, scale)

    found_buffer = None
    if isinstance(out, Quantized):
        if not find_scale:
            raise ValueError("out must be an array when scale is given, got a Quantized")
        framework.adopt_output("out.scale", out.scale)
        if (shape := tuple(out.scale.shape)) != scale_shape:
            raise ValueError(
                f"out.scale must have shape {scale_shape} for per={per!r}, got {shape}"
            )
        out, scale = out
    elif find_scale:
        scale = found_buffer = framework.empty(x, scale_shape, "float32")

    if out is not None:
        framework.adopt_output("out", out)
        if dtype_name(out.dtype) != name:
            raise TypeError(f"out must have the type of dtype, {name}, got {dtype_name(out.dtype)}")
    buffer = framework.empty(x, x.shape, name) if out is None else out

    call = {"x": x, "scale": scale, "out": buffer, "find_scale": find_scale}
    (QUANTIZE if find_scale else QUANTIZE_BY).run(call)
    return Quantized(
        framework.result(x, buffer) if out is None else out,
        scale if found_buffer is None else framework.result(x, found_buffer),
    )


def unpack_quantized(
    call: Arguments, name: str, scale_name: str, framework: Framework, like: Array
) -> None:
    """If `call[name]` is a `Quantized`, its data and its scale take its place."""
    if isinstance(call[name], Quantized):
        call[name], scale = call[name]
        is_array = type(scale) is type(like)
        call[scale_name] = scale if is_array else scale_array(framework, like, scale)


def scale_array(framework: Framework, like: Array, scale: Any) -> Array:
    """A number becomes an array on the device of `like`. Anything else is left for C++ to check."""
    return framework.full(like, (), "float32", float(scale)) if is_number(scale) else scale


def _fp8_type_name(dtype: DType) -> str:
    name = dtype_name(dtype)
    name = _SHORT_NAMES.get(name, name)
    if name not in FP8_TYPES:
        raise TypeError(f"dtype must be e4m3 (float8_e4m3fn) or e5m2 (float8_e5m2), got {dtype!r}")
    return name


def _scale_shape(per: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if per not in ("tensor", "head", "batch_head"):
        raise ValueError(f"per must be 'tensor', 'head' or 'batch_head', got {per!r}")
    if per == "tensor" or len(shape) not in (3, 4):  # C++ refuses another rank by name
        return ()
    if per == "head":
        return (1, 1, shape[-2], 1)[-len(shape) :]
    if len(shape) == 3:
        raise ValueError(f"per must be 'tensor' or 'head' for a packed x {shape}, got {per!r}")
    return shape[0], 1, shape[2], 1
