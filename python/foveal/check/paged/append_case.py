"""Calls of `append_kv`, described by data. The caches must be exact afterwards."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import (
    ALIGNED_GAPS,
    FP8_TYPES,
    HEADS_FIRST,
    SHORT_NAMES,
    UNALIGNED,
    BackEnd,
    Case,
    Options,
    arrays_of,
    gaussian,
    read_results,
)
from foveal.check.compare import require_equal
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.check.paged import caches
from foveal.check.paged.caches import PER_SLOT, Scales


@dataclass(frozen=True, kw_only=True)
class AppendCase(Case):
    dtype: str = "bfloat16"
    fp8: str | None = None  # the caches' type, if it is not that of k and v
    scales: Scales = ("", "")
    tokens: int = 45
    heads: int = 3
    head_dim: int = 128
    value_dim: int | None = None  # 0 for a cache of keys alone
    page_size: int = 16
    skipped: float = 0.1  # the share of tokens whose slot is negative
    special: bool = False
    index_dtype: str = "int64"
    joined: bool = False  # K and V are the halves of one array's rows
    layout: Layout = ROW_MAJOR
    cache_layout: Layout = ROW_MAJOR
    scale_layout: Layout = ROW_MAJOR

    def suits(self, back_end: BackEnd) -> bool:
        return back_end == "cpu" or self.dtype != "float32"

    def run(self, device: Device) -> float:
        sources, stored = self.inputs()
        inputs = {
            name: Placed(device, array, ROW_MAJOR if name == "slots" else self.layout)
            for name, array in sources.items()
        }
        outputs = {}
        for name, array in (caches.joined(stored) if self.joined else stored).items():
            layout = self.scale_layout if name.endswith("scale") else self.cache_layout
            outputs[name] = Placed(device, array, layout)
        arguments = {"v": None, "v_cache": None}
        arguments |= caches.as_arguments(arrays_of(inputs | outputs), self.head_dim)
        self.repeat(lambda: foveal.append_kv(**arguments), device, outputs)

        before = caches.as_arguments(stored)
        after = caches.as_arguments(read_results(inputs, outputs), self.head_dim)
        for source in self._widths:
            name = f"{source}_cache"
            data, scale = reference.appended(sources[source], before[name], sources["slots"])
            cache = after[name]
            if isinstance(cache, foveal.Quantized):
                require_equal(f"{name}.scale", reference.to_numpy(cache.scale), scale)
                cache = cache.data
            require_equal(name, reference.to_numpy(cache), data)
        return 0.0

    @property
    def _widths(self) -> dict[str, int]:
        if self.value_dim == 0:
            return {"k": self.head_dim}
        return {"k": self.head_dim, "v": self.value_dim or self.head_dim}

    def inputs(self) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """What the call reads, and the caches and scales, which are full of older numbers."""
        rng = self.generator()
        pages = 2 + 2 * self.tokens // self.page_size
        slots = rng.permutation(pages * self.page_size)[: self.tokens].astype(self.index_dtype)
        slots[rng.random(self.tokens) < self.skipped] = -1
        sources, stored = {"slots": slots}, {}
        for (source, width), axes in zip(self._widths.items(), self.scales, strict=False):
            name = f"{source}_cache"
            sources[source] = self._source(rng, width)
            shape = (pages, self.page_size, self.heads, width)
            old = gaussian(rng, shape, "float32")
            stored[name] = old.astype(FP8_TYPES[self.fp8] if self.fp8 else FLOAT_TYPES[self.dtype])
            if self.fp8 and axes is not None:  # the largest new values saturate
                stored[f"{name}_scale"] = caches.scale_for(rng, old, self.fp8, axes)
        return sources, stored

    def _source(self, rng: np.random.Generator, width: int) -> HostArray:
        rows = (self.tokens, self.heads)
        x = gaussian(rng, (*rows, width), "float32") * 30 ** rng.uniform(-1, 1, (*rows, 1))
        x[::3, :, -1] = -200  # a maximum in the last place that a kernel looks
        if self.special:
            x[::2, 0] = 0
            x[:, 1, :4] = np.nan, np.inf, -np.inf, -0.0
        return x.astype(FLOAT_TYPES[self.dtype])


def _forms() -> Iterator[AppendCase]:
    yield AppendCase("plain")
    forms: dict[str, Scales] = {"scalar": ("", ""), "slot": PER_SLOT, "unscaled": (None, None)}
    forms |= {"head-and-page": ("h", "ph"), "slot-and-scalar": ("pth", "")}
    for fp8, (form, scales) in itertools.product(FP8_TYPES, forms.items()):
        yield AppendCase(f"{fp8}-{form}", fp8=fp8, scales=scales)


def _layouts_and_shapes() -> Iterator[AppendCase]:
    options: dict[str, Options] = {f"head-{d}": {"head_dim": d} for d in (16, 64, 80, 256)}
    options |= {f"page-{size}": {"page_size": size} for size in (1, 48, 128, 512)}
    options |= {
        "narrow-values": {"head_dim": 192, "value_dim": 128, "joined": True},
        "wide-values": {"head_dim": 32, "value_dim": 256, "layout": UNALIGNED},
        "keys-alone": {"heads": 1, "page_size": 128, "value_dim": 0},
        "special": {"special": True},
        "one-token": {"tokens": 1, "heads": 1, "skipped": 0},
        "no-tokens": {"tokens": 0},
        "all-skipped": {"skipped": 1},
        "many-tokens": {"tokens": 1100, "heads": 2, "head_dim": 64},
        "many-heads": {"tokens": 5, "heads": 70, "head_dim": 32},
        "slots-32": {"index_dtype": "int32"},
        "layout-heads-first": {"layout": HEADS_FIRST, "cache_layout": HEADS_FIRST},
        "layout-joined": {"joined": True},
        "layout-joined-heads-first": {"joined": True, "cache_layout": HEADS_FIRST},
        "layout-gaps": {"layout": ALIGNED_GAPS, "cache_layout": Layout(gap=16)},
        "layout-unaligned": {"layout": UNALIGNED},
    }
    for (name, option), fp8 in zip(options.items(), itertools.cycle(FP8_TYPES)):
        yield AppendCase(name, **option)
        scaled: Options = {"scales": ("pth", "h"), "scale_layout": option.get("layout", ROW_MAJOR)}
        yield AppendCase(f"{name}-{fp8}", fp8=fp8, **scaled, **option)


def _typed(case: AppendCase, dtype: str) -> AppendCase:
    return replace(case, name=f"append-{case.name}/{SHORT_NAMES[dtype]}", dtype=dtype)


def all_cases() -> list[AppendCase]:
    cases = [_typed(case, dtype) for case in _forms() for dtype in SHORT_NAMES]
    turns = itertools.cycle(("bfloat16", "float16", "bfloat16"))
    return cases + [_typed(case, next(turns)) for case in _layouts_and_shapes()]
