"""The random choices that the operations' draws have in common."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from foveal.check.case import FP8_TYPES, SHORT_NAMES
from foveal.check.memory import ROW_MAJOR, Layout

_T = TypeVar("_T")

GROUPS = (1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16)


@dataclass(frozen=True)
class Size:
    """The limits of one call."""

    tokens: int  # of a sequence
    sequences: int
    heads: int
    scores: float  # pairs of a query and a key, over all heads
    elements: float  # of one array


SIZES = {
    "small": Size(tokens=330, sequences=6, heads=8, scores=2e5, elements=1.5e5),
    "medium": Size(tokens=1200, sequences=20, heads=16, scores=3e6, elements=1e6),
    "large": Size(tokens=6000, sequences=64, heads=64, scores=2.5e8, elements=2.5e7),
}


class Dice:
    """Most calls are `busy`: as near their size's limits as their shape lets them be."""

    def __init__(self, seed: int, size: Size) -> None:
        self.rng = np.random.default_rng(seed)
        self.size = size
        self.busy = self.chance(0.6)
        self.flips = self.chance(0.08)  # torch has no negative strides, so these are few

    def chance(self, share: float) -> bool:
        return bool(self.rng.random() < share)

    def pick(self, *values: _T) -> _T:
        return values[self.rng.integers(len(values))]

    def maybe(self, share: float, value: _T) -> _T | None:
        return value if self.chance(share) else None

    def between(self, least: int, most: int) -> int:
        return int(self.rng.integers(least, most + 1))

    def count(self, most: float) -> int:
        """From 1, with each order of magnitude as likely as any other."""
        return int((max(int(most), 1) + 1) ** self.rng.random())

    def amount(self, most: float) -> int:
        most = max(int(most), 1)
        return self.between(most // 4 + 1, most) if self.busy else self.count(most)

    def length(self, most: float | None = None) -> int:
        """Often at the edge of a tile."""
        length = self.amount(self.size.tokens if most is None else most)
        tile = self.pick(16, 64, 128)
        if length > tile and self.chance(0.3):
            return length // tile * tile + self.pick(-1, 0, 0, 1)
        return length

    def ragged(self, count: int, most: int) -> list[int]:
        """Some are empty, and some full."""
        return [
            self.pick(0, most, self.count(most), *[self.between(0, most)] * 3) for _ in range(count)
        ]

    def heads(
        self, scores: float, elements: float, most: int | None = None, groups: Any = GROUPS
    ) -> tuple[int, int]:
        """The key heads, and each one's query heads. One head takes `scores` and `elements`."""
        limits = (self.size.scores / max(scores, 1), self.size.elements / max(elements, 1))
        heads = min(*limits, self.size.heads, most or math.inf)
        group = self.pick(*(each for each in groups if each <= max(heads, 1)))
        return self.amount(heads / group), group

    def head_dim(self, step: int = 8, most: int = 256) -> int:
        usual = [size for size in (32, 64, 64, 80, 96, 128, 128, 128, 192, 256) if size <= most]
        return self.pick(*usual) if self.chance(0.7) else step * self.between(1, most // step)

    def dtype(self) -> str:
        return self.pick("bfloat16", "bfloat16", "bfloat16", "float16", "float16", "float32")

    def any_float(self) -> str:
        return self.pick(*SHORT_NAMES)

    def fp8(self) -> str:
        self.flips = False  # they need CuPy on a GPU, which has no FP8
        return self.pick(*FP8_TYPES)

    def index_dtype(self) -> str:
        return self.pick("int32", "int64")

    def axes(self, names: str) -> str:
        return "".join(name for name in names if self.chance(0.5))

    def margins(self) -> tuple[int, int]:
        return (self.count(80) - 1, self.count(80) - 1) if self.chance(0.3) else (0, 0)

    def layout(self, axes: int, *, aligned: bool = False, any_order: bool = False) -> Layout:
        """For arrays with at least that many axes. The last stays innermost, unless `any_order`."""
        if not self.flips and self.chance(0.55):
            return ROW_MAJOR
        movable = range(-axes, 0 if any_order else -1)
        swapped = ROW_MAJOR.swapped
        if len(movable) > 1 and self.chance(0.5):
            first, second = self.rng.permutation(movable)[:2].tolist()
            swapped = (first, second)
        if aligned:
            return Layout(swapped, gap=self.pick(0, 16, 48))
        flipped = tuple(axis for axis in movable if self.flips and self.chance(0.4))
        return Layout(swapped, self.pick(0, 0, 1, 3, 4, 8, 16), self.pick(0, 0, 0, 1, 4), flipped)

    def scoring(self, head_dim: int, dtype: str) -> dict[str, Any]:
        """The options that dense and paged attention share."""
        options: dict[str, Any] = {"softcap": self.maybe(0.15, self.pick(2.0, 5.0, 30.0))}
        options["alibi"] = self.maybe(0.12, self.pick("h", "bh"))
        if self.chance(0.2):
            spread = self.pick(0.3, 0.7, 1.5, -1.0)
            options |= {"scale": spread / head_dim**0.5, "score_size": 8 * abs(spread)}
        if self.chance(0.2):
            # A sink far above the scores would leave an fp16 output in its subnormal numbers.
            options |= {"sinks": self.any_float(), "sink_size": 1 if dtype == "float16" else 4}
        return options
