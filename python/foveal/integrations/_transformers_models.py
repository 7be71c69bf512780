"""Tells kinds of model apart, above all those that foveal cannot serve, as they are loaded."""

import functools
import inspect
import sys
from typing import Any, NoReturn

import torch

# These use the attention interface, but first join their mask with a tensor of their own.
EXTEND_THEIR_MASK = ("deepseek_v4",)
# Its bidirectional layers say that they are causal. Eager attention, all it has run, never asks.
FALSELY_CAUSAL = ("BridgeTowerSelfAttention",)
# It names the window that trims its cache, and is meant to see every key that it is given.
FALSELY_WINDOWED = ("DiffusionGemmaDecoderTextAttention",)
_MODEL_PACKAGES = ("transformers.models.", "transformers_modules.")  # built in, and from a hub


def has_its_own_attention(module_name: str) -> bool:
    """Whether a module defines attention layers, none of which can reach the interface."""
    layers = [
        each
        for name, each in vars(sys.modules[module_name]).items()
        if "Attention" in name
        and isinstance(each, type)
        and issubclass(each, torch.nn.Module)
        and each.__module__ == module_name
    ]
    sources = {base.__module__ for layer in layers for base in layer.__mro__}
    return bool(layers) and not any(
        "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[source]) for source in sources
    )


def _origin(model: Any) -> str | None:
    """The module that defines the model, or the class that a user derived it from."""
    modules = (base.__module__ for base in type(model).__mro__)
    return next((name for name in modules if name.startswith(_MODEL_PACKAGES)), None)


def why_not_served(model: Any) -> str | None:
    config = model.config
    if config.model_type in EXTEND_THEIR_MASK:
        return "computes with its attention mask itself"
    # One name goes to every part of a composite model, and its other parts may well take it.
    if config.sub_configs or config.base_config_key:
        return None
    if (origin := _origin(model)) and has_its_own_attention(origin):
        return "has attention code of its own"
    return None


def refuse_in_class_tables(model: Any, implementation: str) -> None:
    """Some parts of composite models look their class up by name, and would raise a KeyError."""
    if (origin := _origin(model)) is None:
        return

    def refuse(config: Any, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"the part with a {type(config).__name__} has attention code of its own, so"
            f' attn_implementation="{implementation}" cannot serve it; load the model without that'
            " argument, or give a dict with an implementation for each sub-config"
        )

    for name, table in vars(sys.modules[origin]).items():
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
            table.setdefault(implementation, refuse)


@functools.cache
def names_used_by(layer_class: type) -> frozenset[str]:
    """The globals and attributes that the methods of a layer's class mention."""
    bases = [base for base in layer_class.__mro__ if not base.__module__.startswith("torch.")]
    members = (each for base in bases for each in vars(base).values())
    methods = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    codes = (method.__code__ for method in methods if inspect.isfunction(method))
    return frozenset(name for code in codes for name in code.co_names)


def is_causal_layer(layer: torch.nn.Module) -> bool:
    return bool(getattr(layer, "is_causal", False)) and type(layer).__name__ not in FALSELY_CAUSAL


def layer_window(layer: torch.nn.Module, sliding_window: int | None) -> int | None:
    return None if type(layer).__name__ in FALSELY_WINDOWED else sliding_window


def is_image_or_audio_layer(layer: torch.nn.Module) -> bool:
    role = getattr(getattr(layer, "config", None), "base_config_key", None)
    return role in ("vision_config", "audio_config")
