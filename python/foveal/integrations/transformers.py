"""Importing this module registers `attn_implementation="foveal"` with transformers."""

import math
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

import foveal
from foveal.integrations._transformers_mask import Visibility, build_mask

NAME = "foveal"

# Keywords that change the result in a way that we lack. Models also pass on whatever else their
# caller gave them, so other keywords are not ours to judge.
UNSUPPORTED = {
    "block_indices": "block-sparse attention",
    "indices": "attention over selected keys",
    "sinks": "a sink for each token",
    "head_mask": "a mask over heads",
    "block_table": "a paged cache",
    "read_index": "a paged cache",
}


def unsupported(argument: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f'{argument} asks for {what}, which attn_implementation="{NAME}" does not support;'
        ' use "eager"'
    )


def refuse_unsupported(dropout: float, kwargs: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(
            f'dropout must be 0 with attn_implementation="{NAME}", got {dropout}; call model.eval()'
        )
    if kwargs.get("output_attentions"):
        raise unsupported("output_attentions=True", "the attention weights")
    for argument, what in UNSUPPORTED.items():
        if kwargs.get(argument) is not None:
            raise unsupported(argument, what)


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
    if (attention_mask.q_length, attention_mask.kv_length) != lengths:
        raise ValueError(
            f"attention_mask was made for {attention_mask.q_length} queries and"
            f" {attention_mask.kv_length} keys, but the layer has {lengths[0]} and {lengths[1]}"
        )
    return attention_mask


def with_bias(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def tokens_first(states: torch.Tensor) -> torch.Tensor:
    """[B, H, S, D] as [B, S, H, D]. Only a convolution's output, with D strided, is copied."""
    states = states.transpose(1, 2)
    return states if states.stride(-1) == 1 else states.contiguous()


def on_device(tensor: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if tensor is None else tensor.to(device)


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
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """The attention interface: takes [B, H, S, D] and returns [B, S, H, D], and no weights."""
    refuse_unsupported(dropout, kwargs)
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    visibility = visibility_of(attention_mask, query, key, causal, sliding_window)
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
            f'with attn_implementation="{NAME}", a packed batch (cu_seq_lens_q, or position_ids'
            " that restart) takes no attention_mask, position bias or static cache"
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


# torch.compile can trace neither the call into C++ nor the look into a mask function's closure.
AttentionInterface.register(NAME, torch.compiler.disable(attention_forward))
AttentionMaskInterface.register(NAME, torch.compiler.disable(build_mask))
