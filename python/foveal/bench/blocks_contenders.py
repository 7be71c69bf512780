"""How foveal and each peer compute with FP8 inputs or a BSR mask.

Each function prepares the arguments, outside the timing, and returns the call to time. A peer's
plan is part of its preparation. Ours is made in each call, and timed.
"""

import importlib
import importlib.util
import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend

import foveal
from foveal.bench.blocks_problem import FP8, FP8_TOLERANCE, Problem, Shape, scale_per_head
from foveal.bench.case import OURS, Call, Workload
from foveal.bench.dense_contenders import installed_fa3, masked_sdpa
from foveal.bench.dense_problem import TOLERANCES
from foveal.bench.harness import is_listed, prepare_calls

FLASHINFER_WORKSPACE_BYTES = 128 << 20
MOST_MASKED_TOKENS = 8192  # a mask of every score takes 128 MB here

Contender = Callable[[Problem], Call]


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


def sdpa(backend: SDPBackend | None, problem: Problem) -> Call:
    """The mask is additive already, or PyTorch would convert it in each call."""
    visible = problem.keep.repeat_interleave(problem.side, 0).repeat_interleave(problem.side, 1)
    mask = torch.zeros_like(visible, dtype=problem.shape.dtype).masked_fill(~visible, -math.inf)
    return masked_sdpa(backend, problem, mask[None, None])


def flex(problem: Problem) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    shape, keep, side = problem.shape, problem.keep, problem.side

    def is_visible(
        _batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        return keep[query // side, key // side]

    mask = create_block_mask(is_visible, None, None, shape.q_tokens, shape.tokens, problem.device)
    compiled: Callable[..., torch.Tensor] = torch.compile(flex_attention, dynamic=False)
    q, k, v = (each.transpose(1, 2) for each in problem.stored)
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=shape.group > 1).transpose(1, 2)


def peers(shape: Shape, device: str) -> dict[str, Contender]:
    """The installed ones that have a kernel for the shape."""
    if device == "cpu":
        return {"PyTorch": partial(sdpa, None)} if shape.block and not shape.fp8 else {}
    found: dict[str, Contender] = {}
    if not shape.block:
        if shape.fp8 and (fa3 := installed_fa3()):
            found["FlashAttention-3"] = partial(flash_attention_3, fa3)
        return found
    if importlib.util.find_spec("flashinfer"):
        for backend in ("fa3",) if shape.fp8 else ("fa2",) if shape.inner else ("fa2", "fa3"):
            found[f"FlashInfer {backend}"] = partial(flashinfer, "flashinfer", backend)
    if not (shape.fp8 or shape.inner) and shape.tokens <= MOST_MASKED_TOKENS:
        found["PyTorch cuDNN"] = partial(sdpa, SDPBackend.CUDNN_ATTENTION)
        if is_listed("FlexAttention"):
            found["FlexAttention"] = flex
    return found


def workload(shape: Shape, device: str, *, with_peers: bool = True) -> Workload:
    problem = Problem(shape, device)
    calls = prepare_calls({OURS: ours, **(peers(shape, device) if with_peers else {})}, problem)
    tolerance = FP8_TOLERANCE if shape.fp8 else TOLERANCES[shape.dtype]
    return Workload(calls, problem.error_of, tolerance, problem.flops, problem.bytes_moved)


def quantize_workload(shape: Shape, device: str) -> Workload:
    """q to e4m3, with a scale for each head. The error is mostly the format's own."""
    x = Problem(shape, device).q
    scale = scale_per_head(x)
    calls: dict[str, Call] = {
        OURS: lambda: foveal.quantize(x, per="head").data,
        "PyTorch": lambda: (x / scale_per_head(x)).to(FP8),
    }

    def error_of(stored: torch.Tensor) -> float:
        return float((stored.float() * scale - x).norm() / x.float().norm())

    return Workload(calls, error_of, FP8_TOLERANCE, x.numel(), x.nbytes + x.numel())
