"""FastVideo's two layouts, as views in foveal's."""

from typing import Any

from torch import Tensor

from foveal.compat._tensors import require_axes, with_contiguous_rows

BHSD = "B, H, S, D"
BSHD = "B, S, H, D"


def tokens_first(tensor: Tensor, layout: str) -> Tensor:
    return tensor.transpose(1, 2) if layout == BHSD else tensor


def native_inputs(q: Tensor, k: Tensor, v: Tensor, layout: str) -> dict[str, Any]:
    return {
        name: tokens_first(with_contiguous_rows(name, require_axes(name, tensor, layout)), layout)
        for name, tensor in (("q", q), ("k", k), ("v", v))
    }
