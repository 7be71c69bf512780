"""The inputs of latent attention, their cost and their fp64 answer."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import reference
from foveal.bench.inputs import FP8, TOLERANCES, describe, generator_for, sampled, span
from foveal.reference.arrays import Floats
from foveal.reference.latent import PACKINGS, VALUE_CHANNELS

PAGE = 64
WINDOW = 128
CHECKED_TOKENS = 3
_PAGE_STEP = 576  # servers round the pages of V4's cache up to a multiple of this
_ALIKE_TOKENS, _ALIKE_NOISE = 8, 0.06  # so many neighbours' union is about 1.6 lists long


@dataclass(frozen=True)
class Shape:
    heads: int
    lengths: tuple[int, ...]
    tokens: int = 1  # of each request
    last: int = 576
    e4m3: bool = False
    topk: int | None = None
    alike: bool = False
    ratio: int | None = None  # DeepSeek-V4: a window, compressed rows and sinks

    @property
    def channels(self) -> int:
        return PACKINGS[self.last].channels if self.last in PACKINGS else self.last

    def __str__(self) -> str:
        kind = "bytes" if self.last in PACKINGS else "e4m3" if self.e4m3 else "bf16"
        return describe(
            f"{self.heads} heads, rows of {self.last} {kind}",
            f"{len(self.lengths)} x {self.tokens} x {span(self.lengths)} tokens",
            self.ratio and f"a window of {WINDOW} and ratio {self.ratio}",
            self.topk and f"top {self.topk}",
            self.alike and "alike lists",
        )


class Problem:
    """Gaussian queries and rows, in shuffled pages. Lists ascend, as an indexer's do."""

    tolerance = TOLERANCES[torch.bfloat16]

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self._draw: dict[str, Any] = {"generator": generator_for(shape, device), "device": device}
        self._normal = partial(torch.randn, dtype=torch.bfloat16, **self._draw)
        self._lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
        steps = torch.arange(1 - shape.tokens, 1, device=device)
        self._ends = (self._lengths[:, None] + steps).flatten()
        self.q = self._normal(len(self._ends), shape.heads, shape.channels)
        self.sources: list[Any] = [self._latents(shape.ratio or 1, shape.topk, None)]
        if shape.ratio:
            self.sources.insert(0, self._latents(1, None, (WINDOW - 1, 0)))
        self.options: dict[str, Any] = {
            "scale": shape.channels**-0.5,
            "request_tokens": shape.tokens,
            "sinks": self._normal(shape.heads).float() if shape.ratio else None,
        }

        self.flops, self.bytes_moved = 0, self.q.nbytes + self.q[..., :VALUE_CHANNELS].nbytes
        for source in self.sources:
            slots = self.slots(source)
            seen = slots[slots >= 0]
            self.flops += 2 * len(seen) * shape.heads * (shape.channels + VALUE_CHANNELS)
            self.bytes_moved += len(seen.unique()) * source.cache[0, 0].nbytes

    def _latents(self, ratio: int, topk: int | None, window: Any) -> foveal.Latents:
        shape = self.shape
        counts = -(-(self._lengths // ratio) // PAGE)
        live = torch.arange(max(int(counts.max()), 1), device=self.device) < counts[:, None]
        table = torch.zeros_like(live, dtype=torch.int32)
        pages = max(int(counts.sum()), 1)
        table[live] = torch.randperm(int(counts.sum()), **self._draw).int()
        cache = self._normal(pages, PAGE, 1, shape.channels)
        if shape.last in PACKINGS:
            rows, page = cache.flatten(0, 1), PAGE * shape.last
            pitch = -(-page // _PAGE_STEP) * _PAGE_STEP if shape.last == 584 else page
            cache = rows.new_empty(pages, pitch, dtype=torch.uint8)[:, :page]
            cache = cache.unflatten(1, (PAGE, 1, shape.last))
            foveal.append_latent(rows, cache, torch.arange(len(rows), device=self.device))
        tokens = None if topk is None else self._lists(self._ends // ratio, topk)
        cache = cache.to(FP8) if shape.e4m3 else cache
        return foveal.Latents(
            cache, table, self._lengths, tokens=tokens, window=window, ratio=ratio
        )

    def _lists(self, ends: Tensor, topk: int) -> Tensor:
        rows = max(int(ends.max()), topk)
        scores = torch.rand(len(ends), rows, **self._draw)
        if self.shape.alike:
            leaders = torch.arange(len(ends), device=self.device) // _ALIKE_TOKENS * _ALIKE_TOKENS
            scores = scores[leaders] + _ALIKE_NOISE * 2 * torch.rand(scores.shape, **self._draw)
        scores[torch.arange(rows, device=self.device) >= ends[:, None]] = -1
        chosen = scores.topk(topk, sorted=False).indices.sort().values
        return torch.where(chosen < ends[:, None], chosen, -1).int()

    def slots(self, source: foveal.Latents) -> Tensor:
        """int32 [T, k]: the slots that each token sees, and -1."""
        ends = self._ends[:, None] // source.ratio
        if source.tokens is not None:
            rows = source.tokens.long()
        else:
            count = WINDOW if source.window else max(int(ends.max()), 1)
            rows = ends + torch.arange(-count, 0, device=self.device)
        table: Any = source.block_table
        pages = table.repeat_interleave(self.shape.tokens, 0).gather(1, rows.clamp(min=0) // PAGE)
        return torch.where(rows >= 0, pages * PAGE + rows % PAGE, -1).int()

    def error_of(self, out: Tensor) -> float:
        """It checks some tokens, and all must be finite."""
        if not out.isfinite().all():
            return math.nan
        rows = out.reshape(len(self.q), self.shape.heads, VALUE_CHANNELS)
        return max(reference.relative_error(rows[t], wanted) for t, wanted in self._answer.items())

    @cached_property
    def _answer(self) -> dict[int, Floats]:
        options: dict[str, Any] = self.options | {"request_tokens": 1}
        slots = [self.slots(source) for source in self.sources]
        answer = {}
        for token in sampled(len(self.q), CHECKED_TOKENS):
            sources = (
                _own_pages(s.cache, x[token]) for s, x in zip(self.sources, slots, strict=True)
            )
            answer[token] = reference.latent_attention(self.q[token, None], *sources, **options)[0]
        return answer


def _own_pages(cache: Tensor, slots: Tensor) -> foveal.Latents:
    """The rows of one token, in a cache that is small enough to copy to the host."""
    slots = slots[slots >= 0]
    pages, places = (slots // PAGE).unique(return_inverse=True)
    if cache.itemsize == 1:
        cache = cache.view(torch.uint8)
    if cache.shape[-1] == 584:  # its scales lie apart from its rows
        return foveal.Latents(cache[pages], tokens=(places * PAGE + slots % PAGE)[None])
    rows = cache[slots // PAGE, slots % PAGE]
    return foveal.Latents(rows[:, None], tokens=torch.arange(len(rows))[None])
