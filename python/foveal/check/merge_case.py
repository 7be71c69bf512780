"""A call of `merge`, described by data."""

from dataclasses import dataclass

import numpy as np

from foveal import reference
from foveal._state import State, merge_into
from foveal.check.case import Case, arrays_of, gaussian, poisoned_outputs, read_results, sink_logits
from foveal.check.compare import BOUNDS, compare
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed


@dataclass(frozen=True, kw_only=True)
class MergeCase(Case):
    parts: int = 3
    shape: tuple[int, ...] = (2, 37, 3, 64)
    dtype: str = "float32"
    out_dtype: str = "float32"
    from_outputs: bool = False  # the parts are outputs with their LSE, and have no row sums
    stacked: bool = False  # the parts are one array
    state: bool = True  # the result is left un-normalised
    sinks: str | None = None
    empty_share: float = 0.3
    empty_mark: float = -np.inf
    spread: float = 3  # of the parts' maxima
    layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR

    def run(self, device: Device) -> float:
        arrays = self._stacks()
        row_sums = arrays.get("row_sum", np.ones_like(arrays["row_max"]))
        parts = map(reference.State, arrays["acc"], arrays["row_max"], row_sums)
        sinks = sink_logits(self.generator(), self.shape[-2], self.sinks or "float32")
        expected = reference.merge(parts, sinks=sinks if self.sinks else None)

        inputs = {
            name: Placed(device, array, self.layout, per_row=name != "acc")
            for name, array in arrays.items()
        }
        stacks = [inputs[n].array if n in inputs else None for n in ("acc", "row_max", "row_sum")]
        states = [State(*stacks)]
        if not self.stacked:
            states = [
                State(*(None if stack is None else stack[part] for stack in stacks))
                for part in range(self.parts)
            ]
        others = {"sinks": Placed(device, sinks, ROW_MAJOR)} if self.sinks else {}
        outputs = poisoned_outputs(device, self.shape, self.out_dtype, self.out_layout, self.state)
        self.repeat(lambda: merge_into(states, **arrays_of(others | outputs)), device, outputs)
        return compare(read_results(inputs | others, outputs), expected, BOUNDS[self.out_dtype])

    def _stacks(self) -> dict[str, HostArray]:
        rng = self.generator()
        rows = (self.parts, *self.shape[:-1])
        acc = gaussian(rng, (self.parts, *self.shape), self.dtype)
        row_max = self.spread * gaussian(rng, rows, "float32")
        row_sum = rng.uniform(1, 20, rows).astype(np.float32)
        empty = rng.random(rows) < self.empty_share
        acc[empty], row_max[empty], row_sum[empty] = np.nan, self.empty_mark, 0
        stacks = {"acc": acc, "row_max": row_max}
        return stacks if self.from_outputs else stacks | {"row_sum": row_sum}
