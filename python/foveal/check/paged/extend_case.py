"""Calls of `extend_cache`, described by data. The results must be exact."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from foveal import reference
from foveal._extend_cache import EXTEND
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import (
    ALIGNED_GAPS,
    HEADS_FIRST,
    SHORT_NAMES,
    UNALIGNED,
    BackEnd,
    Case,
    Options,
    arrays_of,
    beside,
    gaussian,
    read_results,
)
from foveal.check.compare import require_equal
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.reference.rotary import rotated

Arrays = dict[str, HostArray]


@dataclass(frozen=True, kw_only=True)
class ExtendCase(Case):
    dtype: str = "bfloat16"
    batch: int = 3
    queries: int = 2
    tokens: int = 5
    kv_heads: int = 2
    group: int = 2
    head_dim: int = 64
    capacity: int = 32
    page_size: int | None = None  # it divides the capacity
    shuffled: bool = False  # the rows of a cache without pages
    pairs: int | None = None
    interleaved: bool = False
    queries_advance: bool = True
    index_dtype: str = "int32"
    layout: Layout = ROW_MAJOR
    cache_layout: Layout = ROW_MAJOR

    def suits(self, back_end: BackEnd) -> bool:
        return back_end == "cpu" or self.dtype != "float32"

    def run(self, device: Device) -> float:
        rng = np.random.default_rng(self.generator().integers(2**62))
        sources, stored = self._inputs(rng)
        inputs = {
            name: Placed(device, array, self.layout if array.ndim == 4 else ROW_MAJOR)
            for name, array in sources.items()
        }
        outputs = {name: Placed(device, array, self.cache_layout) for name, array in stored.items()}
        outputs["new_seqlens"] = Placed(device, np.full(self.batch, -7, np.int32), ROW_MAJOR)
        if self.pairs is not None:
            q = sources["q"]
            outputs["rotated_q"] = Placed.poisoned(device, q.shape, q.dtype, self.layout)
        call = arrays_of(inputs | outputs) | {"cache_length": 0, "window_left": -1}
        call |= {"rotary_interleaved": self.interleaved, "queries_advance": self.queries_advance}
        self.repeat(lambda: EXTEND.run(call), device, outputs)

        results = read_results(inputs, outputs)
        for name, wanted in self._expected(sources, stored).items():
            actual = reference.to_numpy(results[name])
            require_equal(name, actual, beside(self.generator(), reference.to_numpy(wanted)))
        return 0.0

    def _inputs(self, rng: np.random.Generator) -> tuple[Arrays, Arrays]:
        """Values have the few bits of bf16, so that fp32 holds their products exactly."""

        def draw(*shape: int) -> HostArray:
            return gaussian(rng, shape, "bfloat16").astype(FLOAT_TYPES[self.dtype])

        rows = (self.kv_heads, self.head_dim)
        sources = {name: draw(self.batch, self.tokens, *rows) for name in "kv"}
        sources["q"] = draw(self.batch, self.queries, self.kv_heads * self.group, self.head_dim)
        indices = {"cache_seqlens": rng.integers(0, self.capacity - self.tokens + 1, self.batch)}
        slots = self.page_size or self.capacity
        used = self.batch * self.capacity // slots
        order = rng.permutation(used + 1)[:used]
        if self.page_size:
            indices["block_table"] = order.reshape(self.batch, -1)
        elif self.shuffled:
            indices["cache_batch_idx"] = order
        sources |= {name: values.astype(self.index_dtype) for name, values in indices.items()}
        if self.pairs is not None:
            tables = (self.capacity + self.queries, self.pairs)
            sources |= {"rotary_cos": draw(*tables), "rotary_sin": draw(*tables).astype(np.float32)}
        return sources, {name: draw(used + 1, slots, *rows) for name in ("k_cache", "v_cache")}

    def _expected(self, sources: Arrays, stored: Arrays) -> Arrays:
        lengths = sources["cache_seqlens"][:, None]
        positions, k = lengths + np.arange(self.tokens), sources["k"]
        expected = {"new_seqlens": lengths[:, 0] + self.tokens}
        if self.pairs is not None:

            def turned(x: HostArray, at: HostArray) -> HostArray:
                tables = sources["rotary_cos"], sources["rotary_sin"]
                return rotated(x, *tables, at, self.interleaved).astype(np.float32).astype(x.dtype)

            k, steps = turned(k, positions), np.arange(self.queries) * self.queries_advance
            expected["rotated_q"] = turned(sources["q"], lengths + steps)
        if self.page_size:
            columns, slots = np.divmod(positions, self.page_size)
            places = np.take_along_axis(sources["block_table"], columns, 1), slots
        else:
            places = sources.get("cache_batch_idx", np.arange(self.batch))[:, None], positions
        for name, new in (("k_cache", k), ("v_cache", sources["v"])):
            expected[name] = stored[name].copy()
            expected[name][places] = new
        return expected


def _cases() -> Iterator[ExtendCase]:
    options: dict[str, Options] = {f"head-{size}": {"head_dim": size} for size in (7, 20, 256)}
    options |= {
        "shuffled": {"shuffled": True, "index_dtype": "int64"},
        "page-1": {"page_size": 1, "capacity": 80},
        "page-48": {"page_size": 48, "capacity": 96},
        "page-16": {"page_size": 16, "cache_layout": HEADS_FIRST},
        "full": {"tokens": 32},
        "no-tokens": {"tokens": 0},
        "many-sequences": {"batch": 150, "tokens": 1, "queries": 1, "capacity": 4},
        "layout-gaps": {"layout": HEADS_FIRST, "cache_layout": ALIGNED_GAPS},
        "layout-unaligned": {"layout": UNALIGNED, "cache_layout": UNALIGNED},
    }
    for index, (name, option) in enumerate(options.items()):
        case = ExtendCase(name, **option)
        yield case
        yield replace(
            case,
            name=f"{name}-rotary",
            pairs=(case.head_dim // 2, 3, 1)[index % 3],
            interleaved=index % 2 == 0,
            queries_advance=index % 4 < 2,
        )


def all_cases() -> list[ExtendCase]:
    return [
        replace(case, name=f"extend-{case.name}/{SHORT_NAMES[dtype]}", dtype=dtype)
        for case, dtype in itertools.product(_cases(), SHORT_NAMES)
    ]
