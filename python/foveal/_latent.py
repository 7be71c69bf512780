"""Calls on a latent cache. These functions allocate results; C++ validates and does the rest."""

from typing import Any

from foveal._frameworks import Array, Framework, framework_of
from foveal._latents import EXTRA_NAMES, LATENT_ARRAYS, LATENT_OPTIONS, Latents, unpack_latents
from foveal._operation import Arguments, Operation
from foveal._quantize import Quantized, unpack_quantized

VALUE_CHANNELS = 512
LATENT = Operation(
    "latent_attention",
    ("q", "q_rope", *LATENT_ARRAYS, *EXTRA_NAMES[: len(LATENT_ARRAYS)], "cu_seqlens_q", "sinks"),
    ("out", "lse", "max_logits"),
    f"{LATENT_OPTIONS}, SymInt? extra_window_left, SymInt? extra_window_right, "
    "SymInt? extra_ratio, SymInt request_tokens, float scale, bool causal, bool batch_invariant, "
    "bool lse_of_keys, bool skip_bad_entries",
)
APPEND_LATENT = Operation("append_latent", ("x", "x_rope", "slots", "cache_scale"), ("cache",), "")


def latent_attention(
    q: Array | tuple[Array, Array],
    keys: Latents,
    extra: Latents | None = None,
    *,
    scale: float,
    cu_seqlens_q: Array | None = None,
    request_tokens: int = 1,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Attention in which a cache's row is every head's key, and its first 512 channels the value.

    A row that sees no key, or that belongs to no request, gives 0, and LSE -inf.

    Args:
        q: packed [T, H, D], where D is the cache's channels, 576 or 512. Or a pair of its first 512
            channels and its last 64.
        keys: the cache, and which of its rows each token sees.
        extra: more rows for the same softmax, in a cache of the same format.
        scale: that of the head before absorption, such as 192 ** -0.5.
        cu_seqlens_q: [B + 1] offsets of the requests' rows in q.
        request_tokens: the rows of each request, if `cu_seqlens_q` is not given.
        sinks: [H] logits that join each row's softmax with a zero value.
        return_lse: also return the fp32 natural-log LSE, [T, H].
        out: a buffer for the output, [T, H, 512] of q's type.
        batch_invariant: a token's results have the same bits whatever else is in the batch, and
            wherever its prompt was cut into chunks.

    Returns:
        out, or (out, lse).
    """
    call: Arguments = {
        "cu_seqlens_q": cu_seqlens_q, "sinks": sinks, "out": out, "request_tokens": request_tokens,
        "scale": scale, "causal": True, "batch_invariant": batch_invariant,
    }  # fmt: skip
    framework = _prepare(call, q, keys, extra)
    like = call["q"]
    if out is None and LATENT.takes_op(call):
        results = LATENT.compute("latent_attention", call)
        return results if return_lse else results[0]

    if out is None:
        call["out"] = framework.empty(like, (*tuple(like.shape)[:-1], VALUE_CHANNELS), None)
    call["lse"] = framework.empty_per_row(like) if return_lse else None
    LATENT.run(call)
    if out is None:
        out = framework.result(like, call["out"])
    return (out, framework.result(like, call["lse"])) if return_lse else out


def latent_attention_into(
    q: Array | tuple[Array, Array], keys: Latents, extra: Latents | None = None, **others: Any
) -> None:
    """The C++ call, which allocates nothing. include/foveal/latent.h explains its arguments."""
    call = {"request_tokens": 1, "causal": True, **others}
    _prepare(call, q, keys, extra)
    LATENT.run(call)


def append_latent(x: Array | tuple[Array, Array], cache: Array | Quantized, slots: Array) -> None:
    """Writes new rows to their slots of a latent cache, in that cache's format.

    A packed cache gets a scale for each group of channels. A `Quantized` one's scale is only read.

    Args:
        x: [T, D] or [T, 1, D], where D is the cache's channels. Or a pair, of which the second has
            the last 64 channels.
        cache: as in `Latents`.
        slots: [T]: page * page_size + row, each at most once. A negative one skips its token.
    """
    call = {"slots": slots, "cache": cache}
    framework = _unpack_parts(call, "x", "x_rope", x)
    unpack_quantized(call, "cache", "cache_scale", framework, call["x"])
    framework.adopt_output("cache", call["cache"])
    APPEND_LATENT.run(call)


def _prepare(call: Arguments, q: Any, keys: Latents, extra: Latents | None) -> Framework:
    """Makes these the arguments of `LATENT`."""
    framework = _unpack_parts(call, "q", "q_rope", q)
    if call["scale"] is None:
        raise TypeError("scale must be a number, such as 192 ** -0.5, got None")
    if call["out"] is not None:
        framework.adopt_output("out", call["out"])
    unpack_latents(call, "keys", keys, framework, call["q"])
    if extra is not None:
        unpack_latents(call, "extra", extra, framework, call["q"], EXTRA_NAMES)
    return framework


def _unpack_parts(call: Arguments, name: str, rope_name: str, rows: Any) -> Framework:
    if isinstance(rows, Quantized):
        raise TypeError(f"{name} must be an array or a pair of arrays, got a Quantized")
    if isinstance(rows, tuple | list):
        if len(rows) != 2:
            raise ValueError(f"{name} must be an array or a pair of arrays, got {len(rows)} parts")
        rows, call[rope_name] = rows
    call[name] = rows
    return framework_of(name, rows)
