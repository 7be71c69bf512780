"""How foveal and each peer compute a dense problem.

Each function prepares the arguments, outside the timing, and returns the call to time.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal.bench.case import OURS, Call, Workload
from foveal.bench.dense_problem import TOLERANCES, Problem, Shape
from foveal.bench.harness import prepare_calls, refuse

FA3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")

Contender = Callable[[Problem], Call]


def ours(problem: Problem) -> Call:
    shape, q, k, v = problem.shape, problem.q, problem.k, problem.v
    options: dict[str, Any] = {"causal": shape.causal}
    if shape.window:
        options["window"] = (shape.window - 1, 0)
    if shape.softcap:
        options["softcap"] = shape.softcap
    if shape.bias:
        options["mask"] = problem.bias
    if shape.layout == "packed":
        options |= {"cu_seqlens_q": problem.offsets, "cu_seqlens_k": problem.offsets}
        return lambda: foveal.attention(q[0], k[0], v[0], **options)[None]
    if shape.layout == "kv_lens":
        options["kv_lens"] = problem.lengths
    elif shape.layout != "equal":
        options["mask"] = problem.padding_mask
    return partial(foveal.attention, q, k, v, **options)


def flash_attention_3(module_name: str, problem: Problem) -> Call:
    shape, q, k, v = problem.shape, problem.q, problem.k, problem.v
    if shape.bias or shape.layout in ("left mask", "right mask"):
        return refuse("it takes no mask")
    module = importlib.import_module(module_name)
    options: dict[str, Any] = {"causal": shape.causal, "softcap": shape.softcap or 0.0}
    if shape.window:
        options["window_size"] = (shape.window - 1, 0)
    if shape.q_tokens < shape.tokens:
        options["num_splits"] = 0  # its own choice; the default never splits the keys
    varlen = partial(module.flash_attn_varlen_func, **options)
    if shape.layout == "packed":
        offsets, longest = problem.offsets, max(shape.lengths)
        return lambda: varlen(q[0], k[0], v[0], offsets, offsets, longest, longest)[None]
    if shape.layout == "kv_lens":
        longest_sequences = (shape.q_tokens, shape.tokens)
        return partial(varlen, q, k, v, None, None, *longest_sequences, seqused_k=problem.lengths)
    return partial(module.flash_attn_func, q, k, v, **options)


def sdpa(backend: SDPBackend | None, problem: Problem) -> Call:
    """PyTorch's attention, on one back end or on its own choice."""
    shape = problem.shape
    if shape.softcap:
        return refuse("it has no softcap")
    unaligned = shape.layout != "equal" or shape.q_tokens != shape.tokens
    if shape.window or shape.layout == "packed" or (shape.causal and (unaligned or shape.bias)):
        return refuse("it would need a mask of every score")
    mask = problem.bias if shape.layout == "equal" else problem.padding_mask
    return masked_sdpa(backend, problem, mask)


def masked_sdpa(backend: SDPBackend | None, problem: Problem, mask: torch.Tensor | None) -> Call:
    shape = problem.shape
    q, k, v = (each.transpose(1, 2) for each in (problem.q, problem.k, problem.v))
    choice = contextlib.nullcontext if backend is None else partial(sdpa_kernel, backend)

    def call() -> torch.Tensor:
        with choice():
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=shape.causal, enable_gqa=shape.group > 1
            ).transpose(1, 2)

    return call


def installed_fa3() -> str | None:
    return next(filter(importlib.util.find_spec, FA3_MODULES), None)


def contenders(device: str, each_backend: bool) -> dict[str, Contender]:
    found: dict[str, Contender] = {OURS: ours}
    if device == "cuda" and (fa3 := installed_fa3()):
        found["FlashAttention-3"] = partial(flash_attention_3, fa3)
    if device == "cuda" and each_backend:
        found["PyTorch cuDNN"] = partial(sdpa, SDPBackend.CUDNN_ATTENTION)
        found["PyTorch flash"] = partial(sdpa, SDPBackend.FLASH_ATTENTION)
    else:
        found["PyTorch"] = partial(sdpa, None)
    return found


def workload(shape: Shape, device: str, *, each_backend: bool = True) -> Workload:
    """Choosing a PyTorch back end takes host time, so latencies set `each_backend` to false."""
    problem = Problem(shape, device)
    calls = prepare_calls(contenders(device, each_backend), problem)
    return Workload(
        calls, problem.error_of, TOLERANCES[shape.dtype], shape.flops, shape.bytes_moved
    )
