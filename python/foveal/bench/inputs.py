"""What the problems have in common: random lengths, patterns of logits, and tolerances."""

import math
import random
import zlib
from typing import Literal

import torch
from torch import Tensor

# Twice the error that the library promises, which leaves room for a small sample and for peers.
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 4e-6}
FP8, FP8_TOLERANCE = torch.float8_e4m3fn, 6e-2

# Flat logits have a deviation of 1, and peaked ones of PEAK. Local ones rise by RISE toward each
# query's own position, and rising ones by as much from the first key to the last.
Logits = Literal["flat", "peaked", "local", "rising"]
PEAK, RISE = 5, 40
KEY_AMPLITUDE = 4  # an FP8 cache can hold it


def generator_for(shape: object, device: str) -> torch.Generator:
    """Each shape has its own data, so no output finds its answer in recycled memory."""
    return torch.Generator(device).manual_seed(zlib.crc32(repr(shape).encode()))


def lengths(count: int, low: int, high: int, rng: random.Random | None = None) -> tuple[int, ...]:
    """Log-uniform, with one from each of `count` equal parts of the range, in a random order."""
    rng = rng or random.Random(count)
    drawn = [round(low * (high / low) ** ((part + rng.random()) / count)) for part in range(count)]
    return tuple(rng.sample(drawn, count))


def _trend(logits: Logits, places: Tensor) -> Tensor:
    """Two channels for each place. Their product with a query's is from -1 to 1."""
    if logits == "local":
        return torch.stack([(math.pi * places).cos(), (math.pi * places).sin()], -1)
    return torch.stack([2 * places - 1, torch.zeros_like(places)], -1)


def shape_queries(logits: Logits, q: Tensor, places: Tensor) -> None:
    """`places` are the tokens' positions as shares of their sequences, and broadcast to rows."""
    if logits == "peaked":
        q *= PEAK
    elif logits != "flat":
        trend = _trend(logits, places if logits == "local" else torch.ones_like(places))
        q[..., :2] = trend * (RISE / 2 * math.sqrt(q.shape[-1]) / KEY_AMPLITUDE)


def shape_keys(logits: Logits, k: Tensor, places: Tensor) -> None:
    if logits in ("local", "rising"):
        k[..., :2] = KEY_AMPLITUDE * _trend(logits, places)


def sampled(count: int, most: int) -> list[int]:
    """Indices below `count`. The last is the likeliest to be missed, and is always there.

    The first is left to chance: under a causal mask that row is exact, and so large that it would
    hide the others' error.
    """
    return [*random.Random(count).sample(range(count - 1), min(most, count) - 1), count - 1]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.detach().double() - expected).norm() / expected.norm())


def describe(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def span(values: tuple[int, ...]) -> str:
    low, high = min(values), max(values)
    return str(low) if low == high else f"({low} to {high})"
