"""A call of `latent_attention`, described by data."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import foveal
from foveal import reference
from foveal._latent import VALUE_CHANNELS, latent_attention_into
from foveal.check.case import (
    BackEnd,
    Case,
    arrays_of,
    gaussian,
    poisoned_outputs,
    read_results,
    sink_logits,
)
from foveal.check.compare import BOUNDS, compare
from foveal.check.latent.caches import Format, PlacedCache
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.check.paged.batch import STALE_INDICES, Requests
from foveal.reference.latent import latent_attention_state, seen_slots, token_places

_INDICES = ("block_table", "seq_lens", "tokens", "counts")


@dataclass(frozen=True, kw_only=True)
class Source:
    """One `Latents` of a case."""

    page_size: int = 16
    page_padding: int = 0
    topk: int | None = None
    counts: bool = False
    slots: bool = False  # it has no table, so its lists name slots
    window: int | None = None
    window_right: int | None = None
    ratio: int = 1


@dataclass(frozen=True, kw_only=True)
class LatentCase(Case):
    dtype: str = "bfloat16"
    form: Format = field(default_factory=Format)
    heads: int = 16
    requests: Requests = ((1, 150), (1, 33), (1, 70))
    margins: tuple[int, int] = (0, 0)  # rows of no request, before the first and after the last
    keys: Source = field(default_factory=Source)
    extra: Source | None = None
    causal: bool = True
    sinks: str | None = None  # their type
    pair: bool = False  # q comes in two parts
    lse: bool = True
    batch_invariant: bool = False
    score_size: float = 1  # the logits' deviation
    value_size: float = 1
    row_spread: float = 1  # rows and groups of channels differ in size by up to this factor
    index_dtype: str = "int32"
    q_layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR
    index_layout: Layout = ROW_MAJOR
    gpu_only: bool = False

    def suits(self, back_end: BackEnd) -> bool:
        if self.gpu_only:
            return back_end == "gpu"
        return back_end == "cpu" or self.dtype != "float32"

    @property
    def tokens(self) -> int:
        return sum(rows for rows, _ in self.requests) + sum(self.margins)

    def run(self, device: Device) -> float:
        q, sources, options = self.inputs()
        inputs = {
            "q": Placed(device, q[..., : VALUE_CHANNELS if self.pair else None], self.q_layout)
        }
        queries = inputs["q"].array
        if self.pair:
            inputs["q_rope"] = Placed(device, q[..., VALUE_CHANNELS:], self.q_layout)
            queries = queries, inputs["q_rope"].array
        vectors = {
            name: Placed(device, options[name], self.index_layout)
            for name in ("cu_seqlens_q", "sinks")
            if name in options
        }
        placed = [
            self._place(device, latents, source, inputs)
            for latents, source in zip(sources, (self.keys, self.extra), strict=False)
            if source
        ]
        shape = (self.tokens, self.heads, VALUE_CHANNELS)
        outputs = poisoned_outputs(device, shape, self.dtype, self.out_layout, statistics=False)
        if not self.lse:
            del outputs["lse"]
        arguments = options | arrays_of(vectors | outputs)
        arguments["batch_invariant"] = self.batch_invariant
        self.repeat(lambda: latent_attention_into(queries, *placed, **arguments), device, outputs)

        results = read_results(inputs | vectors, outputs)
        results = {name: np.asarray(reference.to_numpy(each)) for name, each in results.items()}
        expected = latent_attention_state(q, *sources, **options)
        # A packed row's last channels, and the weights that meet them, are bf16.
        bound = BOUNDS[
            "bfloat16" if self.form.last == 584 and self.dtype == "float16" else self.dtype
        ]
        rounding = self.score_size * 2**-18
        return compare(results, expected, bound + rounding, rounding)

    def _place(
        self, device: Device, latents: foveal.Latents, source: Source, inputs: dict[str, Placed]
    ) -> foveal.Latents:
        cache = PlacedCache(device, latents.cache, source.page_padding)
        indices = {
            name: Placed(device, getattr(latents, name), self.index_layout)
            for name in _INDICES
            if getattr(latents, name) is not None
        }
        owner = "extra" if "keys.cache" in inputs else "keys"
        inputs |= {f"{owner}.{n}": each for n, each in (indices | {"cache": cache.placed}).items()}
        return replace(latents, cache=cache.array, **arrays_of(indices))

    def inputs(self) -> tuple[HostArray, list[foveal.Latents], dict[str, Any]]:
        """q, the `Latents` and the options, with NaN or a stale index where nothing must count."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        rows = [count for count, _ in self.requests]
        batch: dict[str, Any] = {"request_tokens": max(rows, default=0)}
        if len(set(rows)) != 1 or 0 in rows or any(self.margins):
            batch = {"cu_seqlens_q": np.cumsum([self.margins[0], *rows]).astype(self.index_dtype)}
        places = list(token_places(self.tokens, **batch))
        sees_keys = np.zeros(self.tokens, bool)
        sources = [
            self._latents(rng, source, places, sees_keys)
            for source in (self.keys, self.extra)
            if source
        ]
        q = gaussian(rng, (self.tokens, self.heads, self.form.channels), self.dtype)
        q[~sees_keys] = np.nan
        scale = self.score_size / self.value_size * self.form.channels**-0.5
        options = batch | {"scale": scale, "causal": self.causal}
        if self.sinks:
            size = 1 if self.dtype == "float16" else 4
            options["sinks"] = sink_logits(rng, self.heads, self.sinks, size)
        return q, sources, options

    def _latents(
        self,
        rng: np.random.Generator,
        source: Source,
        places: list[tuple[int, int, int]],
        sees_keys: HostArray,
    ) -> foveal.Latents:
        size, lengths = source.page_size, np.array([keys for _, keys in self.requests], np.int64)
        counts = -(-(lengths // source.ratio) // size)
        pages = int(counts.sum()) + 2
        table = np.zeros((len(counts), counts.max(initial=0) + 2), np.int64)
        free = rng.permutation(np.arange(1, pages))
        for row, count, end in zip(table, counts, np.cumsum(counts), strict=True):
            row[:count] = free[end - count : end]

        indices: dict[str, Any] = (
            {} if source.slots else {"block_table": table, "seq_lens": lengths}
        )
        if source.topk:
            indices |= self._lists(rng, source, places, pages * size, table.shape[1] * size)
        window = None if source.slots else (source.window, source.window_right)
        values = gaussian(rng, (pages, size, self.form.channels), "float32") * self.value_size
        latents = foveal.Latents(values, window=window, ratio=source.ratio, **indices)

        used = np.zeros((pages, size), bool)
        for token, request, later in places:
            seen = seen_slots(latents, token, request, later, self.causal)
            used.flat[seen] = True
            sees_keys[token] |= len(seen) > 0
        unread = ~used[table].any(-1)
        table[unread] = rng.choice(STALE_INDICES, unread.sum())
        sizes = self.row_spread ** -rng.random((2, pages, size, self.form.channels // 64))
        values *= (sizes[0, ..., :1] * sizes[1]).repeat(64, -1)
        values[~used] = np.nan
        indices = {name: array.astype(self.index_dtype) for name, array in indices.items()}
        return replace(latents, cache=self.form.store(values, self.dtype, rng), **indices)

    def _lists(
        self,
        rng: np.random.Generator,
        source: Source,
        places: list[tuple[int, int, int]],
        slots: int,
        table_rows: int,
    ) -> dict[str, HostArray]:
        """Some entries pad, some repeat, and some lie after their token."""
        assert source.topk
        lists = rng.choice(STALE_INDICES, (self.tokens, source.topk))
        counts = rng.choice(STALE_INDICES, self.tokens)
        for token, request, later in places:
            rows = (self.requests[request][1] - (later if self.causal else 0)) // source.ratio
            if rows <= 0 and not source.slots:
                continue
            counts[token] = count = rng.integers(source.topk + 1) if source.counts else source.topk
            entries = rng.integers(slots if source.slots else min(rows + 3, table_rows), size=count)
            lists[token, :count] = np.where(rng.random(count) < 0.1, -1, entries)
        return {"tokens": lists, "counts": counts} if source.counts else {"tokens": lists}
