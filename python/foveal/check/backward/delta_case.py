"""A call of `delta_rule_backward`, described by data."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from foveal import reference
from foveal._delta_backward import DELTA_BACKWARD, delta_saved_size
from foveal._delta_rule import delta_rule_into, unpack_decay
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import gaussian, read_results
from foveal.check.compare import (
    DELTA_GRADIENT_BOUNDS,
    Mismatch,
    allowance_for_sums,
    compare_gradient,
    is_allowing_for_chance,
)
from foveal.check.delta_case import TOKEN_INPUTS, Arrays, DeltaCase, poisoned
from foveal.check.memory import ROW_MAJOR, Device, Placed
from foveal.reference.arrays import Floats, to_numpy

_PARAMETERS = ("A_log", "dt_bias")
_PARAMETER_ALLOWANCE = 2.5  # their gradients are sums that cancel
# If most tokens erase the state, they all but vanish. What is left is fp32's rounding of terms as
# large as the other gradients, times log decays of up to `kHeadGateFloor`. So their size counts as
# at least this share of d_v's.
_CANCELLED = 4e-3
# In a random call one token may carry such a sum, and its products with q and d_out may cancel by
# chance, which their errors do not. So the terms of this many other draws count too.
_REDRAWS = 4
_RUN = 16  # of numbers that are judged together, where a row has only one


@dataclass(frozen=True, kw_only=True)
class DeltaBackwardCase(DeltaCase):
    """`final` gives the final state a gradient, and `out_layout` is that of the gradients.

    `bounds` are for the gradients of the tokens and the state, and for those of the parameters.
    """

    saving: bool = True  # a forward call fills `saved` first
    state_gradient: bool = True
    parameter_gradients: bool = True
    # Few sums may all cancel by chance, so without this they are measured against their terms.
    many_heads: bool = False

    def run(self, device: Device) -> float:
        arrays = self.arrays()
        inputs = {n: x for n, x in arrays.items() if n[2:] not in self._wanted(arrays)}
        expected = reference.delta_rule_backward(**self._arguments(inputs))
        results = self.call(device, {n: self._spread(n, x) for n, x in arrays.items()})

        redrawn = cache(lambda: self._redrawn(inputs, 1))
        errors = []
        for name in self._wanted(arrays):
            actual, wanted = results[f"d_{name}"], self._spread(name, expected[name])
            bound = max(DELTA_GRADIENT_BOUNDS[each] for each in (self.dtype, actual.dtype.name))
            bounds = self.bounds or (0, 0)
            if name in _PARAMETERS:
                floor = 0 if self.many_heads else self._size_of_terms(name, arrays, expected["g"])
                floor = max(floor, _CANCELLED * float(np.linalg.norm(expected["v"])))
                bound = max(bounds[1], _PARAMETER_ALLOWANCE * bound)
                draws = _REDRAWS if is_allowing_for_chance() else 0
                others = (
                    self._size_of_terms(name, arrays, self._redrawn(inputs, turn, "q")["g"])
                    for turn in range(1, draws + 1)
                )
                _compare_sums(f"d_{name}", to_numpy(actual), wanted, chain([floor], others), bound)
                continue
            bound = max(bounds[0], bound)
            row_floor: Any = 0
            if is_allowing_for_chance() and name in ("g", "beta"):
                other = self._spread(name, redrawn()[name])
                if wanted.ndim < arrays["v"].ndim:
                    bound *= allowance_for_sums(wanted, other)
                else:  # one channel may carry a row of d_g, and its sum may have cancelled
                    row_floor = np.linalg.norm(other, axis=-1)
            errors.append(self._compare_rows(name, actual, wanted, bound, row_floor))
        return max(errors)

    def arrays(self) -> Arrays:
        arrays = super().arrays()
        rng = self.generator().spawn(1)[0]
        del arrays["out"]
        arrays["d_out"] = gaussian(rng, arrays["v"].shape, self.dtype)
        arrays["d_out"][np.isnan(to_numpy(arrays["v"]))] = np.nan
        state_shape = (len(self._lengths), *self._value_shape, self.key_dim)
        if arrays.pop("final_state", None) is not None:
            # As large as a few outputs make it. More would let the last token hide the others.
            d_state = gaussian(rng, state_shape, "float32") * 2 / self.key_dim
            arrays["d_final_state"] = d_state.astype(FLOAT_TYPES[self.state_dtype])
        for name in self._wanted(arrays):
            if name == "state":
                arrays["d_state"] = poisoned(rng, state_shape, self.state_dtype)
            else:
                dtype = "float32" if name in _PARAMETERS else arrays[name].dtype.name
                arrays[f"d_{name}"] = poisoned(rng, arrays[name].shape, dtype)
        return arrays

    def call(self, device: Device, arrays: Arrays) -> Arrays:
        placed, views = self._place_all(device, arrays)
        if self.saving:
            placed["saved"] = self._save(device, views, arrays)
            views["saved"] = placed["saved"].array
        call = self._arguments(views)
        if (decay := call.pop("decay")) is not None:
            unpack_decay(call, decay)
        outputs = {name: placed.pop(name) for name in DELTA_BACKWARD.outputs if name in placed}
        self.repeat(lambda: DELTA_BACKWARD.run(call), device, outputs)
        return read_results(placed, outputs)

    def _redrawn(self, inputs: Arrays, turn: int, *also: str) -> dict[str, Floats]:
        """The reference for another draw: the results' gradients move on by `turn` channels."""
        turned = {
            name: np.roll(np.asarray(x), turn, -2 if name == "d_final_state" else -1)
            for name, x in inputs.items()
            if name.startswith("d_") or name in also
        }
        return reference.delta_rule_backward(**self._arguments(inputs | turned))

    def _wanted(self, arrays: Arrays) -> list[str]:
        parameters = [name for name in _PARAMETERS if name in arrays and self.parameter_gradients]
        return [*TOKEN_INPUTS, *["state"] * self.state_gradient, *parameters]

    def _save(self, device: Device, views: dict[str, Any], arrays: Arrays) -> Placed:
        inputs = {name: view for name, view in views.items() if not name.startswith("d_")}
        size = delta_saved_size(views["q"], views["v"], views["beta"], views.get("cu_seqlens"))
        saved = Placed.poisoned(device, (size,), ml_dtypes.bfloat16, ROW_MAJOR)
        out = Placed.poisoned(device, arrays["v"].shape, arrays["v"].dtype, ROW_MAJOR)
        delta_rule_into(**self._arguments(inputs), out=out.array, saved=saved.array)
        return Placed(device, saved.read("saved"), ROW_MAJOR)

    def _place(self, device: Device, name: str, arrays: Arrays) -> Placed:
        array, of = arrays[name], name.removeprefix("d_")
        if of == name:
            return super()._place(device, name, arrays)
        if of.endswith("state"):
            return Placed(device, array, self.state_layout)
        layout = ROW_MAJOR if of in _PARAMETERS else self.out_layout
        return Placed(device, array, layout, of in TOKEN_INPUTS and array.ndim < arrays["v"].ndim)

    def _spread(self, name: str, array: Any) -> Any:
        return super()._spread(name.removeprefix("d_"), array)

    def _compare_rows(
        self, name: str, actual: Any, wanted: Floats, bound: float, row_floor: Any
    ) -> float:
        # A tiny gradient may underflow its type.
        least = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
        values = to_numpy(actual)
        values = values - np.where(wanted == 0, 0, (values - wanted).clip(-least, least))
        flows = np.ones(wanted.shape, bool, like=wanted)
        if name != "state" and not isinstance(self.tokens, int):
            flows[: self.margins[0]] = flows[len(flows) - self.margins[1] :] = False
        has_channels = wanted.ndim == (4 if name == "state" or isinstance(self.tokens, int) else 3)
        if not has_channels or wanted.shape[-1] < 4:
            if (values != 0)[~flows].any():
                raise Mismatch(f"d_{name} is not zero at a token of no sequence")
            values, wanted = (_in_runs(x[flows]) for x in (values, wanted))
            flows, row_floor = np.ones(wanted.shape, bool, like=wanted), 0
        return compare_gradient(
            f"d_{name}", values, wanted, flows[..., 0], bound, row_floor=row_floor
        )

    def _size_of_terms(self, name: str, arrays: Arrays, d_g: Floats) -> float:
        """What the parameter's gradient would be, were all tokens' terms to have one sign."""
        if name == "A_log":
            x = to_numpy(arrays["g"])
            if "dt_bias" in arrays:
                x = x + to_numpy(arrays["dt_bias"]).reshape(x.shape[-1 - self.per_channel :])
            weights = x if self.activation == "bounded" else np.maximum(x, 1)
            d_g = d_g * np.where(np.isfinite(x), weights, 0)
            if self.per_channel:
                d_g = np.maximum(np.abs(d_g.sum(-1)), np.linalg.norm(d_g, axis=-1))
        sums = np.abs(d_g).sum((0, 1) if isinstance(self.tokens, int) else 0)
        return float(np.linalg.norm(self._spread(name, sums)))


def _in_runs(numbers: Floats) -> Floats:
    padded = np.concatenate([numbers, np.zeros(-len(numbers) % _RUN, like=numbers)])
    return padded.reshape(len(padded) // _RUN, _RUN)


def _compare_sums(
    name: str, actual: Floats, wanted: Floats, terms: Iterable[float], bound: float
) -> None:
    """The error must be small beside the sums themselves, or beside one size of their terms."""
    for each in terms:
        size = max(float(np.linalg.norm(wanted)), each / 2, 1e-10)
        error = float(np.linalg.norm(actual - wanted)) / size
        if error <= bound:
            return
    raise Mismatch(f"{name} has relative error {error:.2e}, above {bound:.1e}")
