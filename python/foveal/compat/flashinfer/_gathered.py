"""FlashInfer gathers each block row's keys into a list, and states two kinds of mask over that.

Both become masks inside the blocks, [nnz, R, C], on the device.
"""

import torch
from torch import Tensor

from foveal.compat._indices import IndexCheck
from foveal.compat.flashinfer._attend import unpack_bits


class GatheredKeys:
    def __init__(self, indptr: Tensor, blocks: int, block_rows: int, block_keys: int) -> None:
        device, indptr = indptr.device, indptr.long()
        entries = torch.arange(blocks, device=device)[:, None, None]
        self._block_rows = block_rows
        self._lengths = indptr.diff() * block_keys  # of each block row's list
        self._rows = torch.arange(block_rows, device=device)[:, None]
        self._row_idx = torch.searchsorted(indptr[1:-1].contiguous(), entries, right=True)
        first_places = (entries - indptr[self._row_idx]) * block_keys
        self._places = first_places + torch.arange(block_keys, device=device)

    def causal(self, queries: int) -> Tensor:
        """A block row's last query sees its whole list, and each earlier one sees a key less."""
        heights = (queries - self._row_idx * self._block_rows).clamp(max=self._block_rows)
        return self._places <= self._rows + (self._lengths[self._row_idx] - heights)

    def unpack(self, packed: Tensor, check: IndexCheck) -> Tensor:
        """Each block row has the bits of an [R, list] matrix, padded to whole bytes."""
        sizes = (self._lengths * self._block_rows + 7) // 8 * 8
        check.within("the bits that packed_mask needs", sizes.sum(), len(packed) * 8)
        starts = (sizes.cumsum(0) - sizes)[self._row_idx]
        bit = starts + self._rows * self._lengths[self._row_idx] + self._places
        return unpack_bits(packed)[bit.clamp_(0, len(packed) * 8 - 1)]
