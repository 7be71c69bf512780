"""FlashAttention's options. Attention would refuse bad ones too, but after a cache is written."""

import math
from typing import Any

from foveal._integers import sides
from foveal._tracing import is_number


def score_options(
    scale: float | None, causal: bool, window: tuple[int, int], softcap: float
) -> dict[str, Any]:
    scale = None if scale is None else _finite("softmax_scale", scale)
    softcap = _finite("softcap", softcap)
    left, right = _window(window)
    return {
        "causal": bool(causal), "window_left": left, "window_right": right, "scale": scale,
        "softcap": softcap if softcap > 0 else 0.0,
    }  # fmt: skip


def _window(size: Any) -> tuple[int, ...]:
    """The usual case is told apart in a tenth of the time that `sides` takes."""
    if type(size) is tuple and len(size) == 2:
        left, right = size
        if type(left) is type(right) is int and -1 <= left < 2**31 and -1 <= right < 2**31:
            return size
    return sides("window_size", size, ("left", "right"), least=-1)


def _finite(name: str, value: float) -> float:
    if type(value) is not float:
        if not is_number(value):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not abs(value) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return value
