"""The gated delta rule, one token at a time."""

import itertools
import math
from typing import Any

import numpy as np

from foveal.reference.arrays import Floats, to_numpy

CHUNK_TOKENS = 64


def delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, **options: Any) -> tuple[Floats, Floats]:
    """The output and the final state. With `state_slots`, that is an updated copy of the pool."""
    results = delta_rule_results(q, k, v, g, beta, **options)
    return results["out"], results["state"]


def delta_rule_results(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    state: Any = None,
    state_slots: Any = None,
    cu_seqlens: Any = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    sigmoid_beta: bool = False,
    allow_neg_eigval: bool = False,
    decay: Any = None,
    chunk_states: Any = None,
    step_states: Any = None,
    step_slots: Any = None,
    accepted_tokens: Any = None,
) -> dict[str, Floats]:
    """`out`, `state`, and updated copies of `chunk_states` and `step_states` if they are given."""
    q, k, v, g, beta = map(to_numpy, (q, k, v, g, beta))
    operands = operands_of(
        q, k, v, g, beta, scale, normalize_qk, sigmoid_beta, allow_neg_eigval, decay
    )
    walk = Walk(v, cu_seqlens)
    lengths, order, one_state = walk.lengths, walk.order, (*v.shape[-2:], k.shape[-1])
    count = len(lengths)
    initial = np.zeros((count, *one_state), like=v) if state is None else to_numpy(state)
    steps = None if step_slots is None else to_numpy(step_slots)
    slots = np.arange(count) if state_slots is None else to_numpy(state_slots)
    if accepted_tokens is not None and steps is not None:
        accepted = to_numpy(accepted_tokens)
        slots = np.array(
            [row[n - 1] if n > 0 else -1 for row, n in zip(steps, accepted, strict=True)], int
        )

    results = {"state": np.full((count, *one_state), np.nan, like=v)}
    buffers = {"chunk_states": chunk_states, "step_states": step_states}
    if state_slots is not None:
        buffers["state"] = initial
    results |= {name: to_numpy(each).copy() for name, each in buffers.items() if each is not None}

    chunks = -(-lengths // CHUNK_TOKENS)
    first_chunks = (np.cumsum(chunks) - chunks)[order]
    has_slot = slots[order] >= 0
    current = np.zeros((count, *one_state), like=v)
    current[has_slot] = initial[slots[order][has_slot]]

    tokens = [walk.gather(x) for x in operands]
    outs = np.zeros_like(tokens[2])
    for t, now in enumerate(walk.turns):
        active = now.stop - now.start
        states = current[:active]
        if chunk_states is not None and t % CHUNK_TOKENS == 0:
            results["chunk_states"][first_chunks[:active] + t // CHUNK_TOKENS] = states
        outs[now] = advance(states, *(x[now] for x in tokens))
        if step_states is not None and steps is not None:
            targets = steps[order[:active], t]
            saved = has_slot[:active] & (targets >= 0)
            results["step_states"][targets[saved]] = states[saved]

    results["state"][(order if state_slots is None else slots[order])[has_slot]] = current[has_slot]
    return {"out": walk.scatter(outs), **results}


class Walk:
    """All sequences advance together. The longest are first, so those that go on are a prefix."""

    def __init__(self, v: Floats, cu_seqlens: Any) -> None:
        equal_offsets = np.arange(len(v) + 1) * v.shape[1]
        offsets = equal_offsets if cu_seqlens is None else to_numpy(cu_seqlens)
        self.lengths = np.diff(offsets)
        self.order = np.argsort(-self.lengths, kind="stable")
        going = np.arange(self.lengths.max(initial=0))[:, None] < self.lengths[self.order]
        times, ranks = going.nonzero()
        ends = np.cumsum([0, *going.sum(axis=1)]).tolist()
        self.turns = [slice(*pair) for pair in itertools.pairwise(ends)]  # of gathered tokens
        self._rows = offsets[self.order][ranks] + times
        self._token_axes = v.shape[:-2]

    def gather(self, x: Floats) -> Floats:
        """The sequences' tokens, in the order in which they are met."""
        tokens: Floats = x.reshape(math.prod(self._token_axes), *x.shape[-2:])[self._rows]
        return tokens

    def scatter(self, tokens: Floats) -> Floats:
        """The reverse, with zeros for the tokens of no sequence."""
        x = np.zeros((math.prod(self._token_axes), *tokens.shape[1:]), like=tokens)
        x[self._rows] = tokens
        return x.reshape(*self._token_axes, *tokens.shape[1:])


def operands_of(
    q: Floats,
    k: Floats,
    v: Floats,
    g: Floats,
    beta: Floats,
    scale: float | None,
    normalize_qk: bool,
    sigmoid_beta: bool,
    allow_neg_eigval: bool,
    decay: Any,
) -> list[Floats]:
    """The recurrence's q, k, v, exp(g) and beta. Each has v's heads, and an axis of channels."""
    if normalize_qk:
        q, k = (x / norm(x) for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (np.repeat(x, v.shape[-2] // x.shape[-2], -2) for x in (q, k))
    g, beta = (x if x.ndim == v.ndim else x[..., None] for x in (g, beta))
    if sigmoid_beta:
        beta = sigmoid(beta) * (2 if allow_neg_eigval else 1)
    return [q, k, v, np.exp(log_decay(g, decay)), beta]


def norm(x: Floats) -> Floats:
    norms: Floats = np.sqrt(np.sum(x * x, -1, keepdims=True) + 1e-6)
    return norms


def biased_gate(g: Floats, decay: Any) -> tuple[Floats, Any]:
    """g + dt_bias, and exp(A_log)."""
    x = g if decay.dt_bias is None else g + to_numpy(decay.dt_bias).reshape(g.shape[-2:])
    return x, 1.0 if decay.A_log is None else np.exp(to_numpy(decay.A_log))[:, None]


def log_decay(g: Floats, decay: Any) -> Floats:
    """Activates a gate of shape [..., HV, K or 1] as a `Softplus` or a `Bounded` says."""
    if decay is None:
        return g
    x, rate = biased_gate(g, decay)
    bound = getattr(decay, "lower_bound", None)
    with np.errstate(invalid="ignore"):  # tokens outside every sequence may hold NaN
        logs: Floats = -rate * np.logaddexp(0, x) if bound is None else bound * sigmoid(rate * x)
    return logs


def sigmoid(x: Floats) -> Floats:
    with np.errstate(over="ignore"):
        values: Floats = 1 / (1 + np.exp(-x))
    return values


def advance(state: Floats, q: Floats, k: Floats, v: Floats, kept: Floats, beta: Floats) -> Floats:
    """Takes `state`, which is [N, HV, V, K], through a token in place, and returns the output."""
    k = k[:, :, None]
    state *= kept[:, :, None]
    correction = beta * (v - np.vecdot(state, k))
    state += correction[..., None] * k
    out: Floats = np.vecdot(state, q[:, :, None])
    return out
