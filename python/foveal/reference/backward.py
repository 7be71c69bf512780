"""The backward passes. A name that starts with d_ is the loss's gradient for that array."""

import math
from typing import Any, NamedTuple

import numpy as np

from foveal.reference.arrays import Floats, element_type, rounded, to_numpy
from foveal.reference.dropout import dropped
from foveal.reference.state import shifted_exp
from foveal.reference.video import (
    Tiles,
    VideoShape,
    coarse_scores,
    coarse_weights,
    fine_parts,
    tilings,
)
from foveal.reference.visibility import sequences


class Gradients(NamedTuple):
    q: Floats
    k: Floats
    v: Floats
    sinks: Floats | None


class VideoGradients(NamedTuple):
    q: Floats
    k: Floats
    v: Floats
    gate: Floats | None


def attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    d_lse: Any = None,
    sinks: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    d_mask: Floats | None = None,
    **visibility: Any,
) -> Gradients:
    """As `foveal.attention_backward`. With fp64's own `out` and `lse`, it is the exact gradient.

    `d_mask` is an fp64 buffer.
    """
    d_out, q, k, v, out, lse = (to_numpy(x) for x in (d_out, q, k, v, out, lse))
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if scale is None:
        scale = q.shape[-1] ** -0.5
    deltas = (d_out * out).sum(axis=-1) - (0 if d_lse is None else to_numpy(d_lse))
    d_q, d_k, d_v = (np.zeros_like(x) for x in (q, k, v))
    d_sinks = None if sinks is None else np.zeros(heads, like=q)
    if d_mask is not None:
        d_mask[...] = 0

    for index, sequence in enumerate(sequences(q.shape, k.shape, **visibility, like=q)):
        for head in range(heads):
            rows = (*sequence.queries, head)
            keys = (*sequence.keys, head // (heads // kv_heads))
            visible = sequence.visible[head]
            unseen = ~visible.any(axis=0)[:, None]  # these keys may hold anything, NaN included
            seen_k, seen_v = np.where(unseen, 0, k[keys]), np.where(unseen, 0, v[keys])

            scores = scale * (q[rows] @ seen_k.T)
            slopes: Any = scale
            if softcap:
                squashed = np.tanh(scores / softcap)
                scores, slopes = softcap * squashed, scale * (1 - squashed**2)
            scores = np.where(visible, scores + sequence.bias[head], -np.inf)
            weights = shifted_exp(scores, lse[rows][:, None])
            sink: Any = 0 if sinks is None else shifted_exp(to_numpy(sinks)[head], lse[rows])
            totals = weights.sum(axis=-1) + sink
            excess = np.where(totals > 1, totals, 1)  # even in fp64, a huge LSE loses its sum
            weights = weights / excess[:, None]

            kept = dropped(weights, dropout, seed, index, head)
            d_logits = kept * (d_out[rows] @ seen_v.T) - weights * deltas[rows][:, None]
            if d_mask is not None:
                _add_to_mask(d_mask, index, head, d_logits)
            d_dots = d_logits * slopes
            d_q[rows] = d_dots @ seen_k
            d_k[keys] += d_dots.T @ q[rows]
            d_v[keys] += kept.T @ d_out[rows]
            if d_sinks is not None:
                d_sinks[head] -= (sink / excess) @ deltas[rows]
    return Gradients(d_q, d_k, d_v, d_sinks)


def _add_to_mask(d_mask: Floats, batch: int, head: int, d_logits: Floats) -> None:
    plane = d_mask[batch % d_mask.shape[0], head % d_mask.shape[1]]
    for axis in (0, 1):
        if plane.shape[axis] == 1:
            d_logits = d_logits.sum(axis=axis, keepdims=True)
    plane[: d_logits.shape[0], : d_logits.shape[1]] += d_logits


def video_sparse_attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    blocks: Any,
    grid: VideoShape | None = None,
    tile: VideoShape = (4, 4, 4),
    gate: Any = None,
    q_block_sizes: Any = None,
    kv_block_sizes: Any = None,
) -> VideoGradients:
    """As `foveal.video_sparse_attention_backward`, but it needs no result of the forward call.

    The forward's roundings have slope 1. A tile's mean leaves its padding out, so padding gets
    nothing from the coarse stage. A row whose d_out is zero may hold anything.
    """
    queries, keys = tilings(grid, tile, q_block_sizes, kv_block_sizes)
    dtype, (_, _, heads, head_dim) = element_type(q), q.shape
    weights = coarse_weights(coarse_scores(q, k, queries, keys))
    d_out, q, k, v = (to_numpy(x) for x in (d_out, q, k, v))
    q_means = rounded(queries.means(q, heads), dtype)
    k_means, v_means = (rounded(keys.means(x, heads), dtype) for x in (k, v))
    coarse = weights @ v_means

    gated = d_out if gate is None else d_out * to_numpy(gate)
    used = (queries.slots >= 0)[:, :, None, None]
    d_coarse = gated[:, queries.slots].sum(axis=2, where=used).swapaxes(1, 2)
    deltas = (d_coarse * coarse).sum(axis=-1, keepdims=True)
    d_dots = weights * (d_coarse @ v_means.mT - deltas) / math.sqrt(head_dim)
    d_q = _through_means(d_dots @ k_means, queries, q.shape)
    d_k = _through_means(d_dots.mT @ q_means, keys, k.shape)
    d_v = _through_means(weights.mT @ d_coarse, keys, v.shape)

    q = np.where(d_out.any(axis=-1, keepdims=True), q, 0)
    d_gate = np.empty(q.shape, like=q)
    for part in fine_parts(q, k, v, queries, keys, blocks):
        d_part = d_out[part.rows][None, :, None]
        fine = attention_backward(d_part, *part.qkv, part.out, part.lse, mask=part.mask)
        d_q[part.rows] += fine.q[0, :, 0]
        d_k[part.keys] += fine.k[0, :, 0]
        d_v[part.keys] += fine.v[0, :, 0]
        d_gate[part.rows] = d_out[part.rows] * coarse[part.tile]
    return VideoGradients(d_q, d_k, d_v, None if gate is None else d_gate)


def _through_means(d_means: Floats, tiles: Tiles, shape: tuple[int, ...]) -> Floats:
    """The transpose of `Tiles.means`."""
    batch, heads, count, channels = d_means.shape
    grouped = d_means.reshape(batch, shape[2], heads // shape[2], count, channels).sum(axis=2)
    shares = (grouped / np.maximum(tiles.sizes, 1)[:, None]).swapaxes(1, 2)
    d_tokens = np.zeros(shape, like=d_means)
    d_tokens[:, tiles.slots[tiles.real]] = shares[:, tiles.real.nonzero()[0]]
    return d_tokens
