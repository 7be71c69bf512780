"""Backward passes without autograd. These allocate results; C++ validates and does the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal._attention import INPUTS, OPTIONS, Window, attention_call, torch_type
from foveal._block_mask import BlockMask
from foveal._dropout import dropout_arguments
from foveal._frameworks import Array, DType, Framework, dtype_name, float_type_name, framework_of
from foveal._operation import Arguments, Operation
from foveal._quantize import Quantized
from foveal._tracing import is_number
from foveal._video import TILING_OPTIONS, VIDEO, full_gate, tiling_options

_GRADIENTS = ("d_q", "d_k", "d_v")
ATTENTION_BACKWARD = Operation(
    "attention_backward",
    (*INPUTS, "out", "lse", "d_out", "d_lse", "row_max", "row_sum"),
    (*_GRADIENTS, "d_sinks", "d_mask"),
    f"{OPTIONS}, bool deterministic",
)
VIDEO_BACKWARD = Operation(
    "video_sparse_attention_backward",
    (*VIDEO.inputs, "out", "fine", "lse", "d_out"),
    (*_GRADIENTS, "d_gate"),
    f"{TILING_OPTIONS}, bool deterministic",
)


class Gradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    sinks: Array | None


class VideoGradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    gate: Array | None


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    row_max: Array | None = None,
    row_sum: Array | None = None,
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
    deterministic: bool = False,
    grad_dtype: DType | None = None,
    grads: Sequence[Array] | None = None,
    d_mask: Array | None = None,
) -> Gradients:
    """The gradients of `attention`, whose other arguments it takes. A slope gets none.

    Args:
        d_out: the loss's gradient with respect to out, of its shape and type.
        out: the forward call's result. If it and `lse` are merged over more keys than k holds, the
            gradients are these keys' share.
        lse: the forward call's, from `return_lse=True`.
        d_lse: the loss's gradient with respect to the LSE, fp32.
        row_max: with `row_sum`, those of the merged `State` when k is a share of the keys. They
            keep the sum that a huge LSE has lost.
        row_sum: see `row_max`.
        seed: with `dropout`, the forward call's.
        deterministic: repeat bit for bit on a GPU too, which may be slower.
        grad_dtype: float32, or the inputs' type, which is the default.
        grads: buffers (d_q, d_k, d_v) of one such type, which are overwritten.
        d_mask: a buffer for the gradient of an additive mask, of its shape and any float type.

    Returns:
        The gradients of q, k and v, and the fp32 gradient of `sinks` or None.
    """
    framework, wanted = _check_inputs(q, k, v, grad_dtype)
    if seed is None and is_number(dropout) and dropout > 0:
        raise ValueError("seed must be the forward call's when dropout is given, got None")
    options = {
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_lens": kv_lens,
        "q_lens": q_lens, "mask": mask, "sinks": sinks, "out": out, "lse": lse, "d_out": d_out,
        "d_lse": d_lse, "row_max": row_max, "row_sum": row_sum, "causal": causal, "window": window,
        "q_offset": q_offset, "scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes,
        "deterministic": deterministic, **dropout_arguments(q, dropout, seed),
    }  # fmt: skip
    _, call = attention_call(q, k, v, options)
    if d_mask is not None:
        framework.adopt_output("d_mask", d_mask)
        call["d_mask"] = d_mask
    elif grads is None and ATTENTION_BACKWARD.takes_op(call):
        dtype = torch_type("grad_dtype", wanted)
        d_q, d_k, d_v, d_sinks, _ = ATTENTION_BACKWARD.compute(
            "attention_backward", call, dtype=dtype, heads_first=False, mask_gradient=False
        )
        return Gradients(d_q, d_k, d_v, None if sinks is None else d_sinks)

    _add_buffers(framework, call, grads, wanted)
    if sinks is not None:
        framework.require("sinks", sinks)
        call["d_sinks"] = framework.empty(q, tuple(sinks.shape), "float32")
    ATTENTION_BACKWARD.run(call)
    return Gradients(*_results(framework, call, grads, "d_sinks"))


def video_sparse_attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    blocks: Array,
    fine: Array | None = None,
    grid: Sequence[int] | None = None,
    tile: Sequence[int] = (4, 4, 4),
    gate: Array | float | None = None,
    q_block_sizes: Array | None = None,
    kv_block_sizes: Array | None = None,
    deterministic: bool = False,
    grads: Sequence[Array] | None = None,
) -> VideoGradients:
    """The gradients of `video_sparse_attention`, whose other arguments it takes.

    Args:
        d_out: the loss's gradient with respect to out, of its shape and type.
        out: the forward call's result.
        lse: the forward call's, from `return_lse=True`.
        blocks: the forward call's choice, from `return_blocks=True`. It is a constant.
        fine: what the forward call wrote to its `fine`. Without it, the fine stage runs again for
            the query tiles in which the coarse term is large.
        deterministic: repeat bit for bit on a GPU too, which may be slower.
        grads: buffers (d_q, d_k, d_v) of the inputs' type, which are overwritten.

    Returns:
        The gradients of q, k and v, and that of `gate` or None. The gate's has out's shape: sum it
        over the axes along which the gate broadcasts.
    """
    framework, _ = _check_inputs(q, k, v, None)
    tiling = tiling_options(tile, grid)
    has_gate = gate is not None and len(q.shape) == 4  # or else C++ refuses q by name
    if has_gate:
        gate = full_gate(framework, q, gate, q.shape[-1])
    call = {
        "q": q, "k": k, "v": v, "q_block_sizes": q_block_sizes, "kv_block_sizes": kv_block_sizes,
        "blocks": blocks, "gate": gate, "out": out, "fine": fine, "lse": lse, "d_out": d_out,
        **tiling, "deterministic": deterministic,
    }  # fmt: skip
    if grads is None and VIDEO_BACKWARD.takes_op(call):
        d_q, d_k, d_v, d_gate = VIDEO_BACKWARD.compute(
            "video_sparse_attention_backward", call, gate_gradient=has_gate, heads_first=False
        )
        return VideoGradients(d_q, d_k, d_v, d_gate if has_gate else None)

    _add_buffers(framework, call, grads, None)
    call["d_gate"] = framework.empty(q, tuple(q.shape), None) if has_gate else None
    VIDEO_BACKWARD.run(call)
    return VideoGradients(*_results(framework, call, grads, "d_gate"))


def _check_inputs(
    q: Array, k: Array, v: Array, dtype: DType | None
) -> tuple[Framework, str | None]:
    """The call's framework, and the name of the gradients' type if one is asked for."""
    inputs = {"q": q, "k": k, "v": v}
    for name, array in inputs.items():
        if isinstance(array, Quantized) or (
            hasattr(array, "dtype") and dtype_name(array.dtype).startswith("float8")
        ):
            raise NotImplementedError(
                f"{name} is FP8, which has no backward pass: "
                "q, k and v must be bfloat16, float16 or float32"
            )
    framework = framework_of("q", q)
    framework.require("k", k)
    framework.require("v", v)
    wanted = None if dtype is None else float_type_name("grad_dtype", dtype)
    if wanted not in (None, "float32", dtype_name(q.dtype)):
        raise TypeError(
            f"grad_dtype must be float32 or q's type {dtype_name(q.dtype)}, got {wanted}"
        )
    return framework, wanted


def _add_buffers(
    framework: Framework, call: Arguments, grads: Sequence[Array] | None, wanted: str | None
) -> None:
    """Says where the gradients of q, k and v go."""
    if grads is None:
        for name, of in zip(_GRADIENTS, ("q", "k", "v"), strict=True):
            call[name] = framework.empty(call["q"], tuple(call[of].shape), wanted)
        return

    if not isinstance(grads, (tuple, list)):
        raise TypeError(f"grads must be a tuple (d_q, d_k, d_v), got {type(grads).__name__}")
    if len(grads) != len(_GRADIENTS):
        raise ValueError(f"grads must be three arrays (d_q, d_k, d_v), got {len(grads)}")
    for name, buffer in zip(_GRADIENTS, grads, strict=True):
        framework.adopt_output(name, buffer)
        if wanted not in (None, dtype_name(buffer.dtype)):
            raise TypeError(
                f"grad_dtype must match {name}'s type {dtype_name(buffer.dtype)}, got {wanted}"
            )
        call[name] = buffer


def _results(
    framework: Framework, call: Arguments, grads: Sequence[Array] | None, last: str
) -> list[Array | None]:
    q, extra = call["q"], call.get(last)
    gradients = [framework.result(q, call[name]) for name in _GRADIENTS] if grads is None else grads
    return [*gradients, None if extra is None else framework.result(q, extra)]
