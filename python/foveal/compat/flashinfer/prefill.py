"""Attention over one sequence. As in FlashInfer, the wrappers for batches are here too."""

import functools
from typing import Any

import torch
from torch import Tensor

from foveal.compat._forward_only import forward_only
from foveal.compat._tensors import require_axes, require_shape
from foveal.compat.flashinfer._attend import (
    NO_BACKWARD,
    Scale,
    attend,
    output_type,
    refuse_position_encoding,
    require_layout,
    require_packed_bits,
    unpack_bits,
)
from foveal.compat.flashinfer._batch_prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
)

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]

_KV_AXES = {"NHD": "Lk, Hkv, D", "HND": "Hkv, Lk, D"}


@forward_only(NO_BACKWARD)
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Scale = None,
    scale_k: Scale = None,
    scale_v: Scale = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """Returns o [Lq, H, Dv], or (o, lse). A mask replaces `causal`; the packed one comes first."""
    refuse_position_encoding(pos_encoding_mode)
    if kv_cache_sf is not None:
        raise NotImplementedError("kv_cache_sf is given, but foveal has no FP4 caches")
    axes = _KV_AXES[require_layout(kv_layout)]
    require_axes("q", q, "Lq, H, D")
    k, v = (require_axes(name, x, axes) for name, x in (("k", k), ("v", v)))
    if kv_layout == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    if k_scale is not None:
        sm_scale = k_scale * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)

    mask = _element_mask(custom_mask, packed_custom_mask, q.shape[0], k.shape[0])
    o_dtype = o_dtype or output_type(q)
    unscaled_dtype = o_dtype if v_scale is None else torch.float32  # so that o is rounded once
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=unscaled_dtype)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
    attend(
        (q, k, v),
        (scale_q, scale_k, scale_v),
        out,
        lse,
        mask=mask,
        causal=causal and mask is None,
        window=(window_left, -1),
        scale=sm_scale,
        softcap=logits_soft_cap,
    )
    if v_scale is not None:
        out = out.mul_(v_scale).to(o_dtype)
    return (out, lse) if return_lse else out


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)


def _element_mask(
    mask: Tensor | None, packed: Tensor | None, queries: int, keys: int
) -> Tensor | None:
    if packed is not None:
        bits = unpack_bits(require_packed_bits("packed_custom_mask", packed, queries * keys))
        return bits[: queries * keys].view(1, 1, queries, keys)
    if mask is None:
        return None
    return require_shape("custom_mask", mask, (queries, keys)).bool()[None, None]
