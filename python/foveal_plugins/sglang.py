"""Adds `--attention-backend foveal` to SGLang."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

NAME = "foveal"

# The steps of SGLang's start-up that foveal joins, and its functions for them.
_STEPS = {
    "handle_cuda_graph_config": "leave_latent_attention",
    "handle_model_specific_adjustments": "admit_model",
    "handle_linear_attn_backend": "take_delta_layers",
    "handle_speculative_decoding": "refuse_unsupported",
}


def register() -> None:
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention import attention_registry
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    choices.add_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    attention_registry.register_attention_backend(NAME)(_create_backend)
    for step, function in _STEPS.items():
        register_resolution_hook(step)(_if_chosen(function))
    # SGLang's own registry of these serves only other platforms than its own.
    HookRegistry.register(
        f"{attention_registry.__name__}._create_linear_attention_backend",
        _create_linear_backend,
        HookType.AROUND,
    )


def _load(module: str) -> Any:
    return import_module(f"foveal.integrations.sglang.{module}")


def _if_chosen(function: str) -> Callable[[Any, Any], None]:
    def hook(args: Any, step: Callable[[Any], None]) -> None:
        backends = (
            args.attention_backend,
            args.prefill_attention_backend,
            args.decode_attention_backend,
            args.speculative_draft_attention_backend,
        )
        if NAME in backends:
            getattr(_load("arguments"), function)(args, step)
        else:
            step(args)

    return hook


def _create_backend(runner: Any) -> Any:
    _load("drafts").register()
    backend = _load("attention").FovealBackend(runner)
    backend.check_model(runner)
    return backend


def _create_linear_backend(create: Any, runner: Any, stock: type) -> Any:
    from sglang.srt.runtime_context import get_exec

    if get_exec().mamba.linear_attn_prefill_backend == NAME:
        stock = _load("delta").BACKENDS.get(stock, stock)
    return create(runner, stock)
