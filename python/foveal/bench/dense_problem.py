"""A dense attention problem: its shape, its inputs, its cost and its fp64 answer."""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

SAMPLED_ROWS = 16  # of each sequence, in every head

# Twice the error that the library promises, which leaves room for a small sample and for peers.
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 4e-6}
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Sequence:
    batch_index: int
    queries: slice
    keys: slice
    first_position: int  # the first query's, counted from the first key


@dataclass(frozen=True)
class Shape:
    batch: int = 1
    tokens: int = 8192
    queries: int | None = None  # `tokens` if absent
    heads: int = 32
    group: int = 1  # query heads to a key head
    head_dim: int = 128
    value_dim: int | None = None  # `head_dim` if absent
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: int | None = None  # the keys that a causal query sees, its own included
    softcap: float | None = None
    bias: bool = False
    # Sequences of unequal `lengths`: end to end in `tokens`, or each padded to `tokens`.
    layout: Literal["equal", "packed", "kv_lens", "right mask", "left mask"] = "equal"
    lengths: tuple[int, ...] = ()

    @property
    def q_tokens(self) -> int:
        return self.queries or self.tokens

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    @property
    def out_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def dtype_name(self) -> str:
        return DTYPE_NAMES[self.dtype]

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    def sequences(self) -> Iterator[Sequence]:
        if self.layout == "packed":
            for start, end in itertools.pairwise(self.offsets):
                yield Sequence(0, slice(start, end), slice(start, end), 0)
            return
        for index, length in enumerate(self.lengths or [self.tokens] * self.batch):
            start = self.tokens - length if self.layout == "left mask" else 0
            aligned_keys = length if self.layout == "kv_lens" else self.tokens - start
            keys = slice(start, start + length)
            yield Sequence(index, slice(0, self.q_tokens), keys, aligned_keys - self.q_tokens)

    def visible_keys(self, sequence: Sequence) -> tuple[torch.Tensor, torch.Tensor]:
        """For each query, the first key of the sequence that it sees, and one past the last."""
        key_count = sequence.keys.stop - sequence.keys.start
        past = torch.arange(sequence.queries.stop - sequence.queries.start)
        past += sequence.first_position + 1
        end = past.clamp(0, key_count) if self.causal else torch.full_like(past, key_count)
        first = (past - self.window).clamp(0, key_count) if self.window else torch.zeros_like(past)
        return first, end

    @property
    def flops(self) -> int:
        ranges = map(self.visible_keys, self.sequences())
        scores = self.heads * sum(int((end - first).sum()) for first, end in ranges)
        return 2 * scores * (self.head_dim + self.out_dim)

    @property
    def bytes_moved(self) -> int:
        keys = sum(each.keys.stop - each.keys.start for each in self.sequences())
        rows = self.batch * self.q_tokens * self.heads + keys * self.kv_heads
        bias = self.heads * self.q_tokens * self.tokens if self.bias else 0
        return (rows * (self.head_dim + self.out_dim) + bias) * self.dtype.itemsize

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.group > 1 else self.heads
        width = f"{self.head_dim}/{self.value_dim}" if self.value_dim else self.head_dim
        parts = [
            self.dtype_name,
            f"batch {self.batch}",
            f"{heads} heads of {width}",
            f"{self.queries} x {self.tokens} tokens" if self.queries else f"{self.tokens} tokens",
            self.causal and "causal",
            self.window and f"window {self.window}",
            self.softcap and f"softcap {self.softcap:g}",
            self.bias and "a bias for each head",
            self.lengths and f"{self.layout}: lengths {min(self.lengths)} to {max(self.lengths)}",
        ]
        return ", ".join(str(part) for part in parts if part)


class Problem:
    """Gaussian inputs of a shape, laid out [B, S, H, D]. A packed batch has B = 1."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.device = device
        # Each shape has its own data, so no output finds its answer in recycled memory.
        self._seed = zlib.crc32(repr(shape).encode())
        generator = torch.Generator(device).manual_seed(self._seed)

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(size, generator=generator, device=device, dtype=shape.dtype)

        self.q = normal(shape.batch, shape.q_tokens, shape.heads, shape.head_dim)
        self.k = normal(shape.batch, shape.tokens, shape.kv_heads, shape.head_dim)
        self.v = normal(shape.batch, shape.tokens, shape.kv_heads, shape.out_dim)
        self.bias = normal(1, shape.heads, shape.q_tokens, shape.tokens) if shape.bias else None

    @cached_property
    def lengths(self) -> torch.Tensor:
        return torch.tensor(self.shape.lengths, dtype=torch.int32, device=self.device)

    @cached_property
    def offsets(self) -> torch.Tensor:
        return torch.tensor(self.shape.offsets, dtype=torch.int32, device=self.device)

    @cached_property
    def padding_mask(self) -> torch.Tensor:
        mask = torch.zeros(self.shape.batch, 1, 1, self.shape.tokens, dtype=torch.bool)
        for sequence in self.shape.sequences():
            mask[sequence.batch_index, ..., sequence.keys] = True
        return mask.to(self.device)

    def error_of(self, out: torch.Tensor) -> float:
        """The relative L2 error of `out` on the sampled rows."""
        got = torch.cat([out[s.batch_index, s.queries][rows] for s, rows, _ in self._samples])
        expected = torch.cat([answer for _, _, answer in self._samples])
        return float((got.double() - expected).norm() / expected.norm())

    @cached_property
    def _samples(self) -> list[tuple[Sequence, torch.Tensor, torch.Tensor]]:
        generator = torch.Generator().manual_seed(self._seed)
        samples = []
        for sequence in self.shape.sequences():
            count = sequence.queries.stop - sequence.queries.start
            # The last row is the likeliest to be missed. The first is left to chance: under a
            # causal mask it is exact, and so large that it would hide the others' error.
            others = torch.randperm(count - 1, generator=generator)[: SAMPLED_ROWS - 1]
            rows = torch.cat([others, torch.tensor([count - 1])]).to(self.device)
            samples.append((sequence, rows, self._answer(sequence, rows)))
        return samples

    def _answer(self, sequence: Sequence, rows: torch.Tensor) -> torch.Tensor:
        shape = self.shape
        q = self.q[sequence.batch_index, sequence.queries][rows].double()
        k = self.k[sequence.batch_index, sequence.keys].double()
        v = self.v[sequence.batch_index, sequence.keys].double()
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (shape.kv_heads, shape.group)), k)
        scores = scores / math.sqrt(shape.head_dim)
        if shape.softcap:
            scores = shape.softcap * torch.tanh(scores / shape.softcap)
        if self.bias is not None:
            bias = self.bias[0, :, sequence.queries, sequence.keys][:, rows]
            scores = scores + bias.unflatten(0, (shape.kv_heads, shape.group))
        hidden = self._hidden(sequence, rows)
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
        return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)

    def _hidden(self, sequence: Sequence, rows: torch.Tensor) -> torch.Tensor:
        """Which of the sequence's keys each of `rows` does not see."""
        ranges = self.shape.visible_keys(sequence)
        first, end = (each.to(self.device)[rows, None] for each in ranges)
        keys = torch.arange(sequence.keys.stop - sequence.keys.start, device=self.device)
        return (keys < first) | (keys >= end)
