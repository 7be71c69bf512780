"""Attention under a pattern of blocks in SciPy's BSR form."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foveal import BlockMask
from foveal._frameworks import float_type_name
from foveal.compat._forward_only import forward_only
from foveal.compat._indices import IndexCheck, is_readable, require_range
from foveal.compat._tensors import require_axes, require_shape, require_tensor
from foveal.compat.flashinfer._attend import (
    NO_BACKWARD,
    Scale,
    attend,
    checked_buffer,
    output_type,
    refuse_position_encoding,
    require_packed_bits,
    require_planned,
    torch_type,
)
from foveal.compat.flashinfer._gathered import GatheredKeys
from foveal.compat.flashinfer._sage import SageScales

__all__ = ["BlockSparseAttentionWrapper"]


@dataclass(frozen=True)
class _Plan:
    mask: BlockMask
    q_shape: tuple[int, int, int]
    kv_shape: tuple[int, int, int]
    # The types, or None where they follow the inputs.
    q_dtype: torch.dtype | None
    kv_dtype: torch.dtype | None
    out_dtype: torch.dtype | None
    sage_scales: SageScales | None
    scale: float | None
    softcap: float | None


class BlockSparseAttentionWrapper:
    """The workspace only names the device: scratch comes from torch's allocator.

    `backend` chooses no kernel, but the conventions that FlashInfer's has. With "vsa_*" and "cake"
    the LSE is in base e. With those and "cutile" the inputs give the types, and not the plan.
    """

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self.device = require_tensor("float_workspace_buffer", float_workspace_buffer).device
        self._is_vsa = backend == "cake" or backend.startswith("vsa_")
        self._plans_types = not self._is_vsa and backend != "cutile"
        self._plan: _Plan | None = None

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        self.device = require_tensor("float_workspace_buffer", float_workspace_buffer).device

    def plan(
        self,
        indptr: Tensor | None,
        indices: Tensor | None,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
        kv_block_lens: Tensor | None = None,
        q2k_indices: Tensor | None = None,
        q2k_num: Tensor | None = None,
        kv_splits: int | str | None = None,
        use_clc: bool | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        """Copies the pattern for later runs.

        `packed_mask` wins over `mask`, and either over `causal`. As in FlashInfer, `causal` counts
        places in a block row's list of keys, and not true positions. `block_mask`, which is
        [heads, rows, columns], or `q2k_indices`, which is [heads, rows, topk], takes the place of
        `indptr` and `indices`.
        """
        refuse_position_encoding(pos_encoding_mode)
        if min(R, C) < 1:
            raise ValueError(f"R and C must be at least 1, got {R} and {C}")
        rows, columns = -(-M // R), -(-N // C)

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, non_blocking=non_blocking, copy=True)

        if q2k_indices is None and q2k_num is not None:
            raise ValueError("q2k_num needs q2k_indices, got None")
        if (block_mask is not None or q2k_indices is not None) and (
            causal or mask is not None or packed_mask is not None
        ):
            name = "block_mask" if q2k_indices is None else "q2k_indices"
            raise NotImplementedError(f"{name} cannot go with mask, packed_mask or causal")
        if q2k_indices is not None:
            if block_mask is not None or indptr is not None or indices is not None:
                raise ValueError("q2k_indices cannot go with block_mask, indptr or indices")
            lists = copy(require_axes("q2k_indices", q2k_indices, "heads, rows, topk"))
            counts = None
            if q2k_num is not None:
                counts = copy(require_shape("q2k_num", q2k_num, lists.shape[:-1]))[None]
            lists = _without_padding(lists, columns)[None]
            pattern = BlockMask.from_indices(lists, counts, kv_blocks=columns, block=(R, C))
        elif block_mask is not None:
            keep = copy(require_axes("block_mask", block_mask, "heads, rows, columns")).bool()
            if 1 < len(keep) == num_kv_heads < num_qo_heads:
                keep = keep.repeat_interleave(num_qo_heads // num_kv_heads, dim=0)
            pattern = BlockMask.from_blocks(keep[None], block=(R, C))
        else:
            indptr, indices = map(copy, _require_bsr(indptr, indices, rows, columns))
            check, blocks, inner = IndexCheck(), len(indices), None
            if packed_mask is not None:
                packed = require_packed_bits("packed_mask", packed_mask, blocks * R * C)
                inner = GatheredKeys(indptr, blocks, R, C).unpack(copy(packed), check)
            elif mask is not None:
                inner = copy(require_shape("mask", mask, (blocks, R, C))).bool()
            elif causal:
                inner = GatheredKeys(indptr, blocks, R, C).causal(M)
            indices = check.if_failed(columns, _without_padding(indices, columns))
            pattern = BlockMask.from_bsr(indptr, indices, shape=(M, N), block=(R, C), inner=inner)
        if kv_block_lens is not None:
            sizes = copy(require_shape("kv_block_lens", kv_block_lens, (columns,)))
            pattern = replace(pattern, kv_block_sizes=sizes)

        q_shape, kv_shape = (M, num_qo_heads, head_dim), (N, num_kv_heads, head_dim)
        sage_scales = None
        if q_scale is not None or k_scale is not None or v_scale is not None:
            sage_scales = SageScales(q_scale, k_scale, v_scale, q_shape, kv_shape)
        q_dtype = torch_type("q_data_type", q_data_type)
        kv_dtype = torch_type("kv_data_type", kv_data_type or q_data_type)
        out_dtype = torch_type("o_data_type", o_data_type)
        float_type_name("o_data_type", out_dtype)
        self._plan = _Plan(
            mask=pattern,
            q_shape=q_shape,
            kv_shape=kv_shape,
            q_dtype=q_dtype if self._plans_types else None,
            kv_dtype=kv_dtype if self._plans_types else None,
            out_dtype=out_dtype if self._plans_types else None,
            sage_scales=sage_scales,
            scale=sm_scale,
            softcap=logits_soft_cap,
        )

    @forward_only(NO_BACKWARD)
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Scale = None,
        scale_k: Scale = None,
        scale_v: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """Takes q [M, H, D] and k and v [N, Hkv, D]. Returns o, or (o, lse)."""
        plan = self._planned()
        require_planned("q", q, plan.q_shape, plan.q_dtype)
        require_planned("k", k, plan.kv_shape, plan.kv_dtype)
        require_planned("v", v, plan.kv_shape, plan.kv_dtype)
        if plan.sage_scales is not None:
            q, k, v = plan.sage_scales.dequantized(q, k, v)
        out = checked_buffer("out", out, q, plan.q_shape, plan.out_dtype or output_type(q))
        if return_lse or lse is not None:
            lse = checked_buffer("lse", lse, q, plan.q_shape[:-1], torch.float32)
        options = {"mask": plan.mask, "scale": plan.scale, "softcap": plan.softcap}
        attend((q, k, v), (scale_q, scale_k, scale_v), out, lse, self._is_vsa, **options)
        return (out, lse) if return_lse else out

    begin_forward = plan

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Scale = None,
        scale_k: Scale = None,
        scale_v: Scale = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The old form of `run`. Its scale and cap replace the plan's."""
        refuse_position_encoding(pos_encoding_mode)
        self._plan = replace(self._planned(), scale=sm_scale, softcap=logits_soft_cap)
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer."""

    def _planned(self) -> _Plan:
        if self._plan is None:
            raise ValueError("the wrapper has no pattern: call plan before run")
        return self._plan


def _require_bsr(indptr: Any, indices: Any, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    require_shape("indptr", indptr, (rows + 1,))
    require_axes("indices", indices, "nnz")
    if is_readable(indices) and is_readable(indptr):
        require_range("indices", indices[: int(indptr[-1])], columns - 1)
    return indptr, indices


def _without_padding(indices: Tensor, columns: int) -> Tensor:
    """foveal would skip a negative column. To FlashInfer it is as bad as one past the last."""
    return indices.masked_fill(indices < 0, columns)
