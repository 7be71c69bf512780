"""Softmax attention."""

from typing import Any

import numpy as np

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
    **visibility: Any,
) -> State:
    """As `foveal.attention_state`. `visibility` holds the keywords of `visibility.sequences`."""
    q, k, v = dequantize(q), dequantize(k), dequantize(v)
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if scale is None:
        scale = q.shape[-1] ** -0.5
    acc = np.zeros((*q.shape[:-1], v.shape[-1]))
    row_max = np.full(q.shape[:-1], -np.inf)
    row_sum = np.zeros(q.shape[:-1])

    for sequence in sequences(q.shape, k.shape, **visibility):
        for head in range(heads):
            rows = (*sequence.queries, head)
            keys = (*sequence.keys, head // (heads // kv_heads))
            visible = sequence.visible[head]
            unseen = ~visible.any(axis=0)[:, None]  # these keys may hold anything, NaN included

            scores = scale * (q[rows] @ np.where(unseen, 0, k[keys]).T)
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            scores = np.where(visible, scores + sequence.bias[head], -np.inf)

            row_max[rows] = scores.max(axis=1, initial=-np.inf)
            weights = shifted_exp(scores, row_max[rows][:, None])
            row_sum[rows] = weights.sum(axis=1)
            acc[rows] = weights @ np.where(unseen, 0, v[keys])
    return State(acc, row_max, row_sum)


def attention(
    q: Any, k: Any, v: Any, *, sinks: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """As `foveal.attention`."""
    state = attention_state(q, k, v, **options)
    if sinks is not None:
        state = merge([state], sinks=sinks)
    return (state.out, state.lse) if return_lse else state.out
