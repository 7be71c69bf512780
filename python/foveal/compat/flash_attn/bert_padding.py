"""FlashAttention-2's helpers between padded and packed batches. As there, they wait for a GPU."""

import torch
from torch import Tensor

from foveal.compat._tensors import require_axes, require_shape, require_tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return require_tensor("input", input).index_select(0, require_axes("indices", indices, "total"))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows that `indices` names."""
    require_shape("indices", indices, require_tensor("values", values).shape[:1])
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`, with zeros for the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [B, L, ...] that either mask marks.

    Returns:
        Those tokens, their places among B * L, the int32 offsets, the longest length, and each
        sequence's count of tokens in `attention_mask` alone.
    """
    kept = used = _for_tokens("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = used | (_for_tokens("unused_mask", unused_mask, hidden_states) != 0)
    return *_packed(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, where the second argument lists each row's lengths, and then zeros."""
    lengths = _for_tokens("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _for_tokens(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    require_axes(name, mask, "B, L")
    return require_shape(name, mask, require_tensor("hidden_states", hidden_states).shape[:2])


def _packed(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    places = kept.flatten().nonzero().flatten()
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(states.flatten(0, 1), places), places, offsets, int(lengths.max())
