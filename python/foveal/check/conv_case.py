"""A call of `short_conv` or of its backward pass, described by data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal import reference
from foveal._operation import Operation
from foveal._short_conv import SHORT_CONV, SHORT_CONV_BACKWARD
from foveal.check.case import BackEnd, Case, arrays_of, gaussian, read_results
from foveal.check.compare import BOUNDS, compare_values, require_equal
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.reference.arrays import Floats

_SPARE_SLOTS = 3
_MANY = 64  # fewer numbers may all cancel by chance, so they are measured beside others


@dataclass(frozen=True, kw_only=True)
class ConvCase(Case):
    dtype: str = "bfloat16"
    weight_dtype: str | None = None  # this and the next default to `dtype`
    bias_dtype: str | None = None
    index_dtype: str = "int32"

    # A length makes a batch. A list of lengths makes packed tensors, with `margins` tokens before
    # the first sequence and after the last.
    tokens: int | Sequence[int] = 70
    margins: tuple[int, int] = (0, 0)
    batch: int = 2
    channels: int = 72
    width: int = 4
    bias: bool = True
    silu: bool = True

    columns: int | None = None  # of the states; the default is width - 1
    initial: bool = True
    final: bool = True
    pool: bool = False  # shuffled slots, updated in place
    padding: Sequence[int] = ()  # the sequences that have no slot

    layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR
    state_layout: Layout = ROW_MAJOR
    weight_layout: Layout = ROW_MAJOR
    vector_layout: Layout = ROW_MAJOR  # of the bias and the indices
    gpu_only: bool = False

    def suits(self, back_end: BackEnd) -> bool:
        return back_end == "gpu" or not self.gpu_only

    def run(self, device: Device) -> float:
        arrays = self.arrays(self.generator())
        wanted, state = reference.short_conv(
            **arrays, activation=self.activation, state_columns=self.state_columns
        )
        inputs = self.place(device, arrays)
        outputs = {"out": self.poisoned(device, "out", arrays["x"])}
        if self.final and self.pool:
            outputs["final_state"] = inputs.pop("state")
        elif self.final:
            outputs["final_state"] = self.poisoned(device, "state", state, arrays["x"].dtype)
        in_place = {"state": outputs["final_state"].array} if self.final and self.pool else {}
        results = self.call(SHORT_CONV, device, inputs, outputs, in_place)
        if self.final:
            require_equal("final_state", reference.to_numpy(results["final_state"]), state)
        return self.compare("out", results["out"], wanted)

    @property
    def activation(self) -> str | None:
        return "silu" if self.silu else None

    @property
    def state_columns(self) -> int:
        return self.width - 1 if self.columns is None else self.columns

    @property
    def sequences(self) -> int:
        return self.batch if isinstance(self.tokens, int) else len(self.tokens)

    def token_values(self, rng: np.random.Generator) -> HostArray:
        """Shaped like x, with NaN outside the sequences."""
        if isinstance(self.tokens, int):
            return gaussian(rng, (self.batch, self.tokens, self.channels), self.dtype)
        first, end = self.margins[0], self.margins[0] + sum(self.tokens)
        values = gaussian(rng, (end + self.margins[1], self.channels), self.dtype)
        values[:first] = values[end:] = np.nan
        return values

    def arrays(self, rng: np.random.Generator) -> dict[str, HostArray]:
        """The inputs, with NaN wherever a value must not count."""
        arrays = {
            "x": self.token_values(rng),
            "weight": gaussian(rng, (self.channels, self.width), self.weight_dtype or self.dtype),
        }
        if self.bias:
            arrays["bias"] = gaussian(rng, (self.channels,), self.bias_dtype or self.dtype)
        if not isinstance(self.tokens, int):
            offsets = np.cumsum([self.margins[0], *self.tokens])
            arrays["cu_seqlens"] = offsets.astype(self.index_dtype)
        if self.initial or self.pool:
            count = self.sequences + (_SPARE_SLOTS if self.pool else 0)
            arrays["state"] = gaussian(rng, (count, self.channels, self.state_columns), self.dtype)
            arrays["state"][..., : self.state_columns - (self.width - 1)] = np.nan
        if self.pool:
            slots = rng.permutation(len(arrays["state"]))[: self.sequences]
            slots[list(self.padding)] = -1
            arrays["state_slots"] = slots.astype(self.index_dtype)
        return arrays

    def _layout_of(self, name: str) -> Layout:
        layouts = {"x": self.layout, "out": self.out_layout, "weight": self.weight_layout}
        layouts |= {"state": self.state_layout, "final_state": self.state_layout}
        return layouts.get(name.removeprefix("d_"), self.vector_layout)

    def place(self, device: Device, arrays: dict[str, HostArray]) -> dict[str, Placed]:
        return {name: Placed(device, each, self._layout_of(name)) for name, each in arrays.items()}

    def poisoned(self, device: Device, name: str, like: HostArray, dtype: Any = None) -> Placed:
        return Placed.poisoned(device, like.shape, dtype or like.dtype, self._layout_of(name))

    def call(
        self,
        operation: Operation,
        device: Device,
        inputs: dict[str, Placed],
        outputs: dict[str, Placed],
        more: dict[str, Any],
    ) -> dict[str, HostArray]:
        arguments = arrays_of(inputs | outputs) | more | {"silu": self.silu}
        self.repeat(lambda: operation.run(arguments), device, outputs)
        return read_results(inputs, outputs)

    def compare(self, name: str, actual: HostArray, wanted: Floats, terms: int = 1) -> float:
        """Sums are in fp32, so a result errs by its own rounding. Each adds up `terms` tokens."""
        values = reference.to_numpy(actual)
        if name not in ("out", "d_x") or self.channels < _MANY:
            values, wanted = values.reshape(1, values.size), wanted.reshape(1, wanted.size)
        if 0 < wanted.size < _MANY:
            usual = np.full((1, 1), terms**0.5, like=wanted)
            values, wanted = (np.concatenate([each, usual], 1) for each in (values, wanted))
        return compare_values(name, values, wanted, BOUNDS[actual.dtype.name])


@dataclass(frozen=True, kw_only=True)
class ConvBackwardCase(ConvCase):
    """With `final`, the final state has a gradient."""

    def run(self, device: Device) -> float:
        rng = self.generator()
        arrays = self.arrays(rng) | {"d_out": self.token_values(rng)}
        if self.final:
            shape = (self.sequences, self.channels, self.state_columns)
            arrays["d_final_state"] = gaussian(rng, shape, self.dtype)
        wanted = reference.short_conv_backward(**arrays, activation=self.activation)
        outputs = {
            f"d_{name}": self.poisoned(device, name, arrays[name])
            for name in wanted
            if name in arrays
        }
        results = self.call(SHORT_CONV_BACKWARD, device, self.place(device, arrays), outputs, {})
        terms = dict.fromkeys(("d_weight", "d_bias"), arrays["x"].size // self.channels)
        errors = {
            name: self.compare(name, values, wanted[name.removeprefix("d_")], terms.get(name, 1))
            for name, values in results.items()
        }
        return errors["d_x"]
