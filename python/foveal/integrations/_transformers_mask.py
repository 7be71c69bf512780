"""Turns the mask functions of transformers into arguments of `foveal.attention`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn

import torch
from transformers import masking_utils

MaskFunction = Callable[..., Any]
OPEN = -1  # a side of a window without a bound


@dataclass(frozen=True, eq=False)
class Visibility:
    """Which keys each query sees. A model hands it to its layers in place of a mask tensor."""

    q_length: int
    kv_length: int
    causal: bool = False
    window: tuple[int, int] | None = None
    q_offset: int | None = None
    kv_lens: torch.Tensor | None = None
    mask: torch.Tensor | None = None  # broadcasts to [B, H, Lq, Lk]
    offsets: torch.Tensor | None = None  # of packed sequences, in the flattened batch
    batch_size: int = 1
    # What `Documents` needs to narrow it
    kv_offset: int = 0  # the place of the first key, in a cache that drops old ones
    padding: torch.Tensor | None = None  # the caller's [B, tokens] mask
    chunk: int | None = None  # if the pattern is causal within chunks of this size
    documents: Any = None  # those of the forward pass that made it

    ndim: ClassVar[int] = 4  # tells transformers that the mask is already prepared

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """transformers reads it when a model passes a prepared mask to an inner one."""
        return self.batch_size, 1, self.q_length, self.kv_length

    def fits(self, q_length: int, kv_length: int) -> bool:
        """A mask of padding alone serves any number of queries, and some models rely on that."""
        is_banded = self.causal or self.window is not None or self.offsets is not None
        same_rows = not is_banded and (self.mask is None or self.mask.shape[2] == 1)
        return kv_length == self.kv_length and (same_rows or q_length == self.q_length)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Visibility":
        if isinstance(device, torch.dtype):
            self._refuse()
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=non_blocking)
            for name, value in vars(self).items()
            if isinstance(value, torch.Tensor)
        }
        return replace(self, **moved)

    # A model that computes with its mask expects booleans or a bias, and there is no telling
    # which. A tensor of the wrong kind would give wrong results without an error.
    @staticmethod
    def _refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(READS_ITS_MASK)

    __torch_function__: ClassVar[Any] = classmethod(_refuse)
    __getitem__ = __invert__ = __eq__ = __ne__ = __lt__ = __gt__ = __and__ = __or__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {READS_ITS_MASK}")


READS_ITS_MASK = (
    'this model computes with its attention mask itself, so attn_implementation="foveal" cannot'
    ' serve it; load it with "sdpa" or "eager"'
)

# transformers builds its patterns from closures. Those of one factory share their code, which
# identifies them; one that is not recognised here is evaluated as it stands.
CLOSURE_KINDS = {
    factory(*arguments).__code__: name
    for name, arguments in {
        "and_masks": (),
        "sliding_window_overlay": (1,),
        "sliding_window_bidirectional_overlay": (1,),
        "chunked_overlay": (1, None),
        "packed_sequence_mask_function": (None,),
        "remap_positions_for_packed_sequence": (None, None),
    }.items()
    if (factory := getattr(masking_utils, name, None))
}


def kind_of(function: MaskFunction) -> str | None:
    return CLOSURE_KINDS.get(getattr(function, "__code__", None))


def captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def conjuncts(function: MaskFunction) -> Iterator[MaskFunction]:
    """The functions that must all hold for `function` to hold."""
    kind = kind_of(function)
    if kind == "and_masks":
        for part in captured(function, "mask_functions"):
            yield from conjuncts(part)
    elif kind == "remap_positions_for_packed_sequence":
        # It comes with the packing. Inside a sequence it keeps distances, and so keeps a band.
        yield from conjuncts(captured(function, "mask_function"))
    else:
        yield function


@dataclass
class Pattern:
    """A band around the diagonal, within sequences if they are packed."""

    causal: bool = False
    left_bounds: list[int] = field(default_factory=list)
    right_bounds: list[int] = field(default_factory=list)
    sequence_ids: torch.Tensor | None = None

    @property
    def window(self) -> tuple[int, int] | None:
        if not self.left_bounds:
            return None
        return min(self.left_bounds), 0 if self.causal else min(self.right_bounds, default=OPEN)


def recognise(function: MaskFunction) -> Pattern | None:
    pattern = Pattern()
    for part in conjuncts(function):
        kind = kind_of(part)
        if part is masking_utils.causal_mask_function:
            pattern.causal = True
        elif kind == "sliding_window_overlay":
            pattern.left_bounds.append(captured(part, "sliding_window") - 1)
        elif kind == "sliding_window_bidirectional_overlay":
            pattern.left_bounds.append(captured(part, "sliding_window"))
            pattern.right_bounds.append(captured(part, "sliding_window"))
        elif kind == "packed_sequence_mask_function" and pattern.sequence_ids is None:
            pattern.sequence_ids = captured(part, "packed_sequence_mask")
        elif part is not masking_utils.bidirectional_mask_function:
            return None
    return pattern if min(pattern.left_bounds, default=0) >= 0 else None


def offsets_of(sequence_ids: torch.Tensor) -> torch.Tensor | None:
    """Where each sequence of a [B, S] batch starts, or None if their tokens may be interleaved.

    This waits for the device, as transformers has just done to see that the batch is packed.
    """
    steps = sequence_ids.long().diff()
    if (steps < 0).any():
        return None
    starts = torch.nn.functional.pad(steps, (1, 0), value=1).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=1).nonzero().flatten()


def as_band(
    pattern: Pattern,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor,
    padding: torch.Tensor | None,
) -> Visibility | None:
    """`pattern` without a mask of every score, if there is such a form."""
    band = Visibility(
        q_length, kv_length, pattern.causal, pattern.window, mask=padding, batch_size=batch_size
    )
    on_device = isinstance(q_offset, torch.Tensor)
    if pattern.sequence_ids is not None:
        whole = pattern.sequence_ids.shape == (batch_size, q_length) and q_length == kv_length
        if not whole or padding is not None or on_device or q_offset != 0:
            return None
        offsets = offsets_of(pattern.sequence_ids)
        return None if offsets is None else replace(band, offsets=offsets)
    if not pattern.causal and pattern.window is None:
        return band
    if not isinstance(q_offset, torch.Tensor):
        return band if q_offset == kv_length - q_length else replace(band, q_offset=q_offset)
    # A static cache keeps its length on the device. Ending the keys at the last query aligns the
    # two without reading it.
    if pattern.causal:
        return replace(band, kv_lens=(q_offset + q_length).reshape(1).repeat(batch_size))
    return None


# torch.compile can trace neither the look into a closure nor the count of packed sequences.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def band_of_closure(function: MaskFunction, *layout: Any) -> Visibility | None:
    pattern = recognise(function)
    return None if pattern is None else as_band(pattern, *layout)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def chunk_of(function: MaskFunction) -> int | None:
    """The size of the chunks, if `function` is causal attention within chunks and no more."""
    parts = [
        part
        for part in conjuncts(function)
        if part is not masking_utils.causal_mask_function
        and kind_of(part) != "packed_sequence_mask_function"
    ]
    is_chunked = [kind_of(part) for part in parts] == ["chunked_overlay"]
    return captured(parts[0], "chunk_size") if is_chunked else None


def visible_keys(
    attention_mask: torch.Tensor | None, kv_offset: int, kv_length: int
) -> torch.Tensor | None:
    """[B, 1, 1, Lk]: the keys that are no padding."""
    if attention_mask is None:
        return None
    if attention_mask.ndim != 2:
        raise ValueError(
            "attention_mask must be [batch, keys] or [batch, heads, queries, keys],"
            f" got shape {tuple(attention_mask.shape)}"
        )
    # A static cache has slots past the mask's end.
    keep = attention_mask[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return torch.nn.functional.pad(keep, (0, kv_length - keep.shape[-1]))


def narrowed_mask(mask: torch.Tensor | None, keep: torch.Tensor) -> torch.Tensor:
    """A boolean or additive mask that also hides what `keep` does."""
    if mask is None:
        return keep
    keep = keep.to(mask.device)
    return mask & keep if mask.dtype == torch.bool else torch.where(keep, mask, -torch.inf)


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Visibility | None = None,
    **kwargs: Any,
) -> Visibility:
    """It runs once in a forward pass for each kind of layer."""
    if isinstance(attention_mask, Visibility):  # `generate` prepares it early for a static cache
        return attention_mask
    padding = visible_keys(attention_mask, kv_offset, kv_length)
    sizes = (batch_size, q_length, kv_length)
    causal = mask_function is masking_utils.causal_mask_function
    if causal or mask_function is masking_utils.bidirectional_mask_function:
        band = as_band(Pattern(causal), *sizes, q_offset - kv_offset, padding)
    else:
        band = band_of_closure(mask_function, *sizes, q_offset - kv_offset, padding)
    origin: dict[str, Any] = {"kv_offset": kv_offset, "padding": attention_mask}
    if band is not None:
        return replace(band, **origin)
    kwargs |= {"q_offset": q_offset, "kv_offset": kv_offset, "mask_function": mask_function}
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = masking_utils.sdpa_mask(*sizes, attention_mask=attention_mask, **kwargs)
    chunk = chunk_of(mask_function)
    return Visibility(
        q_length, kv_length, mask=visible, batch_size=batch_size, chunk=chunk, **origin
    )
