"""PyTorch's `scaled_dot_product_attention`, on foveal's kernels."""

import math
from collections.abc import Sequence
from typing import Any

from foveal import _library
from foveal._dropout import dropout_arguments
from foveal._frameworks import Array
from foveal._layouts import attend
from foveal._operation import EAGER_OPS
from foveal._tracing import Tensor, is_traced, torch

_AS_THEY_ARE = _library.TENTATIVE | _library.TRANSPOSED


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As `torch.nn.functional.scaled_dot_product_attention`, for torch tensors.

    Args:
        query: [..., H, L, E]. The axes before the last two broadcast among the three inputs.
        key: [..., H, S, E].
        value: [..., H, S, Ev].
        attn_mask: broadcasts to [..., H, L, S]: boolean (true is visible) or additive. It may also
            be one of `torch.nn.attention.bias`'s causal masks.
        dropout_p: the share of the weights that are dropped, as the device's generator chooses.
        is_causal: query i sees keys up to i, whatever L and S are.
        scale: the default is E ** -0.5.
        enable_gqa: the heads of `key` and of `value` need only divide those of `query`.
    """
    _require_matrices("query", query)
    _require_matrices("key", key)
    _require_matrices("value", value)
    dropout = {} if dropout_p == 0 else dropout_arguments(query, dropout_p, None, "dropout_p")
    q_offset = 0 if is_causal else None
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a CausalBias, got True")
        q_offset = None if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask, is_causal = None, True

    # A `device` is slow to make.
    device = "cuda" if query.is_cuda else "cpu" if query.is_cpu else query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (_autocast(x, dtype) for x in (query, key, value))

    if (
        type(query) is Tensor
        and not is_traced()
        and query.ndim == key.ndim == 4
        and (enable_gqa or query.shape[1] == key.shape[1])
        and (attn_mask is None or type(attn_mask) is Tensor)
    ):
        call = {
            "mask": _with_four_axes(attn_mask), "causal": is_causal, "q_offset": q_offset,
            "scale": scale, **dropout,
        }  # fmt: skip
        if query.requires_grad and (
            results := EAGER_OPS["record_attention"](query, key, value, call, False, _AS_THEY_ARE)
        ):
            return results[0]
        direct = _library.current.direct["attention"]
        if (out := direct(call, False, _AS_THEY_ARE, q=query, k=key, v=value)) is not None:
            return out

    if _is_usual(query, key, value, enable_gqa):
        *batch, heads, _, _ = query.shape
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    else:
        heads, kv_heads = _count_heads(query, key, value, enable_gqa)
        batch = _broadcast_batch(query, key, value)
        q = _tokens_first(query, batch, heads)
        k, v = _tokens_first(key, batch, kv_heads), _tokens_first(value, batch, kv_heads)
    if attn_mask is not None:
        attn_mask = _mask(attn_mask, batch, (heads, query.shape[-2], key.shape[-2]))
    strides = q.stride()
    out, _ = attend(
        q,
        k,
        v,
        heads_first=strides[2] > strides[1],  # as the query lies
        mask=attn_mask,
        causal=is_causal,
        q_offset=q_offset,
        scale=scale,
        **dropout,
    )
    out = out.transpose(1, 2)
    if len(batch) == 1:
        return out
    has_heads = max(query.ndim, key.ndim, value.ndim) > 2
    return out.view(*batch, *out.shape[1 if has_heads else 2 :])


def _require_matrices(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.is_nested:
        raise NotImplementedError(
            f"{name} is nested, but must be strided. "
            "Pass its values and offsets to foveal.attention."
        )
    if tensor.ndim < 2:
        raise ValueError(f"{name} must be [..., tokens, channels], got shape {list(tensor.shape)}")


def _autocast(tensor: Array, dtype: Any) -> Array:
    """PyTorch's rule, which leaves fp64 and integers as they are."""
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _is_usual(query: Array, key: Array, value: Array, enable_gqa: bool) -> bool:
    """Whether all have four axes, and none has to be broadcast or copied."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    has_heads = q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)
    return bool(has_heads and query.stride()[3] == key.stride()[3] == value.stride()[3] == 1)


def _count_heads(query: Array, key: Array, value: Array, enable_gqa: bool) -> tuple[int, int]:
    """The heads of the output, and those that key and value are both brought to."""
    counts = [x.shape[-3] if x.ndim > 2 else 1 for x in (query, key, value)]
    heads, k_heads, v_heads = counts
    if heads == 1 and not enable_gqa:
        heads = v_heads if k_heads == 1 else k_heads
    for name, count in (("key", k_heads), ("value", v_heads)):
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            accepted = f"a divisor of {heads}" if enable_gqa else f"{heads} or 1 without enable_gqa"
            raise ValueError(f"{name} has {count} heads, but must have {accepted}")
    if k_heads == v_heads or v_heads == 1:
        return heads, k_heads
    return heads, v_heads if k_heads == 1 else math.lcm(k_heads, v_heads)


def _broadcast_batch(query: Array, key: Array, value: Array) -> list[int]:
    """The output's axes before its heads."""
    batch = [1] * (max(query.ndim, key.ndim, value.ndim) - 3)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        for axis in range(1, tensor.ndim - 2):
            size = tensor.shape[-3 - axis]
            if batch[-axis] == 1:
                batch[-axis] = size
            elif size != 1 and size != batch[-axis]:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but its batch axes must broadcast "
                    f"with {batch}"
                )
    return batch


def _tokens_first(tensor: Array, batch: Sequence[int], heads: int) -> Array:
    """[B, tokens, heads, channels], with the batch axes as one. It is a view where it can be."""
    if tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    if tensor.ndim != 4 or len(batch) != 1 or tensor.shape[:2] != (batch[0], heads):
        if tensor.ndim > 2 and tensor.shape[-3] != 1 and tensor.shape[-3] != heads:
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
        tensor = _one_batch_axis(tensor.expand(*batch, heads, *tensor.shape[-2:]))
    return tensor.transpose(1, 2)


def _mask(mask: Any, batch: Sequence[int], scores: tuple[int, int, int]) -> Array:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a torch.Tensor or None, got {type(mask).__name__}")
    shape = (*(batch or [1]), *scores)
    if mask.ndim > len(shape) or any(
        mask.shape[-axis] != 1 and mask.shape[-axis] != shape[-axis]
        for axis in range(1, mask.ndim + 1)
    ):
        raise ValueError(
            f"attn_mask has shape {list(mask.shape)}, but must broadcast to {[*batch, *scores]}"
        )
    mask = mask[(None,) * (len(shape) - mask.ndim)] if mask.ndim < len(shape) else mask
    return mask if mask.ndim == 4 else _one_batch_axis(mask.expand(*batch, *mask.shape[-3:]))


def _with_four_axes(mask: Array | None) -> Array | None:
    return mask if mask is None or mask.ndim >= 4 else mask[(None,) * (4 - mask.ndim)]


def _one_batch_axis(tensor: Array) -> Array:
    return tensor[None] if tensor.ndim == 3 else tensor.flatten(0, -4)
