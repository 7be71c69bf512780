"""A call of `video_sparse_attention_backward`, on the reference's rounded forward results."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import BackEnd, arrays_of, gaussian, read_results
from foveal.check.compare import BOUNDS, GRADIENT_BOUNDS, compare_gradient, compare_values
from foveal.check.memory import ROW_MAJOR, Device, Layout, Placed
from foveal.check.video_case import VideoCase
from foveal.reference.arrays import to_numpy


@dataclass(frozen=True, kw_only=True)
class VideoBackwardCase(VideoCase):
    # What keys share cancels in d_q, but magnifies the rounding of out as it does so.
    contrast: float = 0.4
    nan_queries: bool = False
    padding_counts: bool = False  # padded rows have a d_out; untiling leaves them none
    zero_gate: bool = False  # which leaves the fine stage's exact zeros to be seen
    deterministic: bool = False
    # d_out is near this everywhere, or is lowered until the true gradients fit in fp16.
    loss_scale: float | None = None

    d_out_layout: Layout = ROW_MAJOR
    grad_layout: Layout = ROW_MAJOR

    def suits(self, back_end: BackEnd) -> bool:
        return super().suits(back_end) and not (back_end == "cpu" and self.deterministic)

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        if self.zero_gate:
            arrays["gate"][...] = 0
        out, lse, blocks = reference.video_sparse_attention(
            **arrays, **self.options, topk=self.topk, return_lse=True, return_blocks=True
        )
        arrays.setdefault("blocks", blocks.astype(self.index_dtype))
        d_out = gaussian(self.generator().spawn(1)[0], out.shape, self.dtype)
        if self.loss_scale:
            d_out = (self.loss_scale * (1 + to_numpy(d_out) / 8)).astype(d_out.dtype)
        queries, _ = self.tiles
        if not self.padding_counts:
            d_out[:, queries.slots[~queries.real & (queries.slots >= 0)]] = 0
        expected = reference.video_sparse_attention_backward(d_out, **arrays, **self.options)
        if self.loss_scale:
            largest = max(float(np.abs(x).max(initial=1)) for x in expected if x is not None)
            factor = min(2.0 ** math.floor(math.log2(2**15 / largest)), 1)
            d_out = (to_numpy(d_out) * factor).astype(d_out.dtype)
            for gradient in expected:
                if gradient is not None:
                    gradient *= factor

        dtype = FLOAT_TYPES[self.dtype]
        inputs = self.place(device, arrays) | {
            "d_out": Placed(device, d_out, self.d_out_layout),
            "out": Placed(device, out.astype(dtype), self.out_layout),
            "lse": Placed(device, lse.astype(np.float32), self.out_layout, per_row=True),
        }
        outputs = {
            f"d_{name}": Placed.poisoned(device, arrays[name].shape, dtype, self.grad_layout)
            for name in "qkv"
        }

        def call() -> dict[str, Any]:
            gradients = foveal.video_sparse_attention_backward(
                **arrays_of(inputs),
                **self.options,
                deterministic=self.deterministic,
                grads=tuple(arrays_of(outputs).values()),
            )
            return {"d_gate": gradients.gate}

        allocated = self.repeat(call, device, outputs)
        results = read_results(inputs, outputs)

        if expected.gate is not None:
            compare_values("d_gate", allocated["d_gate"], expected.gate, BOUNDS[self.dtype])
        v_flows = expected.v.any(axis=-1)
        q_flows = expected.q.any(axis=-1) | (d_out.any(axis=-1) & np.isfinite(lse))
        flows = {"d_q": q_flows, "d_k": v_flows, "d_v": v_flows}
        bound = GRADIENT_BOUNDS[self.dtype]
        return max(
            compare_gradient(name, to_numpy(results[name]), wanted, rows, bound)
            for (name, rows), wanted in zip(flows.items(), expected[:3], strict=True)
        )
