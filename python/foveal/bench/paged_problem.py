"""A problem on a paged cache: its shape, its inputs, its cost and its fp64 answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from foveal.bench import inputs

BLOCK_KEYS = 128
SAMPLED_ROWS = 16
# The ranks of a correlated list: a draw that this many tokens share, plus a part of each one's own.
NEIGHBOURS, OWN_SHARE = 128, 0.2
_FP8_SCALES = (1 / 64, 1 / 32)  # of K and V
_DRAWN_AT_ONCE = 2**27


@dataclass(frozen=True)
class Shape:
    requests: int = 1
    # One number for all requests, or one for each. Lists need equal requests.
    rows: int | tuple[int, ...] = 8192  # new tokens
    keys: int | tuple[int, ...] = 8192  # the new ones included
    heads: int = 64
    kv_heads: int = 4
    head_dim: int = 128
    topk: int | None = 16
    lists: Literal["uniform", "correlated"] = "uniform"
    page_size: int = BLOCK_KEYS
    fp8: bool = False
    window: int | None = None  # the keys that a query sees, its own included
    softcap: float | None = None
    shared_keys: int = 0  # a prefix of whole pages that every table has
    logits: inputs.Logits = "flat"
    value_dim: int | None = None  # if it is not head_dim
    batch_invariant: bool = False

    @property
    def widths(self) -> tuple[int, int]:
        return self.head_dim, self.value_dim or self.head_dim

    @property
    def all_rows(self) -> tuple[int, ...]:
        return self.rows if isinstance(self.rows, tuple) else (self.rows,) * self.requests

    @property
    def all_keys(self) -> tuple[int, ...]:
        return self.keys if isinstance(self.keys, tuple) else (self.keys,) * self.requests

    @property
    def tokens(self) -> int:
        return sum(self.all_rows)

    @property
    def columns(self) -> int:
        return -(-max(self.all_keys) // self.page_size)

    @property
    def decode(self) -> bool:
        return max(self.all_rows) <= 8

    @property
    def batch_text(self) -> str:
        rows, keys = inputs.span(self.all_rows), inputs.span(self.all_keys)
        return f"batch {self.requests}, {rows} x {keys} tokens"

    def __str__(self) -> str:
        return inputs.describe(
            "e4m3 cache" if self.fp8 else "bf16 cache",
            self.batch_text,
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}",
            self.value_dim and f"values of {self.value_dim}",
            f"top {self.topk} {self.lists}" if self.topk else f"pages of {self.page_size}",
            self.window and f"window {self.window}",
            self.softcap and f"softcap {self.softcap:g}",
            self.shared_keys and f"{self.shared_keys} keys shared",
            self.logits != "flat" and f"{self.logits} logits",
            self.batch_invariant and "batch invariant",
        )


class Batch:
    """Requests whose pages lie in a shuffled table."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.device = device
        self._generator = inputs.generator_for(shape, device)
        rows, self.seq_lens = torch.tensor([shape.all_rows, shape.all_keys], device=device).int()
        self.seq_lens = self.seq_lens.clone()  # some peers need it aligned
        self.prefix_lens = self.seq_lens - rows
        self.offsets = torch.nn.functional.pad(rows.cumsum(0), (1, 0)).int()
        self.owners = torch.repeat_interleave(rows.long())
        self.positions = self.arange(shape.tokens) + (self.seq_lens - self.offsets[1:])[self.owners]
        self.own_blocks = self.positions // BLOCK_KEYS
        self.seen_counts = (self.positions + 1).clamp(max=shape.window or max(shape.all_keys))

        shared = shape.shared_keys // shape.page_size
        self.owned = self.arange(shape.columns) * shape.page_size < self.seq_lens[:, None]
        self.owned[1:, :shared] = False
        self.pages = int(self.owned.sum())
        self.table = torch.zeros_like(self.owned, dtype=torch.int32)
        self.table[self.owned] = torch.randperm(
            self.pages, generator=self._generator, device=device
        ).int()
        self.table[1:, :shared] = self.table[0, :shared]
        self.sampled = inputs.sampled(shape.tokens, SAMPLED_ROWS)

    @property
    def row_options(self) -> dict[str, Tensor | int]:
        """How an engine would tell foveal which rows are whose."""
        if self.shape.decode and isinstance(self.shape.keys, int):
            return {"request_tokens": self.shape.all_rows[0]}
        return {"cu_seqlens_q": self.offsets}

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def normal(self, *size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self.device, dtype=dtype)


class Attention(Batch):
    """Gaussian inputs. The cache is vLLM's, [pages, Hkv, page_size, 2 D], with K and V in a row."""

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.tolerance = inputs.TOLERANCES[torch.bfloat16]
        self.q = self.normal(shape.tokens, shape.heads, shape.head_dim)
        places = self.positions / self.seq_lens[self.owners]
        inputs.shape_queries(shape.logits, self.q, places[:, None])
        if shape.fp8 and not shape.topk:  # so that a peer that needs FP8 queries has the same ones
            self.q = self.q.to(inputs.FP8).to(self.q.dtype)
        self.scales = torch.tensor(_FP8_SCALES, device=device) if shape.fp8 else None
        self.cache = self._draw_cache()
        self.k, self.v = self.cache.transpose(1, 2).tensor_split([shape.head_dim], dim=-1)
        self.lists = self._draw_lists(shape.topk) if shape.topk else None

    def _draw_cache(self) -> Tensor:
        shape = self.shape
        size = (self.pages, shape.kv_heads, shape.page_size, sum(shape.widths))
        owners, columns = self.owned.nonzero().T
        keys = columns[:, None] * shape.page_size + self.arange(shape.page_size)
        places = (keys / self.seq_lens[owners, None]).clamp(max=1)[self.table[self.owned].argsort()]
        cache = torch.empty(
            size, device=self.device, dtype=inputs.FP8 if shape.fp8 else torch.bfloat16
        )
        step = _DRAWN_AT_ONCE // math.prod(size[1:])
        for part, its_places in zip(cache.split(step), places.split(step), strict=True):
            drawn = self.normal(*part.shape)
            inputs.shape_keys(shape.logits, drawn, its_places[:, None])
            if self.scales is not None:
                drawn /= self.scales.bfloat16().repeat_interleave(
                    torch.tensor(shape.widths, device=self.device)
                )
                drawn.clamp_(torch.finfo(inputs.FP8).min, torch.finfo(inputs.FP8).max)
            part.copy_(drawn)
        return cache

    def _draw_lists(self, topk: int) -> Tensor:
        """[T, Hkv, topk], by falling rank: the token's own block first, and -1 last."""
        shape, rows = self.shape, self.shape.all_rows[0]
        size = (shape.kv_heads, max(shape.columns, topk))
        ranks = self.normal(shape.requests, rows, *size, dtype=torch.float32)
        if shape.lists == "correlated":
            runs = -(-rows // NEIGHBOURS)
            shared = self.normal(shape.requests, runs, *size, dtype=torch.float32)
            ranks = OWN_SHARE * ranks + shared[:, self.arange(rows) // NEIGHBOURS]
        ranks = ranks.flatten(0, 1)
        blocks, own = self.arange(size[1]), self.own_blocks[:, None, None]
        ranks.masked_fill_(blocks > own, -math.inf).masked_fill_(blocks == own, math.inf)
        best = ranks.topk(topk).indices
        return best.where(best <= own, -1).int()

    @cached_property
    def flops(self) -> int:
        shape, scores = self.shape, self.seen_counts
        if shape.topk:
            whole_blocks = self.own_blocks.clamp(max=shape.topk - 1)
            scores = whole_blocks * BLOCK_KEYS + self.positions % BLOCK_KEYS + 1
        return 2 * sum(shape.widths) * shape.heads * int(scores.sum())

    @cached_property
    def bytes_moved(self) -> int:
        """A key counts once, however many tokens see it."""
        shape = self.shape
        keys = sum(shape.all_keys) - (shape.requests - 1) * shape.shared_keys
        if shape.window:
            keys = min(keys, int((self.seen_counts[self.offsets[:-1]] - 1).sum()) + shape.tokens)
        keys *= shape.kv_heads
        if self.lists is not None:
            entries = self.lists.unflatten(0, (shape.requests, -1))
            entries = entries.transpose(1, 2).flatten(2).long() + 1  # so that padding has a column
            listed = entries.new_zeros(shape.requests, shape.kv_heads, shape.columns + 1)
            keys = int(listed.scatter_(2, entries, 1)[..., 1:].sum()) * BLOCK_KEYS
        rows = shape.tokens * shape.heads
        return sum(shape.widths) * (rows * self.q.itemsize + keys * self.cache.itemsize)

    def error_of(self, out: Tensor) -> float:
        """The relative L2 error on the sampled rows. All rows must be finite."""
        if not out.isfinite().all():
            return math.nan
        return inputs.relative_error(out[self.sampled], self._answer)

    @cached_property
    def _answer(self) -> Tensor:
        return torch.stack([self._row(token) for token in self.sampled])

    def _row(self, token: int) -> Tensor:
        shape, heads, last = self.shape, self.shape.kv_heads, int(self.positions[token])
        keys = last - self.arange(int(self.seen_counts[token])).expand(heads, -1)
        if self.lists is not None:
            keys = (self.lists[token, ..., None] * BLOCK_KEYS + self.arange(BLOCK_KEYS)).flatten(1)
        hidden = (keys < 0) | (keys > last)
        keys = keys.masked_fill(hidden, 0)
        pages, places = (
            self.table[self.owners[token]][keys // shape.page_size],
            keys % shape.page_size,
        )
        # As bytes, since torch may not index FP8.
        rows = self.cache.view(torch.uint8)[pages, self.arange(heads)[:, None], places]
        k, v = rows.view(self.cache.dtype).double().tensor_split([shape.head_dim], dim=-1)
        if self.scales is not None:
            k, v = k * self.scales[0], v * self.scales[1]
        scores = self.q[token].double().unflatten(0, (heads, -1)) @ k.mT / math.sqrt(shape.head_dim)
        if shape.softcap:
            scores = shape.softcap * torch.tanh(scores / shape.softcap)
        weights: Tensor = scores.masked_fill(hidden[:, None], -math.inf).softmax(-1)
        return weights.matmul(v).flatten(0, 1)


class Selection(Batch):
    """Gaussian inputs of the indexer, which has a head for each KV head."""

    tolerance = 1e-5  # fp32 sums in another order

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.topk = shape.topk or shape.columns
        self.q = self.normal(shape.tokens, shape.kv_heads, shape.head_dim)
        self.cache = self.normal(self.pages, BLOCK_KEYS, shape.head_dim)
        if shape.fp8:
            self.q, self.cache = self.q.to(inputs.FP8).to(self.q.dtype), self.cache.to(inputs.FP8)
        self.flops = 2 * shape.head_dim * shape.kv_heads * int(self.seen_counts.sum())
        self.bytes_moved = self.q.nbytes + self.cache.nbytes

    def error_of(self, lists: Tensor) -> float:
        """How far the sampled lists' scores are from the best scores, relative to those.

        A near tie may go either way at no cost. The token's own block must be there.
        """
        worst = 0.0
        for token, scores in zip(self.sampled, self._scores, strict=True):
            own, live = scores.shape[1], min(self.topk, scores.shape[1] + 1)
            padding, chosen = lists[token].sort().values.long().split([self.topk - live, live], 1)
            distinct = (chosen.diff() > 0).all() & (chosen >= 0).all()
            if not (distinct & (padding == -1).all() & (chosen[:, -1] == own).all()):
                return math.nan
            if live > 1:
                best = scores.topk(live - 1).values
                found = scores.gather(1, chosen[:, :-1]).sort(descending=True).values
                worst = max(worst, float(((best - found) / best).abs().max()))
        return worst

    @cached_property
    def _scores(self) -> list[Tensor]:
        """For each sampled token, [Hkv, blocks] of the blocks before its own."""
        scores = []
        for token in self.sampled:
            pages = self.table[self.owners[token]][: int(self.own_blocks[token])]
            keys = self.cache.view(torch.uint8)[pages].view(self.cache.dtype)
            scores.append((keys.double() @ self.q[token].double().T).amax(1).T)
        return scores
