"""The gated delta rule. These functions allocate results; C++ validates and does the rest."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from foveal import _library
from foveal._frameworks import Array, Framework, framework_of
from foveal._operation import Arguments, Operation, refusal_of_gradient
from foveal._tracing import Tensor, is_traced, note_write, torch

CHUNK_TOKENS = 64  # from one entry of `chunk_states` to the next

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "state")
INPUTS = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "cu_seqlens", "state")
OPTIONS = (
    "SymInt? decay, float? lower_bound, float? scale, bool normalize_qk, bool sigmoid_beta, "
    "bool allow_neg_eigval"
)
DELTA_RULE = Operation(
    "delta_rule",
    (*INPUTS, "state_slots", "step_slots", "accepted_tokens"),
    ("out", "final_state", "chunk_states", "step_states", "saved"),
    OPTIONS,
    differentiable=DIFFERENTIABLE,
)
_FORWARD_ONLY = (
    "state_slots", "accepted_tokens", "step_states", "step_slots", "chunk_states", "out", "saved",
)  # fmt: skip
_SOFTPLUS, _BOUNDED = 1, 2  # foveal::DecayKind


@dataclass(frozen=True, slots=True, eq=False)
class Softplus:
    """The log decay is -exp(A_log) * softplus(g + dt_bias), as in Kimi Linear and Qwen.

    `A_log` is [HV]. `dt_bias` is [HV, K] or [HV * K] for KDA, and [HV] for Gated DeltaNet.
    """

    A_log: Array
    dt_bias: Array | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Bounded:
    """The log decay is lower_bound * sigmoid(exp(A_log) * (g + dt_bias)), as in Kimi K3.

    `lower_bound` is negative. The arrays are shaped as in `Softplus`, and are zero if absent.
    """

    lower_bound: float
    A_log: Array | None = None
    dt_bias: Array | None = None


Decay: TypeAlias = Softplus | Bounded


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    state: Array | None = None,
    state_slots: Array | None = None,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    sigmoid_beta: bool = False,
    decay: Decay | None = None,
    out: Array | None = None,
    allow_neg_eigval: bool = False,
    output_final_state: bool = True,
    chunk_states: Array | None = None,
    step_states: Array | None = None,
    step_slots: Array | None = None,
    accepted_tokens: Array | None = None,
    saved: Array | None = None,
) -> tuple[Any, Any]:
    """Kimi Delta Attention (KDA) or Gated DeltaNet (GDN). For each token, on a [V, K] state S:

        S = S * exp(g);  S = S + outer(beta * (v - S @ k), k);  out = scale * S @ q

    Args:
        q: [B, T, H, K]. With `cu_seqlens`, this and the next four have no batch axis.
        k: as q.
        v: [B, T, HV, V]. H divides HV.
        g: the log decay, or a raw gate with `decay`. [B, T, HV, K] is KDA and [B, T, HV] is GDN.
        beta: [B, T, HV], or [B, T, HV, V].
        state: [N, HV, V, K] initial states, or a pool of any count with slots. Zeros if absent.
        state_slots: [N] slots of `state`, which is then updated in place. A negative slot is
            padding: that sequence starts from zeros and saves nothing in a pool.
        cu_seqlens: [N + 1] offsets of packed sequences.
        scale: the default is K ** -0.5.
        normalize_qk: first divide q and k by sqrt(sum(x ** 2) + 1e-6).
        sigmoid_beta: beta is a logit.
        decay: a `Softplus` or a `Bounded`, to activate g.
        out: a buffer for the output, shaped like v.
        allow_neg_eigval: doubles beta's sigmoid.
        output_final_state: if false, no final state is written, even to a pool.
        chunk_states: [count, HV, V, K]: receives the state before tokens 0, 64, ... of each
            sequence, one sequence after another.
        step_states: [count, HV, V, K]: receives the state after each token. It may be `state`.
        step_slots: [N, steps]: the slot of `step_states` for each token. A negative one is skipped.
        accepted_tokens: [N]: sequence n starts from state[step_slots[n, accepted_tokens[n] - 1]].
        saved: a bfloat16 vector of `delta_saved_size` elements, for `delta_rule_backward`. Autograd
            keeps its own.

    Returns:
        (out, state). The state is the pool itself with `state_slots`, and otherwise a new fp32
        array. It is None without `output_final_state`.
    """
    call = {
        "q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens, "state": state,
        "state_slots": state_slots, "step_slots": step_slots, "accepted_tokens": accepted_tokens,
        "scale": scale, "normalize_qk": normalize_qk, "sigmoid_beta": sigmoid_beta,
        "allow_neg_eigval": allow_neg_eigval,
    }  # fmt: skip
    if decay is not None:
        unpack_decay(call, decay)
    if (
        type(q) is Tensor
        and out is chunk_states is step_states is saved is None
        and not is_traced()
    ):
        results = _library.current.direct["delta_rule"](call, output_final_state)
        if results is not None:
            if state_slots is not None and output_final_state:
                note_write(state)
            return results  # type: ignore[no-any-return]

    framework = framework_of("q", q)
    if DELTA_RULE.takes_op(call):
        buffers = {
            "step_states": step_states, "chunk_states": chunk_states, "out": out, "saved": saved,
        }  # fmt: skip
        trained = _first_trained(call)
        if trained is not None:
            require_differentiable(trained, {**call, **buffers})
        if state_slots is None and without_backward(buffers) is None:
            op = "delta_rule" if trained is None else "delta_rule_saving"
            results = DELTA_RULE.compute(op, call, output_final_state=output_final_state)
            return results[0], results[1] if output_final_state else None

    if out is None:
        buffer = framework.empty_output(v, v, None)
    else:
        framework.adopt_output("out", out)
        buffer = out
    if state_slots is not None and state is None:
        raise ValueError("state_slots needs a pool of states as state, got None")

    if not output_final_state:
        final_state = None
    elif state_slots is None:
        final_state = empty_state(framework, q, v, cu_seqlens)
    else:
        framework.adopt_output("state", state)
        final_state = state
    if chunk_states is not None:
        framework.adopt_output("chunk_states", chunk_states)
        call["chunk_states"] = chunk_states
    if step_states is not None:
        framework.adopt_output("step_states", step_states)
        call["step_states"] = step_states
    if saved is not None:
        framework.adopt_output("saved", saved)
        call["saved"] = saved

    call["out"], call["final_state"] = buffer, final_state
    DELTA_RULE.run(call)
    if final_state is not None and state_slots is None:
        final_state = framework.result(q, final_state)
    return framework.result(q, buffer) if out is None else out, final_state


def delta_rule_into(*, decay: Decay | None = None, **call: Any) -> None:
    """The C++ call, which allocates nothing: `call` has `out`, and any other results.

    `state` is only read. To update it in place, pass it as `final_state` too.
    """
    if decay is not None:
        unpack_decay(call, decay)
    DELTA_RULE.run(call)


def _first_trained(call: Arguments) -> str | None:
    """The name of a tensor that needs a gradient."""
    if torch.is_grad_enabled():
        for name in DIFFERENTIABLE:
            if getattr(call.get(name), "requires_grad", False):
                return name
    return None


def without_backward(call: Arguments) -> str | None:
    """The name of an argument with which a call has no backward pass."""
    for name in _FORWARD_ONLY:
        if call.get(name) is not None:
            return name
    return None


def require_differentiable(trained: str, call: Arguments) -> None:
    name = without_backward(call)
    if name is not None:
        raise refusal_of_gradient(trained, f"a call with {name} has no backward pass")


def empty_state(framework: Framework, q: Array, v: Array, cu_seqlens: Array | None) -> Array:
    """An fp32 state for each sequence."""
    framework.require("v", v)
    if cu_seqlens is not None:
        framework.require("cu_seqlens", cu_seqlens)
    q_shape, v_shape = q.shape, v.shape
    if len(q_shape) != (4 if cu_seqlens is None else 3):
        return None  # C++ will refuse this, and the next, by name
    try:
        count = q_shape[0] if cu_seqlens is None else max(cu_seqlens.shape[0] - 1, 0)
        return framework.empty(q, (count, v_shape[-2], v_shape[-1], q_shape[-1]), "float32")
    except IndexError:
        return None


def unpack_decay(call: Arguments, decay: Decay) -> None:
    if isinstance(decay, Softplus):
        call["decay"] = _SOFTPLUS
    elif isinstance(decay, Bounded):
        call["decay"], call["lower_bound"] = _BOUNDED, decay.lower_bound
    else:
        raise TypeError(
            f"decay must be a foveal.Softplus, a foveal.Bounded or None, got {type(decay).__name__}"
        )
    call["A_log"], call["dt_bias"] = decay.A_log, decay.dt_bias
