"""With `batch_invariant`, a token's bits depend on neither its batch nor its prompt's chunks."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import foveal
from foveal import BlockMask, Quantized, reference
from foveal.check.case import gaussian
from foveal.check.memory import Layout, Placed
from support import assert_close, assert_refuses, assert_same, indices, qkv

HEADS, KV_HEADS = 3, 1
KEYS = 330
# Among them are decode steps, drafts, and cuts on both sides of a tile's edge.
CUTS = (0, 1, 70, 127, 128, 129, 133, 290, 329, KEYS)
SLOPES = np.float32([0.3, 0.05, 0.01])

SHAPES = {
    "plain": {},
    "float16": {"dtype": "float16"},
    "head-64": {"head_dim": 64},
    "head-96": {"head_dim": 96},
    "head-256": {"head_dim": 256},
    "narrow-values": {"head_dim": 192, "value_dim": 128},
    "window": {"window": (100, 0), "sinks": np.float32([1, 5, -2])},
    "softcap": {"softcap": 20.0},
    "alibi": {"alibi_slopes": SLOPES},
    "negative-scale": {"scale": -0.1},
}


class Prompt:
    """Some rows have peaks that move their softmax's reference, and some have huge logits."""

    def __init__(self, keys=KEYS, head_dim=128, value_dim=None, dtype="bfloat16", **options):
        rng = np.random.default_rng(0)
        q = gaussian(rng, (keys, HEADS, head_dim), "float32")
        q *= rng.choice([1, 1, 1, 1, 4, 12, 3000], (keys, HEADS, 1))
        self.k = gaussian(rng, (keys, KV_HEADS, head_dim), dtype)
        self.v = gaussian(rng, (keys, KV_HEADS, value_dim or head_dim), dtype)
        self.q, self.dtype = q.astype(self.k.dtype), dtype
        self.options = {"causal": True, **options}

    def arguments(self, back_end):
        options = self.options.items()
        placed = {name: back_end.put(x) for name, x in options if isinstance(x, np.ndarray)}
        return self.options | placed | {"batch_invariant": True, "return_lse": True}

    def check(self, out):
        expected = reference.attention(self.q[None], self.k[None], self.v[None], **self.options)
        assert_close(out, expected[0], self.dtype)


def on_host(results):
    return [reference.to_numpy(x) for x in results]


def rows_of(chunks):
    return np.concatenate([np.arange(*chunk) for chunk in chunks])


def offsets_of(lengths):
    return indices(0, *itertools.accumulate(lengths))


def assert_rows_same(results, whole, rows):
    for part, expected in zip(results, whole, strict=True):
        assert_same(part.reshape(expected[rows].shape), expected[rows])


def packed(back_end, prompt, chunks):
    """Each chunk is a sequence, with the keys up to its end."""
    keys = rows_of([(0, end) for _, end in chunks])
    arrays = (prompt.q[rows_of(chunks)], prompt.k[keys], prompt.v[keys])
    results = foveal.attention(
        *map(back_end.put, arrays),
        cu_seqlens_q=back_end.put(offsets_of(end - start for start, end in chunks)),
        cu_seqlens_k=back_end.put(offsets_of(end for _, end in chunks)),
        **prompt.arguments(back_end),
    )
    return on_host(results)


def batched(back_end, prompt, start, end, **others):
    arrays = (prompt.q[None, start:end], prompt.k[None, :end], prompt.v[None, :end])
    results = foveal.attention(*map(back_end.put, arrays), **prompt.arguments(back_end), **others)
    return [x[0] for x in on_host(results)]


def paged(back_end, prompt, chunks, page_size=16, scale=None, blocks=None):
    """Each chunk is a request. They share their pages, which lie in reverse."""
    pages = -(-len(prompt.k) // page_size)
    caches = []
    for x in (prompt.k, prompt.v):
        slots = np.full((pages * page_size, *x.shape[1:]), np.nan, x.dtype)
        slots[: len(x)] = x
        cache = slots.reshape(pages, page_size, *x.shape[1:])[::-1]
        if scale is None:
            caches.append(back_end.put(cache))
        else:
            caches.append(Quantized(back_end.put(cache, float8_e4m3fn), back_end.put(scale)))
    counts, rows = [end - start for start, end in chunks], rows_of(chunks)
    others = {"cu_seqlens_q": back_end.put(offsets_of(counts))}
    if len(set(counts)) == 1:
        others = {"request_tokens": counts[0]}
    results = foveal.paged_attention(
        back_end.put(prompt.q[rows]),
        *caches,
        back_end.put([range(pages)[::-1]] * len(chunks), np.int32),
        back_end.put([end for _, end in chunks], np.int32),
        blocks=None if blocks is None else back_end.put(blocks[rows]),
        **others,
        **prompt.arguments(back_end),
    )
    return on_host(results)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention(back_end, kernel_set, shape):
    prompt = Prompt(**SHAPES[shape])
    whole = batched(back_end, prompt, 0, KEYS)
    prompt.check(whole[0])
    chunks = list(itertools.pairwise(CUTS))[::-1]
    assert_rows_same(packed(back_end, prompt, chunks), whole, rows_of(chunks))
    assert_rows_same(batched(back_end, prompt, 299, 300), whole, [299])


@pytest.mark.parametrize("shape", SHAPES)
def test_paged_attention(back_end, kernel_set, shape):
    prompt = Prompt(**SHAPES[shape])
    whole = paged(back_end, prompt, [(0, KEYS)])
    prompt.check(whole[0])
    for chunks in (list(itertools.pairwise(CUTS)), [(299, 300), (40, 41)]):
        assert_rows_same(paged(back_end, prompt, chunks), whole, rows_of(chunks))


@pytest.mark.parametrize("page_size", [16, 48, 256])
def test_a_cache_gives_the_bits_of_contiguous_keys(back_end, kernel_set, page_size):
    prompt = Prompt()
    results = paged(back_end, prompt, [(200, KEYS)], page_size)
    assert_rows_same(results, batched(back_end, prompt, 200, KEYS), slice(None))


def test_a_long_row_is_not_split(back_end, kernel_set):
    keys = 4200
    prompt = Prompt(keys, head_dim=64)
    whole = batched(back_end, prompt, keys - 40, keys)
    for token in (keys - 1, keys - 30):
        row = [token - keys]
        assert_rows_same(batched(back_end, prompt, token, token + 1), whole, row)
        assert_rows_same(paged(back_end, prompt, [(token, token + 1)]), whole, row)


@pytest.mark.parametrize(
    ("page_size", "scale_shape", "topk"),
    [(1, None, 0), (16, (), 0), (16, (21, 16, 1, 1), 0), (128, None, 2)],
    ids=str,
)
def test_other_caches_and_lists(back_end, kernel_set, page_size, scale_shape, topk):
    prompt, rng = Prompt(head_dim=64), np.random.default_rng(1)
    others = {"page_size": page_size}
    if scale_shape is not None:
        others["scale"] = np.array(1000 ** rng.uniform(-1, 0, scale_shape), np.float32)
    if topk:
        others["blocks"] = rng.integers(0, 3, (KEYS, KV_HEADS, topk), np.int32)
    first = 270
    whole = paged(back_end, prompt, [(first, KEYS)], **others)
    assert np.abs(whole[0]).max() > 0
    for chunks in ([(first, 300), (300, 301), (301, 305)], [(329, 330)]):
        assert_rows_same(paged(back_end, prompt, chunks, **others), whole, rows_of(chunks) - first)


def test_keys_that_every_query_sees(back_end, kernel_set):
    """Without a causal mask, the queries may come in any groups."""
    prompt = Prompt(causal=False)
    whole = batched(back_end, prompt, 0, KEYS)
    prompt.check(whole[0])
    chunks = [(KEYS - 1, KEYS), (100, KEYS)]
    assert_rows_same(packed(back_end, prompt, chunks), whole, rows_of(chunks))
    assert_rows_same(paged(back_end, prompt, chunks), whole, rows_of(chunks))


@pytest.mark.parametrize("kind", ["boolean", "additive", "e4m3"])
def test_masks_and_fp8_inputs(back_end, kernel_set, kind):
    q, k, v = qkv(rows=(2, 150), kv_rows=(2, 200), heads=2, kv_heads=1)
    keep = np.random.default_rng(2).random((2, 1, 150, 200)) < 0.7
    keep[:, :, :80, 64:128], keep[:, :, :80, :64] = True, False
    mask = {"boolean": keep, "additive": np.where(keep, 0, -3).astype(bfloat16), "e4m3": None}[kind]
    if kind == "e4m3":
        q, k, v = (x.astype(float8_e4m3fn) for x in (q, k, v))

    def attend(entries, rows):
        part = None if mask is None else back_end.put(mask[entries, :, rows])
        arrays = map(back_end.put, (q[entries, rows], k[entries], v[entries]))
        return reference.to_numpy(foveal.attention(*arrays, mask=part, batch_invariant=True))

    whole = attend(slice(None), slice(None))
    assert_close(
        whole, reference.attention(q, k, v, mask=mask), "e4m3" if mask is None else "bfloat16"
    )
    for rows in (slice(70, 71), slice(10, 100)):
        assert_same(attend(slice(1, 2), rows), whole[1:, rows])


def test_the_layout_of_the_output_does_not_count(back_end):
    prompt = Prompt(100)
    out = Placed(back_end.device, np.zeros_like(prompt.q[None]), Layout(shift=1)).array
    results = batched(back_end, prompt, 0, 100, out=out)
    assert_rows_same(results, batched(back_end, prompt, 0, 100), slice(None))


def test_what_cannot_be_invariant_is_refused(back_end):
    q, k, v = qkv()
    call = {"q": q, "k": k, "v": v, "out": q, "batch_invariant": True}
    dropping = call | {"dropout": 0.1, "seed": 1}
    assert_refuses(back_end, foveal.attention, dropping, ValueError, "^batch_invariant .*dropout")
    sparse = call | {
        "mask": BlockMask.from_blocks(back_end.put(np.ones((1, 1, 1, 2), bool)), block=64)
    }
    message = "^batch_invariant .*BlockMask"
    assert_refuses(back_end, foveal.attention, sparse, NotImplementedError, message)
