"""The delta rule's backward problem: a forward one with gradients on both of its results."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from foveal import reference
from foveal.bench import delta_problem
from foveal.reference.arrays import Floats

_ROWS = ("q", "k", "v", "g", "beta")


class Problem:
    """The gradients are those of q, k, v, g, beta and the state, and then of any parameters.

    With `activated`, the inputs are past their norms and activations, and have no groups of heads.
    """

    tolerance = 2e-2  # what FLA's own tests allow

    def __init__(self, forward: delta_problem.Problem, activated: bool = False) -> None:
        self.forward, self.shape, self.device = forward, forward.shape, forward.device
        self.is_activated = activated
        inputs = forward.inputs
        self.d_out = inputs.normal(*inputs.v.shape).bfloat16()
        self.d_state = 0.25 * inputs.normal(*inputs.state.shape)
        self.flops = 2 * forward.flops
        self.bytes_moved = self.shape.backward_bytes_moved
        self.kept_bytes: dict[str, int] = {}  # by each contender, from its forward pass

    @cached_property
    def tokens(self) -> tuple[Tensor, ...]:
        inputs = self.forward.inputs
        if not self.is_activated:
            return inputs.tokens
        units = (torch.nn.functional.normalize(x.float(), dim=-1) for x in (inputs.q, inputs.k))
        q, k = (x.bfloat16().repeat_interleave(self.shape.group, 2) for x in units)
        return q, k, inputs.v, *self.forward.activated()

    def error_of(self, *gradients: Tensor) -> float:
        """The largest relative L2 error on one key head. All heads must be finite.

        One head's d_A_log is a sum that may cancel, so the parameters' errors do not count.
        """
        if not all(each.isfinite().all() for each in gradients):
            return math.nan
        sample = *self._rows(*gradients[: len(_ROWS)]), gradients[len(_ROWS)][:, self._heads]
        return max(map(reference.relative_error, sample, self._answer))

    @cached_property
    def _heads(self) -> slice:
        group = 1 if self.is_activated else self.shape.group
        first = self.forward.sampled_head // group * group
        return slice(first, first + group)

    def _rows(self, *tensors: Tensor) -> list[Tensor]:
        """Each has either v's heads, or one for each group of those."""
        key_head = self.forward.sampled_head // self.shape.group
        rows = [x.flatten(0, 1) for x in tensors]
        is_whole = [x.shape[1] == self.shape.heads for x in rows]
        heads = [self._heads if whole else slice(key_head, key_head + 1) for whole in is_whole]
        return [x[:, each] for x, each in zip(rows, heads, strict=True)]

    @cached_property
    def _answer(self) -> list[Floats]:
        forward, heads = self.forward, self._heads
        decay = replace(forward.decay, A_log=forward.a_log[heads], dt_bias=forward.dt_bias[heads])
        fused: dict[str, Any] = {"decay": decay, "normalize_qk": True, "sigmoid_beta": True}
        gradients = reference.delta_rule_backward(
            *self._rows(self.d_out, *self.tokens),
            d_final_state=self.d_state[:, heads],
            state=forward.inputs.state[:, heads],
            cu_seqlens=forward.inputs.offsets,
            **({} if self.is_activated else fused),
        )
        return [gradients[name] for name in (*_ROWS, "state")]
