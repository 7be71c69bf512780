"""The indices that take a video's tokens from raster order to padded tiles, and back."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._tracing import is_traced
from foveal.compat._indices import require_range

Shape: TypeAlias = tuple[int, ...]
Device: TypeAlias = torch.device | str

VSA_TILE_SIZE = (4, 4, 4)
TILES = {64: VSA_TILE_SIZE, 128: (4, 4, 8), 256: (4, 8, 8)}


def _cached(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The cache must keep neither a trace's fake tensors, nor ones that autograd cannot save."""

    @functools.lru_cache(maxsize=16)
    @torch.inference_mode(False)
    def remembering(_current_gpu: int, *arguments: Any, **keywords: Any) -> Tensor:
        return function(*arguments, **keywords)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        if is_traced():
            return function(*arguments, **keywords)
        # A device of "cuda" means the current one.
        current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return remembering(current_gpu, *arguments, **keywords)

    return call


def tile_volume(name: str, tile: Sequence[int]) -> int:
    if len(tile) != 3 or min(tile) < 1 or math.prod(tile) not in TILES:
        raise ValueError(f"{name} must be three sides of 64, 128 or 256 tokens in all, got {tile}")
    return math.prod(tile)


def _tile_counts(grid: Shape, tile: Shape) -> Shape:
    return tuple(-(-length // side) for length, side in zip(grid, tile, strict=True))


@_cached
def get_tile_partition_indices(dit_seq_shape: Shape, tile_size: Shape, device: Device) -> Tensor:
    """The raster index of each token, in tile order."""
    _, rows, columns = _tile_counts(dit_seq_shape, tile_size)
    t, h, w = (
        torch.arange(length, device=device) // side
        for length, side in zip(dit_seq_shape, tile_size, strict=True)
    )
    tile_of_token = (t[:, None, None] * rows + h[:, None]) * columns + w
    return tile_of_token.flatten().argsort(stable=True)


@_cached
def get_reverse_tile_partition_indices(
    dit_seq_shape: Shape, tile_size: Shape, device: Device
) -> Tensor:
    return get_tile_partition_indices(dit_seq_shape, tile_size, device).argsort()


@_cached
def construct_variable_block_sizes(
    dit_seq_shape: Shape, num_tiles: Shape, device: Device, tile_size: Shape = VSA_TILE_SIZE
) -> Tensor:
    """The number of real tokens in each tile."""
    if (counts := _tile_counts(dit_seq_shape, tile_size)) != tuple(num_tiles):
        raise ValueError(f"num_tiles must be {counts} for this grid and tile, got {num_tiles}")
    t, h, w = (
        torch.arange(length, 0, -side, device=device, dtype=torch.int32).clamp(max=side)
        for length, side in zip(dit_seq_shape, tile_size, strict=True)
    )
    return (t[:, None, None] * h[:, None] * w).flatten()


def get_non_pad_index(variable_block_sizes: Tensor, max_block_size: int) -> Tensor:
    """The slots that hold real tokens. Their number is data, so this synchronises."""
    on_host = variable_block_sizes.cpu()
    require_range("variable_block_sizes", on_host, max_block_size)
    return _real_slots(variable_block_sizes, max_block_size, int(on_host.sum()))


def _real_slots(sizes: Tensor, volume: int, tokens: int) -> Tensor:
    padding = volume - sizes.long()
    padding_before = padding.cumsum(0) - padding
    shifts = padding_before.repeat_interleave(sizes, output_size=tokens)
    return torch.arange(tokens, device=sizes.device) + shifts


def build_vsa_metadata(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int] = VSA_TILE_SIZE, device: Device = "cuda"
) -> dict[str, Any]:
    volume = tile_volume("tile_size", tile_size)
    grid, tile = tuple(dit_seq_shape), tuple(tile_size)
    counts = _tile_counts(grid, tile)
    sizes = construct_variable_block_sizes(grid, counts, device, tile)
    return {
        "tile_partition_indices": get_tile_partition_indices(grid, tile, device),
        "reverse_tile_partition_indices": get_reverse_tile_partition_indices(grid, tile, device),
        "variable_block_sizes": sizes,
        "non_pad_index": _real_slots(sizes, volume, math.prod(grid)),
        "num_tiles": counts,
        "max_block_size": volume,
    }
