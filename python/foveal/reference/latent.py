"""Latent attention, and the formats of its caches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import Floats, to_numpy
from foveal.reference.quantization import quantize
from foveal.reference.state import State

VALUE_CHANNELS = 512


class Packing(NamedTuple):
    codes: int
    group: int  # the codes that share a scale
    tail: int  # bf16 channels
    scale_bytes: int
    scales_last: bool  # a page's scales follow all its rows

    @property
    def channels(self) -> int:
        return self.codes + self.tail


PACKINGS = {
    656: Packing(512, 128, 64, 16, False),
    528: Packing(512, 128, 0, 16, False),
    584: Packing(448, 64, 64, 8, True),
    132: Packing(128, 128, 0, 4, True),
}


def packed_latents(values: Any, last: int, scales: Any = None) -> NDArray[np.uint8]:
    """[pages, P, D] numbers as a cache [pages, P, 1, last], as `append_latent` writes it.

    `scales` [pages, P, groups] are used instead of those that it would find.
    """
    packing = PACKINGS[last]
    values = to_numpy(values)
    pages, size, _ = values.shape
    groups = values[..., : packing.codes].reshape(pages, size, -1, packing.group)
    if scales is None:
        peak = np.abs(groups).max(-1, initial=0, where=np.isfinite(groups)).astype(np.float32)
        least, largest = np.float32(1e-4), np.float32(448)
        if last == 132:
            scales = np.maximum(peak, least) / largest
        else:
            scales = 2 ** np.ceil(np.log2(np.maximum(peak / largest, least).astype(np.float64)))
    codes, _ = quantize(groups, scale=np.asarray(scales)[..., None])
    code_bytes = codes.astype(ml_dtypes.float8_e4m3fn).view(np.uint8).reshape(pages, size, -1)
    tail_bytes = np.ascontiguousarray(values[..., packing.codes :], ml_dtypes.bfloat16)
    tail_bytes = tail_bytes.view(np.uint8)
    if last == 584:
        scale_bytes = np.pad(np.log2(scales) + 127, ((0, 0), (0, 0), (0, 1))).astype(np.uint8)
    else:
        scale_bytes = np.ascontiguousarray(scales, np.float32).view(np.uint8)
    if packing.scales_last:
        parts = np.concatenate([code_bytes, tail_bytes], -1), scale_bytes
        data = np.concatenate([part.reshape(pages, -1) for part in parts], -1)
    else:
        data = np.concatenate([code_bytes, scale_bytes, tail_bytes], -1)
    return data.reshape(pages, size, 1, last)


def latent_values(cache: Any) -> Floats:
    """[pages, P, D]: the numbers that a cache of any format stands for."""
    if hasattr(cache, "scale"):
        return latent_values(cache.data) * float(to_numpy(cache.scale).item())
    pages, size, *_, last = cache.shape
    if cache.dtype.itemsize > 1:
        return to_numpy(cache).reshape(pages, size, last)
    if hasattr(cache, "detach"):
        import torch

        cache = cache.view(torch.uint8).cpu()
    data = np.ascontiguousarray(cache).view(np.uint8).reshape(pages, size, last)
    if last not in PACKINGS:
        return _numbers(data, ml_dtypes.float8_e4m3fn)

    packing = PACKINGS[last]
    if packing.scales_last:
        parts = np.split(data.reshape(pages, -1), [size * (last - packing.scale_bytes)], -1)
        rows, scale_bytes = (part.reshape(pages, size, -1) for part in parts)
        codes, tail = np.split(rows, [packing.codes], -1)
    else:
        ends = [packing.codes, packing.codes + packing.scale_bytes]
        codes, scale_bytes, tail = np.split(data, ends, -1)
    if last == 584:
        exponents = scale_bytes[..., :-1].astype(np.float64)
        scales = np.where(exponents == 255, np.nan, 2 ** (exponents - 127))
    else:
        scales = _numbers(scale_bytes, np.float32)
    real = _numbers(codes, ml_dtypes.float8_e4m3fn) * scales.repeat(packing.group, -1)
    return np.concatenate([real, _numbers(tail, ml_dtypes.bfloat16)], -1)


def _numbers(data: NDArray[np.uint8], dtype: Any) -> Floats:
    with np.errstate(invalid="ignore"):  # signalling NaN
        numbers: Floats = np.ascontiguousarray(data).view(dtype).astype(np.float64)
    return numbers


def token_places(
    tokens: int, cu_seqlens_q: Any = None, request_tokens: int = 1
) -> Iterator[tuple[int, int, int]]:
    """Each token that has a request: its index, that request, and how many tokens follow it."""
    offsets = range(0, tokens + 1, request_tokens)
    ends = list(offsets) if cu_seqlens_q is None else to_numpy(cu_seqlens_q).tolist()
    for request in range(len(ends) - 1):
        for token in range(ends[request], ends[request + 1]):
            yield token, request, ends[request + 1] - 1 - token


def seen_slots(
    keys: Any, token: int, request: int, later: int, causal: bool = True
) -> NDArray[np.int64]:
    """page * P + row of each row that a token sees in `Latents`, as often as it counts."""
    pages, size = (keys.cache.data if hasattr(keys.cache, "scale") else keys.cache).shape[:2]
    rows: NDArray[np.int64] | None = None
    if keys.tokens is not None:
        count = None if keys.counts is None else max(int(keys.counts[token]), 0)
        rows = to_numpy(keys.tokens[token][:count]).astype(np.int64)
    if keys.block_table is None:
        assert rows is not None
        return np.extract((rows >= 0) & (rows < pages * size), rows)

    length = int(keys.seq_lens[request])
    position = length - 1 - later
    left, right = (-1 if side is None else side for side in keys.window or (None, None))
    reach = 0 if causal else later if right < 0 else min(right, later)
    end = max(position + 1 + reach, 0) // keys.ratio
    first = 0 if left < 0 else max(max(position + 1, 0) // keys.ratio - 1 - left, 0)
    rows = np.arange(first, end) if rows is None else rows[(rows >= first) & (rows < end)]
    table = to_numpy(keys.block_table[request]).astype(np.int64)
    slots: NDArray[np.int64] = table[rows // size] * size + rows % size
    return slots


def latent_attention_state(
    q: Any,
    keys: Any,
    extra: Any = None,
    *,
    scale: float,
    cu_seqlens_q: Any = None,
    request_tokens: int = 1,
    sinks: Any = None,
    causal: bool = True,
) -> State:
    q = np.concatenate([to_numpy(part) for part in q], -1) if type(q) is tuple else to_numpy(q)
    tokens, heads, channels = q.shape
    sources = [each for each in (keys, extra) if each is not None]
    values = [latent_values(each.cache).reshape(-1, channels) for each in sources]
    acc = np.zeros((tokens, heads, VALUE_CHANNELS))
    row_max, row_sum = np.full((tokens, heads), -np.inf), np.zeros((tokens, heads))
    sink = np.full((heads, 1), -np.inf) if sinks is None else to_numpy(sinks)[:, None]
    for token, request, later in token_places(tokens, cu_seqlens_q, request_tokens):
        slots = (seen_slots(each, token, request, later, causal) for each in sources)
        rows = np.concatenate([cache[seen] for cache, seen in zip(values, slots, strict=True)])
        logits = np.concatenate([scale * q[token] @ rows.T, sink], -1)
        row_max[token] = largest = logits.max(-1)
        weights = np.exp(logits - np.where(largest == -np.inf, 0, largest)[:, None])
        row_sum[token] = weights.sum(-1)
        acc[token] = weights[:, :-1] @ rows[:, :VALUE_CHANNELS]
    return State(acc, row_max, row_sum)


def latent_attention(
    q: Any, keys: Any, extra: Any = None, *, return_lse: bool = False, **options: Any
) -> Any:
    """As `foveal.latent_attention`."""
    state = latent_attention_state(q, keys, extra, **options)
    return (state.out, state.lse) if return_lse else state.out
