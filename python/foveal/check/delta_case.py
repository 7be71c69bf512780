"""A call of `delta_rule`, described by data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from foveal import reference
from foveal._delta_rule import CHUNK_TOKENS, Bounded, Decay, Softplus, delta_rule_into
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import BackEnd, Case, Options, arrays_of, beside, gaussian, read_results
from foveal.check.compare import DELTA_BOUNDS, Mismatch, compare_entries, compare_values
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.reference.arrays import Floats

Arrays: TypeAlias = dict[str, HostArray]
# From a generator and g's shape to its values.
GateMaker: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], HostArray]

TOKEN_INPUTS = ("q", "k", "v", "g", "beta")
_STATES = ("state", "final_state", "chunk_states", "step_states")
_SPARE_SLOTS = 3
_GROWTH_ALLOWANCE = 1.25


@dataclass(frozen=True, kw_only=True)
class DeltaCase(Case):
    dtype: str = "bfloat16"
    out_dtype: str | None = None
    gate_dtype: str | None = None  # this and the next default to `dtype`
    beta_dtype: str | None = None
    parameter_dtype: str = "float32"  # of A_log and dt_bias
    state_dtype: str = "float32"
    index_dtype: str = "int32"

    # A length makes a batch. A list of lengths makes packed tensors, with `margins` tokens before
    # the first sequence and after the last.
    tokens: int | Sequence[int] = 150
    margins: tuple[int, int] = (0, 0)
    batch: int = 1
    heads: int = 2  # of q and k
    group: int = 1  # value heads to each of those
    key_dim: int = 128
    value_dim: int | None = None

    per_channel: bool = True  # KDA, or else Gated DeltaNet
    gate: GateMaker | None = None  # Gaussian if absent
    activation: Literal["softplus", "bounded"] | None = "softplus"
    a_log: float | Sequence[float] | None = -2.5  # heads take turns at a list's values
    dt_bias: float | None = 0.0  # its mean
    flat_bias: bool = False
    lower_bound: float = -5.0

    # Without this the call normalises q and k. With it, they have about these norms.
    norms: tuple[float, float] | None = None
    zero_share: float = 0  # of the rows of q and k
    repeated_key: bool = False
    beta: float | None = None  # the same for every token
    sigmoid_beta: bool = True
    beta_per_channel: bool = False
    allow_neg_eigval: bool = False
    scale: float | None = None

    initial: bool = True
    final: bool = True
    pool: bool = False  # shuffled slots, updated in place
    padding: Sequence[int] = ()  # the sequences that have no slot
    chunk_states: str | None = None  # their type
    # Where each token's state goes. "pool" also starts from an accepted token's slot.
    steps: Literal["buffer", "pool"] | None = None

    layout: Layout = ROW_MAJOR
    projection: int = 0  # the inputs are slices of one array, whose width is a multiple of this
    out_layout: Layout = ROW_MAJOR
    state_layout: Layout = ROW_MAJOR
    vector_layout: Layout = ROW_MAJOR  # of indices and parameters

    bounds: tuple[float, float] | None = None  # for the output and the states
    steady: bool = False  # the error at the end must be no larger than near the start
    gpu_only: bool = False
    # The call has this many q and k heads, which take turns at being each of `heads`. It fills a
    # GPU, yet every output is checked at the price of a few heads' reference.
    spread_to_heads: int | None = None

    def suits(self, back_end: BackEnd) -> bool:
        return back_end == "gpu" or not self.gpu_only

    def run(self, device: Device) -> float:
        arrays = self.arrays()
        expected = self.expected(arrays)
        arrays = {name: self._spread(name, array) for name, array in arrays.items()}
        results = self.call(device, arrays)

        out_bound, state_bound = self.bounds or (DELTA_BOUNDS[self.dtype],) * 2
        out_bound = max(out_bound, DELTA_BOUNDS[self.out_dtype or self.dtype])
        out, wanted = reference.to_numpy(results.pop("out")), self._spread("out", expected["out"])
        # After a reset, a token's one product can cancel exactly. Rows of no sequence hold NaN.
        owned = ~np.isnan(reference.to_numpy(arrays["v"])[..., 0])
        error = compare_values("out", out, wanted, out_bound, owned)
        if self.steady:
            _require_steady(out, wanted)
        for name, values in results.items():
            bound = max(state_bound, DELTA_BOUNDS[values.dtype.name])
            compare_entries(name, values, self._spread(name, expected[name]), arrays[name], bound)
        return error

    def arrays(self) -> Arrays:
        """Every array of the call, with NaN in the results and wherever a value must not count."""
        rng = self.generator()
        arrays = self._token_inputs(rng)
        arrays["out"] = poisoned(rng, arrays["v"].shape, self.out_dtype or self.dtype)
        indices = self._slots(rng)
        if not isinstance(self.tokens, int):
            offsets = indices["cu_seqlens"] = np.cumsum([self.margins[0], *self.tokens])
            for name in TOKEN_INPUTS:
                arrays[name][: offsets[0]] = arrays[name][offsets[-1] :] = np.nan
        arrays |= self._parameters(rng) | self._states(rng, indices)
        return arrays | {name: each.astype(self.index_dtype) for name, each in indices.items()}

    def expected(self, arrays: Arrays) -> dict[str, Floats]:
        arguments = self._arguments(arrays)
        for name in ("out", "final_state"):
            arguments.pop(name, None)
        results = reference.delta_rule_results(**arguments)
        results["final_state"] = results["state"]
        if self.steps == "pool":
            results["state"] = results["step_states"]
        return results

    def call(self, device: Device, arrays: Arrays) -> Arrays:
        """The arrays that the call may write, having checked that it wrote no other memory."""
        placed, views = self._place_all(device, arrays)
        written = ["out", "final_state", "chunk_states", "step_states"]
        if self.pool and self.final:
            views["final_state"] = views["state"]
        if (self.pool and self.final) or self.steps == "pool":
            written.append("state")
        outputs = {name: placed.pop(name) for name in written if name in placed}
        self.repeat(lambda: delta_rule_into(**self._arguments(views)), device, outputs)
        return read_results(placed, outputs)

    @property
    def _lengths(self) -> Sequence[int]:
        return [self.tokens] * self.batch if isinstance(self.tokens, int) else self.tokens

    @property
    def _value_shape(self) -> tuple[int, int]:
        return self.heads * self.group, self.value_dim or self.key_dim

    def _arguments(self, arrays: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(arrays)
        parameters = (arguments.pop("A_log", None), arguments.pop("dt_bias", None))
        decay: Decay | None = None
        if self.activation == "softplus":
            decay = Softplus(*parameters)
        elif self.activation == "bounded":
            decay = Bounded(self.lower_bound, *parameters)
        if self.steps == "pool":
            arguments["step_states"] = arguments["state"]
        return arguments | {
            "decay": decay,
            "scale": self.scale,
            "normalize_qk": self.norms is None,
            "sigmoid_beta": self.sigmoid_beta and self.beta is None,
            "allow_neg_eigval": self.allow_neg_eigval,
        }

    def _token_inputs(self, rng: np.random.Generator) -> Arrays:
        rows: tuple[int, ...] = (sum(self._lengths) + sum(self.margins),)
        if isinstance(self.tokens, int):
            rows = (self.batch, self.tokens)
        q, k = gaussian(rng, (2, *rows, self.heads, self.key_dim), "float32")
        if self.repeated_key:
            k[...] = k[..., :1, :, :].copy()
        for array, norm in zip((q, k), self.norms or (None, None), strict=True):
            array *= norm / math.sqrt(self.key_dim) if norm else 1
            array[rng.random(array.shape[:-1]) < self.zero_share] = 0
        v = gaussian(rng, (*rows, *self._value_shape), "float32")

        g_shape = (*v.shape[:-1], self.key_dim) if self.per_channel else v.shape[:-1]
        g = self.gate(rng, g_shape) if self.gate else gaussian(rng, g_shape, "float32")
        beta = gaussian(rng, v.shape if self.beta_per_channel else v.shape[:-1], "float32")
        if self.beta is not None:
            beta[...] = self.beta
        elif not self.sigmoid_beta:
            beta = 1 / (1 + np.exp(-beta))
        dtypes = {"g": self.gate_dtype, "beta": self.beta_dtype}
        return {
            name: array.astype(FLOAT_TYPES[dtypes.get(name) or self.dtype])
            for name, array in zip(TOKEN_INPUTS, (q, k, v, g, beta), strict=True)
        }

    def _parameters(self, rng: np.random.Generator) -> Arrays:
        value_heads, values = self._value_shape[0], {}
        if self.activation and self.a_log is not None:
            values["A_log"] = np.resize(self.a_log, value_heads) + rng.normal(0, 0.1, value_heads)
        if self.activation and self.dt_bias is not None:
            shape = (value_heads, self.key_dim) if self.per_channel else (value_heads,)
            values["dt_bias"] = rng.normal(self.dt_bias, 0.5, shape)
            if self.flat_bias:
                values["dt_bias"] = values["dt_bias"].ravel()
        return {n: each.astype(FLOAT_TYPES[self.parameter_dtype]) for n, each in values.items()}

    def _slots(self, rng: np.random.Generator) -> Arrays:
        count, indices = len(self._lengths), {}
        if self.pool:
            indices["state_slots"] = rng.permutation(self._pool_size)[:count]
            indices["state_slots"][list(self.padding)] = -1
        if self.steps:
            steps = max(self._lengths)
            slots = rng.permutation(self._step_count)[: count * steps].reshape(count, steps)
            if self.steps == "buffer":
                slots[-1, 0] = -1
            else:
                indices["accepted_tokens"] = rng.integers(1, steps + 1, count)
                indices["accepted_tokens"][list(self.padding)] = 0
            indices["step_slots"] = slots
        return indices

    @property
    def _step_count(self) -> int:
        return len(self._lengths) * max(self._lengths) + _SPARE_SLOTS

    @property
    def _pool_size(self) -> int:
        if self.steps == "pool":
            return self._step_count
        return len(self._lengths) + (_SPARE_SLOTS if self.pool else 0)

    def _states(self, rng: np.random.Generator, indices: Arrays) -> Arrays:
        one, states = (*self._value_shape, self.key_dim), {}
        if self.initial:
            state = 0.25 * gaussian(rng, (self._pool_size, *one), "float32")
            starts = indices.get("state_slots", np.arange(len(self._lengths)))
            if self.steps == "pool":
                starts = indices["step_slots"][starts, indices["accepted_tokens"] - 1]
            # NaN shows a stray read. The other half show a stray update, which leaves NaN as it is.
            state[np.setdiff1d(np.arange(len(state)), starts)[::2]] = np.nan
            states["state"] = state.astype(FLOAT_TYPES[self.state_dtype])
        if self.final and not self.pool:
            states["final_state"] = poisoned(rng, (len(self._lengths), *one), self.state_dtype)
        if self.chunk_states:
            chunks = sum(math.ceil(length / CHUNK_TOKENS) for length in self._lengths)
            states["chunk_states"] = poisoned(rng, (chunks + 1, *one), self.chunk_states)
        if self.steps == "buffer":
            states["step_states"] = poisoned(rng, (self._step_count, *one), self.state_dtype)
        return states

    def _spread(self, name: str, array: HostArray) -> HostArray:
        token_axes = 2 if isinstance(self.tokens, int) else 1
        axes = dict.fromkeys((*TOKEN_INPUTS, "out"), token_axes) | dict.fromkeys(_STATES, 1)
        axis = (axes | {"A_log": 0, "dt_bias": 0}).get(name)
        if self.spread_to_heads is None or axis is None:
            return array
        count = self.spread_to_heads * (1 if name in ("q", "k") else self.group)
        return array.take(np.arange(count), axis, mode="wrap")

    def _place_all(self, device: Device, arrays: Arrays) -> tuple[dict[str, Placed], Options]:
        separate = {n: a for n, a in arrays.items() if not (self.projection and n in TOKEN_INPUTS)}
        placed = {name: self._place(device, name, arrays) for name in separate}
        views = arrays_of(placed)
        if self.projection:
            placed["projection"], slices = self._project(device, arrays)
            views |= slices
        return placed, views

    def _place(self, device: Device, name: str, arrays: Arrays) -> Placed:
        array = arrays[name]
        if name in TOKEN_INPUTS:
            return Placed(device, array, self.layout, per_row=array.ndim < arrays["v"].ndim)
        layouts = {"out": self.out_layout} | dict.fromkeys(_STATES, self.state_layout)
        return Placed(device, array, layouts.get(name, self.vector_layout))

    def _project(self, device: Device, arrays: Arrays) -> tuple[Placed, dict[str, Any]]:
        rows = arrays["v"].shape[:-2]
        parts = [
            arrays[name].reshape(*rows, math.prod(arrays[name].shape[len(rows) :]))
            for name in TOKEN_INPUTS
        ]
        edges = np.cumsum([0, *(part.shape[-1] for part in parts)]).tolist()
        spare = (*rows, -edges[-1] % self.projection)
        parts.append(np.full(spare, np.nan, FLOAT_TYPES[self.dtype]))
        whole = Placed(device, np.concatenate(parts, -1), ROW_MAJOR)
        return whole, {
            name: whole.array[..., start:end].reshape(arrays[name].shape)
            for name, start, end in zip(TOKEN_INPUTS, edges, edges[1:], strict=False)
        }


def poisoned(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> HostArray:
    return np.broadcast_to(beside(rng, np.array(np.nan, FLOAT_TYPES[dtype])), shape).copy()


def _require_steady(out: Floats, wanted: Floats) -> None:
    """Compares the last tenth of a sequence with its second, by when the state has filled."""
    tenths = [np.array_split(each, 10, axis=-3) for each in (out, wanted)]
    errors = list(map(reference.relative_error, *tenths))
    if errors[-1] > _GROWTH_ALLOWANCE * errors[1]:
        raise Mismatch(f"the error of out grows from {errors[1]:.2e} to {errors[-1]:.2e}")
