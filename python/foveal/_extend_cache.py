"""The call that include/foveal/extend_cache.h describes. FlashAttention's drop-in makes it."""

from foveal._operation import Operation

_INPUTS = (
    "q", "k", "v", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table",
    "rotary_cos", "rotary_sin",
)  # fmt: skip
_CACHES, _RESULTS = ("k_cache", "v_cache"), ("new_seqlens", "rotated_q")
_OPTIONS = "SymInt cache_length, SymInt window_left, bool rotary_interleaved, bool queries_advance"

EXTEND = Operation("extend_cache", _INPUTS, (*_CACHES, *_RESULTS), _OPTIONS)
# Without new keys, the caches are only read.
CHECK_CACHE = Operation("check_cache", (*_INPUTS, *_CACHES), _RESULTS, _OPTIONS, export=EXTEND.name)
