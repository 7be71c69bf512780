"""FlashAttention-3's functions, for torch tensors on the GPU or the CPU.

`num_splits`, `pack_gqa`, `sm_margin` and `max_seqlen_*` only guide FlashAttention's scheduling, so
they are accepted and have no effect.

FP8 inputs give bf16. Their `*_descale` are fp32 [B, Hkv], q's too, also when they are packed.
"""

from typing import Any

import torch
from torch import Tensor

from foveal._attention import Window, output_buffer, window_sides
from foveal._frameworks import framework_of
from foveal._integers import integer
from foveal._layouts import attend
from foveal._quantize import Quantized
from foveal._state import State, merge_into
from foveal.compat._forward_only import NO_MERGE_BACKWARD, forward_only
from foveal.compat._tensors import require_axes, with_contiguous_rows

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
    _refuse(attention_chunk, qv)
    return _attend(
        q,
        k,
        v,
        (q_descale, k_descale, v_descale),
        return_attn_probs,
        deterministic=deterministic,
        scale=softmax_scale,
        causal=causal,
        window=_window(window_size),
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
    _refuse(attention_chunk, qv)
    return _attend(
        q,
        k,
        v,
        (q_descale, k_descale, v_descale),
        return_attn_probs,
        deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        q_lens=seqused_q,
        kv_lens=seqused_k,
        scale=softmax_scale,
        causal=causal,
        window=_window(window_size),
        softcap=softcap,
    )


@forward_only(NO_MERGE_BACKWARD)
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


def _refuse(attention_chunk: int, qv: Tensor | None) -> None:
    if qv is not None:
        raise NotImplementedError("qv is given, but foveal supports only qv=None")
    if attention_chunk != 0:
        raise NotImplementedError(
            f"attention_chunk is {attention_chunk}, but foveal supports only 0. "
            "Pass the chunks to foveal.attention as a mask, or as packed sequences."
        )


def _window(window_size: Any) -> Window:
    """FlashAttention also reads its sides from a tensor, and waits for one that is on a GPU."""
    left, right = window_sides(window_size)
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return integer("window_size", left), integer("window_size", right)
    return left, right


def _scaled(name: str, x: Tensor, descale: Tensor | None, kv_heads: int) -> Tensor | Quantized:
    if descale is None:
        return x
    argument = f"{name}_descale"
    if require_axes(argument, descale, "B, Hkv").shape[1] != kv_heads:
        raise ValueError(f"{argument} must be [B, {kv_heads}], got shape {list(descale.shape)}")
    if x.shape[-2] > kv_heads > 0:
        descale = descale.repeat_interleave(x.shape[-2] // kv_heads, dim=1)
    return Quantized(x, descale[:, None, :, None])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: tuple[Tensor | None, ...],
    return_lse: bool,
    **options: Any,
) -> Any:
    q, k, v = map(with_contiguous_rows, "qkv", (q, k, v))
    return_lse = return_lse and q.ndim >= 3  # or else C++ rejects the call
    if q.itemsize == 1:
        out, lse = _attend_fp8(q, k, v, *descales, return_lse=return_lse, **options)
    else:
        for name, descale in zip("qkv", descales, strict=True):
            if descale is not None:
                raise NotImplementedError(
                    f"{name}_descale is given, but q is {q.dtype} and not FP8"
                )
        out, lse = attend(q, k, v, return_lse=return_lse, **options)
    return (out, lse) if return_lse else out


@forward_only("FP8 attention has no backward pass")
def _attend_fp8(
    q: Tensor, k: Tensor, v: Tensor, *descales: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    if min(q.ndim, k.ndim, v.ndim) < 3:
        return attend(q, k, v, **options)  # which C++ rejects
    scaled = zip("qkv", (q, k, v), descales, strict=True)
    return attend(*(_scaled(*each, k.shape[-2]) for each in scaled), **options)
