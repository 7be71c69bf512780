"""foveal's delta rule and short convolution, called as transformers calls its own.

Outside a graph, a packed batch comes as one row with `cu_seq_lens_q`. In a graph it keeps its shape
and its cache, and comes with its `Documents`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

import foveal
from foveal.compat import fla
from foveal.compat._fla_conv import ACTIVATIONS, convolve_and_shift
from foveal.integrations._transformers_documents import (
    KEYWORD,
    Documents,
    cannot_keep_apart,
    running,
)

_WIDEST = 4  # of `foveal.short_conv`


def delta_rule_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,  # Kimi Linear does not rename it
    **keywords: Any,
) -> Any:
    """States are [B, H, K, V], as in FLA."""
    offsets = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
    if (documents := _in_graph(keywords)) is not None:
        # A reset at each start leaves a state for each row, however many documents there are.
        starts = torch.nn.functional.pad(documents.restarts, (1, 0)).to(g.device)
        g, offsets = (
            g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), -torch.inf),
            None,
        )
    rule = fla.fused_recurrent_kda if g.ndim == 4 else fla.fused_recurrent_gated_delta_rule
    return rule(query, key, value, g=g, beta=beta, cu_seqlens=offsets, **keywords)


def is_short(width: int, dilation: int = 1) -> bool:
    """Whether `foveal.short_conv` has such a convolution. Qwen4's n-gram layers dilate theirs."""
    return width <= _WIDEST and dilation == 1


def convolve(
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Tensor:
    """`causal_conv1d_fn`, on [B, channels, S]."""
    if not is_short(weight.shape[-1], keywords.get("dilation", 1)):
        return stock(hidden_states, weight, bias, activation, **keywords)
    x, offsets = hidden_states.mT, keywords.get("cu_seq_lens_q")
    if (documents := _in_graph(keywords)) is not None:
        # An empty cache pads a short prompt with zeros, whose outputs the layer then drops.
        x, offsets = x[:, -documents.shape[1] :], documents.mixer_offsets
    elif offsets is not None and len(offsets) == 2:  # one document, after what a cache put first
        offsets = None
    y, _ = foveal.short_conv(
        x if offsets is None else x.flatten(0, 1),
        weight,
        bias=bias,
        activation="silu" if _is_fused(activation) else None,
        cu_seqlens=None if offsets is None else offsets.to(x.device),
        output_final_state=False,
    )
    return _activated(y.view(x.shape), activation).mT


def convolve_step(
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`causal_conv1d_update`, which shifts [B, channels, S] into `conv_state`."""
    if not is_short(conv_state.shape[-1]):
        return stock(hidden_states, conv_state, weight, bias, activation)
    fused = "silu" if _is_fused(activation) else None
    y = convolve_and_shift(hidden_states.mT, conv_state, weight, bias, fused)
    return _activated(y, activation).mT


def _in_graph(keywords: dict[str, Any]) -> Documents | None:
    documents = keywords.get(KEYWORD, running.documents)
    if documents is None or documents.mixer_offsets is None:
        return None
    if KEYWORD not in keywords:  # a replay under checkpointing would not find them
        raise NotImplementedError(cannot_keep_apart("a graph whose layers pass on no keywords"))
    return documents  # type: ignore[no-any-return]


def _is_fused(activation: str | None) -> bool:
    return activation is not None and activation in ACTIVATIONS


def _activated(y: Tensor, activation: str | None) -> Tensor:
    return y if activation in ACTIVATIONS else ACT2FN[activation](y)
