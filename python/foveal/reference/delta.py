"""The gated delta rule, one token at a time."""

from collections.abc import Iterator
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
    if normalize_qk:
        q, k = (x / np.sqrt(np.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (np.repeat(x, v.shape[-2] // x.shape[-2], -2) for x in (q, k))
    g, beta = (x if x.ndim == v.ndim else x[..., None] for x in (g, beta))
    kept = np.exp(log_decay(g, decay))
    if sigmoid_beta:
        beta = _sigmoid(beta) * (2 if allow_neg_eigval else 1)

    spans: list[Any] = list(range(len(q)))
    if cu_seqlens is not None:
        offsets = to_numpy(cu_seqlens)
        spans = list(map(slice, offsets[:-1], offsets[1:]))
    one_state = (*v.shape[-2:], k.shape[-1])
    initial = np.zeros((len(spans), *one_state)) if state is None else to_numpy(state)
    steps = None if step_slots is None else to_numpy(step_slots)
    slots = list(range(len(spans))) if state_slots is None else to_numpy(state_slots).tolist()
    if accepted_tokens is not None and steps is not None:
        counts = to_numpy(accepted_tokens)
        slots = [steps[n, count - 1] if count > 0 else -1 for n, count in enumerate(counts)]

    results = {"out": np.zeros(v.shape), "state": np.full((len(spans), *one_state), np.nan)}
    buffers = {"chunk_states": chunk_states, "step_states": step_states}
    if state_slots is not None:
        buffers["state"] = initial
    results |= {name: to_numpy(each).copy() for name, each in buffers.items() if each is not None}

    chunk = 0
    for n, (span, slot) in enumerate(zip(spans, slots, strict=True)):
        current = initial[slot].copy() if slot >= 0 else np.zeros(one_state)
        tokens = _advance(current, q[span], k[span], v[span], kept[span], beta[span])
        for t, row in enumerate(results["out"][span]):
            if chunk_states is not None and t % CHUNK_TOKENS == 0:
                results["chunk_states"][chunk] = current
                chunk += 1
            row[...] = next(tokens)
            if step_states is not None and steps is not None and min(slot, steps[n, t]) >= 0:
                results["step_states"][steps[n, t]] = current
        if slot >= 0:
            results["state"][n if state_slots is None else slot] = current
    return results


def log_decay(g: Floats, decay: Any) -> Floats:
    """Activates a gate of shape [..., HV, K or 1] as a `Softplus` or a `Bounded` says."""
    if decay is None:
        return g
    x = g if decay.dt_bias is None else g + to_numpy(decay.dt_bias).reshape(g.shape[-2:])
    rate = 1.0 if decay.A_log is None else np.exp(to_numpy(decay.A_log))[:, None]
    bound = getattr(decay, "lower_bound", None)
    with np.errstate(invalid="ignore"):  # tokens outside every sequence may hold NaN
        return np.asarray(
            -rate * np.logaddexp(0, x) if bound is None else bound * _sigmoid(rate * x)
        )


def _sigmoid(x: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def _advance(
    state: Floats, q: Floats, k: Floats, v: Floats, kept: Floats, beta: Floats
) -> Iterator[Floats]:
    """Takes `state`, which is [HV, V, K], through each token in place, and yields the outputs."""
    for t in range(len(q)):
        state *= kept[t, :, None]
        correction = beta[t] * (v[t] - np.vecdot(state, k[t, :, None]))
        state += np.einsum("hv,hk->hvk", correction, k[t])
        yield np.vecdot(state, q[t, :, None])
