"""Ulysses: trade tokens for heads, run one ordinary call on whole sequences, and trade back."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

import foveal
from foveal._dropout import rank_seed
from foveal._integers import integer
from foveal.distributed._exchange import to_heads, to_tokens
from foveal.distributed._shards import Shards, divide, key_shards, require_tensor


class Heads(NamedTuple):
    """One rank's heads, and the heads of the smaller set that they read."""

    own: range
    shared: range


def ulysses_heads(heads: int, shared_heads: int, shards: Shards) -> list[Heads]:
    """Each rank's heads. They need not divide evenly, but each rank needs one.

    Args:
        heads: the query heads of attention, or the value heads of the delta rule.
        shared_heads: the KV heads of attention, or the key heads of the delta rule. If there are
            fewer than ranks, several ranks get a copy of one, and divide its group.
        shards: gives the number of ranks.
    """
    heads, shared_heads = integer("heads", heads), integer("shared_heads", shared_heads)
    if shared_heads < 1 or heads % shared_heads != 0:
        raise ValueError(f"the shared heads must divide the {heads} heads, got {shared_heads}")
    if heads < shards.ranks:
        raise ValueError(
            f"Ulysses needs a head for each of {shards.ranks} ranks, got {heads}. "
            "ring_attention takes any number."
        )
    size = heads // shared_heads
    if shared_heads >= shards.ranks:
        shares = divide(shared_heads, shards.ranks)
        return [Heads(range(each.start * size, each.stop * size), each) for each in shares]
    return [
        Heads(range(head * size + part.start, head * size + part.stop), range(head, head + 1))
        for head, ranks in enumerate(divide(shards.ranks, shared_heads))
        for part in divide(size, len(ranks))
    ]


class _Trade:
    """Moves the tensors that have one division of tokens, and one of heads."""

    def __init__(self, shards: Shards, heads: Sequence[range], packed: bool) -> None:
        self._shards, self._heads, self._packed = shards, heads, packed

    def check(self, **tensors: Tensor) -> None:
        """Comes before any transfer, so that a refused call leaves none half done."""
        token_axis = 0 if self._packed else 1
        for name, x in tensors.items():
            self._shards.require_local(name, x, token_axis)
            if x.shape[token_axis + 1 : token_axis + 2] != (self._heads[-1].stop,):
                raise ValueError(
                    f"{name} must have {self._heads[-1].stop} heads on axis {token_axis + 1}, "
                    f"got shape {tuple(x.shape)}"
                )

    def to_heads(self, x: Tensor) -> Tensor:
        whole = to_heads(x[None] if self._packed else x, self._shards, self._heads)
        return whole.squeeze(0) if self._packed else whole

    def to_tokens(self, x: Tensor) -> Tensor:
        local = to_tokens(x[None] if self._packed else x, self._shards, self._heads)
        return local.squeeze(0) if self._packed else local

    def own(self, name: str, x: Any, axis: int, broadcasts: bool = True) -> Any:
        """This rank's heads of a tensor that every rank has whole.

        What is no tensor, or has no such axis, is left for the operation to take or refuse.
        """
        if not isinstance(x, Tensor) or not -x.ndim <= axis < x.ndim:
            return x
        if broadcasts and x.shape[axis] == 1:
            return x
        if x.shape[axis] != (count := self._heads[-1].stop):
            raise ValueError(
                f"{name} must have all {count} heads on axis {axis}, got shape {tuple(x.shape)}"
            )
        heads = self._heads[self._shards.rank]
        return x.narrow(axis, heads.start, len(heads))


def _refuse_out(options: dict[str, Any]) -> None:
    for name in ("out", "fine"):
        if options.get(name) is not None:
            raise TypeError(
                f"{name} must be None, since the output arrives from other ranks; got a buffer"
            )


def _trades(
    q: Tensor, k: Tensor, v: Tensor, shards: Shards, kv_shards: Shards | None
) -> tuple[_Trade, _Trade]:
    """For the queries, and for the keys and values."""
    kv_shards = key_shards(shards, kv_shards)
    require_tensor("q", q, 3, 4)
    require_tensor("k", k, 3, 4)
    own, shared = zip(*ulysses_heads(q.shape[-2], k.shape[-2], shards), strict=True)
    queries, keys = _Trade(shards, own, q.ndim == 3), _Trade(kv_shards, shared, k.ndim == 3)
    queries.check(q=q)
    keys.check(k=k, v=v)
    return queries, keys


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shards: Shards,
    *,
    kv_shards: Shards | None = None,
    mask: Tensor | foveal.BlockMask | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    **options: Any,
) -> Any:
    """`foveal.attention`, where q, k, v and the results hold this rank's tokens of every head.

    Masks, sinks, slopes, lengths and offsets describe the whole call, and are the same on every
    rank. `kv_shards` divides the keys, if `shards` does not. Which weights `dropout` drops depends
    on the number of ranks too.
    """
    _refuse_out(options)
    options |= {"dropout": dropout, "seed": rank_seed(q, dropout, seed, shards.rank)}
    queries, keys = _trades(q, k, v, shards, kv_shards)
    if isinstance(mask, Tensor):
        require_tensor("mask", mask, 4)
    if not isinstance(mask, foveal.BlockMask):
        mask = queries.own("mask", mask, 1)
    elif mask.indptr is None:  # a BSR pattern serves every head
        mask = mask.for_sizes(q.shape[0], q.shape[-2])
        names = ("keep", "indices", "counts", "inner_indices")
        arrays = {name: queries.own(name, getattr(mask, name), 1) for name in names}
        mask = dataclasses.replace(mask, **arrays)
    sinks = queries.own("sinks", sinks, 0, broadcasts=False)
    if alibi_slopes is not None:
        options["alibi_slopes"] = queries.own("alibi_slopes", alibi_slopes, -1, broadcasts=False)
    results = foveal.attention(
        queries.to_heads(q), keys.to_heads(k), keys.to_heads(v), mask=mask, sinks=sinks, **options
    )
    if isinstance(results, Tensor):
        return queries.to_tokens(results)
    return tuple(map(queries.to_tokens, results))


def ulysses_video_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shards: Shards,
    *,
    kv_shards: Shards | None = None,
    gate: Tensor | float | None = None,
    blocks: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`foveal.video_sparse_attention`, with this rank's tokens in q, k, v, `gate` and the results.

    `grid`, `blocks` and the block sizes describe the whole call. The blocks that `return_blocks`
    gives are those of this rank's heads.
    """
    _refuse_out(options)
    require_tensor("q", q, 4)
    queries, keys = _trades(q, k, v, shards, kv_shards)
    blocks = queries.own("blocks", blocks, 1)
    if isinstance(gate, Tensor) and gate.ndim > 2:
        sizes = zip(gate.shape[::-1], q.shape[::-1], strict=False)
        if gate.ndim > 4 or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"gate must broadcast to q's shape {tuple(q.shape)}, got {tuple(gate.shape)}"
            )
        gate = queries.to_heads(gate.expand(*q.shape[:-1], gate.shape[-1]))
    else:
        gate = queries.own("gate", gate, -2)
    results = foveal.video_sparse_attention(
        queries.to_heads(q),
        keys.to_heads(k),
        keys.to_heads(v),
        gate=gate,
        blocks=blocks,
        return_lse=return_lse,
        **options,
    )
    if isinstance(results, Tensor):
        return queries.to_tokens(results)
    per_token = 2 if return_lse else 1
    return *map(queries.to_tokens, results[:per_token]), *results[per_token:]


def ulysses_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    shards: Shards,
    *,
    decay: foveal.Softplus | foveal.Bounded | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`foveal.delta_rule`, where the five inputs and the output hold this rank's tokens.

    `decay` and `cu_seqlens` describe the whole call. States never travel: those that are given and
    returned have this rank's value heads alone, which `ulysses_heads` names. `A_log` and `dt_bias`
    get the gradients of those heads, and zeros for the others.
    """
    _refuse_out(options)
    key_shards(shards, None)
    require_tensor("q", q, 3, 4)
    require_tensor("v", v, q.ndim)
    own, shared = zip(*ulysses_heads(v.shape[-2], q.shape[-2], shards), strict=True)
    values, keys = _Trade(shards, own, q.ndim == 3), _Trade(shards, shared, q.ndim == 3)
    keys.check(q=q, k=k)
    values.check(v=v, g=g, beta=beta)
    if isinstance(decay, foveal.Softplus | foveal.Bounded):
        dt_bias = decay.dt_bias
        if isinstance(dt_bias, Tensor) and dt_bias.shape == (v.shape[-2] * q.shape[-1],):
            dt_bias = dt_bias.unflatten(0, (v.shape[-2], -1))
        decay = dataclasses.replace(
            decay,
            A_log=values.own("A_log", decay.A_log, 0, broadcasts=False),
            dt_bias=values.own("dt_bias", dt_bias, 0, broadcasts=False),
        )
    q, k = map(keys.to_heads, (q, k))
    v, g, beta = map(values.to_heads, (v, g, beta))
    out, state = foveal.delta_rule(q, k, v, g, beta, decay=decay, **options)
    return values.to_tokens(out), state
