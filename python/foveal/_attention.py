"""Softmax attention. These functions allocate results; C++ validates and does the rest."""

from typing import Any, TypeAlias

from foveal import _library
from foveal._block_mask import ARRAY_NAMES, SIZE_NAMES, BlockMask
from foveal._dropout import dropout_arguments
from foveal._frameworks import Array, DType, Framework, dtype_name, float_type_name, framework_of
from foveal._operation import EAGER_OPS, Arguments, Operation, refusal_of_gradient
from foveal._quantize import Quantized, unpack_quantized
from foveal._state import State
from foveal._tracing import Tensor, is_traced, torch

Window: TypeAlias = tuple[int | None, int | None]

# What the forward and the backward pass share.
INPUTS = (
    "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "kv_lens", "q_lens", "mask", "sinks",
    "alibi_slopes", "seed_array", *ARRAY_NAMES,
)  # fmt: skip
OPTIONS = (
    "bool causal, SymInt? window_left, SymInt? window_right, SymInt? q_offset, float? scale, "
    f"float? softcap, float? dropout, SymInt? seed, SymInt? {', SymInt? '.join(SIZE_NAMES)}"
)
ATTENTION = Operation(
    "attention",
    (*INPUTS, "q_scale", "k_scale", "v_scale"),
    ("out", "lse", "row_max", "row_sum"),
    f"{OPTIONS}, bool batch_invariant",
    differentiable=("q", "k", "v", "mask", "sinks"),
)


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
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: DType | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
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
        alibi_slopes: fp32 [H] or [B, H]. After any cap, the query at position p adds
            -slope * |p - j| to key j's score.
        sinks: [H] logits that join each row's softmax with a zero value.
        cu_seqlens_q: [B + 1] offsets of the packed queries.
        cu_seqlens_k: [B + 1] offsets of the packed keys.
        q_lens: [B] lengths; a sequence's later queries see no key.
        kv_lens: [B] lengths; a sequence's later keys do not exist.
        dropout: the share of the softmax's weights that become 0. The others are divided by
            1 - dropout.
        seed: chooses those weights: an integer, or an array of one int64 on q's device. For torch
            tensors, None draws it from that device's generator.
        return_lse: also return the fp32 natural-log LSE, shaped like out without its last axis.
        out: a buffer for the output, shaped like q with Dv for D.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or else of q,
            or bfloat16 for FP8.
        deterministic: torch's gradients repeat bit for bit, whatever torch's own setting.
        batch_invariant: a row's results have the same bits whatever else is in the batch, and
            however its sequence's queries are divided among calls.

    Returns:
        out, or (out, lse).
    """
    options = {
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_lens": kv_lens,
        "q_lens": q_lens, "mask": mask, "sinks": sinks, "causal": causal, "q_offset": q_offset,
        "scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes,
    }  # fmt: skip
    if window is not None:
        unpack_window(options, window)
    if batch_invariant is not False:
        options["batch_invariant"] = batch_invariant
    if type(dropout) is not float or dropout:
        options |= dropout_arguments(q, dropout, seed)
    if type(q) is Tensor and out_dtype is None and not is_traced():
        if out is not None:
            options["out"] = out
            framework_of("q", q).adopt_output("out", out)
        elif q.requires_grad and (  # type: ignore[union-attr]
            results := EAGER_OPS["record_attention"](q, k, v, options, deterministic)
        ):
            return results if return_lse else results[0]
        result = _library.current.direct["attention"](options, return_lse, q=q, k=k, v=v)
        if result is not None:
            return result

    framework, call = attention_call(q, k, v, options)
    if out is None and ATTENTION.takes_op(call):
        results = compute("attention", call, torch_type("out_dtype", out_dtype), deterministic)
        return results if return_lse else results[0]

    q = call["q"]
    call["out"] = output_buffer(framework, q, call["v"], out, "out_dtype", out_dtype)
    call["lse"] = framework.empty_per_row(q) if return_lse else None
    ATTENTION.run(call)
    if out is None:
        out = framework.result(q, call["out"])
    return (out, framework.result(q, call["lse"])) if return_lse else out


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
    alibi_slopes: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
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
    options = {
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_lens": kv_lens,
        "q_lens": q_lens, "mask": mask, "causal": causal, "window": window, "q_offset": q_offset,
        "scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes,
        **dropout_arguments(q, dropout, seed),
    }  # fmt: skip
    framework, call = attention_call(q, k, v, options)
    if out is None and ATTENTION.takes_op(call):
        dtype = torch_type("acc_dtype", acc_dtype)
        return State(*compute("attention_state", call, dtype, deterministic))

    q = call["q"]
    if out is not None and acc_dtype == "float32":
        acc_dtype = None  # the default gives way to the buffer's own type
    call["out"] = output_buffer(framework, q, call["v"], out, "acc_dtype", acc_dtype)
    call["row_max"] = row_max = framework.empty_per_row(q)
    call["row_sum"] = row_sum = framework.empty_per_row(q)
    ATTENTION.run(call)
    if out is None:
        out = framework.result(q, call["out"])
    return State(out, framework.result(q, row_max), framework.result(q, row_sum))


def attention_into(q: Any, k: Any, v: Any, **others: Any) -> None:
    """The C++ call, which allocates nothing: `others` has `out` and any more of its outputs.

    With `row_max` and `row_sum`, `out` is not normalised.
    """
    ATTENTION.run(attention_call(q, k, v, others)[1])


def attention_call(q: Any, k: Any, v: Any, options: Arguments) -> tuple[Framework, Arguments]:
    """The arguments of `ATTENTION`: any `Quantized`, window and `BlockMask` is taken apart."""
    call = {"q": q, "k": k, "v": v, **options}
    if isinstance(q, Quantized) or isinstance(k, Quantized) or isinstance(v, Quantized):
        q = q.data if isinstance(q, Quantized) else q
        for name in ("q", "k", "v"):
            unpack_quantized(call, name, f"{name}_scale", framework_of("q", q), q)
    framework = framework_of("q", q)
    if (window := call.pop("window", None)) is not None:
        unpack_window(call, window)
    if isinstance(call.get("mask"), BlockMask):
        call.update(call.pop("mask").arguments_for(framework, call))
    return framework, call


def compute(
    op: str, call: Arguments, dtype: DType, deterministic: bool, heads_first: bool = False
) -> Any:
    """Calls a functional op. With `heads_first`, out lies in memory as [B, H, L, Dv]."""
    framework = framework_of("q", call["q"])
    framework.require("k", call["k"])
    framework.require("v", call["v"])
    if framework.is_fp8(call["q"]) and torch.is_grad_enabled():
        for name, array in call.items():
            if isinstance(array, Tensor) and array.requires_grad:
                raise refusal_of_gradient(name, "FP8 attention has no backward pass")
    return ATTENTION.compute(
        op, call, dtype=dtype, heads_first=heads_first, deterministic=deterministic
    )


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


def unpack_window(call: Arguments, window: Any) -> None:
    call["window_left"], call["window_right"] = window_sides(window)


def window_sides(window: Any) -> Window:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"window must be a pair (left, right), got {window!r}") from None
    return left, right
