"""The documents of a packed batch: where they start, and which keys that leaves each query."""

import threading
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.integrations._transformers_mask import Visibility, narrowed_mask, visible_keys

KEYWORD = "foveal_documents"  # takes a model's `Documents` to its layers, and to their replays


def restarts_of_positions(position_ids: Tensor, real: Tensor | None) -> Tensor:
    """[B, S - 1]: whether each token after the first starts a document.

    One starts where the ids fall back to the row's least. An id that only repeats the least is a
    document of one token, unless the row repeats or skips other ids too, as it may for an image.
    """
    counted = position_ids if real is None else position_ids.where(real, position_ids.max())
    steps = position_ids.diff()
    if real is not None:
        steps = steps.where(real[:, 1:] & real[:, :-1], 1)
    restarts = (position_ids[:, 1:] == counted.amin(1, keepdim=True)) & (steps != 1)
    falls_back = (restarts & (steps < 0)).any(1, keepdim=True)
    return restarts & (falls_back | (restarts | (steps == 1)).all(1, keepdim=True))


def restarts_of_offsets(offsets: Tensor, batch: int, tokens: int) -> Tensor:
    places = torch.arange(batch * tokens, device=offsets.device, dtype=offsets.dtype)
    documents = torch.searchsorted(offsets.contiguous(), places, right=True)
    return documents.view(batch, tokens).diff() != 0


def is_capturing(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_in_graph(tensor: Tensor) -> bool:
    """Whether a graph is being recorded, so that Python cannot read `tensor`."""
    return torch.compiler.is_compiling() or is_capturing(tensor)


def refuse_any(flags: Tensor, message: str) -> None:
    if is_in_graph(flags):
        torch._assert_async(~flags.any(), message)
    elif flags.any():
        raise NotImplementedError(message)


@dataclass(eq=False)
class Documents:
    """The documents of one forward pass. Places count tokens from the start of the cache."""

    restarts: Tensor  # [B, S - 1]
    past: int | Tensor = 0  # tokens in the cache
    resumed: Tensor | None = None  # [B or 1, 1]: where the first token's document starts
    unread: bool = False  # they were found in a graph, so there may be no restart at all
    causal_only: bool = False  # bidirectional layers take each row whole
    masked_by_caller: bool = False  # so does all softmax attention
    offsets: Tensor | None = None  # in the flattened batch, if the cache is empty
    are_given: bool = False  # the offsets are the caller's
    mixer_offsets: Tensor | None = None  # the same for routed layers, if a graph tells them itself
    bounds: list[int] | None = None  # the same on the host, for other recurrent layers
    mixers: set[int] = field(default_factory=set)  # the ids of those
    reached: set[int] = field(default_factory=set)  # the ids of the layers that were told

    @property
    def shape(self) -> tuple[int, int]:
        return self.restarts.shape[0], self.restarts.shape[1] + 1

    def find_offsets(self) -> Tensor:
        starts = pad(pad(self.restarts, (1, 0), value=True).flatten(), (0, 1), value=True)
        if is_capturing(starts):  # any token may start a document; the spare ones are empty
            end = len(starts) - 1
            return torch.arange(end + 1, device=starts.device).where(starts, end).sort().values
        return starts.nonzero().flatten()

    def places(self) -> Tensor:
        return torch.arange(self.shape[1], device=self.restarts.device) + self.past

    def firsts(self) -> Tensor:
        """[B, S]: the place of the first token of each token's document."""
        firsts = self.places().where(pad(self.restarts, (1, 0)), 0).cummax(1).values
        return firsts if self.resumed is None else firsts.maximum(self.resumed)

    def lasts(self) -> Tensor:
        places = self.places()
        ends = places.where(pad(self.restarts, (0, 1)), places[-1:])
        return ends.flip(1).cummin(1).values.flip(1)

    def require_one(self, obstacle: str) -> None:
        """Refuses a packed batch, and lets a batch with one sequence in each row pass."""
        if self.shape[1] > 1:
            refuse_any(self.restarts, cannot_keep_apart(obstacle))

    def concern(self, layer: Any, visibility: Visibility, is_causal: bool) -> bool:
        """Whether this softmax layer attends among the documents' tokens."""
        if self.masked_by_caller:
            return False
        tokens = self.shape[1]
        if is_causal or visibility.causal:
            if visibility.q_length != tokens:
                self.require_one(f"{type(layer).__name__}, which has other tokens")
            return visibility.q_length == tokens
        is_cross = "Cross" in type(layer).__name__ or getattr(layer, "is_cross_attention", False)
        fits = visibility.q_length == tokens <= visibility.kv_length
        return fits and not is_cross and not self.causal_only

    def narrow(self, visibility: Visibility, as_mask: bool) -> Visibility:
        """Hides from each query the keys of other documents."""
        if visibility.offsets is not None and not as_mask:  # transformers has found some too
            return visibility
        is_band = visibility.mask is None and visibility.q_offset is None and not as_mask
        if is_band and self.offsets is not None and visibility.kv_length == self.shape[1]:
            return replace(visibility, offsets=self.offsets, kv_lens=None)
        if self.unread and self.offsets is None and self.resumed is None:
            # A mask for the mere chance of packing would slow every compiled prompt.
            self.require_one("a graph that has an attention_mask, or a static or filled cache")
            return visibility

        firsts, places = self.firsts()[:, None, :, None], self.places()[:, None]
        keys = torch.arange(visibility.kv_length, device=places.device) + visibility.kv_offset
        given = visibility.mask
        if visibility.chunk is not None:  # chunks count from the document's first real token
            given = visible_keys(visibility.padding, visibility.kv_offset, visibility.kv_length)
            if visibility.padding is not None:
                left_padding = (visibility.padding.cumsum(1) == 0).sum(1)
                firsts = firsts.maximum(left_padding[:, None, None, None])
            same = (keys >= places - (places - firsts) % visibility.chunk) & (keys <= places)
        elif visibility.causal:
            same = keys >= firsts
        else:
            same = (keys >= firsts) & (keys <= self.lasts()[:, None, :, None])
        return replace(visibility, mask=narrowed_mask(given, same), offsets=None)


def cannot_keep_apart(obstacle: str) -> str:
    return (
        f"foveal cannot keep the documents of a packed batch apart in {obstacle}; give each"
        " document a row of its own"
    )


class Running(threading.local):
    """The documents of the calls in progress, for layers that are passed no keywords."""

    def __init__(self) -> None:
        self.documents: Documents | None = None  # the model's; its masks take them along
        self.is_searched = False  # foveal has looked for them, so None means that there are none
        self.of_block: Documents | None = None  # the last block's, which a replay sets again


running = Running()
