"""What the drop-in's calls share."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal import Quantized
from foveal._attention import attention_into
from foveal._frameworks import dtype_name, framework_of
from foveal.compat._tensors import (
    require_axes,
    require_shape,
    require_tensor,
    widened,
    with_contiguous_rows,
)

Scale: TypeAlias = Tensor | float | None

NO_BACKWARD = "FlashInfer's attention has no backward pass. foveal.attention has one"


def refuse_position_encoding(pos_encoding_mode: str) -> None:
    if pos_encoding_mode != "NONE":
        raise NotImplementedError(
            f"pos_encoding_mode is {pos_encoding_mode!r}, but foveal supports only 'NONE'. "
            "Rotate q and k first, or pass alibi_slopes to foveal.attention."
        )


def require_layout(kv_layout: str) -> str:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
    return kv_layout


def torch_type(name: str, dtype: str | torch.dtype) -> torch.dtype:
    result = getattr(torch, dtype_name(dtype), None)
    if not isinstance(result, torch.dtype):
        raise TypeError(f"{name} must be a torch dtype or the name of one, got {dtype!r}")
    return result


def require_planned(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None
) -> None:
    if require_shape(name, tensor, shape).dtype != dtype and dtype is not None:
        raise TypeError(f"{name} must be {dtype}, as planned, got {tensor.dtype}")


def checked_buffer(
    name: str, given: Tensor | None, q: Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    if given is None:
        return q.new_empty(shape, dtype=dtype)
    require_planned(name, given, shape, dtype)
    framework_of("q", q).adopt_output(name, given)
    return given


def output_type(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.itemsize == 1 else q.dtype


def attend(
    tensors: tuple[Tensor, Tensor, Tensor],
    scales: tuple[Scale, Scale, Scale],
    out: Tensor,
    lse: Tensor | None,
    natural_lse: bool = False,
    **options: Any,
) -> None:
    """One sequence of [L, H, D], with a scale for each head or for all."""
    q, k, v = map(_batched, "qkv", tensors, scales)
    if tensors[0].element_size() > 1:
        if isinstance(k, Quantized) or isinstance(v, Quantized):
            raise ValueError(f"scale_k and scale_v need an FP8 q, but q is {tensors[0].dtype}")
        k, v = widened(k, tensors[0].dtype), widened(v, tensors[0].dtype)
    attention_into(q=q, k=k, v=v, out=out[None], lse=None if lse is None else lse[None], **options)
    if lse is not None and not natural_lse:
        lse.div_(math.log(2))


def _batched(name: str, tensor: Tensor, scale: Scale) -> Tensor | Quantized:
    data = with_contiguous_rows(name, tensor)[None]
    if scale is None:
        return data
    if tensor.element_size() != 1:
        raise ValueError(f"scale_{name} is only for FP8 inputs, but {name} is {tensor.dtype}")
    if isinstance(scale, int | float):
        return Quantized(data, torch.full((), scale, dtype=torch.float32, device=tensor.device))
    return Quantized(data, head_scale(name, scale, tensor.shape[1]))


def head_scale(name: str, scale: Tensor, heads: int) -> Tensor:
    """[heads, 1], or [1, 1] for all."""
    if require_tensor(f"scale_{name}", scale).numel() not in (1, heads):
        raise ValueError(f"scale_{name} must have shape [{heads}] or [1], got {list(scale.shape)}")
    return scale.float().reshape(-1, 1)


def require_packed_bits(name: str, packed: Tensor, bits: int) -> Tensor:
    if require_axes(name, packed, "bytes").dtype != torch.uint8:
        raise TypeError(f"{name} must be uint8, got {packed.dtype}")
    if len(packed) * 8 < bits:
        raise ValueError(f"{name} must have at least {-(-bits // 8)} bytes, got {len(packed)}")
    return packed


def unpack_bits(packed: Tensor) -> Tensor:
    """A boolean for each bit, the lowest of each byte first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] >> shifts).bitwise_and_(1).view(torch.bool).flatten()
