"""A problem on a paged cache: its shape, its inputs, its cost and its fp64 answer."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

BLOCK_KEYS = 128
HEAD_DIM = 128
SAMPLED_ROWS = 16
# The ranks of a correlated list: a draw that this many tokens share, plus a part of each one's own.
NEIGHBOURS, OWN_SHARE = 128, 0.2
_FP8_SCALES = (1 / 64, 1 / 32)  # of K and V
_DRAWN_AT_ONCE = 2**27


@dataclass(frozen=True)
class Shape:
    requests: int = 1
    rows: int = 8192  # new tokens of each
    keys: int = 8192  # of each, the new ones included
    heads: int = 64
    kv_heads: int = 4
    topk: int | None = 16
    lists: Literal["uniform", "correlated"] = "uniform"
    page_size: int = BLOCK_KEYS
    fp8: bool = False

    @property
    def tokens(self) -> int:
        return self.requests * self.rows

    @property
    def columns(self) -> int:
        return -(-self.keys // self.page_size)

    @property
    def decode(self) -> bool:
        return self.rows <= 8

    @property
    def causal_scores(self) -> int:
        """Of one head, if no list hides any."""
        return self.tokens * (2 * self.keys - self.rows + 1) // 2

    @property
    def batch_text(self) -> str:
        return f"batch {self.requests}, {self.rows} x {self.keys} tokens"

    def __str__(self) -> str:
        keys = f"top {self.topk} {self.lists}" if self.topk else f"pages of {self.page_size}"
        cache = "e4m3" if self.fp8 else "bf16"
        return f"{cache} cache, {self.batch_text}, {self.heads}/{self.kv_heads} heads, {keys}"


class Batch:
    """Requests of equal length, with pages of their own in a shuffled table."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.device = device
        self._generator = torch.Generator(device).manual_seed(zlib.crc32(repr(shape).encode()))
        self.pages = shape.requests * shape.columns
        self.table = self.shuffled(self.pages).int().view(shape.requests, -1)
        self.seq_lens = self.table.new_full((shape.requests,), shape.keys)
        self.prefix_lens = self.seq_lens - shape.rows
        self.offsets = self.arange(shape.requests + 1).int() * shape.rows
        self.positions = self.arange(shape.tokens) % shape.rows + (shape.keys - shape.rows)
        self.own_blocks = self.positions // BLOCK_KEYS
        # The last row is the likeliest to be missed.
        others = self.shuffled(shape.tokens - 1)[: SAMPLED_ROWS - 1].tolist()
        self.sampled = [*others, shape.tokens - 1]

    @property
    def row_options(self) -> dict[str, Tensor | int]:
        """How an engine would tell foveal which rows are whose."""
        if self.shape.decode:
            return {"request_tokens": self.shape.rows}
        return {"cu_seqlens_q": self.offsets}

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)

    def normal(self, *size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self.device, dtype=dtype)

    def seen_keys(self, token: int) -> Tensor:
        return self.arange(self.shape.keys - self.shape.rows + token % self.shape.rows + 1)

    def slots(self, token: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        size = self.shape.page_size
        return self.table[token // self.shape.rows, keys // size].long(), keys % size


class Attention(Batch):
    """Gaussian inputs. The cache is vLLM's, [pages, Hkv, page_size, 2 D], with K and V in a row."""

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.q = self.normal(shape.tokens, shape.heads, HEAD_DIM)
        self.scales = torch.tensor(_FP8_SCALES, device=device) if shape.fp8 else None
        self.cache = self._draw_cache()
        self.k, self.v = self.cache.transpose(1, 2).tensor_split(2, dim=-1)
        self.lists = self._draw_lists(shape.topk) if shape.topk else None

    def _draw_cache(self) -> Tensor:
        size = (self.pages, self.shape.kv_heads, self.shape.page_size, 2 * HEAD_DIM)
        if self.scales is None:
            return self.normal(*size)
        cache = torch.empty(size, device=self.device, dtype=torch.float8_e4m3fn)
        divisors = self.scales.bfloat16().repeat_interleave(HEAD_DIM)
        for part in cache.split(_DRAWN_AT_ONCE // math.prod(size[1:])):
            part.copy_(self.normal(*part.shape) / divisors)
        return cache

    def _draw_lists(self, topk: int) -> Tensor:
        """[T, Hkv, topk], by falling rank: the token's own block first, and -1 last."""
        shape = self.shape
        size = (shape.kv_heads, max(shape.columns, topk))
        ranks = self.normal(shape.requests, shape.rows, *size, dtype=torch.float32)
        if shape.lists == "correlated":
            runs = -(-shape.rows // NEIGHBOURS)
            shared = self.normal(shape.requests, runs, *size, dtype=torch.float32)
            ranks = OWN_SHARE * ranks + shared[:, self.arange(shape.rows) // NEIGHBOURS]
        ranks = ranks.flatten(0, 1)
        blocks, own = self.arange(size[1]), self.own_blocks[:, None, None]
        ranks.masked_fill_(blocks > own, -math.inf).masked_fill_(blocks == own, math.inf)
        best = ranks.topk(topk).indices
        return best.where(best <= own, -1).int()

    @cached_property
    def flops(self) -> int:
        shape = self.shape
        if shape.topk is None:
            return 4 * HEAD_DIM * shape.heads * shape.causal_scores
        whole_blocks = self.own_blocks.clamp(max=shape.topk - 1)
        scores = whole_blocks * BLOCK_KEYS + self.positions % BLOCK_KEYS + 1
        return 4 * HEAD_DIM * shape.heads * int(scores.sum())

    @cached_property
    def bytes_moved(self) -> int:
        """A block counts once, however many of its request's tokens list it."""
        shape = self.shape
        keys = shape.requests * shape.keys * shape.kv_heads
        if self.lists is not None:
            entries = self.lists.view(shape.requests, shape.rows, shape.kv_heads, -1)
            entries = entries.transpose(1, 2).flatten(2).long() + 1  # so that padding has a column
            listed = entries.new_zeros(shape.requests, shape.kv_heads, shape.columns + 1)
            keys = int(listed.scatter_(2, entries, 1)[..., 1:].sum()) * BLOCK_KEYS
        return 2 * self.q.nbytes + 2 * keys * HEAD_DIM * self.cache.itemsize

    def error_of(self, out: Tensor) -> float:
        """The relative L2 error on the sampled rows. All rows must be finite."""
        if not out.isfinite().all():
            return math.nan
        return float((out[self.sampled].double() - self._answer).norm() / self._answer.norm())

    @cached_property
    def _answer(self) -> Tensor:
        return torch.stack([self._row(token) for token in self.sampled])

    def _row(self, token: int) -> Tensor:
        heads, seen = self.shape.kv_heads, self.seen_keys(token)
        keys = seen.expand(heads, -1)
        if self.lists is not None:
            keys = (self.lists[token, ..., None] * BLOCK_KEYS + self.arange(BLOCK_KEYS)).flatten(1)
        hidden = (keys < 0) | (keys >= len(seen))
        pages, places = self.slots(token, keys.masked_fill(hidden, 0))
        # As bytes, since torch may not index FP8.
        rows = self.cache.view(torch.uint8)[pages, self.arange(heads)[:, None], places]
        k, v = rows.view(self.cache.dtype).double().tensor_split(2, dim=-1)
        if self.scales is not None:
            k, v = k * self.scales[0], v * self.scales[1]
        scores = self.q[token].double().view(heads, -1, HEAD_DIM) @ k.mT / math.sqrt(HEAD_DIM)
        return (scores.masked_fill(hidden[:, None], -math.inf).softmax(-1) @ v).flatten(0, 1)


class Selection(Batch):
    """Gaussian inputs of the indexer, which has a head for each KV head."""

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.topk = shape.topk or shape.columns
        self.q = self.normal(shape.tokens, shape.kv_heads, HEAD_DIM)
        self.cache = self.normal(self.pages, BLOCK_KEYS, HEAD_DIM)
        self.flops = 2 * HEAD_DIM * shape.kv_heads * shape.causal_scores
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
            whole_blocks = (len(self.seen_keys(token)) - 1) // BLOCK_KEYS
            keys = self.cache[self.table[token // self.shape.rows, :whole_blocks].long()]
            scores.append((keys.double() @ self.q[token].double().T).amax(1).T)
        return scores
