"""Dropout's seed, as C++ takes it."""

from typing import Any

from foveal._integers import integer
from foveal._operation import Arguments
from foveal._quantize import Quantized
from foveal._tracing import Tensor, is_number, torch

_HALF = 2**63


def dropout_arguments(q: Any, dropout: Any, seed: Any, name: str = "dropout") -> Arguments:
    """With a seed that is drawn for torch tensors if need be. `name` is the rate's."""
    if not is_number(dropout):
        raise TypeError(f"{name} must be a number, got {type(dropout).__name__}")
    if dropout == 0:
        return {}
    if not 0 < dropout <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {dropout}")
    if seed is None:
        q = q.data if isinstance(q, Quantized) else q
        if not isinstance(q, Tensor):
            raise ValueError("seed must be given with dropout unless q is a torch tensor, got None")
        seed = new_seed(q)
    if is_number(seed) or not hasattr(seed, "shape"):
        return {"dropout": dropout, "seed": _signed(seed)}
    return {"dropout": dropout, "seed_array": seed}


def new_seed(like: Tensor) -> Tensor:
    """From the device's generator, and on the device, so that a graph's replays draw anew."""
    return torch.randint(_HALF - 1, (1,), device=like.device)


def rank_seed(q: Any, dropout: Any, seed: Any, rank: int) -> Any:
    """Ranks whose generators agree must still drop different weights. None without dropout."""
    arguments = dropout_arguments(q, dropout, seed)
    return derived_seed(arguments.get("seed_array", seed), rank) if arguments else None


def derived_seed(seed: Any, number: int) -> Any:
    """For one of several calls that must not drop the same weights as each other."""
    offset = _wrapped(number * 0xD1342543DE82EF95)
    if not isinstance(seed, Tensor):
        return _wrapped(_signed(seed) + offset)
    if seed.dtype != torch.int64:
        raise TypeError(f"seed must be an integer or an int64 tensor, got {seed.dtype}")
    return seed + offset


def _signed(seed: Any) -> int:
    """`torch.initial_seed()` may need all 64 bits."""
    return (
        _wrapped(seed) if type(seed) is int and _HALF <= seed < 2 * _HALF else integer("seed", seed)
    )


def _wrapped(number: int) -> int:
    return (number + _HALF) % (2 * _HALF) - _HALF
