"""Softmax attention. These functions allocate results; C++ validates and does the rest."""

from typing import Any, TypeAlias

from foveal import _library
from foveal._block_mask import ARRAY_NAMES, BlockMask
from foveal._frameworks import Array, DType, Framework, dtype_name, float_type_name, framework_of
from foveal._operation import Operation, parse_options, refusal_of_gradient
from foveal._quantize import Quantized, scale_array
from foveal._state import State
from foveal._tracing import Tensor, is_traced, takes_op, torch

Window: TypeAlias = tuple[int | None, int | None]

OTHER_INPUTS = ("cu_seqlens_q", "cu_seqlens_k", "kv_lens", "q_lens", "mask", "sinks")
SCALES = ("q_scale", "k_scale", "v_scale")
_SCORE_OPTIONS = (
    "bool causal, SymInt? window_left, SymInt? window_right, SymInt? q_offset, float? scale, "
    "float? softcap"
)
_PATTERN_OPTIONS = (
    "SymInt? block_rows, SymInt? block_keys, SymInt? mask_rows, SymInt? mask_keys, "
    "SymInt? kv_blocks"
)
OPTIONS = f"{_SCORE_OPTIONS}, {_PATTERN_OPTIONS}"
# What the forward and the backward export read first, and last.
FIRST_ARGUMENTS = (
    "q", "k", "v", "out", *(name for _, name in parse_options(_SCORE_OPTIONS)), "lse",
    *OTHER_INPUTS,
)  # fmt: skip
LAST_ARGUMENTS = (*(name for _, name in parse_options(_PATTERN_OPTIONS)), *ARRAY_NAMES)

ATTENTION = Operation(
    "attention",
    ("q", "k", "v", *OTHER_INPUTS, *ARRAY_NAMES, *SCALES),
    ("out", "lse", "row_max", "row_sum"),
    OPTIONS,
    order=(*FIRST_ARGUMENTS, "row_max", "row_sum", "stream", "allocate", *SCALES, *LAST_ARGUMENTS),
    differentiable=("q", "k", "v", "sinks"),
)
_NO_PATTERN = (None,) * len(ARRAY_NAMES), (None,) * len(parse_options(_PATTERN_OPTIONS))
_NO_SCALES = (None,) * len(SCALES)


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
    deterministic: bool = False,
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
        deterministic: torch's gradients repeat bit for bit, whatever torch's own setting.

    Returns:
        out, or (out, lse).
    """
    if type(q) is Tensor and out_dtype is None and not is_traced():
        if out is not None:
            framework_of("q", q).adopt_output("out", out)
        left, right = (None, None) if window is None else window_sides(window)
        result = _library.current.direct["attention"](
            q, k, v, out, causal, left, right, q_offset, scale, softcap,
            True if return_lse else None, cu_seqlens_q, cu_seqlens_k, kv_lens, q_lens, mask, sinks,
        )  # fmt: skip
        if result is not None:
            return result

    call = AttentionCall(
        q, k, v, causal=causal, window=window, q_offset=q_offset, mask=mask, scale=scale,
        softcap=softcap, sinks=sinks, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        q_lens=q_lens, kv_lens=kv_lens,
    )  # fmt: skip
    if out is None and takes_op(call.inputs):
        results = call.compute("attention", torch_type("out_dtype", out_dtype), deterministic)
        return results if return_lse else results[0]

    framework, q = call.framework, call.q
    buffer = output_buffer(framework, q, call.v, out, "out_dtype", out_dtype)
    lse = framework.empty_per_row(q) if return_lse else None
    call.run(buffer, lse)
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
    deterministic: bool = False,
) -> State:
    """As `attention`, but the output is left un-normalised, against each row's exact maximum.

    It takes no sinks: they enter once, in the last `merge`.

    Args:
        acc_dtype: the type of a newly allocated `acc`. float16 can overflow over many keys.
        out: a buffer for `acc`, of any of the three float types.
    """
    call = AttentionCall(
        q, k, v, causal=causal, window=window, q_offset=q_offset, mask=mask, scale=scale,
        softcap=softcap, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, q_lens=q_lens,
        kv_lens=kv_lens,
    )  # fmt: skip
    if out is None and takes_op(call.inputs):
        dtype = torch_type("acc_dtype", acc_dtype)
        return State(*call.compute("attention_state", dtype, deterministic))

    framework, q = call.framework, call.q
    if out is not None and acc_dtype == "float32":
        acc_dtype = None  # the default gives way to the buffer's own type
    acc = output_buffer(framework, q, call.v, out, "acc_dtype", acc_dtype)
    row_max = framework.empty_per_row(q)
    row_sum = framework.empty_per_row(q)
    call.run(acc, None, row_max, row_sum)
    if out is None:
        out = framework.result(q, acc)
    return State(out, framework.result(q, row_max), framework.result(q, row_sum))


def attention_into(
    *,
    out: Array,
    lse: Array | None = None,
    row_max: Array | None = None,
    row_sum: Array | None = None,
    **arguments: Any,
) -> None:
    """The C++ call, which allocates nothing. The other arguments are `attention`'s inputs.

    With `row_max` and `row_sum`, `out` is not normalised.
    """
    if out is None:
        raise TypeError("out must be an array, got None")
    AttentionCall(**arguments).run(out, lse, row_max, row_sum)


class AttentionCall:
    """The inputs and options of `ATTENTION`: any `Quantized` and `BlockMask` is taken apart."""

    __slots__ = ("_is_plain", "framework", "inputs", "options", "q", "v")

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool = False,
        window: Window | None = None,
        q_offset: int | None = None,
        mask: Any = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        cu_seqlens_q: Array | None = None,
        cu_seqlens_k: Array | None = None,
        q_lens: Array | None = None,
        kv_lens: Array | None = None,
    ) -> None:
        is_scaled = isinstance(q, Quantized) or isinstance(k, Quantized) or isinstance(v, Quantized)
        scales: Any = _NO_SCALES
        if is_scaled:
            scales = [x.scale if isinstance(x, Quantized) else None for x in (q, k, v)]
            q, k, v = (x.data if isinstance(x, Quantized) else x for x in (q, k, v))
        self.q, self.v = q, v
        self.framework = framework = framework_of("q", q)
        if is_scaled:
            scales = [scale_array(framework, q, each) for each in scales]

        left, right = (None, None) if window is None else window_sides(window)
        pattern: Any
        sizes: tuple[int | None, ...]
        pattern, sizes = _NO_PATTERN
        self._is_plain = not is_scaled
        if isinstance(mask, BlockMask):
            sight = (causal, left, right, q_offset, q_lens, kv_lens)
            pattern, sizes = mask.arrays_for(framework, q, sight), mask.sizes
            mask, self._is_plain = None, False

        self.inputs = (
            q, k, v, cu_seqlens_q, cu_seqlens_k, kv_lens, q_lens, mask, sinks, *pattern, *scales,
        )  # fmt: skip
        self.options = (causal, left, right, q_offset, scale, softcap, *sizes)

    def run(
        self,
        out: Array,
        lse: Array | None,
        row_max: Array | None = None,
        row_sum: Array | None = None,
    ) -> None:
        arrays = (*self.inputs, out, lse, row_max, row_sum)
        ATTENTION.run(self.framework, arrays, self.options, direct=self._is_plain)

    def compute(self, op: str, dtype: DType, deterministic: bool, heads_first: bool = False) -> Any:
        """Calls a functional op. With `heads_first`, out lies in memory as [B, H, L, Dv]."""
        self.framework.require("k", self.inputs[1])
        self.framework.require("v", self.v)
        if self.framework.is_fp8(self.q) and torch.is_grad_enabled():
            for name, array in zip(ATTENTION.inputs, self.inputs, strict=True):
                if isinstance(array, Tensor) and array.requires_grad:
                    raise refusal_of_gradient(name, "FP8 attention has no backward pass")
        return ATTENTION.compute(op, self.inputs, self.options, dtype, heads_first, deterministic)


def torch_type(argument: str, dtype: DType | None) -> DType | None:
    return None if dtype is None else getattr(torch, float_type_name(argument, dtype))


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


def window_sides(window: Any) -> Window:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"window must be a pair (left, right), got {window!r}") from None
    return left, right
