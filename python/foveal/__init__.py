"""Attention kernels for Hopper GPUs and CPUs, over torch, NumPy, CuPy and other DLPack arrays."""

from foveal import _tracing
from foveal._attention import attention, attention_state
from foveal._backward import (
    Gradients,
    VideoGradients,
    attention_backward,
    video_sparse_attention_backward,
)
from foveal._block_mask import BlockMask
from foveal._delta_backward import DeltaGradients, delta_rule_backward, delta_saved_size
from foveal._delta_rule import Bounded, Softplus, delta_rule
from foveal._info import Info, info, set_cpu_threads
from foveal._latent import append_latent, latent_attention
from foveal._latents import Latents
from foveal._launches import Launch, trace
from foveal._paged import append_kv, paged_attention, select_blocks
from foveal._pending import raise_pending_errors
from foveal._quantize import Quantized, quantize
from foveal._sdpa import scaled_dot_product_attention
from foveal._select_tokens import select_tokens
from foveal._short_conv import ShortConvGradients, short_conv, short_conv_backward
from foveal._state import State, merge
from foveal._version import __version__
from foveal._video import video_sparse_attention

if _tracing.torch is not None:
    from foveal._torch import ops as _ops  # noqa: F401  (registers them)

__all__ = [
    "BlockMask",
    "Bounded",
    "DeltaGradients",
    "Gradients",
    "Info",
    "Latents",
    "Launch",
    "Quantized",
    "ShortConvGradients",
    "Softplus",
    "State",
    "VideoGradients",
    "__version__",
    "append_kv",
    "append_latent",
    "attention",
    "attention_backward",
    "attention_state",
    "delta_rule",
    "delta_rule_backward",
    "delta_saved_size",
    "info",
    "latent_attention",
    "merge",
    "paged_attention",
    "quantize",
    "raise_pending_errors",
    "scaled_dot_product_attention",
    "select_blocks",
    "select_tokens",
    "set_cpu_threads",
    "short_conv",
    "short_conv_backward",
    "trace",
    "video_sparse_attention",
    "video_sparse_attention_backward",
]
