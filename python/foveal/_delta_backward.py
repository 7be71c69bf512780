"""The delta rule's backward pass without autograd. C++ validates and does the work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from foveal import _library
from foveal._delta_rule import CHUNK_TOKENS, INPUTS, OPTIONS, Decay, unpack_decay
from foveal._frameworks import Array, Framework, dtype_name, framework_of
from foveal._operation import Arguments, Operation
from foveal._tracing import Tensor

_DLPACK_CPU = 1
_ROWS = ("q", "k", "v", "g", "beta")
_PARAMETERS = ("A_log", "dt_bias")
_OPTIONAL = ("state", *_PARAMETERS)

DELTA_BACKWARD = Operation(
    "delta_rule_backward",
    (*INPUTS, "saved", "d_out", "d_final_state"),
    ("d_q", "d_k", "d_v", "d_g", "d_beta", "d_state", "d_A_log", "d_dt_bias"),
    OPTIONS,
)
# By input. A name that is built at run time is not interned, and would miss the direct call.
_GRADIENT_NAMES = dict(zip((*_ROWS, *_OPTIONAL), DELTA_BACKWARD.outputs, strict=True))


class DeltaGradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    state: Array | None
    A_log: Array | None
    dt_bias: Array | None


def delta_rule_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    d_final_state: Array | None = None,
    saved: Array | None = None,
    state: Array | None = None,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    sigmoid_beta: bool = False,
    decay: Decay | None = None,
    allow_neg_eigval: bool = False,
    grads: Sequence[Array] | None = None,
) -> DeltaGradients:
    """The gradients of `delta_rule`, whose other arguments it takes. They repeat bit for bit.

    Args:
        d_out: the loss's gradient with respect to out, of v's shape and type.
        d_final_state: the loss's gradient with respect to the final state. Zeros if absent.
        saved: what the forward call wrote to its `saved`. Without it, that is computed again.
        grads: buffers (d_q, d_k, d_v, d_g, d_beta) of the inputs' types, which are overwritten.

    Returns:
        Each input's gradient, of its shape, or None if the input is absent. Those of `A_log` and
        `dt_bias` are fp32, and the others have their input's type.
    """
    framework = framework_of("q", q)
    call = {
        "q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens, "state": state,
        "saved": saved, "d_out": d_out, "d_final_state": d_final_state, "scale": scale,
        "normalize_qk": normalize_qk, "sigmoid_beta": sigmoid_beta,
        "allow_neg_eigval": allow_neg_eigval,
    }  # fmt: skip
    if decay is not None:
        unpack_decay(call, decay)
    for name in _ROWS:
        framework.require(name, call[name])
    inputs = {name: call.get(name) for name in _GRADIENT_NAMES}

    if grads is None and DELTA_BACKWARD.takes_op(call):
        wanted = {f"{name}_gradient": inputs[name] is not None for name in _OPTIONAL}
        results = DELTA_BACKWARD.compute("delta_rule_backward", call, **wanted)
        pairs = zip(inputs.values(), results, strict=True)
        return DeltaGradients(*[None if x is None else result for x, result in pairs])

    given = {} if grads is None else _adopted(framework, grads)
    new = empty_gradients(framework, {n: x for n, x in inputs.items() if f"d_{n}" not in given})
    DELTA_BACKWARD.run(call | given | new)
    results = [None if x is None else framework.result(q, x) for x in new.values()]
    return DeltaGradients(*given.values(), *results)


def delta_saved_size(q: Array, v: Array, beta: Array, cu_seqlens: Array | None = None) -> int:
    """The elements that `saved` needs in a call with these arguments. On the CPU it is 0."""
    framework = framework_of("q", q)
    for name, array in (("v", v), ("beta", beta), ("cu_seqlens", cu_seqlens)):
        if array is not None or name != "cu_seqlens":
            framework.require(name, array)
    rank = 4 if cu_seqlens is None else 3
    for name, array in (("q", q), ("v", v)):
        if len(array.shape) != rank:
            raise ValueError(f"{name} must have {rank} axes, got shape {list(array.shape)}")
    if cu_seqlens is not None and (len(cu_seqlens.shape) != 1 or cu_seqlens.shape[0] == 0):
        raise ValueError(f"cu_seqlens must be N + 1 offsets, got shape {list(cu_seqlens.shape)}")
    return saved_size(q, v, beta, cu_seqlens, is_on_gpu(q))


def is_on_gpu(array: Array) -> bool:
    if _library.current.is_emulated:
        return True
    if isinstance(array, Tensor):
        return bool(array.is_cuda)
    return bool(array.__dlpack_device__()[0] != _DLPACK_CPU)


def saved_size(q: Array, v: Array, beta: Array, cu_seqlens: Array | None, on_gpu: bool) -> int:
    """That of src/core/delta_saved.h, for shapes that may be symbols. 0 if C++ will refuse them."""
    try:
        *batch, tokens, value_heads, value_dim = v.shape
        key_dim, per_channel = q.shape[-1], len(beta.shape) == len(v.shape)
        if cu_seqlens is None:
            records = batch[0] * ((tokens + CHUNK_TOKENS - 1) // CHUNK_TOKENS)
        else:
            records = tokens // CHUNK_TOKENS + cu_seqlens.shape[0] - 1
    except (AttributeError, IndexError, ValueError):
        return 0
    if not on_gpu or per_channel or dtype_name(q.dtype) == "float32":
        return 0
    if key_dim % 8 or value_dim % 8 or records < 0:
        return 0
    size: int = records * value_heads * _padded(value_dim) * (_padded(key_dim) + CHUNK_TOKENS)
    return size


def empty_gradients(framework: Framework, inputs: Arguments) -> dict[str, Any]:
    """A buffer for each input's gradient, under the name that C++ gives it."""
    buffers = {}
    for name, x in inputs.items():
        if x is not None:
            framework.require(name, x)
        dtype = "float32" if name in _PARAMETERS else None
        buffers[_GRADIENT_NAMES[name]] = None if x is None else framework.empty(x, x.shape, dtype)
    return buffers


def _padded(size: int) -> int:
    return (size + 15) // 16 * 16


def _adopted(framework: Framework, grads: Sequence[Array]) -> Arguments:
    names = DELTA_BACKWARD.outputs[: len(_ROWS)]
    if not isinstance(grads, (tuple, list)):
        raise TypeError(f"grads must be a tuple ({', '.join(names)}), got {type(grads).__name__}")
    if len(grads) != len(names):
        raise ValueError(f"grads must be five arrays ({', '.join(names)}), got {len(grads)}")
    for name, buffer in zip(names, grads, strict=True):
        framework.adopt_output(name, buffer)
    return dict(zip(names, grads, strict=True))
