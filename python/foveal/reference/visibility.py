"""Which tokens belong to each sequence, and which keys each query sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import Floats, to_numpy

Index: TypeAlias = tuple[int, slice] | tuple[slice]


@dataclass(frozen=True)
class Sequence:
    queries: Index  # q[queries] is [Lq, H, D]
    keys: Index  # k[keys] is [Lk, Hkv, D]
    visible: NDArray[np.bool_]  # [H, Lq, Lk]
    bias: Floats  # [H, Lq, Lk]


def sequences(
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | None = None,
    mask: Any = None,
    alibi_slopes: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    q_lens: Any = None,
    kv_lens: Any = None,
    like: Any = None,
) -> Iterator[Sequence]:
    """The arrays are made where `like` is, as by NumPy's keyword."""
    left, right = (None if side == -1 else side for side in window or (None, None))
    if causal:
        right = 0
    heads = q_shape[-2]
    if mask is not None:
        mask = np.asarray(to_numpy(mask), like=like)
        mask = np.broadcast_to(mask, (q_shape[0], heads, q_shape[1], k_shape[1]))
    if alibi_slopes is not None:
        alibi_slopes = np.asarray(to_numpy(alibi_slopes), like=like)

    pairs = zip(
        _tokens(q_shape, cu_seqlens_q, q_lens), _tokens(k_shape, cu_seqlens_k, kv_lens), strict=True
    )
    for batch, ((queries, q_count), (keys, k_count)) in enumerate(pairs):
        position = np.arange(q_count, like=like) + (
            k_count - q_count if q_offset is None else q_offset
        )
        distance = np.arange(k_count, like=like) - position[:, None]
        visible = np.ones(distance.shape, bool, like=like)
        if left is not None:
            visible &= distance >= -left
        if right is not None:
            visible &= distance <= right

        bias = np.zeros((), like=like)
        if mask is not None and mask.dtype == bool:
            visible = visible & mask[batch, :, :q_count, :k_count]
        elif mask is not None:
            bias = mask[batch, :, :q_count, :k_count]
            visible = visible & ~np.isneginf(bias)
        if alibi_slopes is not None:
            slopes = alibi_slopes[batch] if alibi_slopes.ndim == 2 else alibi_slopes
            bias = bias - slopes[:, None, None] * np.abs(distance)
        shape = (heads, q_count, k_count)
        yield Sequence(queries, keys, np.broadcast_to(visible, shape), np.broadcast_to(bias, shape))


def _tokens(shape: tuple[int, ...], offsets: Any, lengths: Any) -> Iterator[tuple[Index, int]]:
    """Where each sequence's live tokens are, and how many it has."""
    starts = None if offsets is None else to_numpy(offsets).tolist()
    counts = [shape[1]] * shape[0] if starts is None else np.diff(starts).tolist()
    if lengths is not None:
        counts = to_numpy(lengths).tolist()
    for batch, count in enumerate(counts):
        if starts is None:
            yield (batch, slice(count)), count
        else:
            yield (slice(starts[batch], starts[batch] + count),), count
