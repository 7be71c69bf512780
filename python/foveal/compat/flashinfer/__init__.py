"""FlashInfer's prefill, decode, block-sparse wrapper and merges, for torch tensors on any device.

As in FlashInfer, an LSE is in base 2, except from the wrapper's back ends for Video Sparse
Attention. Arguments that only affect FlashInfer's speed or its position encodings, or that repeat
what a plan's offsets say, are accepted and have no effect. docs/moving/flashinfer.md lists them.
"""

from foveal.compat.flashinfer import cascade, decode, prefill, sparse, utils
from foveal.compat.flashinfer.cascade import merge_state, merge_state_in_place, merge_states
from foveal.compat.flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    single_decode_with_kv_cache,
)
from foveal.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from foveal.compat.flashinfer.sparse import BlockSparseAttentionWrapper

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BlockSparseAttentionWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "cascade",
    "decode",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "prefill",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "sparse",
    "utils",
]
