"""The lightning indexer. These functions allocate results; C++ validates and does the rest."""

from typing import Any

from foveal._frameworks import Array, Framework, framework_of
from foveal._integers import integer
from foveal._latents import LATENT_ARRAYS, LATENT_OPTIONS, Latents, unpack_latents
from foveal._operation import Operation

_MOST_ENTRIES = 2**30 - 1
SELECT_TOKENS = Operation(
    "select_tokens",
    ("index_q", "weights", *LATENT_ARRAYS, "cu_seqlens_q"),
    ("out",),
    f"SymInt request_tokens, SymInt topk, {LATENT_OPTIONS}",
)
SCORE_TOKENS = Operation(
    "score_tokens",
    ("index_q", "weights", "cache", "scale", "block_table", "starts", "ends"),
    ("scores",),
    "bool from_start",
)


def select_tokens(
    index_q: Array,
    weights: Array,
    keys: Latents,
    *,
    topk: int,
    cu_seqlens_q: Array | None = None,
    request_tokens: int = 1,
    out: Array | None = None,
) -> Any:
    """Lists the best rows of a cache for each token, as `Latents` takes them.

    A row's score is the sum over heads h of weights[h] * max(index_q[h] . row, 0), times the row's
    scale. The choice is exact on the fp32 scores: the lower row wins a tie, and NaN ranks last.

    Args:
        index_q: packed [T, H, 128], with up to 128 heads. It is e4m3 or 16-bit, or fp32 on the CPU.
        weights: fp32 [T, H], of either sign. They hold any scale of the queries.
        keys: a cache with rows of 132 bytes or 128 channels, with its table, lengths and ratio.
            Unless it or index_q is e4m3, both have one type.
        topk: the entries of a list.
        cu_seqlens_q: [B + 1] offsets of the requests' rows in index_q.
        request_tokens: the rows of each request, if `cu_seqlens_q` is not given.
        out: an int32 buffer [T, topk], with any strides.

    Returns:
        int32 [T, topk]: positions among the request's rows, in ascending order, and then -1 if the
        token sees fewer than topk.
    """
    framework = framework_of("index_q", index_q)
    topk = integer("topk", topk)
    call = {
        "index_q": index_q, "weights": weights, "cu_seqlens_q": cu_seqlens_q,
        "request_tokens": request_tokens, "topk": topk,
    }  # fmt: skip
    unpack_latents(call, "keys", keys, framework, index_q)
    if out is not None:
        framework.adopt_output("out", out)
    elif SELECT_TOKENS.takes_op(call):
        return SELECT_TOKENS.compute("select_tokens", call)
    call["out"] = empty_token_lists(framework, index_q, topk) if out is None else out
    SELECT_TOKENS.run(call)
    return framework.result(index_q, call["out"]) if out is None else out


def score_tokens_into(index_q: Array, weights: Array, scores: Array, **others: Any) -> None:
    """The C++ call that writes the scores. include/foveal/select_tokens.h explains it."""
    framework_of("index_q", index_q).adopt_output("scores", scores)
    SCORE_TOKENS.run({"index_q": index_q, "weights": weights, "scores": scores, **others})


def empty_token_lists(framework: Framework, index_q: Array, topk: int) -> Array:
    entries = topk if 0 < topk <= _MOST_ENTRIES else 0  # C++ refuses the others by name
    return framework.empty(index_q, (*tuple(index_q.shape)[:1], entries), "int32")
