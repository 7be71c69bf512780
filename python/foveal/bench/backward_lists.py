"""The backward pass under a fixed number of blocks a row, whose time should follow the length."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

import foveal
from foveal.bench import inputs
from foveal.bench.backward_problem import TOLERANCES
from foveal.bench.case import OURS, Call, Case, Result, Workload
from foveal.bench.harness import throughput

NEARBY_KEYS = 4096  # a row's blocks are among these, so that each length has the same locality
SHORTER = 10  # times, in the baseline


@dataclass(frozen=True)
class Shape:
    form: Literal["lists", "BSR"]
    block: int
    tokens: int = 327_680
    heads: int = 4
    head_dim: int = 128
    row_blocks: int = 8

    def __str__(self) -> str:
        return inputs.describe(
            f"bf16, {self.heads} heads of {self.head_dim}, {self.tokens} tokens",
            f"{self.form} of {self.row_blocks} blocks of {self.block} x {self.block} a row",
        )


class Problem:
    """The sample is the last head."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device, self.tolerance = shape, device, TOLERANCES[torch.bfloat16]
        generator = inputs.generator_for(shape, device)
        size = (4, 1, shape.tokens, shape.heads, shape.head_dim)
        self.tensors = torch.randn(size, generator=generator, device=device, dtype=torch.bfloat16)
        rows = shape.tokens // shape.block
        nearby = min(NEARBY_KEYS // shape.block, rows)
        lots = torch.rand(rows, nearby, generator=generator, device=device)
        own = torch.arange(rows, device=device)[:, None]
        self.columns = (own - lots.topk(shape.row_blocks).indices) % rows
        self.flops = 10 * self.tensors[0].numel() * shape.row_blocks * shape.block
        self.bytes_moved = 2 * self.tensors.nbytes

    def error_of(self, *gradients: Tensor) -> float:
        sampled = torch.stack([x[0, :, -1] for x in gradients])
        return inputs.relative_error(sampled, self._answer)

    @cached_property
    def _answer(self) -> Tensor:
        last = self.tensors[:, 0, :, -1].double().unflatten(1, (-1, self.shape.block))
        leaves = last[1:].requires_grad_()
        q, k, v = leaves
        keys, values = (x[self.columns].flatten(1, 2) for x in (k, v))
        out = (self.shape.head_dim**-0.5 * q @ keys.mT).softmax(-1) @ values
        gradients: Tensor = torch.autograd.grad(out, leaves, last[0])[0]
        return gradients.flatten(1, 2)


def ours(problem: Problem) -> Call:
    shape, columns = problem.shape, problem.columns.int()
    if shape.form == "lists":
        mask = foveal.BlockMask.from_indices(
            columns[None, None], kv_blocks=len(columns), block=shape.block
        )
    else:
        indptr = shape.row_blocks * torch.arange(len(columns) + 1, device=problem.device).int()
        size = (shape.tokens, shape.tokens)
        mask = foveal.BlockMask.from_bsr(indptr, columns.flatten(), shape=size, block=shape.block)
    d_out, q, k, v = problem.tensors
    results = foveal.attention(q, k, v, mask=mask, return_lse=True)
    backward = partial(foveal.attention_backward, d_out, q, k, v, *results, mask=mask)
    return lambda: backward()[:3]


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        long, short = (
            Workload(Problem(replace(shape, tokens=tokens), device), {OURS: ours})
            for tokens in (shape.tokens, shape.tokens // SHORTER)
        )
        return throughput(long, rounds, short, per_score=True)

    return Case(name, str(shape), run, baseline="a tenth of the length, for each score")


CASES = [
    case("backward-long-lists-64", Shape("lists", 64)),
    case("backward-long-bsr-16", Shape("BSR", 16)),
]
