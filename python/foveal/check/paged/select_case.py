"""A call of `select_blocks`, described by data.

The inputs have so few bits that every score is exact in fp32, in any order of summation. So the
lists must be exact too, their order and ties included.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import arrays_of, read_results
from foveal.check.memory import Device, HostArray, Placed
from foveal.check.paged.batch import BatchCase
from foveal.check.selection import require_blocks
from foveal.reference import paged

Scores = Literal["gaussian", "ties", "equal", "close", "rising", "falling", "negative", "nan"]

_UNWRITTEN = -7


@dataclass(frozen=True, kw_only=True)
class SelectCase(BatchCase):
    heads: int = 4
    topk: int = 4
    init_blocks: int = 0
    local_blocks: int = 1
    scores: Scores = "gaussian"

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        layouts = {"index_q": self.q_layout, "index_cache": self.cache_layout}
        inputs = {
            name: Placed(device, array, layouts.get(name, self.index_layout))
            for name, array in arrays.items()
        }
        unwritten = np.full((self.tokens, self.heads, self.topk), _UNWRITTEN, np.int32)
        outputs = {"out": Placed(device, unwritten, self.out_layout)}
        foveal.select_blocks(**arrays_of(inputs | outputs), **self.options)
        wanted = reference.select_blocks(**arrays, **self.options)
        require_blocks(read_results(inputs, outputs)["out"], wanted)
        return 0.0

    @property
    def options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("topk", "init_blocks", "local_blocks")}

    def inputs(self) -> dict[str, HostArray]:
        """The call's arrays, with NaN wherever a value must not count."""
        rng = self.generator()
        batch = self.batch(rng)
        q = self._queries(rng)
        q[self.block_counts(batch) == 0] = np.nan
        cache = np.full((*self.slots_shape, self.head_dim), np.nan, np.float32)
        for request in paged.requests(self.slots_shape, **batch):
            cache[request.slots] = self._keys(rng, request.keys)
        dtype = FLOAT_TYPES[self.dtype]
        return {"index_q": q.astype(dtype), "index_cache": cache.astype(dtype), **batch}

    def _coarse_gaussian(self, rng: np.random.Generator, *rows: int) -> HostArray:
        values = rng.standard_normal((*rows, self.head_dim), np.float32).clip(-4, 4)
        result: HostArray = np.round(values * 32) / 32
        return result

    def _queries(self, rng: np.random.Generator) -> HostArray:
        q = self._coarse_gaussian(rng, self.tokens, self.heads)
        if self.scores in ("gaussian", "nan"):
            return q
        if self.scores == "negative":
            return np.abs(q)
        if self.scores == "ties":
            return np.sign(q)
        q[..., :3] = 1, 2**-6, 2**-12  # these weigh three digits of a key
        return q

    def _keys(self, rng: np.random.Generator, positions: HostArray) -> HostArray:
        keys = self._coarse_gaussian(rng, len(positions))
        blocks = positions // paged.BLOCK_KEYS
        if self.scores == "gaussian":
            return keys
        if self.scores == "negative":
            return -np.abs(keys)
        if self.scores == "nan":
            return np.where(blocks[:, None] % 3 == 1, keys, np.nan)
        if self.scores == "ties":  # a few keys of each block have a 1 or a 2 somewhere
            return (rng.random(keys.shape) < 3 / (paged.BLOCK_KEYS * self.head_dim)) * (
                rng.integers(1, 3, keys.shape)
            )
        numbers = {
            "equal": 0 * positions,
            "close": 2**19 + blocks * 37 % 61,
            "rising": positions,
            "falling": -positions,
        }[self.scores]
        digits = np.zeros_like(keys)
        digits[:, :3] = np.stack([numbers >> 12, numbers >> 6 & 63, numbers & 63], axis=1)
        return digits
