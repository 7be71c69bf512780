"""What every case has."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from foveal._frameworks import FLOAT_TYPES
from foveal.check.memory import Device, HostArray, Layout, Placed

BackEnd: TypeAlias = Literal["cpu", "emulator", "gpu"]
Options: TypeAlias = dict[str, Any]
ScoreShape: TypeAlias = tuple[int, int, int, int]  # B, H, Lq, Lk
# Makes a mask that broadcasts to the shape.
MaskMaker: TypeAlias = Callable[[np.random.Generator, ScoreShape], HostArray]

SHORT_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
FP8_TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}

HEADS_FIRST = Layout(swapped=(-3, -2))
ALIGNED_GAPS = Layout(gap=8)
UNALIGNED = Layout(gap=3, shift=1)


@dataclass(frozen=True)
class Case(ABC):
    name: str

    @abstractmethod
    def run(self, device: Device) -> float:
        """Returns the output's relative error, or raises `Mismatch`."""

    def suits(self, back_end: BackEnd) -> bool:
        return True

    @property
    def has_negative_strides(self) -> bool:
        return any(isinstance(field, Layout) and field.flipped for field in vars(self).values())

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(self.name.encode()))


def ragged(count: int, longest: int, seed: int) -> list[int]:
    """Lengths of which about a fifth are zero."""
    lengths = np.random.default_rng(seed).integers(-longest // 4, longest, count)
    return [max(int(length), 0) for length in lengths]


def gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> HostArray:
    return rng.standard_normal(shape, np.float32).astype((FLOAT_TYPES | FP8_TYPES)[dtype])


def poisoned_outputs(
    device: Device, shape: tuple[int, ...], dtype: str, layout: Layout, statistics: bool
) -> dict[str, Placed]:
    """`out` and `lse`, and with `statistics` also `row_max` and `row_sum`."""
    outputs = {"out": Placed.poisoned(device, shape, FLOAT_TYPES[dtype], layout)}
    for name in ("lse", "row_max", "row_sum") if statistics else ("lse",):
        outputs[name] = Placed.poisoned(device, shape[:-1], np.float32, layout, per_row=True)
    return outputs


def arrays_of(placed: Mapping[str, Placed]) -> dict[str, Any]:
    return {name: entry.array for name, entry in placed.items()}


def read_results(inputs: Mapping[str, Placed], outputs: Mapping[str, Placed]) -> dict[str, Any]:
    """The outputs, having checked that the call wrote nowhere else."""
    for name, entry in inputs.items():
        entry.require_unchanged(name)
    return {name: entry.read(name) for name, entry in outputs.items()}
