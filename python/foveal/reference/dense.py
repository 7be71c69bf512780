"""Softmax attention."""

from typing import Any

import numpy as np

from foveal.reference.arrays import steps
from foveal.reference.dropout import dropped
from foveal.reference.quantization import dequantize
from foveal.reference.state import State, merge, shifted_exp
from foveal.reference.visibility import sequences


def attention_state(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    **visibility: Any,
) -> State:
    """As `foveal.attention_state`. `visibility` holds the keywords of `visibility.sequences`."""
    q, k, v = dequantize(q), dequantize(k), dequantize(v)
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if scale is None:
        scale = q.shape[-1] ** -0.5
    acc = np.zeros((*q.shape[:-1], v.shape[-1]), like=q)
    row_max = np.full(q.shape[:-1], -np.inf, like=q)
    row_sum = np.zeros(q.shape[:-1], like=q)
    kv_head = np.arange(heads, like=q) // (heads // kv_heads)

    for index, sequence in enumerate(sequences(q.shape, k.shape, **visibility, like=q)):
        _, q_count, k_count = sequence.visible.shape
        for some in steps(heads, (q_count + q.shape[-1]) * k_count, like=q):
            rows, visible = (*sequence.queries, some), sequence.visible[some]
            seen: Any = visible.any(axis=1)  # the other keys may hold anything, NaN included
            seen_k, seen_v = (
                np.where(seen[..., None], x[sequence.keys].swapaxes(0, 1)[kv_head[some]], 0)
                for x in (k, v)
            )

            scores = scale * (q[rows].swapaxes(0, 1) @ seen_k.mT)
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            scores = np.where(visible, scores + sequence.bias[some], -np.inf)

            maxima = scores.max(axis=-1, initial=-np.inf)
            weights = shifted_exp(scores, maxima[..., None])
            row_max[rows], row_sum[rows] = maxima.T, weights.sum(axis=-1).T
            for place, head in enumerate(range(heads)[some] if dropout else ()):
                weights[place] = dropped(weights[place], dropout, seed, index, head)
            acc[rows] = (weights @ seen_v).swapaxes(0, 1)
    return State(acc, row_max, row_sum)


def attention(
    q: Any, k: Any, v: Any, *, sinks: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """As `foveal.attention`."""
    state = attention_state(q, k, v, **options)
    if sinks is not None:
        state = merge([state], sinks=sinks)
    return (state.out, state.lse) if return_lse else state.out
