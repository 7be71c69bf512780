"""How foveal and vLLM's Triton kernels for MiniMax-M3 compute a paged problem.

Each function prepares the arguments, outside the timing, and returns the call to time. Both read
the same memory, and return lists as [T, Hkv, topk].
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

import foveal
from foveal.bench.case import OURS, Call, Workload
from foveal.bench.dense_problem import TOLERANCES
from foveal.bench.harness import prepare_calls
from foveal.bench.paged_problem import HEAD_DIM, Attention, Selection

VLLM = "vllm.models.minimax_m3.common.ops"
SCORE_TOLERANCE = 1e-5  # fp32 sums in another order

Problem = TypeVar("Problem", Attention, Selection)


def our_attention(problem: Attention) -> Call:
    caches: Any = (problem.k, problem.v)
    if problem.scales is not None:
        caches = map(foveal.Quantized, caches, problem.scales)
    options: dict[str, Any] = {"blocks": problem.lists, **problem.row_options}
    inputs = (problem.q, *caches, problem.table, problem.seq_lens)
    return partial(foveal.paged_attention, *inputs, **options)


def our_selection(problem: Selection) -> Call:
    options: dict[str, Any] = {"topk": problem.topk, **problem.row_options}
    return partial(
        foveal.select_blocks, problem.q, problem.cache, problem.table, problem.seq_lens, **options
    )


def vllm_attention(module_name: str, problem: Attention) -> Call:
    ops, shape = importlib.import_module(module_name), problem.shape
    if problem.lists is None:
        raise NotImplementedError("it needs lists")
    inputs = (problem.q, problem.cache, problem.lists.transpose(0, 1), problem.table)
    options: dict[str, Any] = {"num_kv_heads": shape.kv_heads, "sm_scale": HEAD_DIM**-0.5}
    if problem.scales is not None:
        options["k_scale"], options["v_scale"] = problem.scales
    if shape.decode:
        options["decode_query_len"] = shape.rows
        attend = partial(ops.minimax_m3_sparse_attn_decode, *inputs, problem.seq_lens)
    else:
        batch = (problem.offsets, problem.seq_lens, problem.prefix_lens, shape.rows)
        attend = partial(ops.minimax_m3_sparse_attn, *inputs, *batch)

    def call() -> torch.Tensor:
        out = torch.empty_like(problem.q)
        attend(output=out, **options)
        return out

    return call


def vllm_selection(module_name: str, problem: Selection) -> Call:
    ops, shape = importlib.import_module(module_name), problem.shape
    inputs = (problem.q, problem.cache, problem.table)
    offsets, lengths, prefixes = problem.offsets, problem.seq_lens, problem.prefix_lens
    choice = {"topk": problem.topk, "init_blocks": 0, "local_blocks": 1}
    sizes = {"max_seq_len": shape.keys, "num_kv_heads": shape.kv_heads}

    def call() -> torch.Tensor:
        if shape.decode:
            rows = {"decode_query_len": shape.rows, "max_decode_query_len": shape.rows}
            lists = ops.minimax_m3_index_decode(*inputs, lengths, **choice, **sizes, **rows)
        else:
            score = ops.minimax_m3_index_score(
                *inputs, offsets, lengths, prefixes, shape.rows, **sizes
            )
            lists = ops.minimax_m3_index_topk(score, offsets, prefixes, shape.rows, **choice)
        return torch.transpose(lists, 0, 1)

    return call


def _workload(
    problem: Problem,
    ours: Callable[[Problem], Call],
    vllm: Callable[[str, Problem], Call],
    tolerance: float,
) -> Workload:
    contenders = {OURS: ours}
    if problem.shape.topk and problem.device == "cuda" and importlib.util.find_spec("vllm"):
        contenders["vLLM"] = partial(vllm, VLLM)
    calls = prepare_calls(contenders, problem)
    return Workload(calls, problem.error_of, tolerance, problem.flops, problem.bytes_moved)


def workload(problem: Attention | Selection) -> Workload:
    if isinstance(problem, Selection):
        return _workload(problem, our_selection, vllm_selection, SCORE_TOLERANCE)
    return _workload(problem, our_attention, vllm_attention, TOLERANCES[torch.bfloat16])
