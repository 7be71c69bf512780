"""Keeps packed documents apart in layers that mix tokens by a convolution or a recurrence."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from foveal.integrations import _transformers_delta as delta
from foveal.integrations._transformers_documents import KEYWORD, Documents, is_capturing, running
from foveal.integrations._transformers_models import names_used_by

# What a layer calls to carry a state from token to token
_STATEFUL_CALLS = {"update_conv_state", "update_recurrent_state", "set_linear_cache"}
_PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")

_has_mixers: "weakref.WeakKeyDictionary[torch.nn.Module, bool]" = weakref.WeakKeyDictionary()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def role_of(layer_class: type) -> str:
    names = names_used_by(layer_class)
    if "ALL_ATTENTION_FUNCTIONS" in names:
        return "attention"
    return "mixer" if names & _STATEFUL_CALLS or delta.calls_a_rule(layer_class) else "other"


def is_mixer(layer: torch.nn.Module) -> bool:
    role = role_of(type(layer))
    convolves = any(isinstance(child, torch.nn.Conv1d) for child in layer.children())
    return bool(role == "mixer" or (role == "other" and convolves))


def mixers_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """An inner model is left out, since it is prepared when it is called."""
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from [child] if is_mixer(child) else mixers_in(child)


def has_mixers(model: Any) -> bool:
    if torch.compiler.is_compiling():
        return len(list(mixers_in(model))) > 0  # torch 2.11 cannot trace bool() of it
    if model not in _has_mixers:
        _has_mixers[model] = bool(list(mixers_in(model)))
    return _has_mixers[model]


def prepare(model: Any, documents: Documents, attends: bool) -> list[torch.nn.Module]:
    """Returns the model's mixers, if they have to keep documents apart."""
    if documents.shape[1] == 1 or not has_mixers(model):
        return []
    if documents.unread and (documents.offsets is None or is_capturing(documents.restarts)):
        documents.require_one(f"{type(model).__name__}'s recurrent layers, in such a graph")
        return []
    if torch.compiler.is_compiling() and attends:
        layers = list(mixers_in(model))
        if all(delta.takes_offsets(layer) for layer in layers):
            documents.mixer_offsets = documents.offsets
            return layers
    return _prepare(model, documents)  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _prepare(model: Any, documents: Documents) -> list[torch.nn.Module]:
    if not documents.restarts.any():
        return []
    layers = list(mixers_in(model))
    if documents.past != 0:
        documents.require_one(f"{type(layers[0]).__name__}, whose cache is not empty")
    documents.unread = False
    documents.bounds = documents.find_offsets().tolist()
    for layer in layers:
        type(layer).__call__ = call_by_document  # type: ignore[method-assign]
        documents.mixers.add(id(layer))
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            watch(block)
    return layers


def watch(block: Any) -> None:
    """Not every block passes its keywords on to its mixer, so this notes them, in replays too."""
    if note_documents not in block._forward_pre_hooks.values():
        block.register_forward_pre_hook(note_documents, with_kwargs=True)
    checkpoint = getattr(block, "_gradient_checkpointing_func", None)
    if (
        checkpoint is not None
        and getattr(checkpoint, "func", None) is not checkpoint_with_documents
    ):
        block._gradient_checkpointing_func = functools.partial(
            checkpoint_with_documents, checkpoint
        )


def checkpoint_with_documents(checkpoint: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    documents = running.of_block

    def replay(*inputs: Any, **keywords: Any) -> Any:
        outer, running.of_block = running.of_block, documents
        try:
            return forward(*inputs, **keywords)
        finally:
            running.of_block = outer

    return checkpoint(replay, *args, **kwargs)


def note_documents(_block: torch.nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    if running.of_block is not (documents := kwargs.get(KEYWORD)):
        running.of_block = documents


def call_by_document(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The `__call__` of a mixer's class, from the first packed batch on."""
    documents = kwargs.pop(KEYWORD, running.of_block)
    if documents is not None and documents.mixer_offsets is not None:
        kwargs[KEYWORD] = documents
    if documents is None or documents.bounds is None or id(layer) not in documents.mixers:
        return torch.nn.Module.__call__(layer, *args, **kwargs)
    return _call_by_document(layer, documents, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_by_document(layer: Any, documents: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    documents.reached.add(id(layer))
    kwargs = {name: each for name, each in kwargs.items() if name not in _PACKING_KEYWORDS}

    def call(start: int, end: int, **keywords: Any) -> Any:
        def part(value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:2] == documents.shape:
                return value.flatten(0, 1)[None, start:end]
            return None if isinstance(value, Cache) else value  # it has one state for each row

        parts = {name: part(value) for name, value in kwargs.items()}
        if "use_cache" in parts:  # RecurrentGemma's layers hold their states themselves
            parts["use_cache"] = False
        return torch.nn.Module.__call__(layer, *map(part, args), **parts, **keywords)

    bounds = documents.bounds
    if delta.takes_offsets(layer):
        offsets = documents.find_offsets() if documents.offsets is None else documents.offsets
        bounds, results = [0, bounds[-1]], [call(0, bounds[-1], cu_seq_lens_q=offsets)]
    else:
        results = [call(start, end) for start, end in itertools.pairwise(bounds)]
    shapes = [(1, end - start) for start, end in itertools.pairwise(bounds)]

    def joined(*parts: Any) -> Any:
        if [tuple(getattr(part, "shape", ()))[:2] for part in parts] != shapes:
            return None  # a final state
        return torch.cat(parts, 1)[0].unflatten(0, documents.shape)

    return tree_map(joined, *results)
