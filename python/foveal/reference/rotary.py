"""The rotary embedding, as a product of complex numbers."""

from typing import Any

from foveal.reference.arrays import Floats, to_numpy


def rotated(x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> Floats:
    """x is [B, L, H, D] and `positions` [B, L]. The tables are [positions, pairs]."""
    result, pairs = to_numpy(x).copy(), cos.shape[1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turns = (to_numpy(cos) + 1j * to_numpy(sin))[positions][:, :, None]
    turned = (result[..., real] + 1j * result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result
