"""MiniMax-M3's sparse layers, where each query sees the blocks of keys that an indexer chose."""

import functools
from dataclasses import replace
from typing import Any

import torch

from foveal.integrations._transformers_documents import refuse_any
from foveal.integrations._transformers_mask import Visibility, narrowed_mask

KEY_COUNTS = "foveal_key_counts"  # the keyword that `keep_key_counts` adds


def keep_key_counts(layer_class: Any, implementation: str) -> None:
    """Makes M3's attention class pass on its sparse layers' padding.

    In transformers 5.27 those layers take running counts of real keys for a mask, and give the
    attention function None. Padding inside a chosen block would then count.
    """
    forward = layer_class.forward
    if hasattr(forward, KEY_COUNTS):
        return

    @functools.wraps(forward)
    def passing_counts(layer: Any, *args: Any, **kwargs: Any) -> Any:
        mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
        if layer.config._attn_implementation == implementation and getattr(mask, "ndim", 0) == 2:
            kwargs[KEY_COUNTS] = mask
        return forward(layer, *args, **kwargs)

    setattr(passing_counts, KEY_COUNTS, True)
    layer_class.forward = passing_counts


def visibility_of_counts(counts: torch.Tensor, q_length: int, kv_length: int) -> Visibility:
    """`counts` is [B, slots + 1]. It starts below 0 by the unused slots of a static cache."""
    slots = counts.shape[1] - 1
    unused = -counts[:, :1]
    places = torch.arange(kv_length, device=counts.device) + unused
    real = counts.diff().gather(1, places.clamp(max=slots - 1)) > 0
    return Visibility(
        q_length, kv_length, causal=True, kv_lens=slots - unused[:, 0], mask=real[:, None, None]
    )


def refuse_shifted_positions(visibility: Visibility, position_ids: torch.Tensor | None) -> None:
    """An indexer that gets no counts, as in transformers 5.17, takes positions for cache slots."""
    padding = visibility.padding
    if padding is not None and position_ids is not None and visibility.q_length > 1:
        refuse_any(
            (padding[:, 0] == 0) & (position_ids[..., -1] < padding.shape[1] - 1),
            "in this version of transformers, MiniMax-M3's indexer chooses wrong blocks for"
            " position_ids that skip left padding, as those of generate do; use transformers 5.27,"
            " or prompts of one length",
        )


def within_blocks(
    visibility: Visibility, block_indices: torch.Tensor, block_size: int
) -> Visibility:
    """Narrows `visibility` to `block_indices`, [B, groups of heads, Lq, any], padded with -1.

    The result is for a batch of B * groups, so that the heads of a group share one mask.
    """
    groups = block_indices.shape[1]
    columns = -(-visibility.kv_length // block_size)
    chosen = block_indices.new_zeros((*block_indices.shape[:3], columns + 1), dtype=torch.bool)
    padding = (block_indices < 0) | (block_indices >= columns)
    chosen.scatter_(-1, block_indices.long().masked_fill(padding, columns), True)
    mask = chosen.repeat_interleave(block_size, -1)[..., : visibility.kv_length]
    kv_lens = visibility.kv_lens
    return replace(
        visibility,
        mask=narrowed_mask(visibility.mask, mask).flatten(0, 1)[:, None],
        kv_lens=None if kv_lens is None else kv_lens.repeat_interleave(groups),
    )
