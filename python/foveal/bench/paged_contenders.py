"""How foveal and vLLM's kernels compute a paged problem.

All read the same memory, and return lists as [T, Hkv, topk]. The peer is vLLM's build of
FlashAttention-3, or with lists its Triton kernels for MiniMax-M3.
"""

import copy
import importlib
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench.case import OURS, Call, Contender, Workload
from foveal.bench.harness import if_installed
from foveal.bench.inputs import FP8_TOLERANCE
from foveal.bench.paged_problem import Attention, Selection

VLLM = "vllm.models.minimax_m3.common.ops"
VLLM_FA3 = "vLLM FA3"


def our_attention(problem: Attention) -> Call:
    caches: Any = (problem.k, problem.v)
    if problem.scales is not None:
        caches = map(foveal.Quantized, caches, problem.scales)
    options: dict[str, Any] = {"blocks": problem.lists, **problem.row_options}
    if problem.shape.window:
        options["window"] = (problem.shape.window - 1, 0)
    if problem.shape.softcap:
        options["softcap"] = problem.shape.softcap
    options["batch_invariant"] = problem.shape.batch_invariant
    inputs = (problem.q, *caches, problem.table, problem.seq_lens)
    return partial(foveal.paged_attention, *inputs, **options)


def our_selection(problem: Selection) -> Call:
    options: dict[str, Any] = {"topk": problem.topk, **problem.row_options}
    return partial(
        foveal.select_blocks, problem.q, problem.cache, problem.table, problem.seq_lens, **options
    )


def vllm_attention(module_name: str, problem: Attention) -> Call:
    ops, shape = importlib.import_module(module_name), problem.shape
    assert problem.lists is not None
    inputs = (problem.q, problem.cache, problem.lists.transpose(0, 1), problem.table)
    options: dict[str, Any] = {"num_kv_heads": shape.kv_heads, "sm_scale": shape.head_dim**-0.5}
    if problem.scales is not None:
        options["k_scale"], options["v_scale"] = problem.scales
    if shape.decode:
        options["decode_query_len"] = shape.all_rows[0]
        attend = partial(ops.minimax_m3_sparse_attn_decode, *inputs, problem.seq_lens)
    else:
        batch = (problem.offsets, problem.seq_lens, problem.prefix_lens, shape.all_rows[0])
        attend = partial(ops.minimax_m3_sparse_attn, *inputs, *batch)

    def call() -> torch.Tensor:
        out = torch.empty_like(problem.q)
        attend(output=out, **options)
        return out

    return call


def vllm_selection(module_name: str, problem: Selection) -> Call:
    ops, shape = importlib.import_module(module_name), problem.shape
    inputs = (problem.q.to(problem.cache.dtype), problem.cache, problem.table)
    offsets, lengths, prefixes = problem.offsets, problem.seq_lens, problem.prefix_lens
    choice = {"topk": problem.topk, "init_blocks": 0, "local_blocks": 1}
    sizes = {"max_seq_len": max(shape.all_keys), "num_kv_heads": shape.kv_heads}

    def call() -> torch.Tensor:
        if shape.decode:
            rows = {
                "decode_query_len": shape.all_rows[0],
                "max_decode_query_len": shape.all_rows[0],
            }
            lists = ops.minimax_m3_index_decode(*inputs, lengths, **choice, **sizes, **rows)
        else:
            score = ops.minimax_m3_index_score(
                *inputs, offsets, lengths, prefixes, shape.all_rows[0], **sizes
            )
            lists = ops.minimax_m3_index_topk(score, offsets, prefixes, shape.all_rows[0], **choice)
        return torch.transpose(lists, 0, 1)

    return call


def vllm_flash_attention(problem: Attention) -> Call:
    """As in vLLM, it plans outside the timing, and over an FP8 cache its queries are FP8 too."""
    flash, shape = importlib.import_module("vllm.vllm_flash_attn"), problem.shape
    q = problem.q.to(problem.cache.dtype)
    options: dict[str, Any] = {
        "max_seqlen_q": max(shape.all_rows),
        "max_seqlen_k": max(shape.all_keys),
        "cu_seqlens_q": problem.offsets,
        "causal": True,
        "window_size": (shape.window - 1, 0) if shape.window else (-1, -1),
        "num_splits": 1 if shape.batch_invariant else 0,  # as vLLM's own invariant mode has it
    }
    options["scheduler_metadata"] = flash.get_scheduler_metadata(
        batch_size=shape.requests,
        num_heads_q=shape.heads,
        num_heads_kv=shape.kv_heads,
        headdim=shape.head_dim,
        headdim_v=shape.widths[1],
        cache_seqlens=problem.seq_lens,
        qkv_dtype=q.dtype,
        page_size=shape.page_size,
        has_softcap=bool(shape.softcap),
        **options,
    )
    if problem.scales is not None:
        ones = problem.scales.new_ones(shape.requests, shape.kv_heads)
        k_scale, v_scale = (ones * scale for scale in problem.scales)
        options |= {"q_descale": ones, "k_descale": k_scale, "v_descale": v_scale}
    options |= {"seqused_k": problem.seq_lens, "block_table": problem.table, "fa_version": 3}
    attend = partial(flash.flash_attn_varlen_func, softcap=shape.softcap or 0.0, **options)
    return partial(attend, q, problem.k, problem.v)


def workload(problem: Attention | Selection) -> Workload:
    selects = isinstance(problem, Selection)
    found: dict[str, Contender] = {OURS: our_selection if selects else our_attention}
    if problem.device == "cuda" and problem.shape.topk:
        triton = partial(vllm_selection, VLLM) if selects else partial(vllm_attention, VLLM)
        found |= if_installed("vllm", {"vLLM": triton})
    elif problem.device == "cuda":
        found |= if_installed("vllm", {VLLM_FA3: vllm_flash_attention})
    if not problem.shape.fp8:
        return Workload(problem, found)
    rounded = copy.copy(problem)
    rounded.tolerance = FP8_TOLERANCE  # it rounds the weights to FP8 too
    return Workload(problem, found, {VLLM_FA3: rounded})
