"""A dense attention problem: its shape, its inputs, its cost and its fp64 answer."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from foveal import reference
from foveal.bench import inputs

SAMPLED_SEQUENCES = 8
SAMPLED_ROWS = 16  # of each of them, in every head
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

Visibility = Callable[[Tensor, Tensor], Tensor]  # from the indices of queries and of keys


@dataclass(frozen=True)
class Rule:
    """A mask that FlexAttention's users would write as a function.

    `sizes` are the documents' lengths; the prefix's length; the window and the number of first
    keys; or the grid's width and the neighbourhood's side.
    """

    name: Literal["documents", "prefix", "sink window", "neighbourhood"]
    sizes: tuple[int, ...]

    def visibility(self, device: str) -> Visibility:
        a, b = self.sizes[0], self.sizes[-1]
        if self.name == "prefix":
            return lambda q, k: (k <= q) | (k < a)
        if self.name == "sink window":
            return lambda q, k: (k <= q) & ((q - k < a) | (k < b))
        if self.name == "documents":
            document = torch.repeat_interleave(torch.tensor(self.sizes, device=device))
            return lambda q, k: (k <= q) & (document[q] == document[k])
        return lambda q, k: ((q // a - k // a).abs() <= b // 2) & ((q % a - k % a).abs() <= b // 2)


@dataclass(frozen=True)
class Sequence:
    batch_index: int
    queries: slice
    keys: slice
    first_position: int  # the first query's, counted from the first key

    @property
    def sizes(self) -> tuple[int, int, int]:
        queries, keys = (each.stop - each.start for each in (self.queries, self.keys))
        return queries, keys, self.first_position


@dataclass(frozen=True)
class Shape:
    batch: int = 1
    tokens: int = 8192
    heads: int = 32
    head_dim: int = 128
    group: int = 1  # query heads to a key head
    queries: int | None = None  # `tokens` if absent
    value_dim: int | None = None  # `head_dim` if absent
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: int | None = None  # the keys that a causal query sees, its own included
    softcap: float | None = None
    bias: Literal["learned", "ALiBi"] | None = None  # one for each head, shared by the batch
    rule: Rule | None = None
    # Sequences of unequal `lengths`: end to end in `tokens`, or each padded to `tokens`.
    layout: Literal["equal", "packed", "kv_lens", "right mask", "left mask"] = "equal"
    lengths: tuple[int, ...] = ()
    logits: inputs.Logits = "flat"
    dropout: float = field(default=0.0, repr=False)
    bias_gradient: bool = field(default=False, repr=False)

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

    @cached_property
    def sequences(self) -> list[Sequence]:
        if self.layout == "packed":
            spans = itertools.starmap(slice, itertools.pairwise(self.offsets))
            return [Sequence(0, span, span, 0) for span in spans]
        found = []
        for index, length in enumerate(self.lengths or [self.tokens] * self.batch):
            start = self.tokens - length if self.layout == "left mask" else 0
            aligned_keys = length if self.layout == "kv_lens" else self.tokens - start
            queries, keys = slice(0, self.q_tokens), slice(start, start + length)
            found.append(Sequence(index, queries, keys, aligned_keys - self.q_tokens))
        return found

    def visible_keys(self, queries: int, keys: int, first_position: int) -> tuple[Tensor, Tensor]:
        """For each query of a sequence, the first key that it sees, and one past the last."""
        past = torch.arange(queries) + first_position + 1
        end = past.clamp(0, keys) if self.causal else torch.full_like(past, keys)
        first = (past - self.window).clamp(0, keys) if self.window else torch.zeros_like(past)
        return first, end

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.group > 1 else self.heads
        width = f"{self.head_dim}/{self.value_dim}" if self.value_dim else self.head_dim
        count, lengths = len(self.lengths), sorted(self.lengths)
        return inputs.describe(
            self.dtype_name,
            f"batch {self.batch}",
            f"{heads} heads of {width}",
            f"{self.queries} x {self.tokens} tokens" if self.queries else f"{self.tokens} tokens",
            self.causal and "causal",
            self.window and f"window {self.window}",
            self.softcap and f"softcap {self.softcap:g}",
            self.bias and f"{self.bias} bias",
            self.bias_gradient and "with its gradient",
            self.dropout and f"dropout {self.dropout:g}",
            self.rule and f"{self.rule.name} {list(self.rule.sizes)}",
            lengths and f"{self.layout}: {count} lengths from {lengths[0]} to {lengths[-1]}",
            self.logits != "flat" and f"{self.logits} logits",
        )


class Problem:
    """Gaussian inputs of a shape, laid out [B, S, H, D]. A packed batch has B = 1."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.device = device
        self.tolerance = inputs.TOLERANCES[shape.dtype]
        self.generator = inputs.generator_for(shape, device)
        self.visibility = shape.rule.visibility(device) if shape.rule else None
        self.q = self.normal(shape.batch, shape.q_tokens, shape.heads, shape.head_dim)
        self.k = self.normal(shape.batch, shape.tokens, shape.kv_heads, shape.head_dim)
        self.v = self.normal(shape.batch, shape.tokens, shape.kv_heads, shape.out_dim)
        self.lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
        self.offsets = torch.tensor(shape.offsets, dtype=torch.int32, device=device)

        spans = shape.lengths if shape.layout == "packed" else [shape.tokens]
        places = torch.cat([torch.arange(span) / span for span in spans]).to(device)[:, None]
        inputs.shape_keys(shape.logits, self.k, places)
        inputs.shape_queries(shape.logits, self.q, places[self.positions.clamp(min=0)])

        self.slopes = 2 ** (-8 * (self.arange(shape.heads) + 1) / shape.heads)
        size = (1, shape.heads, shape.q_tokens, shape.tokens)
        self.bias = self.normal(*size) if shape.bias == "learned" else None
        self.seed = torch.tensor([1], device=device) if shape.dropout else None

    def with_unknown_seed(self) -> "Problem":
        """A peer drops other weights, so it need only be near the answer without dropout."""
        problem = copy.copy(self)
        problem.seed = None
        problem.tolerance = 2 * math.sqrt(self.shape.dropout / (1 - self.shape.dropout))
        return problem

    def normal(self, *size: int) -> Tensor:
        dtype = self.shape.dtype
        return torch.randn(size, generator=self.generator, device=self.device, dtype=dtype)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    @property
    def positions(self) -> Tensor:
        return self.arange(self.shape.q_tokens) + (self.shape.tokens - self.shape.q_tokens)

    @cached_property
    def mask(self) -> Tensor | None:
        """The bias, the rule or the padding as one array. A shape has at most one of them."""
        shape = self.shape
        if self.visibility:
            visible = self.visibility(self.positions[:, None], self.arange(shape.tokens))
            return visible[None, None].to(shape.dtype).log()
        if shape.layout in ("equal", "packed"):
            return self.bias
        padding = self.arange(shape.tokens) >= self.lengths.view(-1, 1, 1, 1)
        return ~padding.flip(-1) if shape.layout == "left mask" else ~padding

    @cached_property
    def scores(self) -> int:
        """The visible ones of one head."""
        shape = self.shape
        if self.visibility and self.mask is not None:
            return shape.batch * int(self.mask.isfinite().sum())
        total = 0
        for sizes, count in Counter(each.sizes for each in shape.sequences).items():
            first, end = shape.visible_keys(*sizes)
            total += count * int((end - first).sum())
        return total

    @property
    def flops(self) -> int:
        return 2 * self.scores * self.shape.heads * (self.shape.head_dim + self.shape.out_dim)

    @property
    def bytes_moved(self) -> int:
        shape = self.shape
        keys = sum(each.sizes[1] for each in shape.sequences)
        rows = shape.batch * shape.q_tokens * shape.heads + keys * shape.kv_heads
        bias = shape.heads * shape.q_tokens * shape.tokens if shape.bias == "learned" else 0
        return (rows * (shape.head_dim + shape.out_dim) + bias) * shape.dtype.itemsize

    def sampled_sequences(self, most: int) -> list[Sequence]:
        sequences = self.shape.sequences
        return [sequences[index] for index in inputs.sampled(len(sequences), most)]

    def error_of(self, out: Tensor) -> float:
        """The relative L2 error of `out` on the sampled rows."""
        got = torch.cat([out[s.batch_index, s.queries][rows] for s, rows, _ in self._samples])
        return inputs.relative_error(got, torch.cat([answer for _, _, answer in self._samples]))

    @cached_property
    def _samples(self) -> list[tuple[Sequence, Tensor, Tensor]]:
        samples = []
        for each in self.sampled_sequences(SAMPLED_SEQUENCES):
            rows = torch.tensor(inputs.sampled(each.sizes[0], SAMPLED_ROWS), device=self.device)
            q = self.q[each.batch_index, each.queries][rows].double()
            k, v = (x[each.batch_index, each.keys].double() for x in (self.k, self.v))
            samples.append((each, rows, self.attend(each, rows, q, k, v)))
        return samples

    def attend(self, sequence: Sequence, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The answer for some rows of a sequence. q, k and v may have the last heads alone."""
        shape, heads, keys = self.shape, q.shape[1], self.arange(len(k))
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (-1, shape.group)), k)
        scores = scores / math.sqrt(shape.head_dim)
        if shape.softcap:
            scores = shape.softcap * torch.tanh(scores / shape.softcap)
        if self.bias is not None:
            scores = scores + self.bias[0, -heads:, rows].unflatten(0, (-1, shape.group))
        if shape.bias == "ALiBi":
            distances = (keys - self.positions[rows, None]).abs()
            scores = scores - self.slopes[-heads:].view(-1, shape.group, 1, 1).double() * distances
        first, end = (x.to(self.device)[rows, None] for x in shape.visible_keys(*sequence.sizes))
        hidden = (keys < first) | (keys >= end)
        if self.visibility:
            hidden |= ~self.visibility(rows[:, None], keys)
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
        if self.seed is not None:
            kept = self._kept(sequence, heads)[:, rows].unflatten(0, (-1, shape.group))
            weights = weights * kept / (1 - shape.dropout)
        return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)

    def _kept(self, sequence: Sequence, heads: int) -> Tensor:
        """What dropout keeps in the last heads. A left mask's keys count from the padding."""
        shape, number = self.shape, self.shape.sequences.index(sequence)
        queries, keys, _ = sequence.sizes
        hidden = sequence.keys.start if shape.layout == "left mask" else 0
        masks = [
            reference.dropout_mask(shape.dropout, self.seed, number, head, queries, hidden + keys)
            for head in range(shape.heads - heads, shape.heads)
        ]
        return torch.stack([torch.as_tensor(x[:, hidden:], device=self.device) for x in masks])
