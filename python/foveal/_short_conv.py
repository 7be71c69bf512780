"""The short convolution. These functions allocate results; C++ validates and does the rest."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from foveal._frameworks import Array, Framework, framework_of
from foveal._operation import Operation

_INPUTS = ("x", "weight", "bias", "cu_seqlens", "state")
_MAX_WIDTH = 4  # foveal::kMaxConvWidth

SHORT_CONV = Operation(
    "short_conv",
    (*_INPUTS, "state_slots"),
    ("out", "final_state"),
    "bool silu",
    differentiable=("x", "weight", "bias", "state"),
)
SHORT_CONV_BACKWARD = Operation(
    "short_conv_backward",
    (*_INPUTS, "d_out", "d_final_state"),
    ("d_x", "d_weight", "d_bias", "d_state"),
    "bool silu",
)


class ShortConvGradients(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None
    state: Array | None


def short_conv(
    x: Array,
    weight: Array,
    *,
    bias: Array | None = None,
    activation: str | None = "silu",
    cu_seqlens: Array | None = None,
    state: Array | None = None,
    state_slots: Array | None = None,
    out: Array | None = None,
    output_final_state: bool = True,
    state_columns: int | None = None,
) -> tuple[Any, Any]:
    """The causal depthwise convolution in front of the delta rule. For each channel and token t:

        out[t] = activation(bias + weight[0] * x[t - W + 1] + ... + weight[W - 1] * x[t])

    Args:
        x: [B, T, C], or [T, C] with `cu_seqlens`, with any strides.
        weight: [C, W], where W is from 1 to 4.
        bias: [C].
        activation: "silu" or None.
        cu_seqlens: [N + 1] offsets of packed sequences.
        state: [N, C, columns] of x's type: each sequence's earlier inputs, oldest first, in W - 1
            to 4 columns. With slots it is a pool of any count. Zeros if absent.
        state_slots: [N] slots of `state`, which is then updated in place. A negative slot is
            padding: that sequence starts from zeros and saves nothing.
        out: a buffer for the output, of x's shape and type.
        output_final_state: if false, no final state is written, even to a pool.
        state_columns: the final state's columns when there is no `state`. The default is W - 1.

    Returns:
        (out, state). The state is the pool itself with `state_slots`, and otherwise a new array.
        It is None without `output_final_state`.
    """
    framework = framework_of("x", x)
    call = {
        "x": x, "weight": weight, "bias": bias, "cu_seqlens": cu_seqlens, "state": state,
        "state_slots": state_slots, "silu": _is_silu(activation),
    }  # fmt: skip
    if state_columns is not None:
        state_columns = _checked_columns(framework, state_columns, call)
    if out is None and state_slots is None and SHORT_CONV.takes_op(call):
        out, final_state = SHORT_CONV.compute(
            "short_conv", call, output_final_state=output_final_state, state_columns=state_columns
        )
        return out, final_state if output_final_state else None

    if out is None:
        buffer = framework.empty(x, x.shape, None)
    else:
        framework.adopt_output("out", out)
        buffer = out
    if state_slots is not None and state is None:
        raise ValueError("state_slots needs a pool of states as state, got None")
    final_state = None
    if output_final_state and state_slots is None:
        final_state = empty_state(framework, call, state_columns)
    elif output_final_state:
        framework.adopt_output("state", state)
        final_state = state

    call["out"], call["final_state"] = buffer, final_state
    SHORT_CONV.run(call)
    if final_state is not None and state_slots is None:
        final_state = framework.result(x, final_state)
    return framework.result(x, buffer) if out is None else out, final_state


def short_conv_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    *,
    bias: Array | None = None,
    activation: str | None = "silu",
    cu_seqlens: Array | None = None,
    state: Array | None = None,
    d_final_state: Array | None = None,
    d_x: Array | None = None,
) -> ShortConvGradients:
    """The gradients of `short_conv`, whose other arguments it takes. They repeat bit for bit.

    Args:
        d_out: the loss's gradient with respect to out, of its shape and type.
        d_final_state: the same for the final state.
        d_x: a buffer for x's gradient, such as a slice of a projection's.

    Returns:
        The gradients of x, weight, bias and state, each of its argument's type, or None.
    """
    framework = framework_of("x", x)
    framework.require("weight", weight)
    call = {
        "x": x, "weight": weight, "bias": bias, "cu_seqlens": cu_seqlens, "state": state,
        "d_out": d_out, "d_final_state": d_final_state, "silu": _is_silu(activation),
    }  # fmt: skip
    if d_x is None and SHORT_CONV_BACKWARD.takes_op(call):
        d_x, d_weight, d_bias, d_state = SHORT_CONV_BACKWARD.compute("short_conv_backward", call)
        return ShortConvGradients(
            d_x, d_weight, None if bias is None else d_bias, None if state is None else d_state
        )
    if d_x is not None:
        framework.adopt_output("d_x", d_x)
    buffers = empty_gradients(framework, call, d_x)
    SHORT_CONV_BACKWARD.run(call | buffers)
    return ShortConvGradients(
        *[b if b is None or b is d_x else framework.result(x, b) for b in buffers.values()]
    )


def empty_state(framework: Framework, call: Mapping[str, Any], columns: int | None) -> Array:
    """A final state for each sequence, or None if C++ will refuse the arguments by name."""
    x, weight, offsets, state = call["x"], call["weight"], call.get("cu_seqlens"), call.get("state")
    if state is not None:
        framework.require("state", state)
        return framework.empty(x, state.shape, None)
    framework.require("weight", weight)
    if offsets is not None:
        framework.require("cu_seqlens", offsets)
    ranks = (len(x.shape), len(weight.shape), None if offsets is None else len(offsets.shape))
    if ranks not in ((3, 2, None), (2, 2, 1)) or not 1 <= weight.shape[1] <= _MAX_WIDTH:
        return None
    count = x.shape[0] if offsets is None else max(offsets.shape[0] - 1, 0)
    shape = (count, x.shape[-1], weight.shape[1] - 1 if columns is None else columns)
    return framework.empty(x, shape, None)


def empty_gradients(
    framework: Framework, call: Mapping[str, Any], d_x: Array | None = None
) -> dict[str, Array | None]:
    buffers = dict.fromkeys(SHORT_CONV_BACKWARD.outputs) | {"d_x": d_x}
    for name in ShortConvGradients._fields:
        array = call.get(name)
        if array is not None and buffers[f"d_{name}"] is None:
            framework.require(name, array)
            buffers[f"d_{name}"] = framework.empty(array, array.shape, None)
    return buffers


def _is_silu(activation: object) -> bool:
    if activation is None:
        return False
    if not isinstance(activation, str) or activation != "silu":
        raise ValueError(f"activation must be 'silu' or None, got {activation!r}")
    return True


def _checked_columns(framework: Framework, columns: Any, call: Mapping[str, Any]) -> int:
    if not isinstance(columns, (int, Integral)):
        raise TypeError(f"state_columns must be an integer, got {type(columns).__name__}")
    weight, state = call["weight"], call["state"]
    framework.require("weight", weight)
    least = min(weight.shape[1], _MAX_WIDTH) - 1 if len(weight.shape) == 2 else 0
    if not max(least, 0) <= int(columns) <= _MAX_WIDTH:
        raise ValueError(f"state_columns must be from {least} to {_MAX_WIDTH}, got {columns}")
    if state is not None:
        framework.require("state", state)
        if len(state.shape) == 3 and state.shape[2] != columns:
            raise ValueError(f"state_columns must be state's {state.shape[2]}, got {columns}")
    return int(columns)
