"""What the batch wrappers share. A plan leaves tensors that foveal's calls take as they are."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal import Quantized, attention, paged_attention
from foveal._frameworks import float_type_name
from foveal.compat._indices import IndexCheck
from foveal.compat._pages import Pages
from foveal.compat._tensors import (
    require_axes,
    require_shape,
    require_tensor,
    widened,
    with_contiguous_rows,
)
from foveal.compat.flashinfer._attend import (
    checked_buffer,
    head_scale,
    refuse_position_encoding,
    require_layout,
    torch_type,
)
from foveal.compat.flashinfer._layout import GRAPH_TOKENS, PageLists

DType: TypeAlias = str | torch.dtype
Pair: TypeAlias = Tensor | tuple[Tensor, Tensor]  # of keys and values, or stacked on axis 1
Scales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Heads:
    """A plan's sizes and types."""

    q: tuple[int, int]
    k: tuple[int, int]
    v: tuple[int, int]
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype

    @classmethod
    def of(cls, sizes: tuple[int, int, int, int | None], *types: DType | None) -> "Heads":
        """Takes H, Hkv, D and Dv, and the types of q, of k and v, and of the output."""
        heads, kv_heads, size, v_size = sizes
        if min(heads, kv_heads) < 1 or heads % kv_heads:
            raise ValueError(
                f"num_qo_heads must be a multiple of num_kv_heads, got {heads} and {kv_heads}"
            )
        v_size = size if v_size is None else v_size
        if not (0 < size <= 256 and 0 < v_size <= 256):
            raise NotImplementedError(f"head_dim must be from 1 to 256, got {size} and {v_size}")
        q_dtype = torch_type("q_data_type", types[0] or "float16")
        kv_dtype = torch_type("kv_data_type", types[1] or q_dtype)
        if not kv_dtype.is_floating_point:
            raise NotImplementedError(f"kv_data_type is {kv_dtype}, but foveal has no FP4 caches")
        out_dtype = torch.bfloat16 if q_dtype.itemsize == 1 else q_dtype
        out_dtype = torch_type("o_data_type", types[2] or out_dtype)
        float_type_name("o_data_type", out_dtype)
        shapes = (heads, size), (kv_heads, size), (kv_heads, v_size)
        return cls(*shapes, q_dtype, kv_dtype, out_dtype)


@dataclass(frozen=True)
class Scores:
    """A plan's options."""

    causal: bool
    window_left: int
    scale: float | None
    softcap: float | None
    batch_invariant: bool = False
    has_token_scales: bool = False
    has_sinks: bool | None = None


@dataclass(frozen=True)
class Plan:
    heads: Heads
    scores: Scores
    q_offsets: list[int]
    cu_seqlens_q: Tensor | None  # None if each request has as many rows
    keys: Tensor  # on pages their lengths, and otherwise their offsets
    key_bounds: list[int]  # the same on the host
    masks: list[Tensor] | None = None
    table: Tensor | None = None
    page_size: int = 0


def refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is given, but foveal has no {reason}")


class BatchWrapper:
    """The workspace only names the device: scratch comes from torch's allocator."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        buffers: dict[str, Tensor | None] | None,
        batch_invariant: bool,
    ) -> None:
        """With `buffers`, later plans keep their tensors' addresses, for a graph to replay."""
        self.device = require_tensor("float_workspace_buffer", workspace).device
        self._kv_layout = require_layout(kv_layout)
        self._batch_invariant = batch_invariant
        self._buffers: dict[str, Tensor] = {}
        for name, buffer in (buffers or {}).items():
            if buffer is None:
                raise ValueError(f"use_cuda_graph=True needs {name}, got None")
            self._buffers[name] = require_axes(name, buffer, "entries")
        self._plan: Plan | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return bool(self._buffers)

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        self.device = require_tensor("float_workspace_buffer", float_workspace_buffer).device

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer."""

    def _adopt(self, plan: Plan, given: list[Tensor], lists: PageLists | None = None) -> None:
        """`given` has the plan's argument for each buffer. A refused plan changes nothing."""
        if self._batch_invariant:
            plan = replace(plan, scores=replace(plan.scores, batch_invariant=True))
        moved = {
            name: tensor.to(self.device, torch.int32, copy=True)
            for name in ("cu_seqlens_q", "keys")
            if (tensor := getattr(plan, name)) is not None
        }
        if lists is not None:
            moved["table"] = lists.table(self.device)
        if self._buffers:
            moved = self._in_place(plan, given, moved)
        self._plan = replace(plan, **moved)

    def _in_place(
        self, plan: Plan, given: list[Tensor], moved: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        refuse("custom masks under use_cuda_graph=True", custom_mask=plan.masks)
        listed = 0
        for (name, buffer), tensor in zip(self._buffers.items(), given, strict=True):
            is_list = "indices" in name
            listed = len(buffer) if is_list else listed
            if len(tensor) > len(buffer) or (len(tensor) < len(buffer) and not is_list):
                raise ValueError(
                    f"{name} has {len(buffer)} entries, but the plan has {len(tensor)}"
                )
        last, kept = self._plan, dict(moved)
        if last is not None:
            if plan.cu_seqlens_q is None and plan.q_offsets != last.q_offsets:
                raise ValueError("q_len_per_req must not change under use_cuda_graph=True")
            kept = {name: getattr(last, name) for name in moved}
        if (table := moved.get("table")) is not None:
            batch, columns = table.shape
            if last is None:
                most = max(GRAPH_TOKENS // plan.page_size, listed // max(batch, 1))
                kept["table"] = table.new_zeros(batch, max(min(listed, most), columns))
            if columns > (room := kept["table"].shape[1]):
                raise ValueError(
                    f"a request has {columns} pages, but under use_cuda_graph=True the first plan"
                    f" left room for {room}. Make the first plan with the longest request."
                )
        for name, tensor in moved.items():
            kept[name][..., : tensor.shape[-1]].copy_(tensor)
        for buffer, tensor in zip(self._buffers.values(), given, strict=True):
            if buffer.data_ptr() != tensor.data_ptr():
                buffer[: len(tensor)].copy_(tensor)
        return kept

    def _planned(self) -> Plan:
        if self._plan is None:
            raise ValueError("the wrapper has no batch: call plan before run")
        return self._plan

    def _replace_scores(self, pos_encoding_mode: str, **changes: Any) -> None:
        """The old `forward` takes these in place of `plan`."""
        refuse_position_encoding(pos_encoding_mode)
        plan = self._planned()
        self._plan = replace(plan, scores=replace(plan.scores, **changes))

    def _run(
        self,
        q: Tensor,
        kv: Pair,
        head_scales: tuple[Any, ...],
        factors: tuple[Any, Any, Any],
        token_scales: Pair | None,
        results: tuple[Tensor | None, Tensor | None, bool],
        *,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Any:
        """`factors` are q_scale, k_scale and v_scale, and `results` out, lse and return_lse."""
        plan = self._planned()
        heads, scores, (out, lse, return_lse) = plan.heads, plan.scores, results
        if lse_base not in ("log2", "ln"):
            raise ValueError(f"lse_base must be 'log2' or 'ln', got {lse_base!r}")
        if lse_layout not in ("NH", "HN"):
            raise ValueError(f"lse_layout must be 'NH' or 'HN', got {lse_layout!r}")
        if scores.has_sinks not in (None, sinks is not None):
            raise ValueError(f"sinks must agree with the plan's has_sinks={scores.has_sinks}")
        q, k, v = self._inputs(plan, q, kv)
        scales = self._scales(plan, head_scales, token_scales, k)
        q_factor, k_factor, v_factor = map(_factor, "qkv", factors)
        if out is not None:
            checked_buffer("out", out, q, (len(q), heads.q[0], heads.v[1]), heads.out_dtype)
        if lse is not None:
            shape = (len(q), heads.q[0])
            checked_buffer("lse", lse, q, shape[:: 1 if lse_layout == "NH" else -1], torch.float32)
        scale = heads.q[1] ** -0.5 if scores.scale is None else scores.scale
        options = {
            "causal": scores.causal and plan.masks is None,
            "window": (scores.window_left if window_left is None else window_left, -1),
            "scale": scale * q_factor * k_factor, "softcap": scores.softcap, "sinks": sinks,
            "batch_invariant": scores.batch_invariant, "return_lse": return_lse or lse is not None,
        }  # fmt: skip
        if v_factor != 1 and v.itemsize == 1 and scales[2] is None:
            scales, v_factor = (*scales[:2], q.new_full((), v_factor, dtype=torch.float32)), 1
        attend = _attend_ragged if plan.table is None else _attend_pages
        result = attend(plan, q, k, v, scales, out, options)

        result, natural = result if options["return_lse"] else (result, None)
        if v_factor != 1:
            result.mul_(v_factor)
        if result is not out:
            out = result.to(heads.out_dtype) if out is None else out.copy_(result)
        if natural is not None:
            natural = natural if lse_layout == "NH" else natural.T
            lse = natural.new_empty(natural.shape) if lse is None else lse
            torch.div(natural, math.log(2) if lse_base == "log2" else 1.0, out=lse)
        return (out, lse) if return_lse else out

    def _inputs(self, plan: Plan, q: Tensor, kv: Pair) -> tuple[Tensor, Tensor, Tensor]:
        heads, rows = plan.heads, plan.q_offsets[-1]
        shape, is_decode = require_axes("q", q, "rows, H, D").shape, plan.cu_seqlens_q is None
        if shape[1:] != heads.q or shape[0] < rows or (is_decode and shape[0] > rows):
            source = "q_len_per_req" if is_decode else "qo_indptr"
            raise ValueError(
                f"q must have shape {[rows, *heads.q]}, by the plan's {source} and heads,"
                f" got {list(shape)}"
            )
        if q.dtype != heads.q_dtype:
            raise TypeError(f"q must be {heads.q_dtype}, as planned, got {q.dtype}")
        is_paged = plan.table is not None
        k, v = self._tokens_first("paged_kv_cache" if is_paged else "k and v", kv, 3 + is_paged)
        for name, x, sizes in (("k", k, heads.k), ("v", v, heads.v)):
            planned = (plan.page_size, *sizes) if is_paged else sizes
            if x.shape[1:] != planned:
                raise ValueError(
                    f"in the layout NHD, the shape of {name} must end in {list(planned)}, as"
                    f" planned, got {list(x.shape)}"
                )
            if x.dtype != heads.kv_dtype:
                raise TypeError(f"{name} must be {heads.kv_dtype}, as planned, got {x.dtype}")
        if not is_paged:
            k, v = with_contiguous_rows("k", k), with_contiguous_rows("v", v)
            if min(len(k), len(v)) < plan.key_bounds[-1]:
                raise ValueError(f"k and v must have the plan's {plan.key_bounds[-1]} rows")
        return with_contiguous_rows("q", q), k, v

    def _tokens_first(self, name: str, pair: Pair, axes: int) -> tuple[Tensor, Tensor]:
        if isinstance(pair, Tensor):
            if pair.ndim != axes + 1 or pair.shape[1] != 2:
                raise ValueError(
                    f"{name} must have keys and values on axis 1, got {list(pair.shape)}"
                )
            k, v = pair.unbind(1)
        elif isinstance(pair, tuple | list) and len(pair) == 2:
            k, v = pair
        else:
            raise TypeError(f"{name} must be a tensor or a pair, got {type(pair).__name__}")
        if not require_tensor(name, k).ndim == require_tensor(name, v).ndim == axes:
            raise ValueError(
                f"{name} must have {axes} axes, got {list(k.shape)} and {list(v.shape)}"
            )
        return (k, v) if self._kv_layout == "NHD" else (k.transpose(-3, -2), v.transpose(-3, -2))

    def _scales(
        self, plan: Plan, of_heads: tuple[Any, ...], of_tokens: Pair | None, k: Tensor
    ) -> Scales:
        """Each broadcasts to its tensor, with 1 for D."""
        if of_heads:
            if len(of_heads) != 3 or plan.heads.q_dtype.itemsize != 1 or of_tokens is not None:
                raise NotImplementedError(
                    "run takes more positional arguments only as the scales of an FP8 q, k and v"
                )
            counts = plan.heads.q[0], plan.heads.k[0], plan.heads.v[0]
            q_scale, k_scale, v_scale = (
                None if scale is None else head_scale(name, scale, count)
                for name, scale, count in zip("qkv", of_heads, counts, strict=True)
            )
            return q_scale, k_scale, v_scale
        if not plan.scores.has_token_scales:
            refuse("FP4 caches", kv_cache_sf=of_tokens)
            return None, None, None
        if not isinstance(of_tokens, tuple | list) or k.itemsize != 1:
            raise ValueError("use_token_head_sf=True needs an FP8 cache, and a pair as kv_cache_sf")
        pair: Any = [require_tensor("kv_cache_sf", each)[..., None] for each in of_tokens]
        k_scale, v_scale = (
            require_shape("kv_cache_sf", each, (*k.shape[:-1], 1))
            for each in self._tokens_first("kv_cache_sf", pair, k.ndim)
        )
        return None, k_scale, v_scale


def _factor(name: str, scale: Any) -> float:
    """As in FlashInfer, a tensor is read on the host."""
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise NotImplementedError(f"{name}_scale must be one number, got shape {list(scale.shape)}")
    return 1.0 if scale is None else float(scale)


def _quantized(x: Tensor, scale: Tensor | None) -> Tensor | Quantized:
    return x if scale is None else Quantized(x, scale)


def _real(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return widened(x, dtype) if scale is None else (x.float() * scale).to(dtype)


def _wide_type(heads: Heads) -> torch.dtype:
    if heads.q_dtype.itemsize > 1:
        return heads.q_dtype
    return heads.out_dtype if heads.out_dtype.itemsize == 2 else torch.bfloat16


def _attend_pages(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: Scales,
    out: Tensor | None,
    options: dict[str, Any],
) -> Any:
    assert plan.table is not None
    q, pages = _real(q, scales[0], _wide_type(plan.heads)), Pages(k, v, plan.table)
    view = pages.in_place() if plan.masks is None else None
    if view is pages or (view is not None and not plan.scores.has_token_scales):
        return paged_attention(
            q,
            _quantized(view.k, scales[1]),
            _quantized(view.v, scales[2]),
            view.table,
            plan.keys,
            cu_seqlens_q=plan.cu_seqlens_q,
            request_tokens=_rows_each(plan),
            out=out if plan.heads.out_dtype == q.dtype else None,
            **options,
        )
    check = IndexCheck()
    table = pages.used(check, 0, plan.keys)
    k, v = (
        _real(x[table], s[table] if s is not None and s.ndim == 4 else s, q.dtype).flatten(1, 2)
        for x, s in ((k, scales[1]), (v, scales[2]))
    )
    lengths = check.if_failed(-1, plan.keys)
    if plan.masks is not None:
        parts = [
            (k[index, :length], v[index, :length], lengths[index, None])
            for index, length in enumerate(plan.key_bounds)
        ]
        return _attend_masked(plan, q, parts, options)
    offsets = plan.cu_seqlens_q
    if offsets is None:
        offsets = torch.arange(len(lengths) + 1, device=q.device) * _rows_each(plan)
    return attention(q, k, v, cu_seqlens_q=offsets, kv_lens=lengths, **options)


def _rows_each(plan: Plan) -> int:
    return plan.q_offsets[1] if plan.cu_seqlens_q is None and len(plan.q_offsets) > 1 else 1


def _attend_ragged(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: Scales,
    out: Tensor | None,
    options: dict[str, Any],
) -> Any:
    inputs: list[Any]
    if q.itemsize == 1 and plan.masks is None and not plan.scores.has_token_scales:
        inputs = list(map(_quantized, (q, k, v), scales))
    else:
        inputs = [
            _real(*each, _wide_type(plan.heads)) for each in zip((q, k, v), scales, strict=True)
        ]
    if plan.masks is not None:
        q, k, v = inputs
        spans = zip(plan.key_bounds, plan.key_bounds[1:], strict=False)
        return _attend_masked(plan, q, [(k[a:b], v[a:b], None) for a, b in spans], options)
    if out is None and plan.heads.out_dtype != q.dtype:
        options["out_dtype"] = plan.heads.out_dtype
    return attention(
        *inputs, cu_seqlens_q=plan.cu_seqlens_q, cu_seqlens_k=plan.keys, out=out, **options
    )


def _attend_masked(
    plan: Plan, q: Tensor, parts: list[tuple[Tensor, Tensor, Any]], options: dict[str, Any]
) -> Any:
    """One call for each request, since a packed batch takes no mask."""
    out = q.new_zeros((*q.shape[:-1], plan.heads.v[1]), dtype=plan.heads.out_dtype)
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
    for index, ((k, v, length), mask) in enumerate(zip(parts, plan.masks or (), strict=True)):
        rows = slice(*plan.q_offsets[index : index + 2])
        request = {"mask": mask, "kv_lens": length, "out": out[None, rows]}
        result = attention(q[None, rows], k[None], v[None], **request, **options)
        if options["return_lse"]:
            lse[rows] = result[1][0]
    return (out, lse) if options["return_lse"] else out
