"""A call of `attention` or `attention_state`, described by data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foveal import Quantized, reference
from foveal._attention import Window, attention_into
from foveal._dropout import dropout_arguments
from foveal.check.case import (
    FP8_TYPES,
    SHORT_NAMES,
    BackEnd,
    Case,
    MaskMaker,
    alibi_slopes,
    arrays_of,
    gaussian,
    poisoned_outputs,
    read_results,
    sink_logits,
)
from foveal.check.compare import BOUNDS, UNEVEN_FP8_BOUND, compare, level_outlier
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.check.patterns import PATTERN_ARRAYS, Pattern
from foveal.check.scaling import token_scales, unequal_scales
from foveal.reference.visibility import sequences

_TREND_QUERY = 32.0
_OFFSETS = {"q": "cu_seqlens_q", "k": "cu_seqlens_k", "v": "cu_seqlens_k"}


def _with_mask(arrays: dict[str, Any], mask: Any) -> dict[str, Any]:
    """With `mask` in place of the arrays of a block pattern."""
    return {name: x for name, x in arrays.items() if name not in PATTERN_ARRAYS} | {"mask": mask}


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    dtype: str = "bfloat16"
    out_dtype: str | None = None
    state: bool = False
    lse: bool = True
    batch_invariant: bool = False
    # With FP8 inputs: the axes that the scales of q, k and v vary along, or None for no scale.
    scales: tuple[str | None, ...] = ("h", "h", "h")

    # A length makes a batched tensor. A list of lengths makes a packed one, with `margins` tokens
    # before its first sequence and after its last.
    queries: int | Sequence[int] = 150
    keys: int | Sequence[int] = 270
    margins: tuple[int, int] = (0, 0)
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    head_dim: int = 64
    value_dim: int | None = None
    q_lens: Sequence[int] | None = None
    kv_lens: Sequence[int] | None = None
    index_dtype: str = "int32"

    causal: bool = False
    window: Window | None = None
    q_offset: int | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # the axes of its slopes: "h" or "bh"
    sinks: str | None = None  # their type
    sink_size: int = 4
    dropout: float = 0.0
    seed: int = 2**62 + 12345
    seed_dtype: str | None = None  # of an array that holds it
    mask: MaskMaker | None = None
    blocks: Pattern | None = None

    # From the keys' positions to a term in their scores.
    trend: Callable[[HostArray], HostArray] | None = None
    # How large scores get, if far beyond a Gaussian's. Their rounding to fp32 widens the bounds.
    score_size: float = 0
    # Of the values, but for those of the keys that `trend` lifts highest, which are then zero.
    value_mean: float = 0
    outlier: float = 1  # a factor on the values' first channel

    q_layout: Layout = ROW_MAJOR
    kv_layout: Layout = ROW_MAJOR
    out_layout: Layout = ROW_MAJOR
    mask_layout: Layout = ROW_MAJOR
    scale_layout: Layout = ROW_MAJOR
    vector_layout: Layout = ROW_MAJOR  # of offsets, lengths and sinks

    # The call has this many copies of all the heads. It fills a GPU, yet every output is checked
    # at the price of one copy's reference.
    copies: int = 1

    def typed(self, dtype: str) -> "AttentionCase":
        return replace(self, name=f"{self.name}/{SHORT_NAMES.get(dtype, dtype)}", dtype=dtype)

    def taking_turn(self, head_dim: int, dtype: str) -> "AttentionCase":
        """With this head size and type, unless the case depends on its own."""
        if self.head_dim != AttentionCase.head_dim or self.scale is not None:
            head_dim = self.head_dim
        if self.has_negative_strides:
            dtype = "float16"  # these need CuPy on a GPU, whose bfloat16 is recent
        return replace(self.typed(dtype), head_dim=head_dim)

    def suits(self, back_end: BackEnd) -> bool:
        if self.copies > 1:
            return back_end == "gpu"
        return back_end == "cpu" or self.dtype != "float32"

    def run(self, device: Device) -> float:
        arrays = self.inputs()
        expected = self.expected(arrays)
        inputs, outputs = self.place(device, arrays)
        if not self.lse:
            outputs.pop("lse", None)
        arguments = self.library_arguments(inputs) | arrays_of(outputs)
        arguments |= dropout_arguments(None, arguments.pop("dropout"), arguments.pop("seed"))
        arguments["batch_invariant"] = self.batch_invariant
        self.repeat(lambda: attention_into(**arguments), device, outputs)
        results = read_results(inputs, outputs)
        level_outlier(results, expected, self.outlier)

        # FP8 tensor cores keep about 13 bits of a sum, so even a Gaussian's scores are blurred.
        rounding = self.score_size * (2**-11 if self._is_fp8 else 2**-21) + self._alibi_rounding
        blur = 2**-8 if self._is_fp8 else 0
        bound = max(BOUNDS[self.dtype], BOUNDS[self._out_dtype]) + rounding
        if self._is_fp8 and self.value_mean:
            bound = UNEVEN_FP8_BOUND
        # The GPU's tanh is good to 2^-11, which shows in the fp32 statistics alone.
        tanh_error = 2**-9 if self.softcap and self.dtype != "float32" else 0
        return compare(results, expected, bound, rounding + blur + tanh_error)

    @property
    def options(self) -> dict[str, Any]:
        names = ("causal", "window", "q_offset", "scale", "softcap", "dropout", "seed")
        return {name: getattr(self, name) for name in names}

    def library_arguments(self, inputs: dict[str, Placed]) -> dict[str, Any]:
        call = arrays_of(inputs)
        for name in "qkv":
            if f"{name}_scale" in call:
                call[name] = Quantized(call[name], call.pop(f"{name}_scale"))
        if self.blocks:
            call = _with_mask(call, self.blocks.block_mask(call, self._lengths))
        return self.options | call

    def reference_arguments(self, arrays: dict[str, HostArray]) -> dict[str, Any]:
        """Those of `reference.attention_state`, which takes no sinks."""
        others: dict[str, Any] = {name: array for name, array in arrays.items() if name != "sinks"}
        for name, offsets in _OFFSETS.items():
            scale = token_scales(others.pop(f"{name}_scale", 1), arrays[name], arrays.get(offsets))
            others[name] = reference.to_numpy(arrays[name]) * scale
        if self.blocks:
            others = _with_mask(
                others, self.blocks.element_mask(arrays, self._lengths, arrays["q"])
            )
        return self.options | others

    def inputs(self) -> dict[str, HostArray]:
        """The call's arrays, with NaN wherever a value must not count."""
        rng = self.generator()
        arrays = self._indices()
        q_rows, kv_rows = self._rows(self.queries), self._rows(self.keys)
        kv_heads = self.kv_heads or self.heads
        dtype = "float32" if self._is_fp8 else self.dtype
        q = gaussian(rng, (*q_rows, self.heads, self.head_dim), dtype)
        k = gaussian(rng, (*kv_rows, kv_heads, self.head_dim), dtype)
        v = gaussian(rng, (*kv_rows, kv_heads, self.value_dim or self.head_dim), dtype)
        if self.value_mean or self.outlier != 1:
            v += self.value_mean
            v[..., 0] *= self.outlier
        if self.trend:
            scale = self.scale or self.head_dim**-0.5
            q[..., -1] = _TREND_QUERY
            terms = self.trend(np.arange(kv_rows[-1]))
            k[..., -1] = terms[:, None] / (scale * _TREND_QUERY)
            if self.value_mean:
                v[..., terms == terms.max(), :, :] = 0
        scores = (self.batch, self.heads, *self._lengths)
        if self.mask:
            arrays["mask"] = self.mask(rng, scores)
        if self.blocks:
            arrays |= self.blocks.arrays(rng, scores, self.index_dtype)

        live = np.zeros(q.shape[:-1], bool, like=q)
        seen = np.zeros(k.shape[:-1], bool, like=k)
        for sequence in sequences(q.shape, k.shape, **self._limits(arrays, q), like=q):
            live[sequence.queries] = True
            by_head = sequence.visible.any(axis=1)
            groups = by_head.reshape(kv_heads, self.heads // kv_heads, by_head.shape[-1])
            seen[sequence.keys] = groups.any(axis=1).T
        q[~live] = k[~seen] = v[~seen] = np.nan

        if self.sinks:
            arrays["sinks"] = sink_logits(rng, self.heads, self.sinks, self.sink_size)
        if self.alibi:
            arrays["alibi_slopes"] = alibi_slopes(rng, self.alibi, self._sequences, self.heads)
        if self.seed_dtype:
            arrays["seed"] = np.array([self.seed], np.int64).view(self.seed_dtype)
        arrays = {"q": q, "k": k, "v": v, **arrays}
        if self._is_fp8:
            self._quantize(rng, arrays)
        for name, layout in zip(
            "qkv", (self.q_layout, self.kv_layout, self.kv_layout), strict=True
        ):
            for axis in layout.repeated:
                arrays[name][...] = arrays[name].take([0], axis)
        return arrays

    def _quantize(self, rng: np.random.Generator, arrays: dict[str, HostArray]) -> None:
        batch = self._sequences
        for (name, offsets), axes in zip(_OFFSETS.items(), self.scales, strict=True):
            x = arrays[name]
            if axes is not None:
                arrays[f"{name}_scale"] = scale = unequal_scales(rng, x, self.dtype, axes, batch)
                x = x / token_scales(scale, x, arrays.get(offsets))
            arrays[name] = x.astype(FP8_TYPES[self.dtype])

    def _limits(self, arrays: dict[str, HostArray], like: HostArray) -> dict[str, Any]:
        """What hides the keys that may hold NaN."""
        positions = {name: self.options[name] for name in ("causal", "window", "q_offset")}
        if not self.blocks:
            return positions | arrays
        return positions | _with_mask(arrays, self.blocks.element_mask(arrays, self._lengths, like))

    def expected(self, arrays: dict[str, HostArray]) -> reference.State:
        state = reference.attention_state(**self.reference_arguments(arrays))
        if self.sinks:
            state = reference.merge([state], sinks=arrays["sinks"])
        return reference.State(
            self._copied(state.acc, -2),
            self._copied(state.row_max, -1),
            self._copied(state.row_sum, -1),
        )

    def place(
        self, device: Device, arrays: dict[str, HostArray]
    ) -> tuple[dict[str, Placed], dict[str, Placed]]:
        """The inputs, and poisoned outputs."""
        inputs = self.place_inputs(device, arrays)
        shape = (*inputs["q"].array.shape[:-1], arrays["v"].shape[-1])
        return inputs, poisoned_outputs(device, shape, self._out_dtype, self.out_layout, self.state)

    def place_inputs(self, device: Device, arrays: dict[str, HostArray]) -> dict[str, Placed]:
        layouts = {"q": self.q_layout, "k": self.kv_layout, "v": self.kv_layout}
        layouts |= {f"{name}_scale": self.scale_layout for name in "qkv"}
        head_axes = dict.fromkeys(layouts, -2) | {"sinks": -1, "alibi_slopes": -1}
        layouts["seed"] = ROW_MAJOR
        inputs = {}
        for name, array in arrays.items():
            if name in head_axes and self.copies > 1:
                array = self._copied(array, head_axes[name])
            other_layout = self.mask_layout if array.ndim > 1 else self.vector_layout
            inputs[name] = Placed(device, array, layouts.get(name, other_layout))
        return inputs

    def _copied(self, array: HostArray, head_axis: int) -> HostArray:
        return np.concatenate([array] * self.copies, head_axis)

    @property
    def _sequences(self) -> int:
        return self.batch if isinstance(self.queries, int) else len(self.queries)

    @property
    def _alibi_rounding(self) -> float:
        """A row may see only keys that are far away, whose large logits fp32 rounds."""
        return (max(self._lengths) + abs(self.q_offset or 0)) * 2**-23 if self.alibi else 0

    @property
    def _is_fp8(self) -> bool:
        return self.dtype in FP8_TYPES

    @property
    def _out_dtype(self) -> str:
        return self.out_dtype or ("bfloat16" if self._is_fp8 else self.dtype)

    @property
    def _lengths(self) -> tuple[int, int]:
        return self._rows(self.queries)[-1], self._rows(self.keys)[-1]

    def _rows(self, tokens: int | Sequence[int]) -> tuple[int, ...]:
        if isinstance(tokens, int):
            return self.batch, tokens
        return (sum(tokens) + sum(self.margins),)

    def _indices(self) -> dict[str, HostArray]:
        values: dict[str, Any] = {"q_lens": self.q_lens, "kv_lens": self.kv_lens}
        for name, tokens in (("cu_seqlens_q", self.queries), ("cu_seqlens_k", self.keys)):
            if not isinstance(tokens, int):
                values[name] = np.cumsum([self.margins[0], *tokens])
        return {n: np.array(v, self.index_dtype) for n, v in values.items() if v is not None}
