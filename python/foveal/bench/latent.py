"""The named cases of latent attention, with its contenders."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench.case import OURS, Call, Case, Contender, Result, Workload
from foveal.bench.delta_contenders import load
from foveal.bench.harness import if_installed, throughput
from foveal.bench.inputs import lengths
from foveal.bench.latent_problem import Problem, Shape

_PEER_HEADS = 64  # FlashMLA's sparse kernels take multiples of this
_PEER_LIST_STEP = 128


def ours(problem: Problem) -> Call:
    return partial(foveal.latent_attention, problem.q, *problem.sources, **problem.options)


def flash_mla(problem: Problem) -> Call:
    """Its heads are padded, and its lists turned into slots, outside the timing."""
    shape, scale = problem.shape, problem.options["scale"]
    decode = partial(
        load("flash_mla", "flash_mla_with_kvcache"),
        head_dim_v=512,
        tile_scheduler_metadata=load("flash_mla", "get_mla_metadata")()[0],
        softmax_scale=scale,
    )
    keys, *extra = problem.sources
    if not shape.topk and not shape.ratio:
        if shape.e4m3:
            raise NotImplementedError("it takes no plain FP8 cache with 16-bit queries")
        q = problem.q.unflatten(0, (-1, shape.tokens))
        return lambda: decode(q, keys.cache, keys.block_table, keys.seq_lens, causal=True)[0]

    spare = -shape.heads % _PEER_HEADS
    q = torch.nn.functional.pad(problem.q, (0, 0, 0, spare))
    sinks = problem.options["sinks"]
    sinks = None if sinks is None else torch.nn.functional.pad(sinks, (0, spare))
    slots = [problem.slots(source) for source in problem.sources]
    slots = [
        torch.nn.functional.pad(x, (0, -x.shape[1] % _PEER_LIST_STEP), value=-1) for x in slots
    ]
    if keys.cache.itemsize > 1:
        rows = [source.cache.flatten(0, 1) for source in problem.sources]
        if extra:
            slots[1] = torch.where(slots[1] < 0, -1, slots[1] + len(rows[0]))
        arguments = q, torch.cat(rows), torch.cat(slots, 1)[:, None], scale
        prefill = load("flash_mla", "flash_mla_sparse_fwd")
        return lambda: prefill(*arguments, attn_sink=sinks)[0][:, : shape.heads]

    q, *lists = (each.unflatten(0, (-1, shape.tokens)) for each in (q, *slots))
    options: dict[str, Any] = {"indices": lists[0], "attn_sink": sinks, "is_fp8_kvcache": True}
    if extra:
        options |= {"extra_k_cache": extra[0].cache, "extra_indices_in_kvcache": lists[1]}
    return lambda: decode(q, keys.cache, None, None, **options)[0][:, :, : shape.heads]


def workload(shape: Shape, device: str) -> Workload:
    contenders: dict[str, Contender] = {OURS: ours}
    if device == "cuda":
        contenders |= if_installed("flash_mla", {"FlashMLA": flash_mla})
    return Workload(Problem(shape, device), contenders)


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(workload(shape, device), rounds, replayed=True)

    return Case(name, str(shape), run)


def _dense(heads: int, batch: int, keys: int, tokens: int = 1) -> Shape:
    return Shape(heads, (keys,) * batch, tokens)


def _sparse(heads: int, batch: int, tokens: int = 1) -> Shape:
    return Shape(heads, (16384,) * batch, tokens, last=656, topk=2048)


SHAPES = {
    "mla-h16-b1": _dense(16, 1, 32768),
    "mla-h16-b32": _dense(16, 32, 8192),
    "mla-h16-b128-q2": _dense(16, 128, 2048, tokens=2),
    "mla-h16-ragged": Shape(16, lengths(64, 100, 30000)),
    "mla-h64-b32": _dense(64, 32, 8192),
    "mla-h128-b1": _dense(128, 1, 8192),
    "mla-h128-b128": _dense(128, 128, 4096),
    "mla-h128-b128-q2": _dense(128, 128, 4096, tokens=2),
    "mla-fp8-h16-b32": replace(_dense(16, 32, 8192), e4m3=True),
    "dsa-decode-h8-b1": _sparse(8, 1),
    "dsa-decode-h8-b32-q2": _sparse(8, 32, tokens=2),
    "dsa-decode-h16-b128": _sparse(16, 128),
    "dsa-decode-h128-b128-q2": _sparse(128, 128, tokens=2),
    "v4-decode-h16-b32": Shape(16, (8192,) * 32, last=584, topk=1024, ratio=4),
    "v4-decode-h64-b128": Shape(64, (8192,) * 128, last=584, topk=512, ratio=4),
    "dsa-prefill-h128": Shape(128, (32768,), 4096, topk=2048),
    "dsa-prefill-h16": Shape(16, (32768,), 4096, topk=2048),
    "dsa-prefill-h8-alike": Shape(8, (32768,), 4096, topk=2048, alike=True),
    "v4-prefill-h64": Shape(64, (32768,), 4096, last=512, topk=512, ratio=4),
    "v4-prefill-hca-h16": Shape(16, (131072,), 4096, last=512, ratio=128),
}
CASES = [case(name, shape) for name, shape in SHAPES.items()]
