"""Appending as `extend_cache` does, for the tokens and caches that it does not take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.compat._indices import IndexCheck
from foveal.compat._parts import Spans, places_in
from foveal.compat._tensors import require_axes, require_indices, require_shape


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    interleaved: bool
    positions: Tensor | None = None  # of each sequence's first new key, if not its length


def rotated(
    check: IndexCheck, x: Tensor, spans: Spans, rotary: Rotary, lengths: Tensor, advances: bool
) -> Tensor:
    """Unless x `advances`, all of a sequence's rows are at its first position."""
    cos = require_axes("rotary_cos", rotary.cos, "positions, pairs")
    sin = require_shape("rotary_sin", rotary.sin, cos.shape)
    count, pairs = cos.shape
    if count == 0 or 2 * pairs > x.shape[-1] or not cos.device == sin.device == x.device:
        raise ValueError(
            f"rotary_cos and rotary_sin must be on {x.device}, with a position and at most"
            f" {x.shape[-1] // 2} pairs, got shape {list(cos.shape)} on {cos.device}"
        )
    if rotary.positions is not None:
        lengths = require_indices("rotary_seqlens", rotary.positions, lengths.shape, x)
    sequences, places = places_in(spans.offsets, spans.rows)
    positions = (lengths[sequences] + places * advances) * _is_in(spans, sequences, places)
    positions = check.within("the positions in rotary_cos", positions, count - 1)
    cos, sin = (table[positions].float().view(*x.shape[:-2], 1, pairs) for table in (cos, sin))
    axis = -1 if rotary.interleaved else -2
    turned = x[..., : 2 * pairs].float().unflatten(-1, (pairs, 2) if axis == -1 else (2, pairs))
    real, imaginary = turned.unbind(axis)
    turned = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), axis)
    if x.itemsize == 1:  # a conversion to FP8 would not saturate
        turned = turned.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max)
    return torch.cat((turned.flatten(-2), x[..., 2 * pairs :].float()), -1).to(x.dtype)


def store(
    check: IndexCheck,
    new: tuple[Tensor, Tensor],
    spans: Spans,
    caches: tuple[Tensor, Tensor],
    table: Tensor,
    lengths: Tensor,
) -> None:
    """Stores nothing if the check has failed. The table and the lengths must be safe."""
    size, width = caches[0].shape[1], table.shape[1]
    sequences, places = places_in(spans.offsets, spans.rows)
    is_stored = check.if_failed(0, _is_in(spans, sequences, places))
    # Leaving rows out would synchronise. They repeat one that is stored, or else change nothing.
    rows = torch.arange(spans.rows, device=table.device).where(is_stored, is_stored.int().argmax())
    sequences = sequences[rows]
    positions = (lengths[sequences] + places[rows]).clamp(0, width * size - 1)
    slots = table[sequences, positions // size], positions % size
    for x, cache in zip(new, caches, strict=True):
        if x.itemsize == 1:
            x, cache = x.view(torch.uint8), cache.view(torch.uint8)
        cache[slots] = x.flatten(0, -3)[rows].where(is_stored.any(), cache[slots])


def _is_in(spans: Spans, sequences: Tensor, places: Tensor) -> Tensor:
    return (places >= 0) & (places < spans.lengths[sequences])
