"""Attention on parts of sequences: after left padding, or within FlashAttention-3's chunks.

Each part becomes a packed sequence of its own, so no mask is needed. A chunk's queries and keys
end together, as a whole sequence's do, so causal masks and windows mean the same in it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._layouts import attend
from foveal._quantize import Quantized
from foveal.compat._indices import IndexCheck
from foveal.compat._tensors import require_axes, require_indices


class Chunks(NamedTuple):
    """The chunks that have queries, and then some empty ones, since their number is not read."""

    sequences: Tensor
    cu_seqlens_q: Tensor
    q_lens: Tensor
    first_keys: Tensor
    kv_lens: Tensor


def chunks_of(
    cu_seqlens_q: Tensor, q_lens: Tensor, kv_lens: Tensor, rows: int, size: int
) -> Chunks:
    """`rows` bounds the sum of `q_lens`."""
    q_lens, kv_lens = q_lens.long(), kv_lens.long()
    first_positions = kv_lens - q_lens
    firsts = first_positions // size
    counts = ((kv_lens - 1) // size - firsts + 1) * (q_lens > 0)
    most: Any = torch.sym_min(rows // size + 2 * len(q_lens), rows + 1)
    sequences, places = places_in(offsets_of(counts), most)
    starts = (firsts[sequences] + places) * size
    bounds = torch.stack((starts, starts + size))
    queries = (bounds - first_positions[sequences]).clamp(min=0).minimum(q_lens[sequences])
    keys = bounds.clamp(min=0).minimum(kv_lens[sequences])
    offsets = torch.cat((cu_seqlens_q[sequences] + queries[0], cu_seqlens_q[-1:]))
    q_lens = queries[1] - queries[0]
    return Chunks(sequences, offsets, q_lens, keys[0], (keys[1] - keys[0]) * (q_lens > 0))


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def places_in(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its place there. A row of none counts from the nearest."""
    rows = torch.arange(count, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)
    return sequences, rows - offsets[sequences]


class Spans(NamedTuple):
    """Where the sequences of a batched or packed tensor lie, once its leading axes are one."""

    offsets: Tensor
    lengths: Tensor
    rows: int


def spans_of(check: IndexCheck, name: str, x: Tensor, offsets: Tensor | None) -> Spans:
    """`name` is that of the offsets. They are safe to use even if the check fails."""
    if offsets is None:
        batch, tokens = x.shape[:2]
        offsets = torch.arange(batch + 1, device=x.device) * tokens
        return Spans(offsets, offsets.diff(), batch * tokens)
    require_indices(name, require_axes(name, offsets, "B + 1"), offsets.shape, x)
    offsets = check.within(name, offsets.long(), len(x))
    return Spans(offsets, check.within(f"the steps of {name}", offsets.diff(), len(x)), len(x))


def attend_in_parts(
    q: Any, k: Any, v: Any, chunk: int, leftpad: Tensor | None, **options: Any
) -> tuple[Tensor, Any]:
    """As `attend`. `kv_lens` counts the padding too."""
    if chunk == 0 and leftpad is None:
        return attend(q, k, v, **options)
    check, data = IndexCheck(), [x.data if isinstance(x, Quantized) else x for x in (q, k, v)]
    for name, x, side in zip("qkv", data, "qkk", strict=True):
        require_axes(
            name, x, "B, L, H, D" if options.get(f"cu_seqlens_{side}") is None else "T, H, D"
        )
    if data[1].shape[:-1] != data[2].shape[:-1]:
        raise ValueError(f"v must have k's shape but for the head size, got {list(data[2].shape)}")
    queries = _used(check, data[0], "cu_seqlens_q", "q_lens", options)
    keys = _used(check, data[1], "cu_seqlens_k", "kv_lens", options)
    if (batch := len(queries.lengths)) != len(keys.lengths):
        raise ValueError(f"k must have q's {batch} sequences, got {len(keys.lengths)}")
    cu_seqlens_q, q_lens, _ = queries
    starts, kv_lens, sequences = keys.offsets[:-1], keys.lengths, None
    if leftpad is not None:
        skipped = leftpad.minimum(kv_lens)
        starts, kv_lens = starts + skipped, kv_lens - skipped
    if chunk and batch:
        sequences, cu_seqlens_q, q_lens, first_keys, kv_lens = chunks_of(
            cu_seqlens_q, q_lens, kv_lens, queries.rows, chunk
        )
        starts = starts[sequences] + first_keys
    options |= {
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": torch.cat((starts, keys.offsets[-1:])),
        "q_lens": q_lens, "kv_lens": check.if_failed(-1, kv_lens),
    }  # fmt: skip
    out, lse = attend(*(_packed(x, batch, sequences) for x in (q, k, v)), **options)
    return shaped_like(data[0], out, lse)


def shaped_like(q: Tensor, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Any]:
    """Takes packed results, whose LSE is [H, T]."""
    if q.ndim == 4:
        out = out.view(*q.shape[:2], *out.shape[1:])
        lse = None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return out, None if lse is None else lse.contiguous()


def _used(check: IndexCheck, x: Tensor, offsets: str, used: str, options: dict[str, Any]) -> Spans:
    spans = spans_of(check, offsets, x, options.get(offsets))
    if (lengths := options.get(used)) is None:
        return spans
    lengths = check.within(used, require_indices(used, lengths, spans.lengths.shape, x), spans.rows)
    check.within(f"the rows that {used} leaves", spans.lengths - lengths, spans.rows)
    return spans._replace(lengths=lengths.minimum(spans.lengths))


def _packed(x: Any, batch: int, sequences: Tensor | None) -> Any:
    if not isinstance(x, Quantized):
        return x.flatten(0, -3)
    scale = x.scale if sequences is None else x.scale.expand(batch, -1, -1, -1)[sequences]
    return Quantized(x.data.flatten(0, -3), scale)
