"""A call of `select_tokens`, or of the scores alone, described by data.

But for "gaussian" ones, the inputs have so few bits that every score is exact, even in the short
sums of FP8 tensor cores. So the lists must be exact too, ties included.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal._select_tokens import score_tokens_into
from foveal.check.case import FP8_TYPES, BackEnd, arrays_of, read_results
from foveal.check.compare import compare_values, require_equal
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Placed
from foveal.check.paged.batch import BatchCase
from foveal.reference import tokens

# The kinds from "equal" on are made of the keys' scales, and so need a packed cache.
Scores = Literal["integers", "gaussian", "ties", "equal", "close", "falling", "special"]
Cache = Literal["packed", "plain", "e4m3", "scaled"]
# "lists", or the scores: of a paged cache, or of all keys end to end, from key 0 or a span's start.
Form = Literal["lists", "paged", "flat", "from-start"]

_E4M3 = FP8_TYPES["e4m3"]
_UNWRITTEN = -7777
_SCORE_BOUND = 1e-3


@dataclass(frozen=True, kw_only=True)
class TokenCase(BatchCase):
    """A request's keys count the cache's rows, and it has `ratio` times as many tokens."""

    page_size: int = 64
    heads: int = 64
    topk: int = 48
    ratio: int = 1
    fp8_queries: bool = True
    cache: Cache = "packed"
    page_gap: int = 0  # unused rows after each page
    scores: Scores = "integers"
    form: Form = "lists"

    def suits(self, back_end: BackEnd) -> bool:
        if self.gpu_only:
            return back_end == "gpu"
        is_fp8 = self.fp8_queries and self.cache != "plain"
        return back_end == "cpu" or is_fp8 or self.dtype != "float32"

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        if self.form == "lists":
            wanted = self._select(reference.select_tokens, arrays).astype(np.int32)
            layout = self.out_layout
        else:
            arrays, wanted = self._scoring(arrays)
            layout = ROW_MAJOR
        layouts = dict.fromkeys(("cache", "scale"), ROW_MAJOR)
        layouts |= dict.fromkeys(("index_q", "weights"), self.q_layout)
        inputs = {
            name: Placed(device, array, layouts.get(name, self.index_layout), name == "weights")
            for name, array in arrays.items()
        }
        outputs = {"out": Placed(device, np.full_like(wanted, _UNWRITTEN), layout)}
        self.repeat(lambda: self._call(**arrays_of(inputs | outputs)), device, outputs)
        out = np.asarray(read_results(inputs, outputs)["out"])
        if self.scores != "gaussian":
            require_equal("out", out, wanted)
            return 0.0
        unwritten = wanted == _UNWRITTEN
        require_equal("out", out[unwritten], wanted[unwritten])
        return compare_values("out", out * ~unwritten, wanted * ~unwritten, _SCORE_BOUND)

    def _call(self, out: Any, **arrays: Any) -> None:
        if self.form == "lists":
            self._select(foveal.select_tokens, arrays, out=out)
            return
        if self.form == "paged":
            arrays["cache"] = arrays["cache"][:, : self.page_size]
        score_tokens_into(**arrays, scores=out, from_start=self.form == "from-start")

    def _cache_of(self, arrays: dict[str, Any]) -> Any:
        cache = arrays["cache"][:, : self.page_size]
        return foveal.Quantized(cache, arrays["scale"]) if "scale" in arrays else cache

    def _select(self, function: Any, arrays: dict[str, Any], **options: Any) -> Any:
        batch = arrays["block_table"], arrays["seq_lens"]
        keys = foveal.Latents(self._cache_of(arrays), *batch, ratio=self.ratio)
        options |= {"topk": self.topk, "cu_seqlens_q": arrays.get("cu_seqlens_q")}
        return function(arrays["index_q"], arrays["weights"], keys, **options, **self.batch_options)

    def _scoring(self, arrays: dict[str, HostArray]) -> tuple[dict[str, HostArray], HostArray]:
        """The arguments of the call for the scores, and what it must write."""
        rows, scales = tokens.index_rows(self._cache_of(arrays))
        requests = list(self.each_request(arrays))
        rows, scales = (np.concatenate([x[r.slots] for r in requests]) for x in (rows, scales))
        starts, ends = np.zeros((2, self.tokens), self.index_dtype)
        first = 0
        for request in requests:
            starts[request.rows] = first
            ends[request.rows] = first + np.maximum(request.positions + 1, 0)
            first += len(request.keys)

        origins = 0 * starts if self.form == "flat" else starts
        wanted = np.full((self.tokens, max(ends - origins, default=0) + 3), _UNWRITTEN, np.float32)
        call = {name: arrays[name] for name in ("index_q", "weights")}
        for token, (start, end, origin) in enumerate(zip(starts, ends, origins, strict=True)):
            wanted[token, start - origin : end - origin] = tokens.token_scores(
                call["index_q"][token], call["weights"][token], rows[start:end], scales[start:end]
            )
        if self.form == "paged":
            paged = {n: arrays[n] for n in ("cache", "scale", "block_table") if n in arrays}
            return call | paged | {"ends": ends - starts}, wanted
        call |= {"starts": starts, "ends": ends}
        if self.cache == "plain":
            return call | {"cache": rows.astype(FLOAT_TYPES[self.dtype])}, wanted
        return call | {"cache": rows.astype(_E4M3), "scale": scales.astype(np.float32)}, wanted

    def inputs(self) -> dict[str, HostArray]:
        """The call's arrays, with NaN wherever a value must not count."""
        rng = np.random.Generator(self.generator().bit_generator)  # which stays on the host
        batch = self.batch(rng)
        q = np.full((self.tokens, self.heads, tokens.CHANNELS), np.nan, np.float32)
        weights = np.full(q.shape[:2], np.nan, np.float32)
        rows = np.full((*self.slots_shape, tokens.CHANNELS), np.nan, np.float32)
        scales = np.full(self.slots_shape, np.nan, np.float32)
        for request in self.each_request(batch):
            if len(request.keys):
                q[request.rows], weights[request.rows] = self._queries(rng, len(request.positions))
                rows[request.slots], scales[request.slots] = self._keys(rng, request.keys)
        extra_tokens = rng.integers(0, self.ratio, len(self.requests))
        batch["seq_lens"] = (batch["seq_lens"] * self.ratio + extra_tokens).astype(self.index_dtype)

        dtype = FLOAT_TYPES[self.dtype]
        cache: HostArray = rows.astype(dtype if self.cache == "plain" else _E4M3)
        if self.cache == "packed":
            parts = [part.view(np.uint8).reshape(len(part), -1) for part in (cache, scales)]
            cache = np.concatenate(parts, axis=1).reshape(*self.slots_shape, 1, -1)
        gap = np.full_like(cache[:, :1], 255 if self.cache == "packed" else np.nan)
        arrays = {"index_q": q.astype(_E4M3 if self.fp8_queries else dtype), "weights": weights}
        arrays["cache"] = np.concatenate([cache, gap.repeat(self.page_gap, axis=1)], axis=1)
        if self.cache == "scaled":
            arrays["scale"] = np.array([-0.75], np.float32)
        return arrays | batch

    def _queries(self, rng: np.random.Generator, count: int) -> tuple[HostArray, HostArray]:
        shape = (count, self.heads, tokens.CHANNELS)
        if self.scores == "gaussian":
            return rng.standard_normal(shape), rng.standard_normal(shape[:2])
        if self.scores == "integers":
            return rng.integers(-2, 3, shape, np.int8), rng.integers(-4, 9, shape[:2]) / 4
        # One head counts, and its product is a key's first channel.
        weights = np.arange(self.heads) == rng.integers(0, self.heads, (count, 1))
        return np.arange(tokens.CHANNELS) == 0, weights

    def _keys(self, rng: np.random.Generator, positions: HostArray) -> tuple[HostArray, Any]:
        count = len(positions)
        if self.scores == "gaussian":
            return rng.standard_normal((count, tokens.CHANNELS)), rng.uniform(0.5, 2, count)
        rows = rng.integers(-2, 3, (count, tokens.CHANNELS), np.int8).astype(np.float32)
        if self.scores == "integers":
            return rows, rng.choice([0.75, 1.5, 3, 0.375, -0.5], count)
        if self.scores == "ties":
            return rows, 1
        rows[:, 0] = 1
        if self.scores == "special":  # nearly all are NaN, so that a list reaches each other kind
            rows[rng.random(count) < 0.5, 77] = np.nan
            kinds = [np.inf, -np.inf, 0.0, -0.0, -3e38, 1e-38]
            is_rare = rng.random(count) < 1.5 * self.topk / count
            return rows, np.where(is_rare, rng.choice(kinds, count), np.nan)
        steps = {"equal": 0, "close": 2**-23, "falling": -1}[self.scores]
        return rows, 1 + steps * positions
