"""FlashInfer's single prefill, block-sparse wrapper and merges, for torch tensors on any device.

As in FlashInfer, an LSE is in base 2, except from the wrapper's back ends for Video Sparse
Attention. `use_fp16_qk_reduction`, `enable_pdl`, `kv_splits`, `use_clc` and the workspace only
affect FlashInfer's speed, and `rope_scale` and `rope_theta` only its position encodings, so they
are accepted and have no effect.
"""

from foveal.compat.flashinfer import cascade, prefill, sparse, utils
from foveal.compat.flashinfer.cascade import merge_state, merge_state_in_place, merge_states
from foveal.compat.flashinfer.prefill import (
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from foveal.compat.flashinfer.sparse import BlockSparseAttentionWrapper

__all__ = [
    "BlockSparseAttentionWrapper",
    "cascade",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "prefill",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "sparse",
    "utils",
]
