"""A dense problem of one sequence, with FP8 inputs, a random pattern of blocks, or both."""

from dataclasses import dataclass
from functools import cached_property

import torch

from foveal.bench import dense_problem
from foveal.bench.inputs import FP8, FP8_TOLERANCE


@dataclass(frozen=True)
class Shape(dense_problem.Shape):
    fp8: bool = False
    block: int | None = None  # the side of a square block; it divides the lengths
    density: float = 0.25  # the chance that a block is present
    inner: bool = False  # each block has a mask, which hides half of it at random

    @property
    def dtype_name(self) -> str:
        return "e4m3" if self.fp8 else super().dtype_name

    def __str__(self) -> str:
        pattern = f", {self.density:.0%} of {self.block} x {self.block} blocks"
        pattern += ", each with a mask" if self.inner else ""
        return super().__str__() + (pattern if self.block else "")


def scale_per_head(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax((0, 1, 3), keepdim=True).float() / torch.finfo(FP8).max


class Problem(dense_problem.Problem):
    """With FP8, `stored` and `scales` are the inputs, and q, k and v the values that they mean."""

    shape: Shape

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.stored = [self.q, self.k, self.v]
        self.scales: list[torch.Tensor] = []
        if shape.block:
            self.visibility = self._visibility()
        if shape.fp8:
            self.tolerance = FP8_TOLERANCE
            # Heads of unequal size expose a scale that is misread. The scores stay as they were.
            gain = 2.0 ** (torch.arange(shape.kv_heads, device=device)[:, None] % 3 - 1)
            real = [self.q / gain.repeat_interleave(shape.group, 0), self.k * gain, self.v * gain]
            self.scales = list(map(scale_per_head, real))
            self.stored = [(x / s).to(FP8) for x, s in zip(real, self.scales, strict=True)]
            self.q, self.k, self.v = (
                x.float() * s for x, s in zip(self.stored, self.scales, strict=True)
            )

    @property
    def side(self) -> int:
        assert self.shape.block is not None
        return self.shape.block

    @cached_property
    def keep(self) -> torch.Tensor:
        """[rows, columns] of blocks, for every head. FP8 and 16-bit cases draw the same."""
        size = (self.shape.q_tokens // self.side, self.shape.tokens // self.side)
        generator = torch.Generator(self.device).manual_seed(self.side)
        return torch.rand(size, generator=generator, device=self.device) < self.shape.density

    @cached_property
    def bsr(self) -> tuple[torch.Tensor, torch.Tensor]:
        """indptr and indices"""
        indptr = torch.nn.functional.pad(self.keep.sum(1).cumsum(0), (1, 0))
        return indptr.int(), self.keep.nonzero()[:, 1].int().contiguous()

    @cached_property
    def inner(self) -> torch.Tensor | None:
        if not self.shape.inner:
            return None
        size = (len(self.bsr[1]), self.side, self.side)
        return torch.rand(size, generator=self.generator, device=self.device) < 0.5

    @cached_property
    def scores(self) -> int:
        return int(self.keep.sum()) * self.side**2 if self.shape.block else super().scores

    @property
    def bytes_moved(self) -> int:
        out = self.q.numel() * self.shape.dtype.itemsize
        return out + sum(x.nbytes for x in (*self.stored, *(self.bsr if self.shape.block else ())))

    def _visibility(self) -> dense_problem.Visibility:
        keep, inner, side = self.keep, self.inner, self.side
        if inner is None:
            return lambda q, k: keep[q // side, k // side]
        entries = (keep.flatten().cumsum(0).view_as(keep) - 1).clamp(min=0)
        return lambda q, k: (
            keep[q // side, k // side] & inner[entries[q // side, k // side], q % side, k % side]
        )
