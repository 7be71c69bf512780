"""FlashAttention-3's functions, for torch tensors on the GPU or the CPU.

`num_splits`, `pack_gqa`, `sm_margin`, `max_seqlen_*` and `scheduler_metadata` only guide
FlashAttention's scheduling, so they are accepted and have no effect.

FP8 inputs give bf16. Their `*_descale` are fp32 [B, Hkv], q's too, also when they are packed.
"""

from typing import Any

import torch
from torch import Tensor

from foveal._attention import Window, output_buffer, window_sides
from foveal._frameworks import framework_of
from foveal._integers import integer
from foveal._quantize import Quantized
from foveal._state import State, merge_into
from foveal.compat import _kv_cache
from foveal.compat._flash_options import score_options
from foveal.compat._forward_only import NO_MERGE_BACKWARD, forward_only
from foveal.compat._parts import attend_in_parts, places_in
from foveal.compat._ragged_append import Rotary
from foveal.compat._tensors import require_axes, require_shape, require_tensor, with_contiguous_rows

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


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
    _refuse(qv)
    return _attend(
        q,
        k,
        v,
        (q_descale, k_descale, v_descale),
        return_attn_probs,
        chunk=_chunk(attention_chunk),
        leftpad=None,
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
    _refuse(qv)
    return _attend(
        q,
        k,
        v,
        (q_descale, k_descale, v_descale),
        return_attn_probs,
        chunk=_chunk(attention_chunk),
        leftpad=None,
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


@forward_only(_kv_cache.NO_BACKWARD)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v to the caches at `cache_seqlens`, and attends.

    Returns out, or (out, lse) and two empty tensors in place of the splits' partial results.
    """
    _refuse(qv)
    options = score_options(softmax_scale, causal, window_size, softcap)
    chunk, descales = _chunk(attention_chunk), (q_descale, k_descale, v_descale)
    q = require_axes("q", q, "B, Lq, H, D" if cu_seqlens_q is None else "total, H, D")
    q, is_fp8 = with_contiguous_rows("q", q), q.itemsize == 1
    if is_fp8:
        factors = _descales_of_rows(q, k_cache, cu_seqlens_q, descales)
    else:
        _refuse_descales(q, descales)

    indices = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    step = q, (k, v), (k_cache, v_cache), indices, rotary, options
    if (
        cu_seqlens_q is cu_seqlens_k_new is rotary_seqlens is None
        and (page_table is None or cache_batch_idx is cache_leftpad is None)
        and require_tensor("k_cache", k_cache).shape == require_tensor("v_cache", v_cache).shape
        and not (is_fp8 or chunk)
    ):
        q, cache = _kv_cache.updated(*step)
    else:
        q, cache = _kv_cache.updated_in_torch(*step, (cu_seqlens_q, cu_seqlens_k_new), chunk)

    if is_fp8:  # the cache stays in FP8, and the scales go to q and to the result
        q = (q.float() * (factors[0] * factors[1])).bfloat16()
    out, lse = cache.attend(q, return_softmax_lse, options, cu_seqlens_q, chunk)
    if is_fp8 and v_descale is not None:
        out = out.mul_(factors[2])
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor: foveal's kernels plan each call on the device, as they run."""
    return require_tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)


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


def _refuse(qv: Tensor | None) -> None:
    if qv is not None:
        raise NotImplementedError("qv is given, but foveal supports only qv=None")


def _refuse_descales(q: Tensor, descales: tuple[Tensor | None, ...]) -> None:
    for name, descale in zip("qkv", descales, strict=True):
        if descale is not None:
            raise NotImplementedError(f"{name}_descale is given, but q is {q.dtype} and not FP8")


def _chunk(size: int) -> int:
    if (size := integer("attention_chunk", size)) < 0:
        raise ValueError(f"attention_chunk must be 0 or more, got {size}")
    return min(size, 2**31)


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


def _descales_of_rows(
    q: Tensor, k_cache: Tensor, cu_seqlens_q: Tensor | None, descales: tuple[Tensor | None, ...]
) -> list[Tensor | float]:
    """Each broadcasts to q."""
    kv_heads = require_axes("k_cache", k_cache, "rows, slots, Hkv, D").shape[2]
    if kv_heads == 0 or q.shape[-2] % kv_heads:
        raise ValueError(f"q has {q.shape[-2]} heads, but needs a multiple of k_cache's {kv_heads}")
    batch, rows = len(q), None
    if cu_seqlens_q is not None:
        batch = len(require_axes("cu_seqlens_q", cu_seqlens_q, "B + 1")) - 1
        rows = places_in(cu_seqlens_q, len(q))[0]
    factors: list[Tensor | float] = []
    for name, descale in zip("qkv", descales, strict=True):
        if descale is None or batch == 0:
            factors.append(1.0)
            continue
        if require_shape(f"{name}_descale", descale, (batch, kv_heads)).device != q.device:
            raise ValueError(f"{name}_descale must be on {q.device}, got {descale.device}")
        of_heads = descale.float().repeat_interleave(q.shape[-2] // kv_heads, dim=1)[..., None]
        factors.append(of_heads[:, None] if rows is None else of_heads[rows])
    return factors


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
        _refuse_descales(q, descales)
        out, lse = attend_in_parts(q, k, v, return_lse=return_lse, **options)
    return (out, lse) if return_lse else out


@forward_only("FP8 attention has no backward pass")
def _attend_fp8(
    q: Tensor, k: Tensor, v: Tensor, *descales: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    if min(q.ndim, k.ndim, v.ndim) < 3:
        return attend_in_parts(q, k, v, **options)  # which C++ rejects
    scaled = zip("qkv", (q, k, v), descales, strict=True)
    queries, keys, values = (_scaled(*each, k.shape[-2]) for each in scaled)
    return attend_in_parts(queries, keys, values, **options)
