"""A delta-rule problem: its shape, its inputs, its cost and its fp64 answer."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import torch
from torch import Tensor

import foveal
from foveal import reference
from foveal._delta_rule import CHUNK_TOKENS, Decay
from foveal.bench.inputs import describe, generator_for, span
from foveal.reference.arrays import Floats

LOWER_BOUND = -5.0

Activation: TypeAlias = Literal["softplus", "bounded"]
Results: TypeAlias = tuple[Tensor, Tensor]  # shaped as v, and [N, HV, V, K]

# The means of A_log and dt_bias. A token's log decay is about -3 if fast, and -0.002 if slow.
GATES: dict[Activation, dict[str, tuple[float, float]]] = {
    "softplus": {"fast": (1.5, 0.0), "slow": (-6.0, 0.0)},
    "bounded": {"fast": (0.0, 0.0), "slow": (0.0, -8.3)},
}


@dataclass(frozen=True)
class Shape:
    sequences: int = 1
    tokens: int | tuple[int, ...] = 8192  # in each; a tuple makes a packed batch
    heads: int = 32  # of v
    group: int = 1  # value heads to a key head
    head_dim: int = 128
    per_channel: bool = True
    pool: bool = False  # the states are updated in place, through slots
    chunk_states: bool = False  # each chunk's first state is saved in bf16, for a prefix cache

    @property
    def packed(self) -> bool:
        return isinstance(self.tokens, tuple)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.tokens if isinstance(self.tokens, tuple) else (self.tokens,) * self.sequences

    @property
    def decode(self) -> bool:
        return max(self.lengths) <= 8

    @property
    def saved_states(self) -> int:
        return self.chunk_states * sum(-(-length // CHUNK_TOKENS) for length in self.lengths)

    @property
    def flops(self) -> int:
        """Three products with the state, and in chunks four triangular ones of the chunk's size."""
        per_row = 6 * self.head_dim**2 + (0 if self.decode else 8 * CHUNK_TOKENS * self.head_dim)
        return sum(self.lengths) * self.heads * per_row

    @property
    def bytes_moved(self) -> int:
        size = self.head_dim
        per_row = 2 * size // self.group + 2 * size + (size if self.per_channel else 1) + 1
        states = (2 * 4 * self.sequences + 2 * self.saved_states) * size**2
        return self.heads * (2 * sum(self.lengths) * per_row + states)

    @property
    def backward_bytes_moved(self) -> int:
        """The inputs and their gradients, d_out, and three arrays of states."""
        out_bytes = 2 * sum(self.lengths) * self.heads * self.head_dim
        return 2 * self.bytes_moved - out_bytes - 4 * self.sequences * self.heads * self.head_dim**2

    def __str__(self) -> str:
        heads = f"{self.heads // self.group}/{self.heads}" if self.group > 1 else self.heads
        return describe(
            "KDA" if self.per_channel else "GDN",
            f"bf16, {heads} heads of {self.head_dim}",
            f"{self.sequences} x {span(self.lengths)} tokens" + " packed" * self.packed,
            self.pool and "a state pool",
            self.chunk_states and "chunk states",
        )


class Inputs:
    """Raw Gaussian bf16 tensors, laid out [B, T, H, D], and fp32 states. If packed, B is 1."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self._generator = generator_for(shape, device)
        rows = (1, sum(shape.lengths)) if shape.packed else (shape.sequences, shape.lengths[0])
        heads, size = shape.heads, shape.head_dim
        self.q, self.k = self.normal(2, *rows, heads // shape.group, size).bfloat16()
        self.v = self.normal(*rows, heads, size).bfloat16()
        self.g = self.normal(*rows, heads, *([size] if shape.per_channel else [])).bfloat16()
        self.beta = self.normal(*rows, heads).bfloat16()
        self.state = 0.25 * self.normal(shape.sequences, heads, size, size)
        self.offsets = torch.tensor([0, *itertools.accumulate(shape.lengths)], device=device).int()

    @property
    def tokens(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v, self.g, self.beta

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self._generator.device)


class Problem:
    """The inputs under one gate."""

    tolerance = 1e-2  # twice what the library promises, which leaves room for peers

    def __init__(self, inputs: Inputs, activation: Activation, speed: str) -> None:
        self.inputs = inputs
        self.shape, self.device = inputs.shape, inputs.device
        self.flops, self.bytes_moved = self.shape.flops, self.shape.bytes_moved
        self.slots = torch.arange(self.shape.sequences, device=self.device).flip(0).int()
        self.pool = inputs.state.flip(0)
        a_log, dt_bias = GATES[activation][speed]
        self.a_log = a_log + 0.1 * inputs.normal(self.shape.heads)
        self.dt_bias = dt_bias + 0.1 * inputs.normal(*inputs.g.shape[2:])
        self.decay: Decay = foveal.Softplus(self.a_log, self.dt_bias)
        if activation == "bounded":
            self.decay = foveal.Bounded(LOWER_BOUND, self.a_log, self.dt_bias)
        self.sampled_head = self.shape.heads - 1 if speed == "slow" else self.shape.heads // 3

    def activated(self) -> tuple[Tensor, Tensor]:
        """The fp32 log decay, and beta."""
        rate = self.a_log.exp()[:, None] if self.shape.per_channel else self.a_log.exp()
        x, beta = self.inputs.g + self.dt_bias, self.inputs.beta.float().sigmoid()
        if isinstance(self.decay, foveal.Bounded):
            return LOWER_BOUND * (rate * x).sigmoid(), beta
        return -rate * torch.nn.functional.softplus(x), beta

    def error_of(self, out: Tensor, state: Tensor | None = None) -> float:
        """The larger relative L2 error of the two, on one head. All heads must be finite."""
        state = self.pool.flip(0) if state is None else state
        if not (out.isfinite().all() and state.isfinite().all()):
            return math.nan
        sample = self._sample(out, self.sampled_head), state[:, self.sampled_head, None]
        return max(map(reference.relative_error, sample, self._answer))

    def _sample(self, tensor: Tensor, head: int) -> Tensor:
        return tensor.flatten(0, 1)[:, head, None]

    @cached_property
    def _answer(self) -> tuple[Floats, Floats]:
        head, key_head = self.sampled_head, self.sampled_head // self.shape.group
        return reference.delta_rule(
            *map(self._sample, self.inputs.tokens, (key_head, key_head, head, head, head)),
            state=self.inputs.state[:, head, None],
            cu_seqlens=self.inputs.offsets,
            decay=replace(self.decay, A_log=self.a_log[head, None], dt_bias=self.dt_bias[head]),
            normalize_qk=True,
            sigmoid_beta=True,
        )
