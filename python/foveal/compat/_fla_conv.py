"""FLA's short convolution. A state is [N, D, W]: a sequence's last W inputs, oldest first."""

from typing import Any

import torch
from torch import Tensor

from foveal._short_conv import SHORT_CONV, short_conv
from foveal._tracing import note_write, takes_op
from foveal.compat._tensors import require_axes, require_shape, require_tensor

ACTIVATIONS = (None, "silu", "swish")
_BACKENDS = ("triton", "cuda", "mix")


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes x as [B, T, D] and weight as [D, W], and returns (y, final_state).

    `backend`, `cu_seqlens_cpu` and `chunk_indices` only guide FLA's kernels, and have no effect.
    """
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, got {backend!r}")
    if cp_context is not None:
        raise NotImplementedError("cp_context is given, but causal_conv1d does not support it")
    if kwargs.get("seq_idx") is not None and cu_seqlens is None:
        raise NotImplementedError("seq_idx is given alone; describe the packing by cu_seqlens")
    weight = _require_weight(weight)
    tokens = require_axes("x", x.flatten(2) if require_tensor("x", x).ndim > 3 else x, "B, T, D")
    if cu_seqlens is not None:
        if len(x) != 1:
            raise ValueError(
                f"with cu_seqlens, x must have a batch size of 1, got shape {list(x.shape)}"
            )
        tokens = tokens.squeeze(0)
    if initial_state is not None:
        initial_state = require_tensor("initial_state", initial_state).to(x.dtype)
    y, final_state = short_conv(
        tokens,
        weight,
        bias=bias,
        activation="silu" if _is_silu(activation) else None,
        cu_seqlens=cu_seqlens,
        state=initial_state,
        output_final_state=bool(output_final_state),
        state_columns=weight.shape[1] if output_final_state and initial_state is None else None,
    )
    return _as_output(y, x, residual), final_state


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes a token for each sequence, as [N, D], [N, 1, D] or [1, N, D], and returns (y, cache).

    It updates `cache` in place.
    """
    weight = _require_weight(weight)
    count, channels = len(require_axes("cache", cache, "N, D, W")), len(weight)
    if require_tensor("x", x).numel() != count * channels:
        raise ValueError(
            f"x must have a token of {channels} channels for each of cache's {count} sequences, "
            f"got shape {list(x.shape)}"
        )
    if residual is not None:  # before the cache changes
        require_shape("residual", residual, x.shape)
    y = convolve_and_shift(x.reshape(count, 1, channels), cache, weight, bias, activation)
    return _as_output(y, x, residual), cache


def convolve_and_shift(
    x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """Convolves [N, T, D] from `cache`, and leaves the last inputs there."""
    silu = _is_silu(activation)
    if cache.dtype is not x.dtype or takes_op((x, cache, weight, bias)):
        state = cache.to(x.dtype, copy=True)  # which autograd may keep
        y, state = short_conv(
            x, weight, bias=bias, activation="silu" if silu else None, state=state
        )
        cache.copy_(state)
        return y  # type: ignore[no-any-return]
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    note_write(cache)
    arrays = {"x": x, "weight": weight, "bias": bias, "state": cache}
    SHORT_CONV.run({**arrays, "out": y, "final_state": cache, "silu": silu})
    return y


def _require_weight(weight: Any) -> Tensor:
    return require_axes("weight", weight, "D, W")


def _is_silu(activation: str | None) -> bool:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    return activation is not None


def _as_output(y: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
    y = y.view(x.shape)
    if residual is None:
        return y
    return (y + require_shape("residual", residual, x.shape)).to(x.dtype)
