"""The gradients of the gated delta rule, one token at a time."""

from typing import Any

import numpy as np

from foveal.reference.arrays import Floats, to_numpy
from foveal.reference.delta import (
    CHUNK_TOKENS,
    Walk,
    advance,
    biased_gate,
    log_decay,
    norm,
    operands_of,
    sigmoid,
)


def delta_rule_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    d_final_state: Any = None,
    state: Any = None,
    cu_seqlens: Any = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    sigmoid_beta: bool = False,
    allow_neg_eigval: bool = False,
    decay: Any = None,
) -> dict[str, Floats]:
    """By their inputs' names: q, k, v, g, beta and state, and the parameters that `decay` has."""
    d_out, q, k, v, g, beta = map(to_numpy, (d_out, q, k, v, g, beta))
    walk = Walk(v, cu_seqlens)
    options = (scale, normalize_qk, sigmoid_beta, allow_neg_eigval, decay)
    tokens = [walk.gather(x) for x in (*operands_of(q, k, v, g, beta, *options), d_out)]
    shape = (len(walk.order), *v.shape[-2:], k.shape[-1])
    first, d_state = (
        np.zeros(shape, like=v) if x is None else np.asarray(to_numpy(x), like=v)[walk.order]
        for x in (state, d_final_state)
    )
    d_q, d_k, d_v, d_g, d_beta = _through_recurrence(walk.turns, tokens, first, d_state)

    raw_g, raw_beta = (walk.gather(x if x.ndim == v.ndim else x[..., None]) for x in (g, beta))
    d_g, d_beta = (
        d.sum(-1, keepdims=True) if x.shape[-1] == 1 else d
        for d, x in ((d_g, raw_g), (d_beta, raw_beta))
    )
    if sigmoid_beta:
        d_beta = d_beta * sigmoid(raw_beta) * sigmoid(-raw_beta) * (2 if allow_neg_eigval else 1)
    d_g, parameters = _through_gate(d_g, raw_g, decay)
    d_q = d_q * (q.shape[-1] ** -0.5 if scale is None else scale)
    d_q, d_k = (_through_heads(d, walk.gather(x), normalize_qk) for d, x in ((d_q, q), (d_k, k)))

    pairs = {"q": (d_q, q), "k": (d_k, k), "v": (d_v, v), "g": (d_g, g), "beta": (d_beta, beta)}
    rows = {name: walk.scatter(d).reshape(x.shape) for name, (d, x) in pairs.items()}
    return rows | {"state": d_state[np.argsort(walk.order)]} | parameters


def _through_recurrence(
    turns: list[slice], tokens: list[Floats], state: Floats, d_state: Floats
) -> list[Floats]:
    """The gradients of q, k, v, the log decay and beta. `d_state` changes in place."""

    def run(state: Floats, turns: list[slice], every: int) -> list[Floats]:
        """The states before each `every`-th turn."""
        kept = []
        for t, now in enumerate(turns):
            state = state[: now.stop - now.start]
            if t % every == 0:
                kept.append(state.copy())
            advance(state, *(x[now] for x in tokens[:-1]))
        return kept

    q, _, v, *_ = tokens
    gradients = [np.zeros_like(x) for x in (q, q, v, q, v)]
    for chunk, start in reversed(list(enumerate(run(state, turns, CHUNK_TOKENS)))):
        own = turns[chunk * CHUNK_TOKENS :][:CHUNK_TOKENS]
        for now, before in zip(own[::-1], run(start, own, 1)[::-1], strict=True):
            terms = _retreat(d_state[: len(before)], before, *(x[now] for x in tokens))
            for gradient, term in zip(gradients, terms, strict=True):
                gradient[now] = term
    return gradients


def _retreat(d_state: Floats, before: Floats, *token: Floats) -> tuple[Floats, ...]:
    """Takes `d_state` back through a token in place, and returns the token's gradients."""
    q, k, v, kept, beta, d_out = token
    decayed = before * kept[:, :, None]
    residual = v - _times(decayed, k)
    update = beta * residual
    d_q = _times(decayed.mT, d_out) + k * (update * d_out).sum(-1, keepdims=True)

    d_state += d_out[..., None] * q[:, :, None]
    d_update = _times(d_state, k)
    d_v = beta * d_update
    d_k = _times(d_state.mT, update) - _times(decayed.mT, d_v)
    d_state -= d_v[..., None] * k[:, :, None]
    d_g = (d_state * decayed).sum(-2)
    d_state *= kept[:, :, None]
    return d_q, d_k, d_v, d_g, d_update * residual


def _times(matrices: Floats, vectors: Floats) -> Floats:
    products: Floats = (matrices @ vectors[..., None])[..., 0]
    return products


def _through_heads(gradient: Floats, raw: Floats, normalized: bool) -> Floats:
    """Sums over each group of value heads, and goes back through the norm."""
    tokens, heads, channels = raw.shape
    total: Floats = gradient.reshape(tokens, heads, gradient.shape[1] // heads, channels).sum(2)
    if normalized:
        unit = raw / norm(raw)
        total = (total - unit * (unit * total).sum(-1, keepdims=True)) / norm(raw)
    return total


def _through_gate(d_g: Floats, raw: Floats, decay: Any) -> tuple[Floats, dict[str, Floats]]:
    """The gradient of the raw gate, and those of the parameters. An infinite gate has none."""
    if decay is None:
        return d_g, {}
    x, rate = biased_gate(raw, decay)
    bound = getattr(decay, "lower_bound", None)
    if bound is None:
        d_x = -rate * sigmoid(x) * d_g
        d_rate = d_g * np.where(np.isinf(x), 0, log_decay(raw, decay))
    else:
        d_x = bound * rate * sigmoid(rate * x) * sigmoid(-rate * x) * d_g
        d_rate = d_x * np.where(np.isinf(x), 0, x)
    sums = {"A_log": d_rate.sum((0, 2)), "dt_bias": d_x.sum(0)}
    given = {name: getattr(decay, name) for name in sums}
    return d_x, {n: sums[n].reshape(tuple(x.shape)) for n, x in given.items() if x is not None}
