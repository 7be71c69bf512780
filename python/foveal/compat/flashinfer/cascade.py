"""Merges of normalised outputs [L, H, D] over disjoint keys, by their base-2 LSE [L, H]."""

import math

import torch
from torch import Tensor

from foveal._state import State, merge_into
from foveal.compat._forward_only import NO_MERGE_BACKWARD, forward_only
from foveal.compat._tensors import require_axes, require_shape, with_contiguous_rows

__all__ = ["merge_state", "merge_state_in_place", "merge_states"]


@forward_only(NO_MERGE_BACKWARD)
def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    return _merge_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)


@forward_only(NO_MERGE_BACKWARD)
def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Overwrites v and s, except in the rows where `mask` [L] is false."""
    out, lse = _merge_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        rows = require_shape("mask", mask, (len(v),)).bool()[:, None]
        out, lse = torch.where(rows[..., None], out, v), torch.where(rows, lse, s)
    v.copy_(out)
    s.copy_(lse)


@forward_only(NO_MERGE_BACKWARD)
def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [L, parts, H, D] and [L, parts, H]."""
    require_shape("s", s, require_axes("v", v, "L, parts, H, D").shape[:-1])
    return _merge([_state(v.transpose(0, 1), s.transpose(0, 1))])


def _merge_pair(
    names: tuple[str, ...], v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor
) -> tuple[Tensor, Tensor]:
    shape = require_axes(names[0], v_a, "L, H, D").shape
    require_shape(names[1], s_a, shape[:-1])
    require_shape(names[2], v_b, shape)
    require_shape(names[3], s_b, shape[:-1])
    return _merge([_state(v_a, s_a), _state(v_b, s_b)])


def _state(v: Tensor, s: Tensor) -> State:
    return State.from_output(with_contiguous_rows("v", v), s.float() * math.log(2))


def _merge(states: list[State]) -> tuple[Tensor, Tensor]:
    like = states[0].acc
    out = like.new_empty(like.shape[-3:])
    lse = like.new_empty(like.shape[-3:-1], dtype=torch.float32)
    merge_into(states, out=out, lse=lse)
    return out, lse.div_(math.log(2))
