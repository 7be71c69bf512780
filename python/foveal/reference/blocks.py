"""Block masks, as the boolean [B or 1, H or 1, Lq, Lk] masks that they stand for.

Each function has the arguments of the `BlockMask` constructor that it is named after, and `shape`,
which is (Lq, Lk).
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import to_numpy

Block: TypeAlias = int | tuple[int, int]
Mask: TypeAlias = NDArray[np.bool_]


def block_sides(block: Block) -> tuple[int, int]:
    return (block, block) if isinstance(block, int) else block


def mask_from_blocks(
    keep: Any, *, shape: tuple[int, int], block: Block, kv_block_sizes: Any = None
) -> Mask:
    block_rows, block_keys = block_sides(block)
    column, slot = np.divmod(np.arange(shape[1]), block_keys)
    by_key = to_numpy(keep).take(column, axis=-1)
    if kv_block_sizes is not None:
        by_key = by_key & (slot < to_numpy(kv_block_sizes)[column])
    return by_key.take(np.arange(shape[0]) // block_rows, axis=-2)


def mask_from_indices(indices: Any, counts: Any = None, *, kv_blocks: int, **options: Any) -> Mask:
    indices = to_numpy(indices)
    listed = indices >= 0
    if counts is not None:
        listed = listed & (np.arange(indices.shape[-1]) < to_numpy(counts)[..., None])
    keep = np.zeros((*listed.shape[:-1], kv_blocks), bool, like=indices)
    keep[(*listed.nonzero()[:-1], np.broadcast_to(indices, listed.shape)[listed])] = True
    return mask_from_blocks(keep, **options)


def mask_from_bsr(
    indptr: Any, indices: Any, *, shape: tuple[int, int], block: Block, inner: Any = None
) -> Mask:
    indptr, indices = to_numpy(indptr), to_numpy(indices)
    block_rows, block_keys = block_sides(block)
    rows, columns = len(indptr) - 1, -(-shape[1] // block_keys)
    entries = np.arange(indptr[0], indptr[-1])
    listed = indices[entries] >= 0
    row_of_entry = np.repeat(np.arange(rows), np.diff(indptr))[listed]
    entries = entries[listed]

    blocks = np.zeros((rows, columns, block_rows, block_keys), bool, like=indices)
    contents = True if inner is None else to_numpy(inner)[entries]
    np.logical_or.at(blocks, (row_of_entry, indices[entries]), contents)
    mask = blocks.swapaxes(1, 2).reshape(1, 1, rows * block_rows, columns * block_keys)
    return mask[..., : shape[0], : shape[1]]
