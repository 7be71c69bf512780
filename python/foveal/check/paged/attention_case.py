"""A call of `paged_attention`, described by data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from foveal import reference
from foveal._paged import paged_attention_into
from foveal.check.case import (
    FP8_TYPES,
    alibi_slopes,
    arrays_of,
    gaussian,
    poisoned_outputs,
    read_results,
    sink_logits,
)
from foveal.check.compare import BOUNDS, Mismatch, compare, level_outlier
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.check.paged import caches
from foveal.check.paged.batch import STALE_INDICES, BatchCase
from foveal.check.paged.caches import CACHES, Scales
from foveal.check.paged.lists import ListMaker
from foveal.reference import paged

_TREND_QUERY = 32.0


@dataclass(frozen=True, kw_only=True)
class PagedCase(BatchCase):
    group: int = 4
    kv_heads: int = 2
    value_dim: int | None = None
    fp8: str | None = None  # the caches' type, if it is not q's
    scales: Scales = ("", "")
    lists: ListMaker | None = None

    causal: bool = True
    window: int | None = None  # its left side
    window_right: int | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # the axes of its slopes: "h" or "bh"
    sinks: str | None = None  # their type
    sink_size: int = 4
    lse: bool = True
    stop_at_live_count: bool = False
    keep_padding: bool = False
    batch_invariant: bool = False

    # From the keys' positions to a term in their scores, and how large that makes them.
    trend: Callable[[HostArray], HostArray] | None = None
    score_size: float = 0
    value_size: float = 1
    outlier: float = 1  # a factor on the values' first channel

    joined: bool = False  # K and V are the halves of one array's rows
    scale_layout: Layout = ROW_MAJOR
    lists_layout: Layout = ROW_MAJOR

    # The call has this many copies of all the heads, which fills a GPU for one copy's reference.
    copies: int = 1

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        results = self.results(device, arrays)
        if self.keep_padding:
            self._fill_kept_padding(results)
        rounding = self.score_size * 2**-21
        if self.alibi and self.lists:  # a row may see only keys that are far away
            rounding += int(arrays["seq_lens"].max()) * 2**-23
        tanh_error = 2**-9 if self.softcap and self.dtype != "float32" else 0
        bound = BOUNDS[self.dtype] + rounding
        expected = self.expected(arrays)
        level_outlier(results, expected, self.outlier)
        return compare(results, expected, bound, rounding + tanh_error)

    def results(self, device: Device, arrays: dict[str, HostArray]) -> dict[str, HostArray]:
        inputs = self.place(device, arrays)
        shape = (*inputs["q"].array.shape[:-1], self.value_dim or self.head_dim)
        outputs = poisoned_outputs(device, shape, self.dtype, self.out_layout, statistics=False)
        if not self.lse:
            del outputs["lse"]
        arguments = caches.as_arguments(arrays_of(inputs | outputs), self.head_dim) | self.options
        arguments |= {"stop_at_live_count": self.stop_at_live_count}
        arguments |= {"keep_padding": self.keep_padding, "batch_invariant": self.batch_invariant}
        self.repeat(lambda: paged_attention_into(**arguments), device, outputs)
        return read_results(inputs, outputs)

    def _fill_kept_padding(self, results: dict[str, HostArray]) -> None:
        before, after = self.margins
        padding = np.r_[:before, self.tokens - after : self.tokens]
        for name, values in results.items():
            if not np.isnan(values[padding]).all():
                raise Mismatch(f"rows of {name} that belong to no request were written")
            values[padding] = 0 if name == "out" else -np.inf

    @property
    def options(self) -> dict[str, Any]:
        scores = {"scale": self.scale, "softcap": self.softcap}
        positions = {"causal": self.causal, "window": (self.window, self.window_right)}
        return scores | positions | self.batch_options

    def inputs(self) -> dict[str, HostArray]:
        """The call's arrays, with NaN or a stale index wherever a value must not count."""
        rng = self.generator()
        batch = self.batch(rng)
        counts = self.block_counts(batch)
        arrays = dict(batch)
        if self.lists:
            lists = self.lists(rng, counts, self.kv_heads).astype(self.index_dtype)
            arrays["blocks"] = np.where(self._unread(lists, counts), -1, lists)

        heads = self.kv_heads * self.group
        q = arrays["q"] = gaussian(rng, (self.tokens, heads, self.head_dim), self.dtype)
        k, v = (
            gaussian(rng, (*self.slots_shape, self.kv_heads, width), "float32")
            for width in (self.head_dim, self.value_dim or self.head_dim)
        )
        v *= self.value_size
        v[..., 0] *= self.outlier
        used = np.zeros(k.shape[:-1], bool, like=k)
        blocks = np.asarray(arrays["blocks"], like=k) if self.lists else None
        for request in self.each_request(batch):
            used[request.slots] |= self._used_keys(request, blocks, like=k)
            if not self.causal:  # a row before the first key sees some too
                counts[request.rows] = len(request.keys)
            if self.trend:
                q[..., -1] = _TREND_QUERY
                term = self.trend(request.keys) * self.head_dim**0.5 / _TREND_QUERY
                k[(*request.slots, ..., -1)] = term[:, None]
        q[counts == 0] = k[~used] = v[~used] = np.nan

        for name, x, axes in zip(CACHES, (k, v), self.scales, strict=True):
            if self.fp8 and axes is not None:
                arrays[f"{name}_scale"] = scale = caches.scale_for(rng, x, self.fp8, axes)
                x /= scale
            arrays[name] = x.astype(FP8_TYPES[self.fp8] if self.fp8 else q.dtype)
        if self.sinks:
            arrays["sinks"] = sink_logits(rng, heads, self.sinks, self.sink_size)
        if self.alibi:
            arrays["alibi_slopes"] = alibi_slopes(rng, self.alibi, len(self.requests), heads)
        self._spoil_unread_pages(rng, arrays)
        if self.lists:
            unread = self._unread(arrays["blocks"], counts)
            arrays["blocks"][unread] = rng.choice(STALE_INDICES, unread.sum())
        return arrays

    def _unread(self, lists: HostArray, counts: HostArray) -> HostArray:
        """The entries that mean nothing."""
        entries = np.arange(lists.shape[-1]) if self.stop_at_live_count else 0
        return np.broadcast_to(entries >= counts[:, None, None], lists.shape)

    def _used_keys(self, request: paged.Request, lists: HostArray | None, like: Any) -> HostArray:
        """[keys, Hkv or 1]: whether some row sees a key."""
        visible = request.visible(self.window, like, 0 if self.causal else self.window_right)[None]
        if lists is not None:
            visible = visible & request.listed(lists[request.rows])
        return cast(HostArray, visible.any(axis=1).T)

    def _spoil_unread_pages(self, rng: np.random.Generator, arrays: dict[str, HostArray]) -> None:
        """The table's entries before a request's window, or in none of its lists."""
        table = arrays["block_table"]
        columns = np.arange(table.shape[1])
        for row, request in zip(table, list(self.each_request(arrays)), strict=True):
            unread = np.zeros(len(row), bool)
            if self.window is not None and len(request.positions):
                unread |= columns < (request.positions[0] - self.window) // self.page_size
            if self.lists:
                unread |= ~np.isin(columns, arrays["blocks"][request.rows])
            row[unread] = rng.choice(STALE_INDICES, unread.sum())

    def expected(self, arrays: dict[str, HostArray]) -> reference.State:
        arguments = caches.as_arguments(arrays)
        if self.lists:
            unread = self._unread(arrays["blocks"], self.block_counts(arrays))
            arguments["blocks"] = np.where(unread, -1, arrays["blocks"])
        state = paged.paged_attention_state(**arguments, **self.options)
        return reference.State(
            *(self._copied(x, 1) for x in (state.acc, state.row_max, state.row_sum))
        )

    def place(self, device: Device, arrays: dict[str, HostArray]) -> dict[str, Placed]:
        layouts = {"q": self.q_layout, "blocks": self.lists_layout}
        layouts |= dict.fromkeys((*CACHES, "kv_cache"), self.cache_layout)
        layouts |= {f"{name}_scale": self.scale_layout for name in CACHES}
        head_axes = dict.fromkeys(layouts, -2) | {"sinks": -1, "alibi_slopes": -1}
        inputs = {}
        for name, array in (caches.joined(arrays) if self.joined else arrays).items():
            layout = layouts.get(name, self.index_layout) if array.ndim else ROW_MAJOR
            if name in head_axes and array.ndim:
                array = self._copied(array, head_axes[name])
            inputs[name] = Placed(device, array, layout)
        return inputs

    def _copied(self, array: HostArray, head_axis: int) -> HostArray:
        return np.concatenate([array] * self.copies, head_axis)
