"""What the drop-ins do to a tensor before foveal sees it."""

import torch
from torch import Tensor


def require_tensor(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    return tensor


def with_contiguous_rows(name: str, tensor: Tensor) -> Tensor:
    strides = require_tensor(name, tensor).stride()
    return tensor.contiguous() if strides and strides[-1] != 1 else tensor


def require_axes(name: str, tensor: Tensor, axes: str) -> Tensor:
    """`axes` names them, as in "B, H, S, D"."""
    if require_tensor(name, tensor).ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must be [{axes}], got shape {list(tensor.shape)}")
    return tensor


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if require_tensor(name, tensor).shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return tensor


def require_integers(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")
    return tensor


def require_indices(name: str, tensor: Tensor, shape: tuple[int, ...], q: Tensor) -> Tensor:
    if require_integers(name, require_shape(name, tensor, shape)).device != q.device:
        raise ValueError(f"{name} must be on q's device {q.device}, got {tensor.device}")
    return tensor


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For 16-bit queries that meet FP8 keys or values. Either 16-bit type holds them exactly."""
    return x.to(dtype) if x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) else x
