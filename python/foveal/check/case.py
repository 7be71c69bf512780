"""What every case has."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, cast

import ml_dtypes
import numpy as np

import foveal
from foveal._frameworks import FLOAT_TYPES
from foveal._tracing import torch
from foveal.check.compare import require_equal, require_same_bits
from foveal.check.memory import Device, HostArray, Layout, Placed
from foveal.reference.device_array import DeviceArray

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


class DeviceGenerator(np.random.Generator):
    """With it, `gaussian` and `uniform` make their arrays on one of torch's devices."""

    def __init__(self, seed: Any, device: str) -> None:
        super().__init__(np.random.PCG64(seed))
        self.device = device
        self._torch = torch.Generator(device).manual_seed(int(self.integers(2**62)))

    def spawn(self, n_children: int) -> list[np.random.Generator]:
        return [DeviceGenerator(self.integers(2**62), self.device) for _ in range(n_children)]

    def sample(self, function: Any, shape: Any) -> Any:
        return DeviceArray(function(tuple(shape), generator=self._torch, device=self.device))


@dataclass(frozen=True)
class Case(ABC):
    name: str  # it seeds the inputs
    calls: int = field(default=1, kw_only=True)  # all must give the same bits
    # One of torch's devices, which then makes the large inputs and runs the reference.
    computed_on: str | None = field(default=None, kw_only=True)

    @abstractmethod
    def run(self, device: Device) -> float:
        """Returns the output's relative error, or raises `Mismatch`."""

    def check(self, device: Device) -> float:
        """As `run`. Its indices are valid, so a GPU must report none."""
        try:
            return self.run(device)
        finally:
            foveal.raise_pending_errors()

    def suits(self, back_end: BackEnd) -> bool:
        return True

    @property
    def has_negative_strides(self) -> bool:
        return any(isinstance(each, Layout) and each.flipped for each in vars(self).values())

    def generator(self) -> np.random.Generator:
        seed = zlib.crc32(self.name.encode())
        if self.computed_on:
            return DeviceGenerator(seed, self.computed_on)
        return np.random.default_rng(seed)

    def repeat(
        self,
        call: Callable[[], Mapping[str, Any] | None],
        device: Device,
        outputs: Mapping[str, Placed],
    ) -> dict[str, HostArray]:
        """Makes the calls. `call` returns any results that the library allocated, as does this."""

        def allocated() -> dict[str, HostArray]:
            return {n: device.values_of(x) for n, x in (call() or {}).items() if x is not None}

        first = allocated()
        first_bits = {name: entry.bits() for name, entry in outputs.items() if self.calls > 1}
        for _ in range(1, self.calls):
            for name, entry in outputs.items():
                entry.read(name)
                entry.restore()
            for name, values in allocated().items():
                require_equal(f"a later call's {name}", values, first[name])
            for name, entry in outputs.items():
                require_same_bits(name, entry.bits(), first_bits[name])
        return first


def ragged(count: int, longest: int, seed: int) -> list[int]:
    """Lengths of which about a fifth are zero."""
    lengths = np.random.default_rng(seed).integers(-longest // 4, longest, count)
    return [max(int(length), 0) for length in lengths]


def gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> HostArray:
    if isinstance(rng, DeviceGenerator):
        values: HostArray = rng.sample(torch.randn, shape)
    else:
        values = rng.standard_normal(shape, np.float32)
    return values.astype((FLOAT_TYPES | FP8_TYPES)[dtype], copy=False)


def sink_logits(rng: np.random.Generator, heads: int, dtype: str, size: int = 4) -> HostArray:
    """With the default size, from far below the scores to far above."""
    return (size * gaussian(rng, (heads,), "float32")).astype(FLOAT_TYPES[dtype])


def alibi_slopes(rng: np.random.Generator, axes: str, batch: int, heads: int) -> HostArray:
    """For `axes` "h" or "bh". They span those of real models, from 2^-8 to 1."""
    shape = (batch, heads) if "b" in axes else (heads,)
    slopes: HostArray = np.exp(-8 * np.log(2) * uniform(rng, shape))
    return slopes.astype(np.float32)


def uniform(rng: np.random.Generator, shape: Sequence[int]) -> HostArray:
    """From 0 to 1."""
    return rng.sample(torch.rand, shape) if isinstance(rng, DeviceGenerator) else rng.random(shape)


def beside(rng: np.random.Generator, values: HostArray) -> HostArray:
    """The values, where `rng` makes its arrays."""
    moved: Any = DeviceArray.on(rng.device, values) if isinstance(rng, DeviceGenerator) else values
    return cast(HostArray, moved)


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
