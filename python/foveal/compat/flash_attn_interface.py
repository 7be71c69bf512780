"""FlashAttention-3's forward functions, for torch tensors on the GPU or the CPU.

`num_splits`, `pack_gqa`, `sm_margin` and `max_seqlen_*` only guide FlashAttention's scheduling, and
`deterministic` only its backward pass, so they are accepted and have no effect.
"""

from typing import Any

import torch
from torch import Tensor

from foveal._attention import attention_into, output_buffer
from foveal._frameworks import framework_of
from foveal._state import State, merge_into
from foveal.compat._tensors import with_contiguous_rows

__all__ = ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns out, or with `return_attn_probs` (out, lse), where lse is [B, H, Lq]."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return _attend(
        q,
        k,
        v,
        return_attn_probs,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns out, or with `return_attn_probs` (out, lse), where lse is [H, total_q]."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return _attend(
        q,
        k,
        v,
        return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        q_lens=seqused_q,
        kv_lens=seqused_k,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
    )


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges [parts, B, L, H, D] outputs by their [parts, B, L, H] LSE. Returns (out, lse)."""
    out_partial = with_contiguous_rows("out_partial", out_partial)
    if out_partial.ndim not in (4, 5):
        raise ValueError(
            "out_partial must be [parts, B, L, H, D] or [parts, T, H, D], "
            f"got shape {list(out_partial.shape)}"
        )
    framework = framework_of("out_partial", out_partial)
    framework.require("lse_partial", lse_partial)
    one_part = out_partial.new_empty(()).expand(out_partial.shape[1:])
    result = output_buffer(framework, one_part, one_part, out, "out_dtype", out_dtype)
    lse = out_partial.new_empty(out_partial.shape[1:-1], dtype=torch.float32)
    merge_into([State.from_output(out_partial, lse_partial)], out=result, lse=lse)
    return result, lse


def _refuse(attention_chunk: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            raise NotImplementedError(f"{name} is given, but foveal supports only {name}=None")
    if attention_chunk != 0:
        raise NotImplementedError(
            f"attention_chunk is {attention_chunk}, but foveal supports only 0. "
            "Pass the chunks to foveal.attention as a mask, or as packed sequences."
        )


def _attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, **options: Any) -> Any:
    q, k, v = map(with_contiguous_rows, "qkv", (q, k, v))
    out = framework_of("q", q).empty_output(q, v, None)
    if not return_lse or q.ndim < 3:  # C++ rejects the latter
        attention_into(q=q, k=k, v=v, out=out, **options)
        return out
    *batch, tokens, heads, _ = q.shape
    lse = q.new_empty((*batch, heads, tokens), dtype=torch.float32)
    attention_into(q=q, k=k, v=v, out=out, lse=lse.mT, **options)
    return out, lse
