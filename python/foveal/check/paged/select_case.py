"""A call of `select_blocks`, described by data.

The inputs have so few bits that every score is exact in fp32, in any order of summation. So the
lists must be exact too, their order and ties included.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal._paged import rank_blocks_into, select_blocks_into
from foveal.check.case import FP8_TYPES, BackEnd, arrays_of, gaussian, read_results, uniform
from foveal.check.compare import require_equal
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Placed
from foveal.check.paged import caches
from foveal.check.paged.batch import BatchCase
from foveal.check.selection import require_blocks
from foveal.reference import paged

Scores = Literal["gaussian", "ties", "equal", "close", "rising", "falling", "negative", "nan"]
# What the call writes: lists, scores, or both with the scores forced. "ranking" reads scores.
Form = Literal["lists", "scores", "forced-scores", "both", "ranking"]

_UNWRITTEN = -7777


@dataclass(frozen=True, kw_only=True)
class SelectCase(BatchCase):
    heads: int = 4
    topk: int = 4
    init_blocks: int = 0
    local_blocks: int = 1
    scores: Scores = "gaussian"
    form: Form = "lists"
    fp8: str | None = None  # the cache's type, if it is not that of the queries
    scale: str | None = None  # what an FP8 cache's scale varies along: "p" and "t", as for K

    def suits(self, back_end: BackEnd) -> bool:
        if self.fp8 and self.dtype == "float32":
            return back_end == "cpu"
        return back_end == "gpu" or not self.gpu_only

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        raw, counts = reference.block_scores(**caches.as_arguments(arrays), **self.batch_options)
        raw = np.asarray(raw)
        forced = paged.forced_scores(raw, counts, self.init_blocks, self.local_blocks)
        visible = np.arange(raw.shape[-1]) < counts[:, None, None]
        wanted: dict[str, HostArray] = {}
        if self.form not in ("scores", "forced-scores"):
            wanted["out"] = paged.best_blocks(forced, counts, self.topk).astype(np.int32)
        if self.form in ("scores", "forced-scores", "both"):
            stored = raw if self.form == "scores" else forced
            wanted["scores"] = np.where(visible, stored, _UNWRITTEN).astype(np.float32)
        if self.form == "ranking":
            arrays = {
                name: arrays[name] for name in ("cu_seqlens_q", "prefix_lens") if name in arrays
            }
            arrays["scores"] = np.where(visible, raw, np.inf).astype(np.float32)

        layouts = {"index_q": self.q_layout, "index_cache": self.cache_layout}
        layouts["scores"] = self.out_layout
        inputs = {
            name: Placed(
                device, array, layouts.get(name, self.index_layout) if array.ndim else ROW_MAJOR
            )
            for name, array in arrays.items()
        }
        outputs = {
            name: Placed(device, np.full_like(array, _UNWRITTEN), self.out_layout)
            for name, array in wanted.items()
        }
        self.repeat(lambda: self._call(arrays_of(inputs | outputs)), device, outputs)
        for name, values in read_results(inputs, outputs).items():
            if name == "out":
                require_blocks(values, wanted[name])
            else:
                require_equal(name, values, wanted[name])
        return 0.0

    def _call(self, arrays: dict[str, Any]) -> None:
        options = {name: getattr(self, name) for name in ("topk", "init_blocks", "local_blocks")}
        options |= self.batch_options
        if self.form == "ranking":
            rank_blocks_into(**arrays, **options)
        else:
            select_blocks_into(
                **caches.as_arguments(arrays), **options, force_scores=self.form != "scores"
            )

    def inputs(self) -> dict[str, HostArray]:
        """The call's arrays, with NaN wherever a value must not count."""
        rng = self.generator()
        batch = self.batch(rng)
        q = self._queries(rng)
        q[self.block_counts(batch) == 0] = np.nan
        cache = np.full((*self.slots_shape, self.head_dim), np.nan, np.float32, like=q)
        for request in self.each_request(batch):
            cache[request.slots] = self._keys(rng, request.keys)
        dtype = FLOAT_TYPES[self.dtype]
        stored = cache.astype(FP8_TYPES[self.fp8] if self.fp8 else dtype)
        arrays = {"index_q": q.astype(dtype), "index_cache": stored, **batch}
        if self.fp8 and self.scale is not None:
            arrays["index_cache_scale"] = self._scale(rng, cache)
        return arrays

    def _scale(self, rng: np.random.Generator, cache: HostArray) -> HostArray:
        """Powers of two, of either sign. A slot that holds no key has NaN."""
        shape = [
            size if axis in (self.scale or "") else 1
            for axis, size in zip("ptd", cache.shape, strict=True)
        ]
        scale = np.asarray(rng.choice([0.25, 0.5, 2, -0.5], shape).astype(np.float32), like=cache)
        if self.scale == "pt":
            scale[np.isnan(cache[..., :1])] = np.nan
        return scale if self.scale else scale.reshape(())

    def _coarse_gaussian(self, rng: np.random.Generator, *rows: int) -> HostArray:
        values = gaussian(rng, (*rows, self.head_dim), "float32").clip(-4, 4)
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
        if self.scores == "nan":  # in every key of some blocks, and in one key of others
            keys[(blocks % 3 == 0) | (positions % (3 * paged.BLOCK_KEYS) == 300), 5] = np.nan
            return keys
        if self.scores == "ties":  # a few keys of each block have a 1 or a 2 somewhere
            rare = uniform(rng, keys.shape) < 3 / (paged.BLOCK_KEYS * self.head_dim)
            return np.where(rare, 1 + (keys > 0), 0)
        numbers = {
            "equal": 0 * positions,
            "close": 2**19 + blocks * 37 % 61,
            "rising": positions,
            "falling": -positions,
        }[self.scores]
        digits = np.zeros_like(keys)
        digits[:, :3] = np.stack([numbers >> 12, numbers >> 6 & 63, numbers & 63], axis=1)
        return digits
