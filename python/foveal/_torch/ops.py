"""The table of ops. Importing this registers them."""

from foveal._attention import ATTENTION
from foveal._backward import ATTENTION_BACKWARD, VIDEO_BACKWARD
from foveal._delta_backward import DELTA_BACKWARD
from foveal._delta_rule import DELTA_RULE
from foveal._extend_cache import CHECK_CACHE, EXTEND
from foveal._latent import APPEND_LATENT, LATENT
from foveal._operation import EAGER_OPS
from foveal._paged import APPEND, ATTEND, RANK, SELECT
from foveal._quantize import QUANTIZE, QUANTIZE_BY
from foveal._select_tokens import SCORE_TOKENS, SELECT_TOKENS
from foveal._short_conv import SHORT_CONV, SHORT_CONV_BACKWARD
from foveal._torch import eager_attention, gradients, merge, results, short_conv
from foveal._torch.registry import define_backward, define_functional, define_mutating
from foveal._video import VIDEO

_TYPED = "ScalarType? dtype, bool heads_first"

# An op's name is that of the function which allocates its results.
_FORWARD = (
    (results.attention, ATTENTION, ("out", "lse"), f"{_TYPED}, bool deterministic"),
    (
        results.attention_state,
        ATTENTION,
        ("out", "row_max", "row_sum"),
        f"{_TYPED}, bool deterministic",
    ),
    (
        results.video_sparse_attention,
        VIDEO,
        VIDEO.outputs,
        "bool heads_first, bool deterministic, bool keep_fine",
    ),
    (results.quantize, QUANTIZE, QUANTIZE.outputs, "ScalarType dtype, SymInt[] scale_shape"),
    (results.quantize_by, QUANTIZE_BY, QUANTIZE_BY.outputs, "ScalarType dtype"),
    (results.paged_attention, ATTEND, ATTEND.outputs, ""),
    (results.latent_attention, LATENT, ("out", "lse"), ""),
    (results.select_blocks, SELECT, ("out",), ""),
    (results.select_tokens, SELECT_TOKENS, ("out",), ""),
    (
        short_conv.short_conv,
        SHORT_CONV,
        SHORT_CONV.outputs,
        "bool output_final_state, SymInt? state_columns",
    ),
    (results.delta_rule, DELTA_RULE, ("out", "final_state"), "bool output_final_state"),
    (
        results.delta_rule_saving,
        DELTA_RULE,
        ("out", "final_state", "saved"),
        "bool output_final_state",
    ),
)
_BACKWARD = (
    (results.attention_backward, ATTENTION_BACKWARD, f"{_TYPED}, bool mask_gradient"),
    (
        results.video_sparse_attention_backward,
        VIDEO_BACKWARD,
        "bool gate_gradient, bool heads_first",
    ),
)
OPERATIONS = (
    ATTENTION, ATTENTION_BACKWARD, VIDEO, VIDEO_BACKWARD, QUANTIZE, QUANTIZE_BY, ATTEND, SELECT,
    RANK, APPEND, EXTEND, CHECK_CACHE, DELTA_RULE, DELTA_BACKWARD, SHORT_CONV, SHORT_CONV_BACKWARD,
    LATENT, APPEND_LATENT, SELECT_TOKENS, SCORE_TOKENS,
)  # fmt: skip

for allocate, operation, outputs, options in _FORWARD:
    define_functional(allocate.__name__, operation, outputs, allocate, options)
for allocate, operation, options in _BACKWARD:
    define_functional(
        operation.name, operation, operation.outputs, allocate, options, gradients.prepare_backward
    )
define_functional(
    DELTA_BACKWARD.name,
    DELTA_BACKWARD,
    DELTA_BACKWARD.outputs,
    results.delta_rule_backward,
    "bool state_gradient, bool A_log_gradient, bool dt_bias_gradient",
    gradients.prepare_d_out,
)
define_functional(
    SHORT_CONV_BACKWARD.name,
    SHORT_CONV_BACKWARD,
    SHORT_CONV_BACKWARD.outputs,
    short_conv.short_conv_backward,
)
for operation in OPERATIONS:
    define_mutating(operation)
merge.define()

define_backward("attention", gradients.attention)
EAGER_OPS["record_attention"] = eager_attention.record
define_backward("attention_state", gradients.attention_state, constants=("row_max",))
define_backward(SHORT_CONV.name, short_conv.gradients, choose=short_conv.choose_saved)
define_backward(
    VIDEO.name,
    gradients.video_sparse_attention,
    constants=("fine", "lse", "selected"),
    choose=gradients.choose_video_results,
)
# The first serves a graph that was captured without gradients, and is trained afterwards.
define_backward("delta_rule", gradients.delta_rule, choose=gradients.drop_delta_results)
define_backward(
    "delta_rule_saving",
    gradients.delta_rule,
    constants=("saved",),
    choose=gradients.drop_delta_results,
)
