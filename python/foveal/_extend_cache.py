"""The call that include/foveal/extend_cache.h describes. FlashAttention's drop-in makes it."""

from foveal._operation import Operation

EXTEND = Operation(
    "extend_cache",
    (
        "q", "k", "v", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table",
        "rotary_cos", "rotary_sin",
    ),
    ("k_cache", "v_cache", "new_seqlens", "rotated_q"),
    "SymInt cache_length, SymInt window_left, bool rotary_interleaved, bool queries_advance",
)  # fmt: skip
