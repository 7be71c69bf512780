"""Ring attention: queries stay, while each rank's keys and values visit every other rank."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import foveal
from foveal._attention import Window, window_sides
from foveal._dropout import derived_seed, rank_seed
from foveal._integers import integer
from foveal._operation import refusal_of_gradient
from foveal._state import merge_into
from foveal.distributed._exchange import as_bytes, untraced
from foveal.distributed._ring_plan import Call, RingPlan
from foveal.distributed._shards import Shards, key_shards, require_tensor


@untraced
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shards: Shards,
    *,
    kv_shards: Shards | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`foveal.attention`, where q, k, v and the results are [B, this rank's tokens, H, ...].

    `causal`, `window` and ALiBi go by positions in the whole sequence. With `causal`, make `shards`
    a zigzag, or the last rank has twice the mean work. `kv_shards` divides the keys, if `shards`
    does not. Which weights `dropout` drops depends on the division too.
    """
    kv_shards = key_shards(shards, kv_shards)
    for name, x, division in (("q", q, shards), ("k", k, kv_shards), ("v", v, kv_shards)):
        require_tensor(name, x, 4)
        division.require_local(name, x, 1)
        if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise TypeError(f"{name} must be bfloat16, float16 or float32, got {x.dtype}")
    options: dict[str, Any] = {
        "scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes, "dropout": dropout,
        "seed": rank_seed(q, dropout, seed, shards.rank), "deterministic": deterministic,
    }  # fmt: skip
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise refusal_of_gradient("alibi_slopes", "only q, k, v and sinks get one")
    # A call with no queries checks the rest, so that no rank fails with a transfer under way.
    with torch.no_grad():
        foveal.attention(q[:, :0], k, v, causal=causal, window=window, sinks=sinks, **options)

    left, right = map(_side, window_sides((None, None) if window is None else window))
    plan = RingPlan(shards, kv_shards, left, 0 if causal else right, alibi_slopes is not None)
    out, lse = _RingAttention.apply(q, k, v, sinks, plan, options)
    return (out, lse) if return_lse else out


def _side(size: int | None) -> int | None:
    return None if size in (None, -1) else integer("window", size)


class Hop:
    """Starts sending tensors [B, tokens, ...] to the next rank, and receiving the previous one's.

    Transfers match by their order, which is the same on every rank.
    """

    def __init__(self, tensors: Sequence[Tensor], shards: Shards, tokens_received: int) -> None:
        self._sent = [x.contiguous() for x in tensors]  # held until they have gone
        self._received = [x.new_empty(x.shape[0], tokens_received, *x.shape[2:]) for x in tensors]
        self._transfers: list[Any]
        group = shards.group
        after, before = (shards.rank + 1) % shards.ranks, (shards.rank - 1) % shards.ranks
        pairs = list(zip(map(as_bytes, self._sent), map(as_bytes, self._received), strict=True))
        if tensors[0].is_cuda and dist.get_backend(group) == "gloo":
            # gloo takes a GPU's memory in its collectives alone.
            def sizes(peer: int, x: Tensor) -> list[int]:
                return [len(x) if rank == peer else 0 for rank in range(shards.ranks)]

            self._transfers = [
                dist.all_to_all_single(
                    new, old, sizes(before, new), sizes(after, old), group, async_op=True
                )
                for old, new in pairs
            ]
            return
        operations = []
        for old, new in pairs:
            operations.append(dist.P2POp(dist.isend, old, group=group, group_peer=after))
            operations.append(dist.P2POp(dist.irecv, new, group=group, group_peer=before))
        self._transfers = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        """With NCCL it is the stream that waits, not the host."""
        for transfer in self._transfers:
            transfer.wait()
        return self._received


def _pass_on(tensors: Sequence[Tensor], plan: RingPlan, step: int) -> Hop:
    return Hop(tensors, plan.keys, plan.keys.lengths[plan.source(step + 1)])


def _visits(k: Tensor, v: Tensor, plan: RingPlan) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each step with its keys and values. The next ones travel while the caller uses these."""
    last = plan.keys.ranks - 1
    for step in range(last):
        hop = _pass_on((k, v), plan, step)
        yield step, k, v
        k, v = hop.wait()
    yield last, k, v


def _calls(plan: RingPlan, step: int, options: dict[str, Any]) -> Iterator[Call]:
    """A step's calls, with all their options. No two calls of any ranks share a seed."""
    ranks = plan.keys.ranks
    for index, call in enumerate(plan.calls(step)):
        own = call.options | options
        if own["seed"] is not None:
            own["seed"] = derived_seed(own["seed"], (index * ranks + step) * ranks)
        yield call._replace(options=own)


class _Results(NamedTuple):
    out: Tensor
    lse: Tensor
    row_max: Tensor  # with the sum, what a huge LSE cannot hold
    row_sum: Tensor


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: RingPlan, options: dict[str, Any]
) -> _Results:
    places = [place for place, _ in plan.queries.local_spans(plan.queries.rank)]
    states: list[list[foveal.State]] = [[] for _ in places]  # at most two for each span of rows
    for step, keys, values in _visits(k, v, plan):
        for call in _calls(plan, step, options):
            state = foveal.attention_state(
                q[:, call.rows], keys[:, call.keys], values[:, call.keys], **call.options
            )
            for place, parts in zip(places, states, strict=True):
                if call.rows.start <= place.start < call.rows.stop:
                    if len(parts) == 2:
                        parts[:] = [foveal.merge(parts)]
                    rows = slice(place.start - call.rows.start, place.stop - call.rows.start)
                    arrays = state.acc, state.row_max, state.row_sum
                    parts.append(foveal.State(*(x[:, rows] for x in arrays)))

    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    lse, row_max, row_sum = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(3))
    for place, parts in zip(places, states, strict=True):
        if not parts:  # these rows see no key
            nothing = torch.zeros_like(out[:, place]), torch.full_like(lse[:, place], -math.inf)
            parts.append(foveal.State.from_output(*nothing))
        merge_into(parts, sinks=sinks, out=out[:, place], lse=lse[:, place])
        merge_into(parts, sinks=sinks, row_max=row_max[:, place], row_sum=row_sum[:, place])
    return _Results(out, lse, row_max, row_sum)


@untraced
def _backward(
    saved: Sequence[Tensor], d_out: Tensor, d_lse: Tensor, plan: RingPlan, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each call finds its keys' share of the gradients, from the merged output and LSE.

    The fp32 sums for K and V follow them round the ring, a step behind, and a last hop takes them
    home. So they too travel while a kernel runs.
    """
    q, k, v, out, lse, row_max, row_sum = saved
    d_q = torch.zeros_like(q, dtype=torch.float32)
    if torch.are_deterministic_algorithms_enabled():
        options = options | {"deterministic": True}
    hop = None
    for step, keys, values in _visits(k, v, plan):
        shares = []
        for rows, columns, own in _calls(plan, step, options):
            gradients = foveal.attention_backward(
                d_out[:, rows],
                q[:, rows],
                keys[:, columns],
                values[:, columns],
                out[:, rows],
                lse[:, rows],
                d_lse=d_lse[:, rows],
                row_max=row_max[:, rows],
                row_sum=row_sum[:, rows],
                grad_dtype=torch.float32,
                **own,
            )
            d_q[:, rows].add_(gradients.q)
            shares.append((columns, gradients.k, gradients.v))
        sums = hop.wait() if hop else [x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)]
        for columns, *parts in shares:
            for total, part in zip(sums, parts, strict=True):
                total[:, columns].add_(part)
        if plan.keys.ranks > 1:
            hop = _pass_on(sums, plan, step)
    d_k, d_v = hop.wait() if hop else sums
    return d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype)


def _sinks_gradient(sinks: Tensor, results: _Results, d_out: Tensor, d_lse: Tensor) -> Tensor:
    """These rows' share. It is found here since the steps would each count it again."""
    out, _, row_max, row_sum = results
    weights = ((sinks.float() - row_max).exp() / row_sum).where(row_sum != 0, 0)
    terms = d_lse - (d_out.float() * out).sum(-1)
    return (weights * terms).sum((0, 1)).to(sinks.dtype)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        plan: RingPlan,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        results = _forward(q, k, v, sinks, plan, options)
        ctx.save_for_backward(q, k, v, *results, sinks)
        ctx.plan, ctx.options = plan, options
        return results.out, results.lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        d_out, d_lse = (each.contiguous() for each in gradients)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = _sinks_gradient(sinks, _Results(*saved[3:]), d_out, d_lse)
        return *_backward(saved, d_out, d_lse, ctx.plan, ctx.options), d_sinks, None, None
