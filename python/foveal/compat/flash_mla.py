"""FlashMLA's interface. docs/moving/flash_mla.md says what differs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal._latent import VALUE_CHANNELS, latent_attention_into
from foveal._latents import Latents
from foveal._quantize import Quantized

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_FORMAT_BYTES = {"V32": 656, "V32_NO_ROPE": 528, "V4": 584}
_CONVENTIONS: dict[str, Any] = {"lse_of_keys": True, "skip_bad_entries": True}


@dataclass
class FlashMLASchedMeta:
    """It holds nothing, since each call plans its work on the device."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    kv_format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns out [B, S, H, 512], and the LSE of the keys [B, H, S], which is +inf with no key."""
    _require_rank("q", q, "[B, S, H, D]")
    _require_value_size("head_dim_v", head_dim_v)
    _require_format(k_cache, is_fp8_kvcache, kv_format)
    batch, tokens, heads, channels = q.shape
    q = _widened(q, descale_q)

    def scaled(cache: Tensor) -> Tensor | Quantized:
        return cache if descale_k is None else Quantized(cache, descale_k)

    if indices is None:
        if topk_length is not None:
            raise ValueError("topk_length is given, but indices is None")
        if block_table is None or cache_seqlens is None:
            raise ValueError("block_table and cache_seqlens must be given when indices is None")
        keys = Latents(scaled(k_cache), block_table, cache_seqlens)
    elif causal:
        raise ValueError("causal is True, but must be False when indices is given")
    else:
        keys = _listed(scaled(k_cache), "indices", indices, topk_length, q)
    extra = None
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        name = "extra_indices_in_kvcache"
        extra = _listed(scaled(extra_k_cache), name, extra_indices_in_kvcache, extra_topk_length, q)
    elif any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        raise ValueError(
            "extra_k_cache and extra_indices_in_kvcache go together, as must extra_topk_length"
        )

    shape = (batch, tokens, heads, VALUE_CHANNELS)
    if out is None:
        out = q.new_empty(shape)
    elif out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
    elif batch > 1 and tokens > 1 and out.stride(0) != tokens * out.stride(1):
        raise ValueError(f"out's first two axes must lie as one, got strides {out.stride()}")
    lse = q.new_empty(batch, tokens, heads, dtype=torch.float32)
    latent_attention_into(
        q.flatten(0, 1), keys, extra, out=out.flatten(0, 1), lse=lse.flatten(0, 1),
        scale=channels**-0.5 if softmax_scale is None else softmax_scale, sinks=attn_sink,
        request_tokens=tokens, causal=causal, batch_invariant=enable_batch_invariant,
        **_CONVENTIONS,
    )  # fmt: skip
    return out, lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = VALUE_CHANNELS,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns out [T, H, 512], and the keys' largest logit and LSE, [T, H] each."""
    _require_rank("q", q, "[T, H, D]")
    _require_rank("kv", kv, "[N, 1, D]")
    _require_rank("indices", indices, "[T, 1, k]")
    _require_value_size("d_v", d_v)
    for name, tensor in (("kv", kv), ("indices", indices)):
        if tensor.shape[1] != 1:
            raise ValueError(f"{name} must have one head, got shape {tuple(tensor.shape)}")
    tokens, heads, _ = q.shape
    if out is None:
        out = q.new_empty(tokens, heads, VALUE_CHANNELS)
    max_logits, lse = (q.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2))
    latent_attention_into(
        q, Latents(kv, tokens=indices[:, 0], counts=topk_length), out=out, lse=lse,
        max_logits=max_logits, scale=sm_scale, sinks=attn_sink, **_CONVENTIONS,
    )  # fmt: skip
    return out, max_logits, lse


def _listed(
    cache: Tensor | Quantized, name: str, indices: Tensor, lengths: Tensor | None, q: Tensor
) -> Latents:
    _require_rank(name, indices, "[B, S, k]")
    if indices.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"{name} must have a list for each of q's {tuple(q.shape[:2])} tokens, "
            f"got shape {tuple(indices.shape)}"
        )
    if lengths is not None and q.shape[1] > 1:
        lengths = lengths[:, None].expand(-1, q.shape[1]).flatten()
    return Latents(cache, tokens=indices.flatten(0, 1), counts=lengths)


def _widened(q: Tensor, descale: Tensor | None) -> Tensor:
    if q.dtype == torch.float8_e4m3fn:
        return (q if descale is None else q.float() * descale).bfloat16()
    if descale is not None:
        raise ValueError(f"descale_q is given, but q is {q.dtype} and not float8_e4m3fn")
    return q


def _require_rank(name: str, tensor: Tensor, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.ndim != layout.count(",") + 1:
        raise ValueError(f"{name} must be {layout}, got shape {tuple(tensor.shape)}")


def _require_value_size(name: str, size: int) -> None:
    if size != VALUE_CHANNELS:
        raise NotImplementedError(f"{name} must be {VALUE_CHANNELS}, got {size}")


def _require_format(cache: Tensor, is_fp8: bool, kv_format: str | None) -> None:
    _require_rank("k_cache", cache, "[pages, page_size, 1, last]")
    if is_fp8 and cache.itemsize != 1:
        raise TypeError(f"is_fp8_kvcache is True, but k_cache is {cache.dtype}")
    if kv_format is None:
        return
    if kv_format not in _FORMAT_BYTES:
        raise NotImplementedError(
            f"kv_format must be one of {', '.join(_FORMAT_BYTES)}, got {kv_format!r}: "
            "foveal reads none of Blackwell's formats"
        )
    if cache.itemsize == 1 and cache.shape[-1] not in (_FORMAT_BYTES[kv_format], 576, 512):
        raise ValueError(
            f"kv_format {kv_format} has rows of {_FORMAT_BYTES[kv_format]} bytes, "
            f"but k_cache has shape {tuple(cache.shape)}"
        )
