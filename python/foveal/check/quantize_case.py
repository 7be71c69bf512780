"""Calls of `quantize`, described by data. Its results must be exact."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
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
    arrays_of,
    gaussian,
    read_results,
)
from foveal.check.compare import require_equal
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed


@dataclass(frozen=True, kw_only=True)
class QuantizeCase(Case):
    dtype: str = "bfloat16"
    target: str = "e4m3"
    shape: tuple[int, ...] = (2, 37, 3, 64)
    per: str = "head"
    scale_shape: tuple[int, ...] | None = None  # of a given scale
    values: Literal["gaussian", "special", "edges"] = "gaussian"
    layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR
    gpu_only: bool = False

    def suits(self, back_end: BackEnd) -> bool:
        return back_end == "gpu" or not self.gpu_only

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        options: dict[str, Any] = {} if "scale" in arrays else {"per": self.per}
        inputs = {
            name: Placed(device, array, self.layout if name == "x" else ROW_MAJOR)
            for name, array in arrays.items()
        }
        data, scale = reference.quantize(**arrays, dtype=self.target, **options)
        outputs = {
            "data": Placed.poisoned(device, self.shape, FP8_TYPES[self.target], self.out_layout)
        }
        out = outputs["data"].array
        if "scale" not in arrays:
            outputs["scale"] = Placed.poisoned(device, scale.shape, np.float32, ROW_MAJOR)
            out = foveal.Quantized(**arrays_of(outputs))

        def call() -> None:
            foveal.quantize(**arrays_of(inputs), dtype=self.target, out=out, **options)

        self.repeat(call, device, outputs)

        results = read_results(inputs, outputs)
        for name, wanted in (("scale", scale), ("data", data)):
            if name in results:
                require_equal(name, reference.to_numpy(results[name]), wanted)
        return 0.0

    def inputs(self) -> dict[str, Any]:
        rng = self.generator()
        if self.values == "edges":
            return {"x": self._edges(), "scale": np.ones((), np.float32)}
        sizes = 30 ** rng.uniform(-1, 1, (*self.shape[:-3], 1, self.shape[-2], 1))
        x = (gaussian(rng, self.shape, "float32") * sizes).astype(FLOAT_TYPES[self.dtype])
        x[..., -1:, -1, -1] = -1000  # a maximum in the last place that a kernel looks
        if self.values == "special":
            x[..., 0, :] = 0
            x[..., 1, 1, :4] = np.nan, np.inf, -np.inf, -0.0
        if self.scale_shape is None:
            return {"x": x}
        # Some of these are too small, so that values saturate.
        return {"x": x, "scale": np.array(1e-4 ** rng.random(self.scale_shape), np.float32)}

    def _edges(self) -> HostArray:
        """Every FP8 number, every midpoint between two, and the neighbours of both."""
        dtype = FLOAT_TYPES[self.dtype]
        numbers = np.arange(128, dtype=np.uint8).view(FP8_TYPES[self.target]).astype(np.float32)
        numbers = numbers[np.isfinite(numbers)]
        points = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2])
        step = float(ml_dtypes.finfo(dtype).eps)
        near = np.outer(points, [1, 1 + step, 1 - step, -1, -1 - step, -1 + step])
        return np.resize(near, self.shape).astype(dtype)


def _layouts_and_shapes() -> Iterator[QuantizeCase]:
    for per in ("tensor", "head"):
        yield QuantizeCase(f"packed-per-{per}", shape=(301, 5, 128), per=per)
    for width in (8, 16, 40, 256):
        yield QuantizeCase(f"width-{width}", shape=(2, 50, 3, width), per="batch_head")
    yield QuantizeCase("one-token", shape=(1, 1, 1, 64))
    yield QuantizeCase("no-tokens", shape=(2, 0, 3, 64))
    yield QuantizeCase("many-heads", shape=(3, 5, 70, 32), per="batch_head")
    given = {"tensor": (), "head": (3, 1), "batch-head": (2, 1, 3, 1), "token": (2, 37, 3, 1)}
    for kind, shape in given.items():
        yield QuantizeCase(f"given-per-{kind}", scale_shape=shape)
    yield QuantizeCase("given-special", scale_shape=(1, 1, 3, 1), values="special")
    layouts = {"heads-first": HEADS_FIRST, "gaps": ALIGNED_GAPS, "unaligned": UNALIGNED}
    for kind, layout in layouts.items():
        yield QuantizeCase(f"layout-{kind}-input", layout=layout, per="batch_head")
        yield QuantizeCase(f"layout-{kind}-output", out_layout=layout)
    yield QuantizeCase("large", shape=(2, 2000, 8, 128), per="batch_head", gpu_only=True)


def _typed(case: QuantizeCase, dtype: str, target: str) -> QuantizeCase:
    name = f"quantize-{case.name}/{SHORT_NAMES[dtype]}-{target}"
    return replace(case, name=name, dtype=dtype, target=target)


def all_cases() -> list[QuantizeCase]:
    types = list(itertools.product(SHORT_NAMES, FP8_TYPES))
    basic = [QuantizeCase(f"per-{per}", per=per) for per in ("tensor", "head", "batch_head")]
    basic += [QuantizeCase("special", values="special"), QuantizeCase("edges", values="edges")]
    for kind, layout in {"long": ROW_MAJOR, "long-unaligned": UNALIGNED}.items():
        basic.append(QuantizeCase(f"head-64-{kind}", shape=(1, 3001, 2, 64), layout=layout))
    cases = [_typed(case, *pair) for case in basic for pair in types]
    turns = itertools.cycle(types)
    return cases + [_typed(case, *next(turns)) for case in _layouts_and_shapes()]
