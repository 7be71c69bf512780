"""How foveal and each peer compute with FP8 inputs or a BSR mask.

A peer's plan is part of its preparation. Ours is made in each call, and timed.
"""

import importlib
from functools import partial

import torch

import foveal
from foveal.bench import dense_contenders
from foveal.bench.blocks_problem import Problem, Shape, scale_per_head
from foveal.bench.case import OURS, Call, Contender, Workload
from foveal.bench.harness import if_installed
from foveal.bench.inputs import FP8, FP8_TOLERANCE

FLASHINFER_WORKSPACE_BYTES = 128 << 20
MOST_MASKED_TOKENS = 8192  # a mask of every score takes 128 MB here


def ours(problem: Problem) -> Call:
    shape, mask = problem.shape, None
    if shape.block:
        lengths = (shape.q_tokens, shape.tokens)
        mask = foveal.BlockMask.from_bsr(
            *problem.bsr, shape=lengths, block=shape.block, inner=problem.inner
        )
    inputs = map(foveal.Quantized, problem.stored, problem.scales) if shape.fp8 else problem.stored
    return partial(foveal.attention, *inputs, causal=shape.causal, mask=mask)


def flash_attention_3(module_name: str, problem: Problem) -> Call:
    """Its query scales are one to a key head, so the head counts must be equal."""
    q_scale, k_scale, v_scale = (each.view(1, -1) for each in problem.scales)
    return partial(
        importlib.import_module(module_name).flash_attn_func,
        *problem.stored,
        causal=problem.shape.causal,
        q_descale=q_scale,
        k_descale=k_scale,
        v_descale=v_scale,
    )


def flashinfer(module_name: str, backend: str, problem: Problem) -> Call:
    shape = problem.shape
    workspace = torch.empty(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=problem.device)
    wrapper = importlib.import_module(module_name).BlockSparseAttentionWrapper(workspace, backend)
    q, k, v = (each[0] for each in problem.stored)
    wrapper.plan(
        *problem.bsr,
        *(shape.q_tokens, shape.tokens, shape.block, shape.block),
        *(shape.heads, shape.kv_heads, shape.head_dim),
        mask=problem.inner,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
        o_data_type=shape.dtype,
    )
    scales = [each.flatten() for each in problem.scales]
    return lambda: wrapper.run(q, k, v, *scales)[None]


def peers(problem: Problem) -> dict[str, Contender]:
    """The installed ones that have a kernel for the shape."""
    shape = problem.shape
    found: dict[str, Contender] = {}
    if shape.block and not (shape.fp8 or shape.inner) and shape.tokens <= MOST_MASKED_TOKENS:
        masking = ("PyTorch", "PyTorch cuDNN", dense_contenders.FLEX)
        found = {
            name: each for name, each in dense_contenders.peers(problem).items() if name in masking
        }
    if problem.device == "cuda" and shape.block:
        for backend in ("fa3",) if shape.fp8 else ("fa2",) if shape.inner else ("fa2", "fa3"):
            peer = partial(flashinfer, "flashinfer", backend)
            found |= if_installed("flashinfer", {f"FlashInfer {backend}": peer})
    elif problem.device == "cuda" and shape.fp8:
        for module in dense_contenders.FA3_MODULES:
            found |= if_installed(module, {"FlashAttention-3": partial(flash_attention_3, module)})
    return found


def workload(shape: Shape, device: str) -> Workload:
    problem = Problem(shape, device)
    return Workload(problem, {OURS: ours, **peers(problem)})


class Quantize:
    """q to e4m3, with a scale for each head. The error is mostly the format's own."""

    tolerance = FP8_TOLERANCE

    def __init__(self, shape: Shape, device: str) -> None:
        self.device, self.x = device, Problem(shape, device).q
        self.flops, self.bytes_moved = self.x.numel(), self.x.nbytes + self.x.numel()

    def error_of(self, stored: torch.Tensor) -> float:
        x = self.x
        return float((stored.float() * scale_per_head(x) - x).norm() / x.float().norm())


def quantize_workload(shape: Shape, device: str) -> Workload:
    contenders: dict[str, Contender] = {
        OURS: lambda problem: lambda: foveal.quantize(problem.x, per="head").data,
        "PyTorch": lambda problem: lambda: (problem.x / scale_per_head(problem.x)).to(FP8),
    }
    return Workload(Quantize(shape, device), contenders)
