"""The requests of a case, and their pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from foveal.check.case import SHORT_NAMES, BackEnd, Case
from foveal.check.memory import ROW_MAJOR, HostArray, Layout
from foveal.reference import paged

Requests: TypeAlias = Sequence[tuple[int, int]]  # the rows and the keys of each
_Self = TypeVar("_Self", bound="BatchCase")

BATCH_ARRAYS = ("block_table", "seq_lens", "cu_seqlens_q", "prefix_lens")
# What an engine may leave in an entry that means nothing. Page 0 is never a request's.
STALE_INDICES = (0, -1, 2**31 - 1, -(2**31), 70_000)


def decode(*lengths: int, rows: int = 1) -> Requests:
    return [(rows, length) for length in lengths]


@dataclass(frozen=True, kw_only=True)
class BatchCase(Case):
    dtype: str = "bfloat16"
    head_dim: int = 128
    requests: Requests = ((1, 300), (1, 77), (1, 640))
    margins: tuple[int, int] = (0, 0)  # rows of no request, before the first and after the last
    prefix_lens: Sequence[int] | None = None
    page_size: int = paged.BLOCK_KEYS
    shared_pages: int = 0  # the first ones, which all requests have in common
    # For each request: an earlier one, and the columns in which it then takes that one's pages.
    forks: Sequence[tuple[int, slice]] = ()
    spare_columns: int = 2  # of the table, past the longest request
    index_dtype: str = "int32"
    q_layout: Layout = ROW_MAJOR
    cache_layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR
    index_layout: Layout = ROW_MAJOR  # of the table, lengths and offsets
    gpu_only: bool = False

    def named(self: _Self, family: str, dtype: str) -> _Self:
        return replace(self, name=f"{family}-{self.name}/{SHORT_NAMES[dtype]}", dtype=dtype)

    def suits(self, back_end: BackEnd) -> bool:
        if self.gpu_only:
            return back_end == "gpu"
        return back_end == "cpu" or self.dtype != "float32"

    @property
    def tokens(self) -> int:
        return sum(rows for rows, _ in self.requests) + sum(self.margins)

    @property
    def request_tokens(self) -> int | None:
        """The rows of each request, if the call needs no offsets."""
        rows = {count for count, _ in self.requests}
        return rows.pop() if len(rows) == 1 and 0 not in rows and not any(self.margins) else None

    @property
    def page_counts(self) -> list[int]:
        return [-(-keys // self.page_size) for _, keys in self.requests]

    @property
    def slots_shape(self) -> tuple[int, int]:
        """A few pages belong to no request."""
        return sum(self.page_counts) + 3, self.page_size

    def batch(self, rng: np.random.Generator) -> dict[str, HostArray]:
        """A shuffled table, and the vectors that describe the requests."""
        columns = max(self.page_counts, default=0) + self.spare_columns
        table = rng.choice(STALE_INDICES, (len(self.requests), columns))
        free = rng.permutation(np.arange(1, self.slots_shape[0]))
        shared = free[: self.shared_pages]
        for row, count in zip(table, self.page_counts, strict=True):
            row[:count], free = free[:count], free[count:]
            row[: min(count, len(shared))] = shared[:count]
        for index, (parent, taken) in enumerate(self.forks):
            count = min(self.page_counts[index], self.page_counts[parent])
            table[index, :count][taken] = table[parent, :count][taken]

        rows = [count for count, _ in self.requests]
        values: dict[str, Any] = {"block_table": table}
        values["seq_lens"] = [keys for _, keys in self.requests]
        if self.prefix_lens is not None:
            values["prefix_lens"] = self.prefix_lens
        if not self.request_tokens:
            values["cu_seqlens_q"] = np.cumsum([self.margins[0], *rows])
        return {name: np.array(value, self.index_dtype) for name, value in values.items()}

    @property
    def batch_options(self) -> dict[str, Any]:
        return {"request_tokens": self.request_tokens or 1}

    def each_request(self, arrays: dict[str, HostArray]) -> Iterator[paged.Request]:
        batch: dict[str, Any] = {name: arrays[name] for name in BATCH_ARRAYS if name in arrays}
        return paged.requests(self.slots_shape, **batch, **self.batch_options)

    def block_counts(self, arrays: dict[str, HostArray]) -> HostArray:
        """How many blocks each token can see."""
        counts = np.zeros(self.tokens, np.int64)
        for request in self.each_request(arrays):
            counts[request.rows] = request.block_counts
        return counts
