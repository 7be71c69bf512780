"""How foveal and FastVideo compute a video problem.

Both read the same memory: [B, S, H, D] in raster order, or FastVideo's [B, H, S, D] in padded
tiles.
"""

import importlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch

import foveal
from foveal.bench.case import OURS, Call, Contender, Workload
from foveal.bench.harness import if_installed
from foveal.bench.video_problem import Problem

FASTVIDEO = "fastvideo_kernel"


def fine_mask(problem: Problem) -> foveal.BlockMask:
    shape, lists = problem.shape, problem.blocks[None].int()
    return foveal.BlockMask.from_indices(
        lists, kv_blocks=shape.tiles, block=shape.volume, kv_block_sizes=problem.sizes
    )


def ours(problem: Problem) -> Call:
    shape, sizes = problem.shape, problem.sizes
    operator = partial(foveal.video_sparse_attention, tile=shape.tile, topk=shape.topk)
    if shape.form == "layer":
        q, k, v, gate = problem.raster
        return partial(operator, q, k, v, gate=gate, grid=shape.grid)
    q, k, v, gate = problem.tiled.transpose(2, 3)
    if shape.form == "operator":
        return partial(operator, q, k, v, gate=gate, q_block_sizes=sizes, kv_block_sizes=sizes)
    return partial(foveal.attention, q, k, v, mask=fine_mask(problem))


def fastvideo(package: ModuleType, problem: Problem) -> Call:
    shape, sizes = problem.shape, problem.sizes

    def operator(*inputs: torch.Tensor) -> torch.Tensor:
        *qkv, gate = inputs
        out: torch.Tensor = package.video_sparse_attn(
            *qkv, sizes, sizes, shape.topk, shape.tile, gate
        )
        return out.transpose(1, 2)

    if shape.form == "operator":
        return partial(operator, *problem.tiled)
    if shape.form == "fine":
        lists = problem.blocks[None].int()
        counts = lists.new_full(lists.shape[:3], shape.topk)
        fine = partial(package.block_sparse_attn_from_indices, *problem.tiled[:3], lists, counts)
        return lambda: fine(sizes)[0].transpose(1, 2)

    # Its layer tiles the four inputs together, in a buffer that it keeps between calls.
    inputs = problem.raster[:, 0]
    real_slots, tile_order = problem.slots.sort()
    padded = inputs.new_zeros(4, shape.tiles * shape.volume, shape.heads, shape.head_dim)

    def layer() -> torch.Tensor:
        padded[:, real_slots] = inputs[:, tile_order]
        out = operator(*(each.transpose(1, 2).contiguous() for each in padded.chunk(4)))
        return out[:, problem.slots]

    return layer


def on_back_end(triton: bool, prepare: Callable[[ModuleType, Any], Call], problem: Any) -> Call:
    if not triton:
        # If this import fails, the package turns to Triton and says nothing.
        importlib.import_module(f"{FASTVIDEO}._C.fastvideo_kernel_ops")
    choose = partial(os.environ.update, FASTVIDEO_VSA_TRITON=str(int(triton)))
    choose()
    call = prepare(importlib.import_module(FASTVIDEO), problem)

    def chosen() -> object:
        choose()
        return call()

    return chosen


def peers(problem: Problem, prepare: Callable[[ModuleType, Any], Call]) -> Mapping[str, Contender]:
    found = {"FastVideo Triton": partial(on_back_end, True, prepare)}
    if problem.shape.volume == 64:  # ThunderKittens has no other size
        found["FastVideo TK"] = partial(on_back_end, False, prepare)
    return if_installed(FASTVIDEO, found) if problem.device == "cuda" else {}


def workload(problem: Problem) -> Workload:
    return Workload(problem, {OURS: ours, **peers(problem, fastvideo)})
