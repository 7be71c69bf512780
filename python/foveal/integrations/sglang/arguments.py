"""What choosing foveal does to SGLang's arguments. Each function wraps a step of their resolution.

`args` keeps what the user gave, and a view of it shows what has been decided since.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    resolving_view,
    use_mla_backend,
)
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, hybrid_kda_config
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode, read_ragged_verify_mode

from foveal_plugins.sglang import NAME

Step = Callable[[Any], None]

_log = logging.getLogger(__name__)

_BACKENDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DELTA_PHASES = tuple(f"linear_attn_{phase}_backend" for phase in ("prefill", "decode", "verify"))
# These ask for something that only SGLang's delta rule has.
_STOCK_DELTA_FLAGS = (
    "enable_deterministic_inference",
    "enable_linear_replayssm",
    "enable_linear_replayssm_spec",
)
# SGLang holds these to a closed list of the back ends that have sinks or windows.
_LISTED_MODELS = (
    "Exaone4ForCausalLM",
    "ExaoneMoEForCausalLM",
    "ExaoneMoeForCausalLM",
    "FlintForCausalLM",
    "GptOssForCausalLM",
)
_UNSUPPORTED_FLAGS = (
    "dllm_algorithm",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_mis",
    "enable_prefill_cp",
    "enable_unified_memory",
)
_CACHE_TYPES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_CHAIN_ALGORITHMS = ("DFLASH", "DSPARK", "EAGLE", "EAGLE3", "STANDALONE")


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"The attention back end foveal does not support {what}. "
        "Choose another with --attention-backend."
    )


def leave_latent_attention(args: Any, step: Step) -> None:
    """In a model with KDA layers, SGLang chooses the back end of the MLA layers between them."""
    if _chosen(args) and use_mla_backend(args):
        if hybrid_kda_config(model_config_of(args)) is None or not _serves_the_model(args):
            raise refusal("latent attention (MLA)")
        _log.warning("foveal serves this model's KDA layers, and leaves its MLA layers to SGLang.")
        declare_resolution(args, NAME, **dict.fromkeys(_chosen(args)))
    step(args)


def admit_model(args: Any, step: Step) -> None:
    """Passes a closed list under the name of Triton's back end, which has the same features."""
    is_listed = model_config_of(args).hf_config.architectures[0] in _LISTED_MODELS
    fields = _chosen(args) if is_listed else []
    declare_resolution(args, NAME, **dict.fromkeys(fields, "triton"))
    step(args)
    declare_resolution(args, NAME, **dict.fromkeys(fields, NAME))


def take_delta_layers(args: Any, step: Step) -> None:
    model = model_config_of(args)
    if _serves_the_model(args) and (hybrid_gdn_config(model) or hybrid_kda_config(model)):
        if reason := next(_reasons_for_stock_delta(args), None):
            _log.warning("The linear attention layers stay on SGLang's kernels, for %s.", reason)
        else:
            # Not linear_attn_backend: SGLang caches states in mid-prompt only while that is triton.
            declare_resolution(args, NAME, **dict.fromkeys(_DELTA_PHASES, NAME))
    step(args)


def refuse_unsupported(args: Any, step: Step) -> None:
    step(args)
    if what := next(_unsupported(args), None):
        raise refusal(what)


def _chosen(args: Any) -> list[str]:
    return [field for field in _BACKENDS if getattr(args, field) == NAME]


def _serves_the_model(args: Any) -> bool:
    """Rather than one phase of its softmax layers."""
    return bool(args.attention_backend == NAME or attention_backends_of(args) == (NAME, NAME))


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _reasons_for_stock_delta(args: Any) -> Iterator[str]:
    if args.linear_attn_backend != "triton":  # its default
        yield _flag("linear_attn_backend")
    yield from (_flag(field) for field in _DELTA_PHASES if getattr(args, field))
    yield from (_flag(name) for name in _STOCK_DELTA_FLAGS if getattr(resolving_view(args), name))
    if getattr(model_config_of(args).hf_config, "gdn_round_beta_to_input_dtype", False):
        yield "the model's gdn_round_beta_to_input_dtype"


def _unsupported(args: Any) -> Iterator[str]:
    view, model = resolving_view(args), model_config_of(args)
    yield from (_flag(field) for field in _UNSUPPORTED_FLAGS if getattr(view, field))
    for field in ("attn_cp_size", "dcp_size"):
        if (size := getattr(view, field) or 1) > 1:
            yield f"context parallelism ({_flag(field)} {size})"
    for field in ("kv_cache_dtype", "speculative_draft_kv_cache_dtype"):
        if getattr(view, field) not in _CACHE_TYPES:
            yield f"{_flag(field)} {getattr(view, field)}"
    if (algorithm := view.speculative_algorithm) is not None:
        if algorithm not in _CHAIN_ALGORITHMS:
            yield f"--speculative-algorithm {algorithm}"
        if view.speculative_eagle_topk > 1:
            yield f"trees of drafts (--speculative-eagle-topk {view.speculative_eagle_topk})"
        if read_ragged_verify_mode() is not RaggedVerifyMode.STATIC:
            yield "an SGLANG_RAGGED_VERIFY_MODE other than static"
    if model.is_encoder_decoder:
        yield "cross-attention (an encoder-decoder model)"
    if model.is_multimodal and "Gemma3ForConditionalGeneration" in model.hf_config.architectures:
        yield "image tokens that see each other (Gemma 3 with --enable-multimodal)"
