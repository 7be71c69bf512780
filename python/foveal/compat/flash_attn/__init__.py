"""FlashAttention-2's `flash_attn` package, for torch tensors on the GPU or the CPU.

`max_seqlen*` and `num_splits` only guide FlashAttention's scheduling, so they are accepted and have
no effect. As there, the LSE has heads before tokens, and is +inf for a row that sees no key.
"""

from typing import Any

import torch
from torch import Tensor

from foveal import _library
from foveal._dropout import dropout_arguments
from foveal._layouts import attend
from foveal._operation import EAGER_OPS
from foveal._tracing import is_traced
from foveal.compat import _kv_cache
from foveal.compat._flash_options import score_options
from foveal.compat._forward_only import forward_only
from foveal.compat._pages import Pages, attend_pages
from foveal.compat._ragged_append import Rotary
from foveal.compat._tensors import require_axes, require_shape, require_tensor, with_contiguous_rows

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns out, or with `return_attn_probs` (out, lse, an empty tensor)."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, deterministic, return_attn_probs, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [B, L, 3, H, D]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unpack("qkv", qkv, "B, L, 3, H, D")
    return _attend(q, k, v, deterministic, return_attn_probs, **options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is [B, Lk, 2, Hkv, D]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unpack("kv", kv, "B, Lk, 2, Hkv, D")
    return _attend(q, k, v, deterministic, return_attn_probs, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """With `block_table`, k and v are [pages, page_size, Hkv, D], and there is no gradient."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    offsets = _offsets(cu_seqlens_q, cu_seqlens_k)
    if block_table is None:
        return _attend(q, k, v, deterministic, return_attn_probs, **offsets, **options)
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p must be 0 with block_table, got {dropout_p}")
    out, lse = _attend_packed_on_pages(
        q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, return_attn_probs, options
    )
    return (out, _flash_lse(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [total, 3, H, D]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _offsets(require_tensor("cu_seqlens", cu_seqlens), cu_seqlens)
    q, k, v = _unpack("qkv", qkv, "total, 3, H, D")
    return _attend(q, k, v, deterministic, return_attn_probs, **options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is [total, 2, Hkv, D]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _offsets(cu_seqlens_q, cu_seqlens_k)
    k, v = _unpack("kv", kv, "total, 2, Hkv, D")
    return _attend(q, k, v, deterministic, return_attn_probs, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v to the caches at `cache_seqlens`, and attends. Returns out, or (out, lse)."""
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if (
        rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is block_table is None
        and alibi_slopes is None
        and not return_softmax_lse
    ):
        out = _kv_cache.usual_step(q, k, v, k_cache, v_cache, cache_seqlens, options)
        if out is not None:
            return out
    indices = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    rotary = rotary_cos, rotary_sin, rotary_interleaved
    return _attend_to_cache(
        q, k, v, k_cache, v_cache, *rotary, alibi_slopes, indices, return_softmax_lse, options
    )


@forward_only(_kv_cache.NO_BACKWARD)
def _attend_to_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    alibi_slopes: Tensor | None,
    indices: _kv_cache.Indices,
    return_lse: bool,
    options: dict[str, Any],
) -> Any:
    q = with_contiguous_rows("q", require_axes("q", q, "B, Lq, H, D"))
    if alibi_slopes is not None:
        _require_slopes(alibi_slopes, q)
    rotary = Rotary(cos, sin, interleaved)
    q, cache = _kv_cache.updated(q, (k, v), (k_cache, v_cache), indices, rotary, options)
    out, lse = cache.attend(q, return_lse, options)
    return (out, _flash_lse(lse)) if return_lse else out


def _options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    options = score_options(scale, causal, window, softcap)
    if dropout_p != 0:
        options["dropout"] = dropout_p
    if alibi_slopes is not None:
        options["alibi_slopes"] = require_tensor("alibi_slopes", alibi_slopes)
    return options


def _require_slopes(slopes: Tensor, q: Tensor) -> None:
    """Attention would refuse the others too, but only after a cache is written."""
    batch, _, heads, _ = q.shape
    require_shape("alibi_slopes", slopes, (batch, heads) if slopes.ndim == 2 else (heads,))
    if slopes.dtype != torch.float32:
        raise TypeError(f"alibi_slopes must be float32, got {slopes.dtype}")
    if slopes.device != q.device:
        raise ValueError(f"alibi_slopes must be on q's device {q.device}, got {slopes.device}")


def _offsets(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> dict[str, Any]:
    return {
        "cu_seqlens_q": require_tensor("cu_seqlens_q", cu_seqlens_q),
        "cu_seqlens_k": require_tensor("cu_seqlens_k", cu_seqlens_k),
    }


def _unpack(name: str, packed: Tensor, axes: str) -> tuple[Tensor, ...]:
    if require_axes(name, packed, axes).shape[-3] != len(name):
        raise ValueError(f"{name} must be [{axes}], got shape {list(packed.shape)}")
    return packed.unbind(-3)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, deterministic: bool, return_lse: bool, **options: Any
) -> Any:
    if "dropout" in options:
        options |= dropout_arguments(require_tensor("q", q), options["dropout"], None, "dropout_p")
    if type(q) is Tensor and not return_lse and not is_traced():
        if q.requires_grad and (
            results := EAGER_OPS["record_attention"](q, k, v, options, deterministic)
        ):
            return results[0]
        direct = _library.current.direct["attention"]
        if (out := direct(options, False, _library.TENTATIVE, q=q, k=k, v=v)) is not None:
            return out
    q, k, v = map(with_contiguous_rows, "qkv", (q, k, v))
    has_heads = q.ndim >= 3  # or else C++ rejects the call
    out, lse = attend(
        q, k, v, return_lse=return_lse and has_heads, deterministic=deterministic, **options
    )
    return (out, _flash_lse(lse), out.new_empty(0)) if return_lse else out


@forward_only(_kv_cache.NO_BACKWARD)
def _attend_packed_on_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    table: Tensor,
    return_lse: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Any]:
    q = with_contiguous_rows("q", require_axes("q", q, "total, H, D"))
    require_shape("v", v, require_axes("k", k, "pages, page_size, Hkv, D").shape)
    lengths = require_axes("cu_seqlens_k", cu_seqlens_k, "B + 1").diff()
    require_shape("cu_seqlens_q", cu_seqlens_q, cu_seqlens_k.shape)
    pages = Pages(k, v, _kv_cache.require_table(table, lengths.shape[0], q))
    return attend_pages(q, pages, lengths, cu_seqlens_q, return_lse, options)


def _flash_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -torch.inf, torch.inf)
