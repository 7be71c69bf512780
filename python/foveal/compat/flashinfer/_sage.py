"""FP8 in SageAttention's manner, whose scales are finer than foveal's kernels take."""

from typing import Any

import torch
from torch import Tensor

from foveal.compat._tensors import require_shape

_KEYS_PER_SCALE = 16


class SageScales:
    """In each head: a scale for each query, for each 16 keys, and for each channel of v.

    As in FlashInfer they are not copied, so a run reads what they hold by then.
    """

    def __init__(
        self,
        q_scale: Any,
        k_scale: Any,
        v_scale: Any,
        q_shape: tuple[int, int, int],
        kv_shape: tuple[int, int, int],
    ) -> None:
        (queries, heads, _), (keys, kv_heads, channels) = q_shape, kv_shape
        self._q = require_shape("q_scale", q_scale, (1, heads, queries))
        self._k = require_shape("k_scale", k_scale, (1, kv_heads, -(-keys // _KEYS_PER_SCALE)))
        self._v = require_shape("v_scale", v_scale, (kv_heads, channels))

    def dequantized(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """bf16 copies of [L, H, D] inputs."""
        if q.itemsize != 1:
            raise TypeError(f"q must be FP8, as the plan has q_scale, got {q.dtype}")
        by_key = self._k.repeat_interleave(_KEYS_PER_SCALE, dim=2)[..., : len(k)]
        scales = self._q.permute(2, 1, 0), by_key.permute(2, 1, 0), self._v
        return [
            (x.float() * scale).to(torch.bfloat16)
            for x, scale in zip((q, k, v), scales, strict=True)
        ]
