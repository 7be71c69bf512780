"""The named cases of the short convolution, with its problem and its contenders."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import reference
from foveal.bench.case import OURS, Call, Case, Contender, Result, Workload
from foveal.bench.delta_contenders import load
from foveal.bench.harness import if_installed, throughput
from foveal.bench.inputs import TOLERANCES, describe, generator_for, lengths, sampled, span
from foveal.reference.arrays import Floats

WIDTH = 4
CHECKED_CHANNELS = 64
FLA = "fla.modules.causal_conv1d"


@dataclass(frozen=True)
class Shape:
    sequences: int = 1
    tokens: int | tuple[int, ...] = 8192  # in each; a tuple makes a packed batch
    channels: int = 8192
    channels_first: bool = False  # x is a view of a [B, C, T] array
    backward: bool = False

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.tokens if isinstance(self.tokens, tuple) else (self.tokens,) * self.sequences

    @property
    def decode(self) -> bool:
        """It updates states of WIDTH columns in place."""
        return self.tokens == 1

    def __str__(self) -> str:
        return describe(
            f"bf16, {self.channels} channels, width {WIDTH}, SiLU",
            f"{self.sequences} x {span(self.lengths)} tokens",
            isinstance(self.tokens, tuple) and "packed",
            self.channels_first and "channels first",
            self.decode and "a state pool",
        )


class Problem:
    """Gaussian bf16 tensors. x is [B, T, C], and B is 1 if it is packed."""

    tolerance = TOLERANCES[torch.bfloat16]

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        generator = generator_for(shape, device)
        normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
        self.offsets, rows = None, (shape.sequences, shape.lengths[0])
        if isinstance(shape.tokens, tuple):
            self.offsets = torch.tensor([0, *itertools.accumulate(shape.tokens)], device=device)
            rows = (1, sum(shape.tokens))
        self.x, self.d_out = normal(2, *rows, shape.channels)
        if shape.channels_first:
            self.x = self.x.mT.contiguous().mT
        self.weight = normal(shape.channels, WIDTH)
        self.state = normal(shape.sequences, shape.channels, WIDTH) if shape.decode else None
        self.flops = 2 * WIDTH * self.x.numel() * (3 if shape.backward else 1)
        self.bytes_moved = (3 if shape.backward else 2) * self.x.nbytes
        self.bytes_moved += 0 if self.state is None else 2 * self.state.nbytes
        self._channels = sampled(shape.channels, CHECKED_CHANNELS)

    def as_ours(self, tokens: Tensor) -> Tensor:
        return tokens if self.offsets is None else tokens[0]

    def error_of(self, *results: Tensor) -> float:
        """Takes out, or d_x and d_weight. It checks some channels, and all must be finite."""
        if not all(each.isfinite().all() for each in results):
            return math.nan
        tokens = self.as_ours(results[0].reshape(self.x.shape))
        sample = tokens[..., self._channels], *(each[self._channels] for each in results[1:])
        pairs = zip(sample, self._answer, strict=True)
        return max(itertools.starmap(reference.relative_error, pairs))

    @cached_property
    def _answer(self) -> tuple[Floats, ...]:
        x, d_out = (self.as_ours(each)[..., self._channels] for each in (self.x, self.d_out))
        weight = self.weight[self._channels]
        if self.shape.backward:
            gradients = reference.short_conv_backward(d_out, x, weight, cu_seqlens=self.offsets)
            return gradients["x"], gradients["weight"]
        state = None if self.state is None else self.state[:, self._channels]
        return reference.short_conv(x, weight, cu_seqlens=self.offsets, state=state)[:1]


def ours(problem: Problem) -> Call:
    inputs = problem.as_ours(problem.x), problem.weight
    options: dict[str, Any] = {"cu_seqlens": problem.offsets}
    if problem.shape.backward:
        d_out = problem.as_ours(problem.d_out)
        return lambda: foveal.short_conv_backward(d_out, *inputs, **options)[:2]
    if problem.state is None:
        options["output_final_state"] = False
    else:
        slots = torch.arange(len(problem.state), device=problem.device).flip(0).int()
        options |= {"state": problem.state.flip(0), "state_slots": slots}
    return lambda: foveal.short_conv(*inputs, **options)[0]


def fla(problem: Problem) -> Call:
    if problem.state is not None:
        update, cache = load(FLA, "causal_conv1d_update"), problem.state.clone()
        return lambda: update(problem.x, cache, weight=problem.weight, activation="silu")[0]
    convolve = partial(load(FLA, "causal_conv1d"), activation="silu", cu_seqlens=problem.offsets)
    if not problem.shape.backward:
        return lambda: convolve(problem.x, problem.weight)[0]
    leaves = [each.detach().requires_grad_() for each in (problem.x, problem.weight)]
    out, _ = convolve(*leaves)
    return partial(torch.autograd.grad, out, leaves, problem.d_out, retain_graph=True)


def workload(shape: Shape, device: str) -> Workload:
    contenders: dict[str, Contender] = {OURS: ours}
    if device == "cuda":
        contenders |= if_installed("fla", {"FLA": fla})
    return Workload(Problem(shape, device), contenders)


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        # Autograd cannot be captured apart from its forward pass.
        return throughput(workload(shape, device), rounds, replayed=not shape.backward)

    return Case(name, str(shape), run)


TRAINED = {
    "short-conv": Shape(),
    "short-conv-packed": Shape(2048, lengths(2048, 1, 40)),
    "short-conv-512": Shape(tokens=512, channels=12288),
    "short-conv-narrow": Shape(tokens=32768, channels=1024),
}
CASES = [
    *(case(name, shape) for name, shape in TRAINED.items()),
    case("short-conv-channels-first", Shape(channels_first=True)),
    *(case(f"short-conv-decode-{batch}", Shape(batch, 1)) for batch in (1, 64, 1024)),
    *(case(f"backward-{name}", replace(shape, backward=True)) for name, shape in TRAINED.items()),
]
