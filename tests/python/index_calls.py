"""Small valid calls of each operation that takes indices, between them reaching every audit.

Wherever a call does not read an index tensor, it holds `JUNK`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from ml_dtypes import float8_e4m3fn

import foveal
from foveal import BlockMask
from foveal._paged import paged_attention_into, rank_blocks_into, select_blocks_into
from foveal._select_tokens import score_tokens_into
from support import zeros

JUNK = 9999
WIDTH = 16


@dataclass(frozen=True)
class Call:
    operation: str
    function: Callable
    arrays: dict
    indices: dict
    options: dict = field(default_factory=dict)

    def with_indices(self, **changes):
        return replace(self, indices=self.indices | changes)

    def place(self, put, dtype=np.int32):
        """The keyword arguments. Those that are one array stay so."""
        placed = {id(x): put(x.copy()) for x in self.arrays.values()}
        arrays = {name: placed[id(x)] for name, x in self.arrays.items()}
        indices = {name: put(np.array(x, dtype)) for name, x in self.indices.items()}
        return arrays | indices | self.options

    def run(self, put, dtype=np.int32):
        self.function(**self.place(put, dtype))


def floats(*shape):
    return zeros(*shape, dtype=np.float32)


def tokens(q_rows, kv_rows, dtype=None):
    arrays = {
        "q": zeros(*q_rows, 2, WIDTH),
        "k": zeros(*kv_rows, 1, WIDTH),
        "v": zeros(*kv_rows, 1, WIDTH),
    }
    return {name: x.astype(dtype or x.dtype) for name, x in arrays.items()}


def backward(call):
    q = call.arrays["q"]
    name = f"{call.operation}_backward"
    function = getattr(foveal, name)
    if isinstance(call.function, partial):
        function = partial(call.function.func, function)
    results = {"d_out": q.copy(), "out": q.copy(), "lse": floats(*q.shape[:-1])}
    return replace(call, operation=name, function=function, arrays=call.arrays | results)


def padded(batch=2, operation="attention", dtype=None):
    lengths = {"q_lens": np.resize([5, 3], batch), "kv_lens": np.resize([1, 9], batch)}
    arrays = tokens((batch, 5), (batch, 9), dtype)
    return Call(operation, getattr(foveal, operation), arrays, lengths)


def packed():
    offsets = {"cu_seqlens_q": [1, 4, 4, 9], "cu_seqlens_k": [0, 7, 9, 12]}
    lengths = {"q_lens": [3, 0, 4], "kv_lens": [7, 1, 3]}
    return Call("attention", foveal.attention, tokens((10,), (12,)), offsets | lengths)


def under_mask(function, *, block, indices, indptr=None, counts=None, **arguments):
    if indptr is None:
        mask = BlockMask.from_indices(indices, counts, kv_blocks=3, block=block)
        rest = {
            name: arguments.pop(name, None) for name in ("kv_block_sizes", "inner", "inner_indices")
        }
        mask = replace(mask, **rest)
    else:
        mask = BlockMask.from_bsr(indptr, indices, shape=(2 * block, 3 * block), block=block)
    return function(**arguments, mask=mask)


def masked(block, indices):
    arrays = tokens((2, 2 * block), (2, 3 * block))
    indices |= {"kv_lens": [3 * block, 1]}
    return Call(
        "attention", partial(under_mask, foveal.attention), arrays, indices, {"block": block}
    )


def listed(block):
    """The lists differ by head, and the counts by batch entry."""
    lists = [[[[2, 0, JUNK], [1, JUNK, JUNK]], [[-1, 1, JUNK], [0, JUNK, JUNK]]]]
    counts = [[[2, 0]], [[1, 1]]]
    return masked(block, {"indices": lists, "counts": counts, "kv_block_sizes": [block, 0, 1]})


def with_inner_masks(block):
    call = listed(block).with_indices(inner_indices=[[[[1, -1, JUNK], [0, JUNK, JUNK]]]])
    return replace(call, arrays=call.arrays | {"inner": np.ones((2, block, block), bool)})


def bsr(block):
    return masked(block, {"indptr": [1, 3, 4], "indices": [JUNK, 2, 0, 1, JUNK]})


def video():
    indices = {"blocks": [[[[1, -1]], [[0, 1]]]], "q_block_sizes": [64], "kv_block_sizes": [3, 64]}
    operation = "video_sparse_attention"
    return Call(operation, getattr(foveal, operation), tokens((1, 64), (1, 128)), indices)


def requests(rows, keys, page_size=128, window=None):
    """With an int for `rows`, each request has so many, and there are no offsets."""
    counts = np.broadcast_to(rows, len(keys))
    columns = np.arange(-(-max(keys) // page_size) + 1)
    ends = np.array(keys)[:, None]
    starts = 0 if window is None else ends - counts[:, None] - window
    read = (columns * page_size < ends) & ((columns + 1) * page_size > starts)
    indices = {
        "block_table": np.where(read & (counts[:, None] > 0), columns % 3, JUNK),
        "seq_lens": np.where(counts > 0, keys, JUNK),
    }
    if isinstance(rows, int):
        return counts.sum(), indices, {"request_tokens": rows}
    return counts.sum() + 1, indices | {"cu_seqlens_q": np.cumsum([0, *rows])}, {}


def paged(rows, keys, *, page_size=128, window=None, entries=None, dtype=None, **options):
    count, indices, layout = requests(rows, keys, page_size, window)
    q = zeros(count, 2, WIDTH)
    cache = zeros(3, page_size, 2, WIDTH).astype(dtype or q.dtype)
    if entries is not None:
        indices["blocks"] = np.tile(entries, (count, 2, 1))
    if options.pop("prefixes", False):
        indices["prefix_lens"] = np.maximum(np.array(keys) - rows, 0)
    arrays = {"q": q, "out": q.copy(), "k_cache": cache, "v_cache": cache}
    options |= layout | {"window": None if window is None else (window, 0)}
    return Call("paged_attention", paged_attention_into, arrays, indices, options)


def selection(rows, keys, *, dtype=None, only_scores=False):
    count, indices, options = requests(rows, keys)
    arrays = {"index_q": zeros(count, 1, WIDTH), "index_cache": zeros(3, 128, WIDTH)}
    arrays = {name: x.astype(dtype or x.dtype) for name, x in arrays.items()}
    if only_scores:
        arrays["scores"] = floats(count, 1, 3)
    else:
        arrays["out"], options["topk"] = zeros(count, 1, 2, dtype=np.int32), 2
    return Call("select_blocks", select_blocks_into, arrays, indices, options)


def index_inputs(count):
    q, cache = zeros(count, 1, 128, dtype=float8_e4m3fn), zeros(3, 128, 132, dtype=np.uint8)
    return {"index_q": q, "weights": floats(count, 1), "cache": cache}


def token_selection(rows, keys, ratio=1):
    def select(index_q, weights, cache, block_table, seq_lens, **options):
        keys = foveal.Latents(cache, block_table, seq_lens, ratio=ratio)
        foveal.select_tokens(index_q, weights, keys, topk=2, **options)

    count, indices, options = requests(rows, keys)
    indices["seq_lens"] = indices["seq_lens"] * ratio
    return Call("select_tokens", select, index_inputs(count), indices, options)


def token_scores():
    indices = {"block_table": [[0, 2, JUNK], [JUNK] * 3], "ends": [129, 5, 0, 0]}
    arrays = index_inputs(4) | {"scores": floats(4, 257)}
    return Call("score_tokens", score_tokens_into, arrays, indices)


def ranking():
    arrays = {"scores": floats(5, 1, 2), "out": zeros(5, 1, 2, dtype=np.int32)}
    indices = {"cu_seqlens_q": [0, 3, 3, 4], "prefix_lens": [253, JUNK, 0]}
    return Call("rank_blocks", rank_blocks_into, arrays, indices, {"topk": 2})


def append(count, heads=1):
    pages = count // 4 + 1
    arrays = {name: zeros(count, heads, WIDTH) for name in "kv"}
    arrays |= {name: zeros(pages, 4, heads, WIDTH) for name in ("k_cache", "v_cache")}
    slots = np.arange(4 * pages)[::-1][:count]
    slots[1::3] = -1
    return Call("append_kv", foveal.append_kv, arrays, {"slots": slots})


def conv(rows, indices):
    arrays = {"x": zeros(*rows, WIDTH), "weight": zeros(WIDTH, 4)}
    if "state_slots" in indices:
        arrays["state"] = zeros(len(indices["state_slots"]) + 1, WIDTH, 3)
        return Call("short_conv", foveal.short_conv, arrays, indices)
    arrays["d_out"] = arrays["x"].copy()
    return Call("short_conv_backward", foveal.short_conv_backward, arrays, indices)


def pool(slots):
    return floats(slots, 1, WIDTH, WIDTH)


def delta(rows, arrays, indices, **options):
    inputs = {name: zeros(*rows, 1, WIDTH) for name in "qkv"}
    inputs |= {"g": floats(*rows, 1), "beta": floats(*rows, 1)}
    return Call("delta_rule", foveal.delta_rule, inputs | arrays, indices, options)


def delta_decode(count):
    slots = np.arange(count)
    slots[1::3] = -1
    return delta((count, 1), {"state": pool(count + 1)}, {"state_slots": slots})


def delta_packed(first):
    indices = {"cu_seqlens": [0, first, first, first + 2], "state_slots": [3, -1, 0]}
    chunks = -(-first // 64) + 1
    return delta((first + 3,), {"state": pool(4), "chunk_states": pool(chunks)}, indices)


def delta_backward(first):
    call = delta((first + 3,), {}, {"cu_seqlens": [0, first, first, first + 2]})
    arrays = call.arrays | {"d_out": call.arrays["v"]}
    return Call("delta_rule_backward", foveal.delta_rule_backward, arrays, call.indices)


def delta_drafts(*, in_place):
    state = pool(7)
    indices = {"cu_seqlens": [0, 2, 3, 6], "step_slots": [[0, 1], [2, JUNK], [JUNK, JUNK]]}
    indices |= {"accepted_tokens": [2, 1, 0]} if in_place else {"state_slots": [2, 2, -1]}
    arrays = {"state": state, "step_states": state if in_place else pool(3)}
    return delta((7,), arrays, indices, output_final_state=False)


CALLS = {
    "padded": padded(),
    "padded-many": padded(batch=37),
    "padded-fp8": padded(dtype=float8_e4m3fn),
    "state": padded(operation="attention_state"),
    "packed": packed(),
    "lists-2": listed(2),
    "lists-64": listed(64),
    "lists-inner": with_inner_masks(16),
    "bsr-2": bsr(2),
    "bsr-64": bsr(64),
    "video": video(),
    "backward-packed": backward(packed()),
    "backward-lists": backward(listed(2)),
    "backward-video": backward(video()),
    "decode": paged(1, [40, 0, 17], page_size=16),
    "decode-lone": paged(2, [200], page_size=32, window=70),
    "decode-packed": paged([2, 0, 1], [40, 9, 33], page_size=16, window=15),
    "decode-lists": paged(1, [300, 0, 128], entries=[2, 0, -1]),
    "decode-lists-window": paged(1, [300, 130], entries=[2, 0, 1], window=43),
    "decode-lists-live": paged(1, [200, 0, 256], entries=[1, 0, JUNK], stop_at_live_count=True),
    "drafts-lists": paged(2, [257, 1], entries=[2, 0], window=129, dtype=float8_e4m3fn),
    "drafts-prefixes": paged([2, 1], [130, 5], entries=[1, 0], window=1, prefixes=True),
    "prefill": paged(17, [50, 17], page_size=16, window=17),
    "prefill-mixed": paged([50, 0, 1], [60, 9, 20], page_size=16, prefixes=True),
    "prefill-invariant": paged([20, 0, 1], [60, 9, 20], page_size=48, batch_invariant=True),
    "prefill-not-causal": paged(17, [50, 17], page_size=16, prefixes=True, causal=False),
    "prefill-lists": paged(17, [260], entries=[2, 0, 1], window=110),
    "prefill-lists-mixed": paged(
        [40, 1], [180, 200], entries=[1, 0, JUNK], stop_at_live_count=True
    ),
    "select": selection(1, [300, 0, 128]),
    "select-scores": selection([2, 0, 1], [257, 9, 128], only_scores=True),
    "select-fp32": selection([2, 1], [129, 5], dtype=np.float32),
    "rank": ranking(),
    "tokens": token_selection(1, [300, 0, 128]),
    "tokens-packed": token_selection([2, 0, 1], [257, 9, 128], ratio=2),
    "token-scores": token_scores(),
    "append-one": append(1),
    "append": append(5, heads=3),
    "append-many": append(70),
    "conv-decode": conv((70, 1), {"state_slots": np.arange(70) - 2}),
    "conv-packed": conv((40,), {"cu_seqlens": [1, 30, 30, 32], "state_slots": [3, -1, 0]}),
    "backward-conv": conv((90,), {"cu_seqlens": np.arange(2, 90, 2)}),
    "delta-decode": delta_decode(5),
    "delta-short": delta_packed(3),
    "delta-chunked": delta_packed(64),
    "delta-backward": delta_backward(64),
    "delta-drafts": delta_drafts(in_place=False),
    "delta-drafts-in-place": delta_drafts(in_place=True),
}
