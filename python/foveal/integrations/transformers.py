"""Importing this module registers `attn_implementation="foveal"` with transformers."""

import functools
import math
import sys
from dataclasses import replace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

import foveal
from foveal.integrations import _transformers_batching as batching
from foveal.integrations import _transformers_blocks as blocks
from foveal.integrations._transformers_delta import call_routed, is_routing, route_delta_rule
from foveal.integrations._transformers_documents import KEYWORD, running
from foveal.integrations._transformers_mask import Visibility, build_mask
from foveal.integrations._transformers_models import (
    is_causal_layer,
    is_image_or_audio_layer,
    layer_window,
    refuse_in_class_tables,
    why_not_served,
)
from foveal.integrations._transformers_packing import call_with_documents, leave_to_documents
from foveal.integrations._transformers_pages import STEP, STORED_LAYER

__all__ = ["NAME", "attention_forward", "route_delta_rule"]

NAME = "foveal"
_BY_MASK = 0  # in place of a layer's id: the mask takes the documents to whichever layers use it

# Keywords that change the result in a way that we lack. Models also pass on whatever else their
# caller gave them, so other keywords are not ours to judge.
UNSUPPORTED = {
    "indices": "attention over selected keys",
    "sinks": "a sink for each token",
    "head_mask": "a mask over heads",
}
# Nor can it read these without a step of continuous batching, which tells it the cache's layout.
PAGED = ("block_table", "read_index")


def unsupported(argument: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f'{argument} asks for {what}, which attn_implementation="{NAME}" does not support;'
        ' use "eager"'
    )


def refuse_unsupported(kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions"):
        raise unsupported("output_attentions=True", "the attention weights")
    for argument, what in UNSUPPORTED.items():
        if kwargs.get(argument) is not None:
            raise unsupported(argument, what)
    for argument in PAGED:
        if kwargs.get(argument) is not None and STEP not in kwargs:
            raise unsupported(argument, "a paged cache outside continuous batching")


def visibility_of(
    attention_mask: Visibility | torch.Tensor | None,
    query: torch.Tensor,
    key: torch.Tensor,
    causal: bool,
    sliding_window: int | None,
) -> Visibility:
    """As in eager attention, a mask is the whole pattern: the layer's flags count only without."""
    lengths = (query.shape[2], key.shape[2])
    if attention_mask is None:
        if sliding_window is None:
            return Visibility(*lengths, causal)
        reach = sliding_window - 1
        return Visibility(*lengths, causal, (reach, 0 if causal else reach))
    if not isinstance(attention_mask, Visibility):
        return Visibility(*lengths, mask=attention_mask)
    if not attention_mask.fits(*lengths):
        raise ValueError(
            f"attention_mask was made for {attention_mask.q_length} queries and"
            f" {attention_mask.kv_length} keys, but the layer has {lengths[0]} and {lengths[1]}"
        )
    return attention_mask


def with_bias(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if bias is not None and bias.stride(-1) != 1:  # T5's has its heads innermost
        bias = bias.contiguous()
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def tokens_first(states: torch.Tensor) -> torch.Tensor:
    """[B, H, S, D] as [B, S, H, D]. Only a convolution's output, with D strided, is copied."""
    states = states.transpose(1, 2)
    return states if states.stride(-1) == 1 else states.contiguous()


def on_device(tensor: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if tensor is None else tensor.to(device)


def attend_to_blocks(
    module: torch.nn.Module,
    states: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    attention_mask: Visibility | torch.Tensor | None,
    block_indices: torch.Tensor,
    key_counts: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    """MiniMax-M3's sparse layer. Each group of heads, with its own blocks, is a batch entry."""
    query, key, _ = states
    block_size = getattr(getattr(module, "indexer", None), "block_size", None)
    if block_size is None or (attention_mask is None and key_counts is None):
        raise unsupported("block_indices", "block-sparse attention outside MiniMax-M3")
    if key_counts is None:
        visibility = visibility_of(attention_mask, query, key, True, None).to(query.device)
        blocks.refuse_shifted_positions(visibility, position_ids)
    else:
        visibility = blocks.visibility_of_counts(key_counts, query.shape[2], key.shape[2])
    if visibility.offsets is not None:
        raise unsupported(
            "block_indices with position_ids that restart", "blocks of a packed batch"
        )
    batch, groups = block_indices.shape[:2]
    if key.shape[1] % groups:
        raise unsupported(f"block_indices of {groups} heads", "several choices for one KV head")
    if visibility.mask is not None and visibility.mask.shape[1] != 1:
        raise unsupported("block_indices with an attention_mask for each head", "two such masks")

    query, key, value = (each.unflatten(1, (groups, -1)).flatten(0, 1) for each in states)
    narrowed = blocks.within_blocks(visibility, block_indices, block_size)
    out, _ = attention_forward(module, query, key, value, narrowed, **options)
    return torch.unflatten(out, 0, (batch, groups)).transpose(1, 2).flatten(2, 3)


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Visibility | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """The attention interface: takes [B, H, S, D] and returns [B, S, H, D], and no weights."""
    refuse_unsupported(kwargs)
    if (step := kwargs.get(STEP)) is not None:
        if position_bias is not None or block_indices is not None:
            name = "block_indices" if position_bias is None else "position_bias"
            raise batching.refusal(f"{type(module).__name__} passes {name}")
        layer = kwargs.get(STORED_LAYER, getattr(module, "layer_idx", None))
        if layer is None:
            raise batching.refusal(f"{type(module).__name__} has no layer_idx")
        scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        return step.attend(layer, (query, key, value), kwargs, **scores)[None], None

    documents = kwargs.get(KEYWORD)
    if documents is None and isinstance(attention_mask, Visibility):
        documents = attention_mask.documents
    if documents is not None and not documents.reached:
        documents.reached.add(id(module))
    if block_indices is not None:
        extras = (sliding_window, softcap, s_aux, position_bias, cu_seq_lens_q, cu_seq_lens_k)
        if any(each is not None for each in extras):
            raise unsupported("block_indices", "blocks with packing, a window, cap, sink or bias")
        if documents is not None:
            documents.require_one("a layer with block_indices")
        states = (query, key, value)
        places = (kwargs.get(blocks.KEY_COUNTS), kwargs.get("position_ids"))
        passed: dict[str, Any] = {
            "dropout": dropout,
            "scaling": scaling,
            "deterministic": deterministic,
        }
        out = attend_to_blocks(module, states, attention_mask, block_indices, *places, **passed)
        return out, None

    causal = is_causal_layer(module) if is_causal is None else bool(is_causal)
    window = layer_window(module, sliding_window)
    visibility = visibility_of(attention_mask, query, key, causal, window)
    # A multimodal model hands its keywords to every part, but these describe its text alone.
    if (cu_seq_lens_q is not None or documents is not None) and is_image_or_audio_layer(module):
        cu_seq_lens_q = cu_seq_lens_k = documents = None
    if documents is not None:
        if documents.offsets is not None and visibility.padding is None:  # they say the same
            cu_seq_lens_q = cu_seq_lens_k = None
        if cu_seq_lens_q is None and documents.concern(module, visibility, causal):
            visibility = documents.narrow(visibility, as_mask=position_bias is not None)
    device = query.device
    q, k, v = tokens_first(query), tokens_first(key), tokens_first(value)
    if torch.is_autocast_enabled(device.type):  # rotary embeddings leave q and k in fp32
        q, k, v = (each.to(torch.get_autocast_dtype(device.type)) for each in (q, k, v))
    mask = with_bias(on_device(visibility.mask, device), position_bias)
    options: dict[str, Any] = {
        "causal": visibility.causal,
        "window": visibility.window,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout": dropout or 0.0,
        "deterministic": bool(deterministic),
    }

    if cu_seq_lens_q is None and cu_seq_lens_k is None:
        cu_seq_lens_q = cu_seq_lens_k = visibility.offsets
    if cu_seq_lens_q is None and cu_seq_lens_k is None:
        kv_lens = on_device(visibility.kv_lens, device)
        out = foveal.attention(
            q, k, v, mask=mask, q_offset=visibility.q_offset, kv_lens=kv_lens, **options
        )
        return out, None

    if mask is not None or visibility.q_offset is not None or visibility.kv_lens is not None:
        raise NotImplementedError(
            f'with attn_implementation="{NAME}", cu_seq_lens_q takes no attention_mask, position'
            " bias or used static cache; describe the packing by position_ids alone"
        )
    out = foveal.attention(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        cu_seqlens_q=on_device(cu_seq_lens_q, device),
        cu_seqlens_k=on_device(cu_seq_lens_k, device),
        **options,
    )
    return out.unflatten(0, q.shape[:2]), None


def mask_forward(*args: Any, **kwargs: Any) -> Visibility:
    """The mask interface."""
    visibility = build_mask(*args, **kwargs)
    documents = running.documents
    if documents is None:
        return visibility
    if torch.compiler.is_compiling():  # where a checkpointed layer may change nothing outside it
        documents.reached.add(_BY_MASK)
    return replace(visibility, documents=documents)


_read_mask_arguments = masking_utils._preprocess_mask_arguments


def read_mask_arguments(config: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' first step towards a mask. Its third result numbers the packed sequences."""
    results: Any = _read_mask_arguments(config, *args, **kwargs)
    is_ours = torch.compiler.is_compiling() and config._attn_implementation == NAME
    if is_ours and results[2] is not None and leave_to_documents(results[2]):
        return *results[:2], None, *results[3:]
    return results


def watch_forward(model_class: Any) -> None:
    """Makes `forward` look for packed documents, for callers such as PEFT that skip `__call__`."""
    forward = model_class.forward
    if hasattr(forward, KEYWORD):
        return

    @functools.wraps(forward)
    def finding_documents(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation != NAME:
            return forward(model, *args, **kwargs)
        return call_with_documents(forward, model, args, kwargs, attends=True)

    setattr(finding_documents, KEYWORD, True)
    model_class.forward = finding_documents


def call_module(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*args, **kwargs)


def call_model(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """Every model's `__call__`. It serves routes, and a `forward` that was bound before ours."""
    attends = model.config._attn_implementation == NAME
    must_look = not hasattr(model.forward, KEYWORD) if attends else is_routing()

    def call() -> Any:
        if must_look:
            return call_with_documents(call_module, model, args, kwargs, attends)
        return call_module(model, *args, **kwargs)

    return call_routed(call, model) if is_routing() else call()


_choose_implementation = PreTrainedModel.get_correct_attn_implementation


@functools.wraps(_choose_implementation)
def choose_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    """transformers lets any model take a registered name, even one that will never look it up."""
    chosen = _choose_implementation(model, *args, **kwargs)
    if chosen != NAME:
        return chosen
    if reason := why_not_served(model):
        raise NotImplementedError(
            f'{type(model).__name__} {reason}, so attn_implementation="{NAME}" cannot serve it;'
            " load it without that argument"
        )
    refuse_in_class_tables(model, NAME)
    watch_forward(type(model))
    if minimax := sys.modules.get("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl"):
        blocks.keep_key_counts(minimax.MiniMaxM3VLAttention, NAME)
    return chosen


PreTrainedModel.__call__ = call_model  # type: ignore[method-assign]
PreTrainedModel.get_correct_attn_implementation = choose_implementation  # type: ignore[assignment, method-assign]
masking_utils._preprocess_mask_arguments = read_mask_arguments
AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, mask_forward)
batching.register(NAME)
