"""Where a batch's queries and keys lie. As in FlashInfer, a plan reads the offsets on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveal.compat._indices import is_readable, require_range
from foveal.compat._parts import offsets_of
from foveal.compat._tensors import require_axes, require_integers, require_shape
from foveal.compat.flashinfer._attend import require_packed_bits, unpack_bits

# A graph keeps its table, so that has room for requests this long, or for the first plan's.
GRAPH_TOKENS = 2**18


def host_offsets(name: str, offsets: Tensor, batch: int | None = None) -> Tensor:
    require_integers(name, require_axes(name, offsets, "B + 1"))
    if len(offsets) == 0 or batch not in (None, len(offsets) - 1):
        wanted = "an entry" if batch is None else f"{batch + 1} entries"
        raise ValueError(f"{name} must have {wanted}, got {len(offsets)}")
    offsets = offsets.to("cpu", torch.int64, copy=True)
    require_range(name, offsets, 2**31 - 1)
    if (offsets.diff() < 0).any():
        raise ValueError(f"{name} must not decrease, got {offsets.tolist()}")
    return offsets


class PageLists(NamedTuple):
    """FlashInfer's CSR form of a table."""

    indptr: Tensor  # on the host
    indices: Tensor
    lengths: Tensor  # in keys, on the host

    @classmethod
    def checked(
        cls, prefix: str, lists: tuple[Tensor, Tensor, Tensor], page_size: int, batch: int | None
    ) -> "PageLists":
        """`prefix` begins the names of the arguments."""
        if page_size < 1:
            raise ValueError(f"page_size must be at least 1, got {page_size}")
        indptr = host_offsets(f"{prefix}indptr", lists[0], batch)
        name, counts = f"{prefix}indices", indptr.diff()
        indices = require_integers(name, require_axes(name, lists[1], "pages"))
        if len(indices) < (listed := int(indptr[-1])):
            raise ValueError(f"{name} must have at least {listed} entries, got {len(indices)}")
        if is_readable(indices):
            require_range(name, indices[int(indptr[0]) : listed], 2**31 - 1)
        name = f"{prefix}last_page_len"
        last = require_integers(name, require_shape(name, lists[2], counts.shape)).cpu()
        require_range(name, last[counts > 0], page_size)
        lengths = ((counts - 1) * page_size + last).clamp_(min=0)
        require_range("the requests' lengths", lengths, 2**31 - 1)
        return cls(indptr, indices[:listed], lengths)

    @property
    def columns(self) -> int:
        return max([1, *self.indptr.diff().tolist()])

    def table(self, device: torch.device) -> Tensor:
        """[B, columns]. Entries past a request's pages are other requests', and are not read."""
        if len(self.indices) == 0:
            return torch.zeros(len(self.lengths), 1, dtype=torch.int32, device=device)
        places = self.indptr[:-1, None].to(device) + torch.arange(self.columns, device=device)
        pages = self.indices.to(device).clamp(-1, 2**31 - 1).int()
        return pages[places.clamp_(max=len(pages) - 1)]


def request_masks(
    mask: Tensor | None, packed: Tensor | None, rows: Tensor, keys: Tensor, device: torch.device
) -> list[Tensor] | None:
    """[1, 1, Lq, Lk] for each request. Packed, each request's bits begin at a whole byte."""
    sizes = rows * keys
    if packed is not None:
        starts = offsets_of((sizes + 7) // 8 * 8)
        bits = unpack_bits(require_packed_bits("packed_custom_mask", packed, int(starts[-1])))
    elif mask is not None:
        starts = offsets_of(sizes)
        bits = require_shape("custom_mask", mask.flatten(), (int(starts[-1]),))
    else:
        return None
    bits = bits.to(device, torch.bool, copy=True)
    shapes = zip(starts.tolist(), rows.tolist(), keys.tolist(), strict=False)
    return [bits[start : start + m * n].view(1, 1, m, n) for start, m, n in shapes]
