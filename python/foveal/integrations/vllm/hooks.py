"""Reaches the layers that vLLM's choice of an attention back end does not govern."""

import functools
import importlib
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from foveal.integrations.vllm.attention import refusal
from foveal_plugins.vllm import NAME, is_chosen

# By name, because importing vLLM's classes would import whole models, with their dependencies.
_MIXINS = {
    "QwenGatedDeltaNetAttention": ("delta_layers", "GatedDeltaNet"),
    "KimiGatedDeltaNetAttention": ("delta_layers", "KimiDelta"),
    "KimiK3DeltaAttention": ("delta_layers", "KimiDelta"),
    "MiniMaxM3SparseAttention": ("sparse", "SparseLayer"),
}


def adapt_engine(config: Any) -> None:
    if not (current_platform.is_cuda() or current_platform.is_out_of_tree()):
        raise refusal(f"vLLM's platform {current_platform.device_name}")
    if config.model_config.is_diffusion:
        raise refusal("diffusion language models, which choose a causal mask for each request")
    extras = config.additional_config
    if isinstance(extras, dict) and extras.get("decode_backend") == "latency_specialized":
        raise refusal("decode_backend=latency_specialized, which has its own kernels")
    _install_hooks()


@functools.cache
def _install_hooks() -> None:
    """Each hook looks at the configuration again, since a process may start several engines."""
    select = selector._cached_get_attn_backend

    def select_but_for_mla(backend: Any, attn_selector_config: Any, **options: Any) -> Any:
        if attn_selector_config.use_mla and backend is not None and backend.name == NAME:
            backend = None
        return select(backend, attn_selector_config, **options)

    def new_layer(cls: type, *_: Any, **__: Any) -> Any:
        return object.__new__(
            _adapted(cls) if is_chosen(get_current_vllm_config_or_none()) else cls
        )

    selector._cached_get_attn_backend = select_but_for_mla
    AttentionLayerBase.__new__ = staticmethod(new_layer)


@functools.cache
def _adapted(cls: type) -> type:
    for base in cls.__mro__:
        if base.__name__ in _MIXINS:
            module, name = _MIXINS[base.__name__]
            mixin = getattr(importlib.import_module(f"{__package__}.{module}"), name)
            return cls if issubclass(cls, mixin) else type(cls.__name__, (mixin, cls), {})
    return cls
