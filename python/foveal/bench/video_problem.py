"""A Video Sparse Attention problem: its shape, its inputs, its cost and its fp64 answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from foveal.bench import inputs

SAMPLED_TILES = 8  # in every head
SAMPLED_ROWS = 4  # of each of them
# Another order of summation may move a coarse score by this share before it is rounded.
SCORE_SLACK = 2e-4
# Correlated inputs add a field that is drawn every few tokens and interpolated in between.
FIELD_SPACING = 16
FIELD_AMPLITUDE = 0.7

Extent = tuple[int, int, int]  # time, height, width


@dataclass(frozen=True)
class Shape:
    grid: Extent
    heads: int
    topk: int
    tile: Extent = (4, 4, 4)
    head_dim: int = 128
    # The operator on padded tiles, the same from raster order to raster order, or its fine stage.
    form: Literal["operator", "layer", "fine"] = "operator"
    # Gaussian inputs favour short tiles, whose means are noisier. Only "fine" can be "uniform".
    selection: Literal["Gaussian", "correlated", "uniform"] = "Gaussian"

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def volume(self) -> int:
        return math.prod(self.tile)

    @property
    def tiles(self) -> int:
        axes = zip(self.grid, self.tile, strict=True)
        return math.prod(math.ceil(length / side) for length, side in axes)

    @property
    def bytes_moved(self) -> int:
        tensors = 4 if self.form == "fine" else 5
        return tensors * self.tokens * self.heads * self.head_dim * torch.bfloat16.itemsize

    def __str__(self) -> str:
        return (
            f"{self.form}, grid {self.grid}, {self.heads} heads of {self.head_dim},"
            f" top {self.topk} of {self.tiles} tiles of {self.volume}, {self.selection} selection"
        )


def padded_slots(shape: Shape) -> torch.Tensor:
    """Each token's place in the padded sequence, in raster order."""
    tile_index = slot = torch.tensor(0)
    for length, side in zip(shape.grid, shape.tile, strict=True):
        position = torch.arange(length)
        clipped_side = (length - position // side * side).clamp(max=side)
        tile_index = tile_index[..., None] * math.ceil(length / side) + position // side
        slot = slot[..., None] * clipped_side + position % side
    return (tile_index * shape.volume + slot).flatten()


def highest(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` best columns, ascending. Of equal scores the first wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


class Problem:
    """bf16 q, k, v and gate for one batch entry, in raster order and in padded tiles."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.device = device
        self.tolerance, self.bytes_moved = inputs.TOLERANCES[torch.bfloat16], shape.bytes_moved
        self._generator = inputs.generator_for(shape, device)
        slots = padded_slots(shape)
        self.slots = slots.to(device)
        self.sizes = (slots // shape.volume).bincount().int().to(device)

        # [4, 1, tokens, heads, channels]
        self.raster = self._normal(4, 1, shape.tokens, shape.heads, shape.head_dim)
        if shape.selection == "correlated":
            self.raster[:2] += self._smooth_field()
        # [4, 1, heads, slots, channels], with zeros for padding
        self.tiled = self.raster.new_zeros(
            4, 1, shape.heads, shape.tiles * shape.volume, shape.head_dim
        )
        for tiled, raster in zip(self.tiled, self.raster, strict=True):
            tiled.transpose(1, 2)[:, self.slots] = raster

    def _normal(self, *size: int) -> torch.Tensor:
        return torch.randn(
            size, generator=self._generator, device=self.device, dtype=torch.bfloat16
        )

    def _smooth_field(self) -> torch.Tensor:
        shape = self.shape
        knots = (math.ceil(length / FIELD_SPACING) + 1 for length in shape.grid)
        drawn = self._normal(shape.heads, shape.head_dim, *knots).float() * FIELD_AMPLITUDE
        field = torch.nn.functional.interpolate(
            drawn, shape.grid, mode="trilinear", align_corners=True
        )
        return field.flatten(2).permute(2, 0, 1).bfloat16()

    @cached_property
    def _means(self) -> list[torch.Tensor]:
        """Of q, k and v, rounded to bf16: [heads, tiles, channels]."""
        tiles = self.tiled[:3, 0].unflatten(2, (self.shape.tiles, self.shape.volume))
        sums = (each.sum(2, dtype=torch.float32) for each in tiles)
        return [(each / self.sizes[:, None]).bfloat16().double() for each in sums]

    @cached_property
    def _dots(self) -> torch.Tensor:
        return self._means[0] @ self._means[1].mT

    def _scores(self, dots: torch.Tensor) -> torch.Tensor:
        """Both roundings are part of the operator: they decide the ties."""
        return (dots.bfloat16().float() / math.sqrt(self.shape.head_dim)).bfloat16().float()

    @cached_property
    def blocks(self) -> torch.Tensor:
        """The key tiles of each query tile: [heads, tiles, topk]."""
        if self.shape.selection == "uniform":
            size = (self.shape.heads, self.shape.tiles, self.shape.tiles)
            scores = torch.rand(size, generator=self._generator, device=self.device)
        else:
            scores = self._scores(self._dots)
        return highest(scores, self.shape.topk)

    @property
    def flops(self) -> int:
        """Of the fine stage, between real tokens."""
        scores = self.sizes[self.blocks].sum(-1) * self.sizes
        return 4 * self.shape.head_dim * int(scores.sum())

    def error_of(self, out: torch.Tensor) -> float:
        """The relative L2 error on the sampled rows, of [1, tokens or slots, heads, channels]."""
        row_of_slot = torch.arange(self.tiled.shape[3], device=self.device)
        if self.shape.form == "layer":
            row_of_slot[self.slots] = torch.arange(self.shape.tokens, device=self.device)
        got = [
            out[0, row_of_slot[slots]].transpose(0, 1)[heads] for slots, heads, _ in self._samples
        ]
        expected = torch.cat([answer for _, _, answer in self._samples])
        return inputs.relative_error(torch.cat(got), expected)

    @cached_property
    def _samples(self) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For each sampled tile: some real slots, the heads that count, and their answer."""
        shape = self.shape
        samples = []
        for tile in inputs.sampled(shape.tiles, SAMPLED_TILES):
            places = torch.linspace(0, int(self.sizes[tile]) - 1, SAMPLED_ROWS).round().long()
            slots = (tile * shape.volume + places).to(self.device)
            heads = self._heads_with_one_answer(tile)
            samples.append((slots, heads, self._answer(tile, slots)[heads]))
        return samples

    def _heads_with_one_answer(self, tile: int) -> torch.Tensor:
        """Leaves out the heads in which the last bits of a sum could change the selection."""
        if self.shape.form == "fine":
            return torch.arange(self.shape.heads, device=self.device)
        dots, chosen = self._dots[:, tile], self.blocks[:, tile]
        against_chosen = torch.ones_like(dots).scatter(1, chosen, -1.0)
        scores = self._scores(dots + SCORE_SLACK * dots.abs() * against_chosen)
        return (highest(scores, self.shape.topk) == chosen).all(1).nonzero().flatten()

    def _answer(self, tile: int, slots: torch.Tensor) -> torch.Tensor:
        """[heads, slots, channels]"""
        shape, chosen = self.shape, self.blocks[:, tile]
        q, k, v, gate = self.tiled[:, 0]
        places = torch.arange(shape.volume, device=self.device)
        keys = (chosen[..., None] * shape.volume + places).flatten(1)
        padding = (places >= self.sizes[chosen][..., None]).flatten(1)
        heads = torch.arange(shape.heads, device=self.device)[:, None]
        scores = q[:, slots].double() @ k[heads, keys].double().mT / math.sqrt(shape.head_dim)
        weights = scores.masked_fill(padding[:, None], -math.inf).softmax(-1)
        fine: torch.Tensor = weights @ v[heads, keys].double()
        if shape.form == "fine":
            return fine
        coarse = self._scores(self._dots[:, tile, None]).double().softmax(-1) @ self._means[2]
        return fine.addcmul(coarse, gate[:, slots].double())
