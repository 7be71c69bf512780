"""A step's requests as `paged_attention` takes them, worked out once for all layers.

Nothing here waits for the device or keeps a buffer, so a CUDA graph can record all of it.
"""

import math
from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.attention.trtllm_mha_page_table import build_trtllm_mha_page_table
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.platforms import current_platform
from torch import Tensor

_LARGEST_PAGE = 4096  # of SGLang's kernel for tables
_WIDTHS = (4096, 32768)  # in tokens. They are few, since Triton compiles that kernel for each.


class Batch(NamedTuple):
    """`tables` and `slots` have an entry for the main pool, and then one for any window pool."""

    seq_lens: Tensor
    cu_seqlens_q: Tensor | None
    request_tokens: int
    tables: list[Tensor]
    slots: list[Tensor]


def without_padding(slots: Tensor) -> Tensor:
    """SGLang sends all padding to slot 0, but foveal lets no two writers share a slot."""
    return torch.threshold(slots, 0, -1)


class Pages:
    """Finds requests' pages in SGLang's table, which has a slot for every token."""

    def __init__(self, runner: Any) -> None:
        self._requests, self._pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.has_window_pool: bool = self._pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        # A page's slots are adjacent, so a page of any size is a row of pages of this one.
        self.size = math.gcd(runner.page_size, _LARGEST_PAGE)

    def slots(self, slots: Tensor) -> list[Tensor]:
        pools = [slots]
        if self.has_window_pool:
            pools.append(self._pool.full_to_swa_index_mapping[slots])
        return [without_padding(each) for each in pools]

    def tables(self, requests: Tensor, seq_lens: Tensor, longest: int | None) -> list[Tensor]:
        """`longest` bounds the lengths. Without it, the tables are as wide as the context."""
        slots = self._requests.req_to_token
        firsts = slots[:, : longest : self.size]
        to_window = self._pool.full_to_swa_index_mapping if self.has_window_pool else None
        if not current_platform.capabilities.supports_triton:
            firsts = firsts[requests]
            pools = [firsts] if to_window is None else [firsts, to_window[firsts].int()]
            return [each // self.size for each in pools]

        room = slots.shape[1]
        if longest is not None:
            room = next((width for width in _WIDTHS if longest <= width < room), room)
            seq_lens = seq_lens.clamp(max=room)
        # The kernel writes only the entries that a request has, and foveal reads no other.
        shape = len(requests), -(-room // self.size)
        table = slots.new_empty(shape)
        window_table = None if to_window is None else slots.new_empty(shape)
        build_trtllm_mha_page_table(
            slots, requests, seq_lens, table, self.size, window_table, to_window
        )
        return [each[:, : firsts.shape[1]] for each in (table, window_table) if each is not None]

    def describe(self, batch: Any, longest: int | None = None) -> Batch:
        """Takes any `ForwardBatch` but one that drafts several steps."""
        seq_lens, offsets, tokens = batch.seq_lens, None, 1
        if batch.forward_mode.is_target_verify():
            tokens = batch.spec_info.draft_token_num
            seq_lens = seq_lens + tokens
        elif not batch.forward_mode.is_decode():
            ends = batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
            offsets = torch.nn.functional.pad(ends, (1, 0))
        seq_lens = seq_lens.int()
        tables = self.tables(batch.req_pool_indices, seq_lens, longest)
        return Batch(seq_lens, offsets, tokens, tables, self.slots(batch.out_cache_loc))
