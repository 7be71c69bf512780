"""A paged cache with one head, and which of its rows each token sees."""

import sys
from dataclasses import KW_ONLY, dataclass

from foveal._attention import Window, window_sides
from foveal._frameworks import Array, Framework
from foveal._operation import Arguments
from foveal._quantize import Quantized, unpack_quantized

# The names of src/binding/latent_fields.h.
LATENT_ARRAYS = ("cache", "cache_scale", "block_table", "seq_lens", "tokens", "counts")
LATENT_OPTIONS = "SymInt? window_left, SymInt? window_right, SymInt? ratio"
_NAMES = (*LATENT_ARRAYS, "window_left", "window_right", "ratio")
EXTRA_NAMES = tuple(sys.intern(f"extra_{name}") for name in _NAMES)


@dataclass(frozen=True, eq=False)
class Latents:
    """A cache of latent rows, and which of them each token sees. It only holds its arguments.

    The token at position p of its request sees the rows before (p + 1) // ratio.

    Args:
        cache: [pages, page_size, 1, last] or [pages, page_size, last]. Plain rows have the queries'
            type, or are e4m3: bare, or `Quantized` with one scale. A packed cache is uint8, int8 or
            e4m3, and `last` is 656, 584, 528 or 132 bytes.
        block_table: [B, columns]: row j of request b is in page block_table[b, j // page_size].
            Without it `tokens` are slots, page * page_size + row, and nothing is causal.
        seq_lens: [B] numbers of tokens, the new ones included. It goes with `block_table`.
        tokens: [T, k]: the only rows that each token may see. A negative entry pads, and a
            repeated one counts each time.
        counts: [T]: how many of each list's first entries count.
        window: (left, right): a token sees its last row, and `left` rows before that.
        ratio: the tokens for each row of a compressed cache.
    """

    cache: Array | Quantized
    block_table: Array | None = None
    seq_lens: Array | None = None
    _: KW_ONLY
    tokens: Array | None = None
    counts: Array | None = None
    window: Window | None = None
    ratio: int = 1


def unpack_latents(
    call: Arguments,
    name: str,
    keys: Latents,
    framework: Framework,
    like: Array,
    names: tuple[str, ...] = _NAMES,
) -> None:
    """Adds the members of the argument `name` to a call, under `names`."""
    if not isinstance(keys, Latents):
        raise TypeError(f"{name} must be a foveal.Latents, got {type(keys).__name__}")
    if keys.cache is None:
        raise TypeError(f"{name}.cache must be an array, got None")
    cache, scale, table, lengths, tokens, counts, left, right, ratio = names
    call[cache], call[table], call[lengths] = keys.cache, keys.block_table, keys.seq_lens
    call[tokens], call[counts], call[ratio] = keys.tokens, keys.counts, keys.ratio
    unpack_quantized(call, cache, scale, framework, like)
    if keys.window is not None:
        call[left], call[right] = window_sides(keys.window)
