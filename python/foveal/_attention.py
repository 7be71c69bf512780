"""Softmax attention. These functions allocate results; C++ validates and does the rest."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from foveal import _library
from foveal._block_mask import ARRAY_NAMES, BlockMask
from foveal._frameworks import (
    DIRECT_TYPES,
    Array,
    DType,
    Framework,
    dtype_name,
    float_type_name,
    framework_of,
)
from foveal._quantize import Quantized, scale_array
from foveal._state import State

Window: TypeAlias = tuple[int | None, int | None]
# The scales of q, k and v, and the block mask. Most calls have none, and pay nothing for them.
_Extras: TypeAlias = tuple[tuple[Any, ...], BlockMask | None]

_INPUTS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "kv_lens", "q_lens", "mask", "sinks")
_OUTPUTS = ("out", "lse", "row_max", "row_sum")
_ARRAYS = (*_INPUTS, *_OUTPUTS)
_SCALES = ("q_scale", "k_scale", "v_scale")
_EXTRA_ARRAYS = ("q", *_SCALES, *ARRAY_NAMES)


def attention(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | None = None,
    mask: Array | BlockMask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: DType | None = None,
) -> Any:
    """softmax(scale * q k^T) v over the visible keys. A row that sees none gives 0, and LSE -inf.

    Args:
        q: [B, Lq, H, D], or packed [Tq, H, D] with `cu_seqlens_q`.
        k: [B, Lk, Hkv, D], or packed [Tk, Hkv, D] with `cu_seqlens_k`. Hkv divides H.
        v: as k, with Dv for D. All three may be FP8: `Quantized`, or bare with a scale of 1.
        causal: the query at position p sees keys up to p.
        window: (left, right): it sees keys p - left to p + right. -1 or None leaves a side open.
        q_offset: the first query's position among the keys. The default is Lk - Lq.
        mask: a `BlockMask`, or four axes that broadcast to [B, H, Lq, Lk]: boolean (true is
            visible) or additive.
        scale: the default is D ** -0.5.
        softcap: c turns a score x into c * tanh(x / c), before any mask.
        sinks: [H] logits that join each row's softmax with a zero value.
        cu_seqlens_q: [B + 1] offsets of the packed queries.
        cu_seqlens_k: [B + 1] offsets of the packed keys.
        q_lens: [B] lengths; a sequence's later queries see no key.
        kv_lens: [B] lengths; a sequence's later keys do not exist.
        return_lse: also return the fp32 natural-log LSE, shaped like out without its last axis.
        out: a buffer for the output, shaped like q with Dv for D.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or else of q,
            or bfloat16 for FP8.

    Returns:
        out, or (out, lse).
    """
    if type(q) in DIRECT_TYPES and out_dtype is None:
        if out is not None:
            framework_of("q", q).adopt_output("out", out)
        left, right = (None, None) if window is None else window_sides(window)
        result = _library.current.direct["attention"](
            q, k, v, out, causal, left, right, q_offset, scale, softcap,
            True if return_lse else None, cu_seqlens_q, cu_seqlens_k, kv_lens, q_lens, mask, sinks,
        )  # fmt: skip
        if result is not None:
            return result

    q, k, v, mask, extras = _unwrap(q, k, v, mask)
    framework = framework_of("q", q)
    buffer = output_buffer(framework, q, v, out, "out_dtype", out_dtype)
    lse = framework.empty_per_row(q) if return_lse else None
    inputs = (q, k, v, cu_seqlens_q, cu_seqlens_k, kv_lens, q_lens, mask, sinks)
    outputs = (buffer, lse, None, None)
    _run(framework, inputs + outputs, extras, causal, window, q_offset, scale, softcap)
    if out is None:
        out = framework.result(q, buffer)
    return (out, framework.result(q, lse)) if return_lse else out


def attention_state(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | None = None,
    mask: Array | BlockMask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    acc_dtype: DType = "float32",
    out: Array | None = None,
) -> State:
    """As `attention`, but the output is left un-normalised, against each row's exact maximum.

    It takes no sinks: they enter once, in the last `merge`.

    Args:
        acc_dtype: the type of a newly allocated `acc`. float16 can overflow over many keys.
        out: a buffer for `acc`, of any of the three float types.
    """
    q, k, v, mask, extras = _unwrap(q, k, v, mask)
    framework = framework_of("q", q)
    if out is not None and acc_dtype == "float32":
        acc_dtype = None  # the default gives way to the buffer's own type
    acc = output_buffer(framework, q, v, out, "acc_dtype", acc_dtype)
    row_max = framework.empty_per_row(q)
    row_sum = framework.empty_per_row(q)
    inputs = (q, k, v, cu_seqlens_q, cu_seqlens_k, kv_lens, q_lens, mask, None)
    outputs = (acc, None, row_max, row_sum)
    _run(framework, inputs + outputs, extras, causal, window, q_offset, scale, softcap)
    if out is None:
        out = framework.result(q, acc)
    return State(out, framework.result(q, row_max), framework.result(q, row_sum))


def attention_into(
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    **arrays: Array,
) -> None:
    """The C++ call, which allocates nothing: `arrays` has the inputs, `out`, and optionally `lse`.

    With `row_max` and `row_sum` too, `out` is not normalised.
    """
    q, k, v, *lengths, mask, sinks = (arrays.pop(name, None) for name in _INPUTS)
    outputs = [arrays.pop(name, None) for name in _OUTPUTS]
    if arrays:
        raise TypeError(f"unexpected arguments: {', '.join(arrays)}")
    if outputs[0] is None:
        raise TypeError("out must be an array, got None")
    q, k, v, mask, extras = _unwrap(q, k, v, mask)
    ordered = (q, k, v, *lengths, mask, sinks, *outputs)
    _run(framework_of("q", q), ordered, extras, causal, window, q_offset, scale, softcap)


def output_buffer(
    framework: Framework, q: Array, v: Array, out: Array | None, argument: str, dtype: DType | None
) -> Array:
    name = None if dtype is None else float_type_name(argument, dtype)
    if out is None:
        return framework.empty_output(q, v, name)
    framework.adopt_output("out", out)
    if name is not None and name != dtype_name(out.dtype):
        raise TypeError(f"{argument} must match out's type {dtype_name(out.dtype)}, got {name}")
    return out


def _unwrap(q: Any, k: Any, v: Any, mask: Any) -> tuple[Array, Array, Array, Array, _Extras | None]:
    """Plain arrays in place of any `Quantized` and `BlockMask`, and the rest of what those hold."""
    q_scale = k_scale = v_scale = block_mask = None
    if isinstance(q, Quantized):
        q, q_scale = q
    if isinstance(k, Quantized):
        k, k_scale = k
    if isinstance(v, Quantized):
        v, v_scale = v
    if isinstance(mask, BlockMask):
        mask, block_mask = None, mask
    elif q_scale is None and k_scale is None and v_scale is None:
        return q, k, v, mask, None
    return q, k, v, mask, ((q_scale, k_scale, v_scale), block_mask)


def _lend_extras(framework: Framework, q: Array, extras: _Extras) -> tuple[Any, ...]:
    scales, mask = extras
    arrays = [q, *(scale_array(framework, q, each) for each in scales)]
    arrays += [None] * len(ARRAY_NAMES) if mask is None else mask.arrays_for(framework, q)
    _, q_scale, k_scale, v_scale, *pattern = framework.lend(_EXTRA_ARRAYS, arrays, 0)
    if mask is None:
        return q_scale, k_scale, v_scale
    shape = mask.shape or (None, None)
    return q_scale, k_scale, v_scale, *mask.block, *shape, mask.kv_blocks, *pattern


def window_sides(window: Any) -> Window:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"window must be a pair (left, right), got {window!r}") from None
    return left, right


def _in_order(arrays: Sequence[Any], options: tuple[Any, ...]) -> tuple[Any, ...]:
    """From the order of `_ARRAYS` to the one that C++ reads."""
    q, k, v, *inputs, out, lse, row_max, row_sum = arrays
    return q, k, v, out, *options, lse, *inputs, row_max, row_sum


def _run(
    framework: Framework,
    arrays: tuple[Array | None, ...],
    extras: _Extras | None,
    causal: bool,
    window: Window | None,
    q_offset: int | None,
    scale: float | None,
    softcap: float | None,
) -> None:
    left, right = (None, None) if window is None else window_sides(window)
    options = (causal, left, right, q_offset, scale, softcap)
    like = arrays[0]
    is_direct = extras is None and type(like) in DIRECT_TYPES
    if is_direct and _library.current.direct["attention"](*_in_order(arrays, options)) is not None:
        return
    lent = framework.lend(_ARRAYS, arrays, len(_OUTPUTS))
    rest = () if extras is None else _lend_extras(framework, like, extras)
    try:
        _library.current.attention(*_in_order(lent, options), *framework.context(like), *rest)
    except (BufferError, RuntimeError):
        framework.explain_failure(_ARRAYS, arrays)
        raise
