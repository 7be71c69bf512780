"""Calls on a paged cache. These functions allocate results; C++ validates and does the rest."""

from typing import Any

from foveal import _library
from foveal._attention import Window, unpack_window
from foveal._frameworks import Array, Framework, framework_of
from foveal._integers import integer
from foveal._operation import Arguments, Operation
from foveal._quantize import Quantized, unpack_quantized
from foveal._tracing import Tensor, is_traced

_MOST_BLOCKS = 2**23
_ROWS = ("cu_seqlens_q", "prefix_lens")
_BATCH = ("block_table", "seq_lens", *_ROWS)
_SCALES = ("k_scale", "v_scale")
_CACHES = ("k_cache", "v_cache")
_SELECTION = "SymInt request_tokens, SymInt topk, SymInt init_blocks, SymInt local_blocks"
_DEFAULTS = {"request_tokens": 1, "topk": 0, "init_blocks": 0, "local_blocks": 1}
ATTEND = Operation(
    "paged_attention",
    ("q", *_CACHES, *_BATCH, "blocks", "sinks", *_SCALES, "alibi_slopes"),
    ("out", "lse"),
    "SymInt request_tokens, SymInt? window_left, SymInt? window_right, float? scale, "
    "float? softcap, bool stop_at_live_count, bool keep_padding, bool causal, "
    "bool batch_invariant",
)
SELECT = Operation(
    "select_blocks",
    ("index_q", "index_cache", *_BATCH, "index_scale"),
    ("out", "scores"),
    f"{_SELECTION}, bool force_scores",
)
RANK = Operation("rank_blocks", ("scores", *_ROWS), ("out",), _SELECTION)
APPEND = Operation(
    "append_kv", ("k", "v", "slots", *_SCALES), (*_CACHES, "new_k_scale", "new_v_scale"), ""
)


def paged_attention(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    cu_seqlens_q: Array | None = None,
    blocks: Array | None = None,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    request_tokens: int = 1,
    batch_invariant: bool = False,
) -> Any:
    """Attention of each request's last tokens over its keys in a paged cache.

    A row that sees no key, or that belongs to no request, gives 0, and LSE -inf.

    Args:
        q: packed [T, H, D].
        k_cache: [pages, page_size, Hkv, D], with any outer strides. page_size is a power of two,
            or a multiple of 16.
        v_cache: as k_cache, with Dv for D. Both have q's type, or are FP8: `Quantized` with a scale
            that broadcasts to [pages, page_size, Hkv, 1], or bare with a scale of 1.
        block_table: [B, columns]: key j of request b is in page block_table[b, j // page_size].
        seq_lens: [B] numbers of keys, those of the new tokens included. 0 for a padded request.
        cu_seqlens_q: [B + 1] offsets of the requests' rows in q.
        blocks: [T, Hkv, topk]: the columns of its request's table that each token sees, in any
            order. A negative entry pads. The page size must be 128.
        causal: the query at position p sees keys up to p. It must be true with `blocks`.
        window: (left, right): it sees keys p - left to p + right. -1 or None leaves a side open.
        scale: the default is D ** -0.5.
        softcap: c turns a score x into c * tanh(x / c).
        alibi_slopes: fp32 [H] or [B, H]. After any cap, the query at position p adds
            -slope * |p - j| to key j's score.
        sinks: [H] logits that join each row's softmax with a zero value.
        return_lse: also return the fp32 natural-log LSE, [T, H].
        out: a buffer for the output, [T, H, Dv] of q's type.
        request_tokens: the rows of each request, if `cu_seqlens_q` is not given.
        batch_invariant: a token's results have the same bits whatever else is in the batch, and
            wherever its prompt was cut into chunks.

    Returns:
        out, or (out, lse).
    """
    call = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": block_table,
        "seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q, "blocks": blocks, "sinks": sinks,
        "out": out, "request_tokens": request_tokens, "scale": scale, "softcap": softcap,
        "alibi_slopes": alibi_slopes, "causal": causal, "batch_invariant": batch_invariant,
    }  # fmt: skip
    framework = _prepare(call, window)
    if type(q) is Tensor and not is_traced():
        result = _library.current.direct["paged_attention"](call, return_lse)
        if result is not None:
            return result
    if out is None and ATTEND.takes_op(call):
        results = ATTEND.compute("paged_attention", call)
        return results if return_lse else results[0]

    framework.require("v_cache", call["v_cache"])
    call["out"] = framework.empty_output(q, call["v_cache"], None) if out is None else out
    call["lse"] = framework.empty_per_row(q) if return_lse else None
    ATTEND.run(call)
    if out is None:
        out = framework.result(q, call["out"])
    return (out, framework.result(q, call["lse"])) if return_lse else out


def paged_attention_into(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    window: Window | None = None,
    **others: Any,
) -> None:
    """The C++ call, which allocates nothing. include/foveal/paged.h explains its arguments."""
    call = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": block_table,
        "seq_lens": seq_lens, "request_tokens": 1, "causal": True, **others,
    }  # fmt: skip
    _prepare(call, window)
    ATTEND.run(call)


def _prepare(call: Arguments, window: Window | None) -> Framework:
    """Makes these the arguments of `ATTEND`: any `Quantized` and window is taken apart."""
    framework = framework_of("q", call["q"])
    if call["out"] is not None:
        framework.adopt_output("out", call["out"])
    if isinstance(call["k_cache"], Quantized) or isinstance(call["v_cache"], Quantized):
        unpack_quantized(call, "k_cache", "k_scale", framework, call["q"])
        unpack_quantized(call, "v_cache", "v_scale", framework, call["q"])
    if window is not None:
        unpack_window(call, window)
    return framework


def select_blocks(
    index_q: Array,
    index_cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    topk: int,
    cu_seqlens_q: Array | None = None,
    init_blocks: int = 0,
    local_blocks: int = 1,
    out: Array | None = None,
    request_tokens: int = 1,
) -> Any:
    """Lists the best blocks of 128 keys for each token and head, as `paged_attention` takes them.

    A block's score is the largest product of the token's query with a key in it that the token can
    see. The requests' rows, table and lengths are as in `paged_attention`.

    Args:
        index_q: packed [T, H, D].
        index_cache: [pages, 128, D] or [pages, 128, 1, D], which the heads share. It has index_q's
            type, or is FP8: `Quantized` with a scale that broadcasts to its shape with 1 for D, or
            bare with a scale of 1.
        topk: the entries of a list, forced blocks included.
        init_blocks: this many of a request's first blocks are forced.
        local_blocks: and this many of the token's last, its own included.
        out: an int32 buffer [T, H, topk], with any strides.

    Returns:
        int32 [T, H, topk]: the forced blocks, then the others by falling score, the lower first on
        a tie, and then -1 if the token sees fewer than topk blocks.
    """
    framework = framework_of("index_q", index_q)
    topk = integer("topk", topk)
    call = {
        "index_q": index_q, "index_cache": index_cache, "block_table": block_table,
        "seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q, "request_tokens": request_tokens,
        "topk": topk, "init_blocks": init_blocks, "local_blocks": local_blocks,
    }  # fmt: skip
    unpack_quantized(call, "index_cache", "index_scale", framework, index_q)
    if out is not None:
        framework.adopt_output("out", out)
    elif SELECT.takes_op(call):
        return SELECT.compute("select_blocks", call)
    call["out"] = empty_lists(framework, index_q, topk) if out is None else out
    SELECT.run(call)
    return framework.result(index_q, call["out"]) if out is None else out


def select_blocks_into(
    index_q: Array,
    index_cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    **others: Any,
) -> None:
    """The C++ call: it writes `out` [T, H, topk], or `scores` [T, H, blocks], or both."""
    framework = framework_of("index_q", index_q)
    for name in SELECT.outputs:
        if others.get(name) is not None:
            framework.adopt_output(name, others[name])
    call = {
        "index_q": index_q, "index_cache": index_cache, "block_table": block_table,
        "seq_lens": seq_lens, **_DEFAULTS, **others,
    }  # fmt: skip
    unpack_quantized(call, "index_cache", "index_scale", framework, index_q)
    SELECT.run(call)


def rank_blocks_into(scores: Array, prefix_lens: Array, **others: Any) -> None:
    """The C++ call that turns unforced `scores` [T, H, blocks] into lists, in `out`."""
    framework_of("scores", scores).adopt_output("out", others["out"])
    RANK.run({"scores": scores, "prefix_lens": prefix_lens, **_DEFAULTS, **others})


def append_kv(
    k: Array,
    v: Array | None,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized | None,
    slots: Array,
) -> None:
    """Writes new keys and values to their slots of a paged cache.

    An FP8 cache gets x / scale, as `quantize` rounds it. A scale whose shape is
    [pages, page_size, Hkv, 1] is found for each new row, and written too. Any other is only read.

    Args:
        k: packed [T, Hkv, D].
        v: as k, with Dv for D. None for a cache of keys alone, such as the indexer's.
        k_cache: as in `paged_attention`.
        v_cache: as k_cache, with Dv for D. None if v is.
        slots: [T]: page * page_size + slot, each at most once. A negative one skips its token.
    """
    framework = framework_of("k", k)
    call = {"k": k, "v": v, "slots": slots, "k_cache": k_cache, "v_cache": v_cache}
    _adopt_cache(framework, call, "k_cache", "k_scale", "new_k_scale")
    if v_cache is not None:
        _adopt_cache(framework, call, "v_cache", "v_scale", "new_v_scale")
    APPEND.run(call)


def empty_lists(framework: Framework, index_q: Array, topk: int) -> Array:
    entries = topk if 0 < topk <= _MOST_BLOCKS else 0  # C++ refuses the others by name
    return framework.empty(index_q, (*tuple(index_q.shape)[:2], entries), "int32")


def _adopt_cache(framework: Framework, call: Arguments, name: str, given: str, found: str) -> None:
    """The cache's scale becomes the argument `given`, or `found` if it is to be written."""
    unpack_quantized(call, name, given, framework, call["k"])
    data, scale = call[name], call.get(given)
    framework.adopt_output(name, data)
    if scale is not None and tuple(getattr(scale, "shape", ())) == (*tuple(data.shape)[:3], 1):
        framework.adopt_output(f"{name}.scale", scale)
        call[found] = call.pop(given)
