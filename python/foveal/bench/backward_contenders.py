"""How foveal and each peer compute a backward pass.

Each function runs the forward pass, outside the timing, and returns the call to time. A peer's is
autograd's walk of the graph that it recorded.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.bench import dense_contenders, video_contenders
from foveal.bench.backward_problem import Dense, Video
from foveal.bench.case import OURS, OURS_DETERMINISTIC, Call, Contender, Workload


def our_dense(deterministic: bool, problem: Dense) -> Call:
    forward, options = problem.forward, dense_contenders.our_options(problem.forward)
    attend = partial(foveal.attention, return_lse=True, **options)
    results = dense_contenders.in_layout(forward, attend)()

    def backward(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, *saved: Tensor) -> object:
        d_bias = torch.empty_like(options["mask"]) if forward.shape.bias_gradient else None
        gradients = foveal.attention_backward(
            d_out, q, k, v, *saved, deterministic=deterministic, d_mask=d_bias, **options
        )
        return gradients[:3] if d_bias is None else (*gradients[:3], d_bias)

    return dense_contenders.in_layout(forward, backward, problem.d_out, *results)


def our_video(deterministic: bool, problem: Video) -> Call:
    forward, shape = problem.forward, problem.forward.shape
    if shape.form == "layer":
        q, k, v, gate = forward.raster
        out, lse, blocks = video_contenders.ours(forward)(return_lse=True, return_blocks=True)
        layer = partial(foveal.video_sparse_attention_backward, problem.d_out, q, k, v, out, lse)
        return partial(
            layer,
            blocks=blocks,
            gate=gate,
            grid=shape.grid,
            tile=shape.tile,
            deterministic=deterministic,
        )
    q, k, v, _ = forward.tiled.transpose(2, 3)
    mask = video_contenders.fine_mask(forward)
    out, lse = foveal.attention(q, k, v, mask=mask, return_lse=True)
    fine = partial(foveal.attention_backward, problem.d_out, q, k, v, out, lse, mask=mask)
    return lambda: fine(deterministic=deterministic)[:3]


def _leaves(tensors: Sequence[Tensor] | Tensor) -> list[Tensor]:
    return [x.detach().requires_grad_() for x in tensors]


def _autograd(out: Tensor, leaves: Sequence[Tensor], d_out: Tensor) -> Call:
    return partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)


def recorded(contender: Contender, problem: Dense) -> tuple[Call, list[Tensor]]:
    """A forward call that autograd records, and its inputs."""
    forward = copy.copy(problem.forward)
    forward.q, forward.k, forward.v = leaves = _leaves([forward.q, forward.k, forward.v])
    if forward.shape.bias_gradient and forward.bias is not None:
        forward.bias = forward.mask = forward.bias.detach().requires_grad_()
        leaves = [*leaves, forward.bias]
    return contender(forward), leaves


def dense_peer(contender: Contender, problem: Dense) -> Call:
    call, leaves = recorded(contender, problem)
    return _autograd(call(), leaves, problem.d_out)


def fastvideo(package: ModuleType, problem: Video) -> Call:
    forward, shape, sizes = problem.forward, problem.forward.shape, problem.forward.sizes
    if shape.form == "fine":
        leaves, lists = _leaves(forward.tiled[:3]), forward.blocks[None].int()
        counts = lists.new_full(lists.shape[:3], shape.topk)
        out, _ = package.block_sparse_attn_from_indices(*leaves, lists, counts, sizes)
        backward = _autograd(out, leaves, problem.d_out.transpose(1, 2))
        return lambda: tuple(x.transpose(1, 2) for x in backward())

    real_slots, tile_order = forward.slots.sort()

    def tiled(x: Tensor) -> Tensor:
        padded = x.new_zeros(1, shape.tiles * shape.volume, shape.heads, shape.head_dim)
        padded[:, real_slots] = x[:, tile_order]
        return padded.transpose(1, 2).contiguous()

    leaves = _leaves(forward.raster)
    q, k, v, gate = map(tiled, leaves)
    out = package.video_sparse_attn(q, k, v, sizes, sizes, shape.topk, shape.tile, gate)
    return _autograd(out.transpose(1, 2)[:, forward.slots], leaves, problem.d_out)


def _both_modes(ours: Callable[[bool, Any], Call]) -> dict[str, Contender]:
    return {OURS: partial(ours, False), OURS_DETERMINISTIC: partial(ours, True)}


def dense_workload(problem: Dense) -> Workload:
    forward_peers = dense_contenders.peers(problem.forward, backward=True)
    peers = {name: partial(dense_peer, peer) for name, peer in forward_peers.items()}
    drops = problem.forward.shape.dropout
    variants = dict.fromkeys(peers, problem.with_unknown_seed()) if drops else {}
    return Workload(problem, _both_modes(our_dense) | peers, variants)


def video_workload(problem: Video) -> Workload:
    peers = video_contenders.peers(problem.forward, fastvideo)
    return Workload(problem, {**_both_modes(our_video), **peers})
