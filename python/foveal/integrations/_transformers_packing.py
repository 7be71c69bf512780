"""Finds the documents of a packed batch as a model is called, and tells its layers.

transformers looks for them only when there is no cache, and tells only softmax attention.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel, masking_utils

from foveal.integrations import _transformers_mixers as mixers
from foveal.integrations._transformers_documents import (
    KEYWORD,
    Documents,
    cannot_keep_apart,
    is_in_graph,
    refuse_any,
    restarts_of_offsets,
    restarts_of_positions,
    running,
)
from foveal.integrations._transformers_mask import Visibility
from foveal.integrations._transformers_models import is_image_or_audio_layer
from foveal.integrations._transformers_pages import STEP

_SIGNS = ("position_ids", "cu_seq_lens_q", "seq_idx")  # of packing

# Attributes of a cache that a packed batch has filled
RESUMED = "foveal_last_document"  # where it starts
INCOMPLETE = "foveal_lacks_states"  # the name of a layer that has left no state in it
WAS_PACKED = "foveal_was_packed"  # on the device, if a graph could not tell; if not, nothing lacks


def parameters_of(model: Any) -> tuple[tuple[str, ...], bool]:
    """The names of the parameters of `forward`, and whether it takes any other keyword."""
    forward = type(model).forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    code = forward.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return names, bool(code.co_flags & inspect.CO_VARKEYWORDS)


def is_callers_pattern(mask: Any) -> bool:
    """Whether the caller says which keys each query sees, so that packing is theirs to express."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    return any(isinstance(each, Tensor) and each.ndim > 2 for each in masks)


def real_tokens(mask: Any, past: int | Tensor, tokens: int) -> Tensor | None:
    """[B, S]: the tokens of this step that are no padding."""
    if isinstance(mask, dict):
        mask = next((each for each in mask.values() if isinstance(each, Visibility)), None)
    if isinstance(mask, Visibility):
        mask = mask.padding
    if not isinstance(mask, Tensor) or mask.shape[1] < tokens:
        return None
    places = torch.arange(tokens, device=mask.device) + past
    return mask[:, places.clamp(max=mask.shape[1] - 1)].bool()


def text_positions(given: dict[str, Any], states: Tensor) -> Tensor | None:
    """[B, S]. Other shapes place tokens in an image or a video, and restart for that."""
    positions = given.get("position_ids")
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3 and len(positions) == 4:  # the text's, then time, height and width
        positions = positions[0]
    batch, tokens = states.shape[:2]
    fits = positions.shape in ((1, tokens), (batch, tokens), (tokens,))
    return positions.to(states.device).expand(batch, tokens) if fits else None


def find_restarts(given: dict[str, Any], states: Tensor, past: int | Tensor) -> Tensor | None:
    """[B, S - 1], by whichever of a flattening collator's results the model was given."""
    batch, tokens = states.shape[:2]
    if tokens == 1:
        return None
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        return restarts_of_offsets(offsets.to(states.device), batch, tokens)
    if isinstance(numbers := given.get("seq_idx"), Tensor):
        return (numbers.to(states.device).diff() != 0).expand(batch, -1)
    if (positions := text_positions(given, states)) is None:
        return None
    real = real_tokens(given.get("attention_mask"), past, tokens)
    return restarts_of_positions(positions, None if real is None else real.to(states.device))


def first_document(
    given: dict[str, Any], states: Tensor, past: int | Tensor, stored: Tensor | None
) -> Tensor:
    """[B, 1]: where the document starts that this step begins with."""
    start = states.new_zeros((len(states), 1), dtype=torch.long) + past
    resumed = torch.zeros_like(start) if stored is None else stored.minimum(start)  # after a reset
    positions = text_positions(given, states)
    return resumed if positions is None else start.where(positions[:, :1] == 0, resumed)


def find_documents(given: dict[str, Any], cache: Cache | None) -> Documents | None:
    """None if each row is one sequence. A step of one token never waits for the device."""
    states = given.get("input_ids")
    states = given.get("inputs_embeds") if states is None else states
    if not isinstance(states, Tensor) or states.ndim < 2 or states.shape[1] == 0:
        return None
    tokens, stored = states.shape[1], getattr(cache, RESUMED, None)
    if stored is None and (tokens == 1 or all(given.get(name) is None for name in _SIGNS)):
        return None
    past: Any = 0 if cache is None else cache.get_seq_length()
    unread = is_in_graph(states)
    if isinstance(past, Tensor):  # a static cache's, to which the layers will add in place
        past = past.to(states.device, copy=True)
    if stored is not None and tokens > 1 and not unread and past == 0:  # the cache was reset
        stored = vars(cache)[RESUMED] = vars(cache)[INCOMPLETE] = None
    if layer := getattr(cache, INCOMPLETE, None):
        message = cannot_keep_apart(f"the cache of {layer}, for a further step")
        if (was_packed := getattr(cache, WAS_PACKED, None)) is None:
            raise NotImplementedError(message)
        torch._assert_async(~was_packed, message)

    restarts, offsets = find_restarts(given, states, past), given.get("cu_seq_lens_q")
    if stored is None and (
        restarts is None or not (unread or offsets is not None or restarts.any())
    ):
        return None
    if restarts is None:
        restarts = states.new_zeros((len(states), tokens - 1), dtype=torch.bool)
    mask = given.get("attention_mask")
    documents = Documents(restarts, past, unread=unread, masked_by_caller=is_callers_pattern(mask))
    # An encoder's ids may restart for the second sentence of a pair, which comes with a mask.
    has_mask = isinstance(mask, Tensor)
    documents.causal_only = has_mask or given.get("encoder_hidden_states") is not None
    if isinstance(past, Tensor) or past != 0:
        if stored is not None or not unread:
            documents.resumed = first_document(given, states, past, stored)
    elif not (unread and (has_mask or getattr(cache, "is_compileable", False))):
        documents.offsets = documents.find_offsets() if offsets is None else offsets
        documents.are_given = offsets is not None
    return documents


def remember(documents: Documents, cache: Cache, recurrent: list[torch.nn.Module]) -> None:
    """Leaves on the cache what a further step needs, to continue the last document alone."""
    if recurrent:
        setattr(cache, INCOMPLETE, type(recurrent[0]).__name__)
        setattr(cache, WAS_PACKED, documents.restarts.any() if documents.unread else None)
    elif documents.masked_by_caller or (documents.offsets is None and documents.resumed is None):
        return
    start, stored = documents.firsts()[:, -1:], getattr(cache, RESUMED, None)
    if stored is not None and stored.shape == start.shape:
        stored.copy_(start)  # a graph may hold its address
    else:
        setattr(cache, RESUMED, start.clone())


def for_stock_attention(model: Any, documents: Documents, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords that keep documents apart in a routed model's softmax layers, if not ours."""
    config, (batch, tokens) = model.config, documents.shape
    kinds = set(getattr(config, "layer_types", ()))
    is_indexed = not kinds <= {"linear_attention", "full_attention", "sliding_attention"}
    is_static = getattr(cache_among(given.values()), "is_compileable", False)
    # An indexer reads the offsets of one row, and in transformers 5.17 none at all.
    can_index = batch == 1 and hasattr(masking_utils, "create_compression_mask")
    if given.get("attention_mask") is not None or is_static or (is_indexed and not can_index):
        documents.require_one(f"the {config._attn_implementation} layers of {type(model).__name__}")
    offsets = documents.find_offsets().int()
    longest = max(end - start for start, end in itertools.pairwise(documents.bounds or ()))
    keywords: dict[str, Any] = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    keywords |= {"max_length_q": longest, "max_length_k": longest}
    if not is_indexed:  # without a cache, transformers makes masks that keep them apart
        states = offsets.new_empty((batch, tokens, 0), dtype=model.dtype)
        positions = documents.places() - documents.firsts()
        masks = masking_utils.create_masks_for_generate(config, states, None, None, positions)
        keywords["attention_mask"] = masks
    return keywords


def cache_among(values: Any) -> Cache | None:
    return next((each for each in values if isinstance(each, Cache)), None)


def call_in(documents: Documents | None, call: Callable[[], Any]) -> Any:
    outer, was_searched = running.documents, running.is_searched
    running.documents, running.is_searched = documents, True
    try:
        return call()
    finally:
        running.documents, running.is_searched = outer, was_searched
        if documents is not outer:
            running.of_block = None


def leave_to_documents(sequence_ids: Tensor) -> bool:
    """Takes over the packing that transformers has found in a graph, and returns whether it could.

    It cannot read the ids there, and would wrap its mask in closures that cannot be traced.
    """
    documents, cuts = running.documents, sequence_ids.diff() != 0
    if documents is None:
        if running.is_searched:
            refuse_any(cuts, cannot_keep_apart("a graph that makes their position_ids itself"))
        return running.is_searched
    if (
        documents.offsets is None
        or documents.masked_by_caller
        or cuts.shape != documents.restarts.shape
    ):
        return False
    if not documents.are_given:  # it also cuts where ids skip or repeat
        documents.offsets = Documents(documents.restarts | cuts).find_offsets()
    return True


def call_with_documents(
    call: Callable[..., Any], model: Any, args: Any, kwargs: dict[str, Any], attends: bool
) -> Any:
    """Calls a model. `attends` says whether its softmax attention is foveal's."""
    if STEP in kwargs:  # continuous batching keeps its requests apart itself
        return call(model, *args, **kwargs)
    kwargs.pop(KEYWORD, None)  # an inner model may have other tokens, and looks for itself
    if running.documents is not None:
        running.documents.reached.add(id(model))
    names, takes_keywords = parameters_of(model)
    given = dict(zip(names, args, strict=False)) | kwargs
    cache, documents = cache_among(given.values()), None
    if model.base_model is model and not is_image_or_audio_layer(model):
        decides = attends and not is_callers_pattern(given.get("attention_mask"))
        if decides or mixers.has_mixers(model):
            documents = find_documents(given, cache)
    name = type(model).__name__
    if documents is not None and "position_ids" in given and "position_ids" not in names:
        if not any(isinstance(child, PreTrainedModel) for child in model.children()):
            documents.require_one(f"{name}, which takes no position_ids")
        documents = None
    if documents is None:
        return call_in(None, lambda: call(model, *args, **kwargs))

    recurrent = mixers.prepare(model, documents, attends)
    if (
        recurrent
        and not attends
        and not documents.masked_by_caller
        and not model.config.sub_configs
    ):
        args, kwargs = (), given | for_stock_attention(model, documents, given)
    if takes_keywords:
        kwargs[KEYWORD] = documents
    output = call_in(documents, lambda: call(model, *args, **kwargs))
    told = recurrent if documents.mixer_offsets is None else []
    missed = [type(layer).__name__ for layer in told if id(layer) not in documents.reached]
    if missed or (attends and not documents.reached):
        layer = missed[0] if missed else "attention"
        documents.require_one(f"{name}, which passes no keywords to its {layer}")

    if cache is None and isinstance(output, dict | tuple):
        cache = cache_among(output.values() if isinstance(output, dict) else output)
    if cache is not None and (attends or recurrent):
        remember(documents, cache, recurrent)
    return output
