"""Attention over part of the keys, and how parts are joined."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.reference.arrays import Floats, to_numpy


@dataclass(frozen=True)
class State:
    acc: Floats
    row_max: Floats
    row_sum: Floats

    @classmethod
    def from_output(cls, out: Any, lse: Any) -> "State":
        return cls(to_numpy(out), to_numpy(lse), np.ones(tuple(lse.shape)))

    @property
    def out(self) -> Floats:
        return self.acc / np.where(self.row_sum == 0, 1, self.row_sum)[..., None]

    @property
    def lse(self) -> Floats:
        with np.errstate(divide="ignore"):
            return self.row_max + np.log(self.row_sum)


def shifted_exp(values: Floats, maximum: Floats) -> Floats:
    """exp(values - maximum), where a row that is all -inf gives zeros."""
    return np.exp(values - np.where(np.isneginf(maximum), 0, maximum))


def merge(states: Iterable[Any], *, sinks: Any = None) -> State:
    """Joins states over disjoint keys. A sink is one more state, with a zero value."""
    parts = [State(to_numpy(s.acc), to_numpy(s.row_max), to_numpy(s.row_sum)) for s in states]
    if sinks is not None:
        rows = np.ones_like(parts[0].row_max)
        parts.append(State(np.zeros_like(parts[0].acc), rows * to_numpy(sinks), rows))

    # Some libraries mark an empty row with an LSE of +inf.
    maxima = np.stack([np.where(np.isinf(p.row_max), -np.inf, p.row_max) for p in parts])
    row_max = maxima.max(axis=0)
    acc, row_sum = np.zeros_like(parts[0].acc), np.zeros_like(row_max)
    for part, weight in zip(parts, shifted_exp(maxima, row_max), strict=True):
        acc += np.where(weight[..., None] == 0, 0, part.acc) * weight[..., None]
        row_sum += np.where(weight == 0, 0, part.row_sum) * weight
    return State(acc, row_max, row_sum)
