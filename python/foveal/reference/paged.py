"""Attention over a paged cache, the choice of its blocks, and writing to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import Floats, element_type, rounded, to_numpy
from foveal.reference.dense import attention_state
from foveal.reference.quantization import dequantize, quantize
from foveal.reference.state import State, merge

Integers: TypeAlias = NDArray[np.int64]
Booleans: TypeAlias = NDArray[np.bool_]

BLOCK_KEYS = 128
_INITIAL_SCORE, _LOCAL_SCORE, _NAN_SCORE = 1e30, 1e29, -1e30
_FP8_NAMES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


@dataclass(frozen=True)
class Request:
    number: int  # in the batch
    rows: slice  # of q
    positions: Integers  # of each row among the keys
    slots: tuple[Integers, Integers]  # cache[slots] is [keys, ...]
    stored: Booleans  # for each key: whether the table names a page of the cache

    @property
    def keys(self) -> Integers:
        return np.arange(len(self.stored))

    @property
    def block_counts(self) -> Integers:
        """How many blocks each row can see."""
        return -(-np.clip(self.positions + 1, 0, len(self.stored)) // BLOCK_KEYS)

    def visible(self, left: int | None = None, like: Any = None, right: int | None = 0) -> Booleans:
        """[rows, keys], for a window with these sides. It is made where `like` is."""
        age = np.asarray(self.positions[:, None], like=like) - self.keys
        earliest = np.inf if left is None or left < 0 else left
        latest = np.inf if right is None or right < 0 else right
        result: Booleans = self.stored & (age <= earliest) & (-age <= latest)
        return result

    def listed(self, lists: Integers) -> Booleans:
        """From [rows, Hkv, topk] to [Hkv, rows, keys]: whether a key's block is in a row's list."""
        blocks = np.arange(-(-len(self.stored) // BLOCK_KEYS), like=lists)
        named = (lists.swapaxes(0, 1)[..., None] == blocks).any(axis=2)
        result: Booleans = named[..., self.keys // BLOCK_KEYS]
        return result


def requests(
    cache_shape: tuple[int, ...],
    block_table: Any,
    seq_lens: Any,
    cu_seqlens_q: Any = None,
    prefix_lens: Any = None,
    request_tokens: int = 1,
) -> Iterator[Request]:
    """Without `prefix_lens`, a request's rows are its last keys."""
    page_count, page_size = cache_shape[:2]
    table, lengths = to_numpy(block_table), to_numpy(seq_lens).tolist()
    equal_offsets = np.arange(len(lengths) + 1) * request_tokens
    offsets = equal_offsets if cu_seqlens_q is None else to_numpy(cu_seqlens_q)
    for index, length in enumerate(lengths):
        start, end = offsets[index : index + 2].tolist()
        first = length - (end - start) if prefix_lens is None else int(prefix_lens[index])
        columns, places = np.divmod(np.arange(length), page_size)
        pages = table[index, columns]
        stored = (pages >= 0) & (pages < page_count)
        slots = (np.where(stored, pages, 0), places)
        yield Request(index, slice(start, end), first + np.arange(end - start), slots, stored)


def paged_attention_state(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    blocks: Any = None,
    causal: bool = True,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    **batch: Any,
) -> State:
    """`batch` holds the arguments of `requests`. A row of no request sees not even a sink."""
    q, k_cache, v_cache = to_numpy(q), dequantize(k_cache), dequantize(v_cache)
    lists = None if blocks is None else np.asarray(to_numpy(blocks), like=q)
    group = q.shape[1] // k_cache.shape[2]
    row_max = np.full(q.shape[:2], -np.inf, like=q)
    acc = np.zeros((*q.shape[:2], v_cache.shape[-1]), like=q)
    whole = State(acc, row_max, np.zeros_like(row_max))
    left, right = window or (None, None)

    for request in requests(k_cache.shape, **batch):
        rows, mask = request.rows, request.visible(left, q, 0 if causal else right)
        if lists is not None:
            mask = (mask & request.listed(lists[rows])).repeat(group, axis=0)
        k, v = k_cache[request.slots][None], v_cache[request.slots][None]
        options: dict[str, Any] = {"mask": mask, "scale": scale, "softcap": softcap}
        if alibi_slopes is not None and len(request.positions):
            slopes = alibi_slopes[request.number] if alibi_slopes.ndim == 2 else alibi_slopes
            options |= {"alibi_slopes": slopes, "q_offset": int(request.positions[0])}
        part = attention_state(q[rows][None], k, v, **options)
        if sinks is not None:
            part = merge([part], sinks=sinks)
        whole.acc[rows] = part.acc[0]
        whole.row_max[rows], whole.row_sum[rows] = part.row_max[0], part.row_sum[0]
    return whole


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """As `foveal.paged_attention`."""
    state = paged_attention_state(
        q, k_cache, v_cache, block_table=block_table, seq_lens=seq_lens, **options
    )
    return (state.out, state.lse) if return_lse else state.out


def block_scores(
    index_q: Any, index_cache: Any, block_table: Any, seq_lens: Any, **batch: Any
) -> tuple[Floats, Integers]:
    """[T, H, blocks]: the best product with a visible key of each block, or -inf if it has none.

    Also returns how many blocks each token can see.
    """
    q, cache = to_numpy(index_q), dequantize(index_cache)
    scores = np.full((*q.shape[:2], block_table.shape[1]), -np.inf, like=q)
    counts = np.zeros(len(q), np.int64)
    for request in requests(cache.shape, block_table, seq_lens, **batch):
        counts[request.rows] = request.block_counts
        keys, visible = cache[request.slots], request.visible(like=q)
        rows, blocks = len(visible), -(-len(keys) // BLOCK_KEYS)
        products = np.full((rows, blocks * BLOCK_KEYS), -np.inf, like=q)
        for head in range(q.shape[1]):
            products[:, : len(keys)] = np.where(visible, q[request.rows, head] @ keys.T, -np.inf)
            best = products.reshape(rows, blocks, BLOCK_KEYS).max(axis=-1, initial=-np.inf)
            scores[request.rows, head, :blocks] = best
    return scores, counts


def forced_scores(scores: Floats, counts: Integers, init_blocks: int, local_blocks: int) -> Floats:
    """A block that is both initial and local counts as local."""
    blocks = np.arange(scores.shape[-1])
    is_local = blocks >= counts[:, None, None] - local_blocks
    return np.where(is_local, _LOCAL_SCORE, np.where(blocks < init_blocks, _INITIAL_SCORE, scores))


def best_blocks(scores: Floats, counts: Integers, topk: int) -> Integers:
    """Each token's visible blocks by falling score, the lower first on a tie, and then -1."""
    lists = np.full((*scores.shape[:2], topk), -1)
    ends = counts[:, None, None]
    ranked = np.where(np.isnan(scores), _NAN_SCORE, scores)
    ranked = np.where(np.arange(scores.shape[-1]) < ends, ranked, -np.inf)
    best = np.argsort(-ranked, axis=-1, kind="stable")[..., :topk]
    lists[..., : best.shape[-1]] = np.where(best < ends, best, -1)
    return lists


def select_blocks(
    index_q: Any,
    index_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    topk: int,
    init_blocks: int = 0,
    local_blocks: int = 1,
    **batch: Any,
) -> Integers:
    """As `foveal.select_blocks`."""
    scores, counts = block_scores(index_q, index_cache, block_table, seq_lens, **batch)
    return best_blocks(forced_scores(scores, counts, init_blocks, local_blocks), counts, topk)


def appended(x: Any, cache: Any, slots: Any) -> tuple[Floats, Floats]:
    """The stored numbers and the scale of one cache, as `foveal.append_kv` leaves them."""
    data, scale = cache if hasattr(cache, "scale") else (cache, 1.0)
    dtype = element_type(data)
    data, scale = to_numpy(data).copy(), to_numpy(scale).copy()
    slots = to_numpy(slots)
    kept = (slots >= 0) & (slots < data.shape[0] * data.shape[1])
    x, places = to_numpy(x)[kept], np.divmod(slots[kept], data.shape[1])

    scales_shape = (*data.shape[:-1], 1)
    if dtype.name not in _FP8_NAMES:
        data[places] = rounded(x, dtype)
    elif scale.shape == scales_shape:
        numbers, found = quantize(x[:, None], _FP8_NAMES[dtype.name], per="batch_head")
        data[places], scale[places] = numbers[:, 0], found[:, 0]
    else:
        given = np.broadcast_to(scale, scales_shape)[places]
        data[places], _ = quantize(x, _FP8_NAMES[dtype.name], scale=given)
    return data, scale
