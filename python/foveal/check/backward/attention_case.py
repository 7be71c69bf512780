"""A call of `attention_backward`, described by data.

Its `out` and `lse` are the reference's, rounded, so no forward kernel runs. The gradients are
compared with the exact ones.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.check.attention_case import AttentionCase
from foveal.check.case import BackEnd, arrays_of, gaussian, read_results
from foveal.check.compare import GRADIENT_BOUNDS, compare_gradient, require_within
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.reference.arrays import Floats, rounded, to_numpy
from foveal.reference.backward import Gradients
from foveal.reference.state import shifted_exp

_LARGEST_SPARSE_GPU_HEAD = 128


@dataclass(frozen=True, kw_only=True)
class BackwardCase(AttentionCase):
    queries: Any = 100
    keys: Any = 150

    d_lse: bool = False
    d_mask: str | None = None  # its type
    grad_dtype: str | None = None
    deterministic: bool = False
    # Compare with the gradients at the rounded out. A row of two or three keys magnifies that
    # rounding without limit, where its terms happen to cancel.
    at_stored_out: bool = False
    merged: bool = False  # out and the LSE cover further keys too
    # Of each run of this many queries, only some leading ones have a d_out that is not zero.
    idle_tails: int = 0

    d_out_layout: Layout = ROW_MAJOR  # of d_lse too
    grad_layout: Layout = ROW_MAJOR

    def suits(self, back_end: BackEnd) -> bool:
        if back_end == "cpu":  # which has one mode
            return super().suits(back_end) and not self.deterministic
        too_wide = self.blocks and self.head_dim > _LARGEST_SPARSE_GPU_HEAD
        return super().suits(back_end) and not too_wide

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        arguments = self.reference_arguments(arrays)
        own = reference.attention_state(**arguments)
        rows: dict[str, Any] = self._row_arrays(arrays, own)
        if self.at_stored_out:
            rows["out"] = rounded(rows["out"], FLOAT_TYPES[self._out_dtype])
        d_mask = np.zeros(arrays["mask"].shape, like=own.acc) if self.d_mask else None
        expected = reference.attention_backward(
            **rows, **arguments, sinks=arrays.get("sinks"), d_mask=d_mask
        )

        if not (self.merged or self.sinks):  # so a row that sees none of these keys sees nothing
            arrays["q"][own.row_sum == 0] = rows["d_out"][own.row_sum == 0] = np.nan
        inputs, row_inputs = self.place_inputs(device, arrays), self._place_rows(device, rows)
        dtype = FLOAT_TYPES[self.grad_dtype or self.dtype]
        outputs = {
            f"d_{name}": Placed.poisoned(device, inputs[name].array.shape, dtype, self.grad_layout)
            for name in "qkv"
        }
        grads = tuple(arrays_of(outputs).values())
        if self.d_mask:
            shape, dtype = arrays["mask"].shape, FLOAT_TYPES[self.d_mask]
            outputs["d_mask"] = Placed.poisoned(device, shape, dtype, self.mask_layout)

        def call() -> dict[str, Any]:
            gradients = foveal.attention_backward(
                **arrays_of(row_inputs),
                **self.library_arguments(inputs),
                deterministic=self.deterministic,
                grad_dtype=self.grad_dtype,
                grads=grads,
                d_mask=arrays_of(outputs).get("d_mask"),
            )
            return {"d_sinks": gradients.sinks}

        allocated = self.repeat(call, device, outputs)
        results = read_results(inputs | row_inputs, outputs)

        active = rows["d_out"].any(axis=-1) | (rows.get("d_lse", 0) != 0)
        error = self._compare(results, expected, active & (own.row_sum > 0))
        if d_mask is not None:
            self._compare_mask(to_numpy(results["d_mask"]), d_mask, arguments, rows)
        if expected.sinks is not None:
            allowed = self._bound * self._sink_terms(arrays["sinks"], rows)
            wanted = (self._copied(x, -1) for x in (expected.sinks, allowed))
            require_within("d_sinks", allocated["d_sinks"], *wanted)
        return error

    def _row_arrays(self, arrays: dict[str, HostArray], own: reference.State) -> dict[str, Floats]:
        """The exact out and LSE and their gradients, which are NaN in rows that are not live."""
        rng = self.generator().spawn(1)[0]
        dead = np.isnan(arrays["q"][..., 0])
        states = [own]
        if self.merged:
            lse = np.where(dead, -np.inf, 5 + 2 * rng.standard_normal(dead.shape))
            out = 0.2 * to_numpy(gaussian(rng, own.acc.shape, "float32"))
            states.append(reference.State.from_output(out, lse))
        state = reference.merge(states, sinks=arrays.get("sinks"))

        d_out = to_numpy(gaussian(rng, own.acc.shape, self._out_dtype))
        for axis in self.d_out_layout.repeated:
            d_out[...] = d_out.take([0], axis)
        if self.idle_tails:
            run, slot = np.divmod(np.arange(d_out.shape[-3]), self.idle_tails)
            active = np.resize([17, 0, self.idle_tails, 16, 1, self.idle_tails - 1], run[-1] + 1)
            d_out[..., slot >= active[run], :, :] = 0
        d_out[dead] = np.nan
        rows = {"d_out": d_out, "out": state.out, "lse": state.lse}
        if self.d_lse:
            # With sinks, even a row that is not live has an LSE.
            ignored = 0 if self.sinks else np.nan
            d_lse = 4 * to_numpy(gaussian(rng, dead.shape, "float32"))
            rows["d_lse"] = np.where(dead, ignored, d_lse)
        return rows

    def _place_rows(self, device: Device, rows: dict[str, Floats]) -> dict[str, Placed]:
        placed = {}
        for name, exact in rows.items():
            per_row = name.endswith("lse")
            values = exact.astype(FLOAT_TYPES["float32" if per_row else self._out_dtype])
            layout = self.d_out_layout if name.startswith("d_") else self.out_layout
            values = self._copied(values, -1 if per_row else -2)
            placed[name] = Placed(device, values, layout, per_row)
        return placed

    def _compare(self, results: dict[str, HostArray], expected: Gradients, q_flows: Any) -> float:
        v_flows = expected.v.any(axis=-1)
        flows = {"q": q_flows, "k": v_flows | expected.k.any(axis=-1), "v": v_flows}
        errors = []
        for name, rows in flows.items():
            actual = to_numpy(results[f"d_{name}"])
            wanted, rows = self._copied(getattr(expected, name), -2), self._copied(rows, -1)
            if self.trend and name == "q":
                # The trend's channel is a small difference of huge terms: it need only be finite.
                last = actual[..., -1]
                last[...] = np.where(np.isfinite(last) & rows, wanted[..., -1], last)
            errors.append(compare_gradient(f"d_{name}", actual, wanted, rows, self._bound))
        return max(errors)

    def _compare_mask(
        self, actual: Floats, wanted: Floats, arguments: dict[str, Any], rows: dict[str, Any]
    ) -> None:
        """An element's terms may cancel, so its error is measured against its pairs' weights.

        With a d_out of zero and a d_lse of one, the gradient is the sum of those.
        """
        weights = np.zeros_like(wanted)
        probe: dict[str, Any] = {
            "d_out": np.zeros_like(rows["out"]),
            "d_lse": np.ones_like(rows["lse"]),
        }
        reference.attention_backward(**arguments | rows | probe, d_mask=weights)
        channels = rows["out"].shape[-1]
        term_size = (channels**0.5 + 4 * self.d_lse) / (1 - self.dropout or 1)
        spread = np.where(weights < 1, weights, np.sqrt(weights))
        rounding = GRADIENT_BOUNDS[self.d_mask or "float32"]
        smallest = 2**-24 if self.d_mask == "float16" else 2**-100
        allowed = self._bound * 4 * term_size * spread + rounding * np.abs(wanted)
        require_within("d_mask", actual, wanted, np.where(weights > 0, allowed + smallest, 0))

    @property
    def _bound(self) -> float:
        tanh_error = 2**-10 if self.softcap and self.dtype != "float32" else 0
        bound = max(GRADIENT_BOUNDS[self.dtype], GRADIENT_BOUNDS[self._out_dtype])
        return bound + self.score_size * 2**-21 + self._alibi_rounding + tanh_error

    @staticmethod
    def _sink_terms(sinks: HostArray, rows: dict[str, Floats]) -> Floats:
        """For each head, the L2 norm of the terms whose sum, which may cancel, is d_sinks."""
        squares = ((rows["d_out"] * rows["out"]) ** 2).sum(axis=-1) + rows.get("d_lse", 0) ** 2
        terms = shifted_exp(to_numpy(sinks), rows["lse"]) ** 2 * squares
        return np.asarray(2 * np.sqrt(np.nansum(terms, axis=tuple(range(terms.ndim - 1)))))
