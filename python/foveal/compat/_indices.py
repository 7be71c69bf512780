"""Checks of the indices that a drop-in itself computes with, before foveal sees them."""

import torch
from torch import Tensor

from foveal._tracing import is_traced


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can read its values without a synchronisation or a break in a graph."""
    return tensor.is_cpu and not is_traced()


def require_range(name: str, values: Tensor, largest: int) -> None:
    wrong = values[(values < 0) | (values > largest)]
    if len(wrong):
        raise ValueError(f"{name} must be from 0 to {largest}, got {int(wrong[0])}")


class IndexCheck:
    """On the CPU a bad index raises at once. On a GPU that would synchronise.

    There it sets a flag on the device. With `if_failed` the caller then stores nothing, and gives
    foveal a value that it refuses, so the error comes as for any other bad index.
    """

    def __init__(self) -> None:
        self.failed: Tensor | None = None

    def within(self, name: str, values: Tensor, largest: int) -> Tensor:
        """The values, safe to index with even if the check fails."""
        if is_readable(values):
            require_range(name, values, largest)
            return values
        safe = values.clamp(0, largest)
        if values.is_cpu:
            failed = _require_range_in_graph(name, values, largest)
        else:
            failed = (safe != values).any()
        self.failed = failed if self.failed is None else self.failed | failed
        return safe

    def if_failed(self, replacement: float, tensor: Tensor) -> Tensor:
        return tensor if self.failed is None else tensor.masked_fill(self.failed, replacement)


def _false(_name: str, values: Tensor, _largest: int) -> Tensor:
    return values.new_zeros((), dtype=torch.bool)


@torch.library.custom_op("foveal::require_range", mutates_args=())
def _require_range_in_graph(name: str, values: Tensor, largest: int) -> Tensor:
    """What uses the result comes after the check, however a compiler orders the graph."""
    require_range(name, values, largest)
    return _false(name, values, largest)


_require_range_in_graph.register_fake(_false)
