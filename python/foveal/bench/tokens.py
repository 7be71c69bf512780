"""The lightning indexer's cases: the scores and the top k together."""

import importlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

import foveal
from foveal.bench.case import OURS, Call, Case, Contender, Result, Workload
from foveal.bench.harness import if_installed, throughput
from foveal.bench.inputs import FP8, generator_for, sampled

CHANNELS, PAGE_SIZE = 128, 64
_SAMPLED_TOKENS = 8


@dataclass(frozen=True)
class Shape:
    heads: int
    requests: int
    rows: int  # of each request
    keys: int
    topk: int = 2048

    def __str__(self) -> str:
        batch = f"{self.requests} x {self.rows} tokens of {self.keys}"
        return f"scores and top {self.topk}, {batch}, {self.heads} heads, e4m3"

    @property
    def decode(self) -> bool:
        return self.rows <= 8


class Problem:
    tolerance = 5e-3  # as a share of the scores' deviation

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        generator = generator_for(shape, device)

        def gaussian(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device)

        tokens, pages = shape.requests * shape.rows, shape.requests * -(-shape.keys // PAGE_SIZE)
        self.q = gaussian(tokens, shape.heads, CHANNELS).to(FP8)
        self.weights = gaussian(tokens, shape.heads)
        keys = gaussian(pages, PAGE_SIZE, CHANNELS)
        self.scales = keys.abs().amax(-1) / 448
        self.codes = (keys / self.scales[..., None]).to(FP8)
        parts = [part.view(torch.uint8).view(pages, -1) for part in (self.codes, self.scales)]
        self.cache = torch.cat(parts, 1).view(pages, PAGE_SIZE, 1, -1)
        order = torch.randperm(pages, generator=generator, device=device)
        self.table = order.int().view(shape.requests, -1)
        self.seq_lens = self.table.new_full((shape.requests,), shape.keys)
        ends = torch.arange(shape.keys - shape.rows, shape.keys, device=device) + 1
        self.ends = ends.int().repeat(shape.requests)

    @property
    def flops(self) -> int:
        return 2 * CHANNELS * self.shape.heads * int(self.ends.sum())

    @property
    def bytes_moved(self) -> int:
        lists = 4 * len(self.q) * self.shape.topk
        return self.cache.nbytes + self.q.nbytes + self.weights.nbytes + lists

    def keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        """Its codes and scales, end to end."""
        pages = self.table[request].long()
        codes = self.codes.view(torch.uint8)[pages].view(FP8)
        return codes.flatten(0, 1), self.scales[pages].flatten()

    def error_of(self, lists: Tensor) -> float:
        """By how much a key that was left out beats one that was listed, in fp64."""
        worst = 0.0
        for token in sampled(len(self.q), _SAMPLED_TOKENS):
            end = int(self.ends[token])
            codes, scales = (x[:end].double() for x in self.keys_of(token // self.shape.rows))
            products = (codes @ self.q[token].double().T).relu()
            scores = products @ self.weights[token].double() * scales
            listed = torch.isin(torch.arange(end, device=self.device), lists[token])
            if listed.sum() != min(self.shape.topk, end):
                return math.inf
            if not listed.all():
                excess = scores[~listed].max() - scores[listed].min()
                worst = max(worst, float(excess / scores.std()))
        return worst


def ours(problem: Problem) -> Call:
    keys = foveal.Latents(problem.cache, problem.table, problem.seq_lens)
    options = {"topk": problem.shape.topk, "request_tokens": problem.shape.rows}
    return lambda: foveal.select_tokens(problem.q, problem.weights, keys, **options)


def deep_gemm(problem: Problem) -> Call:
    """As SGLang calls it. The plan, and prefill's copy of the keys, are outside the timing."""
    scorer, ranker = map(importlib.import_module, ("deep_gemm", "sgl_kernel"))
    shape, ends = problem.shape, problem.ends

    def best(scores: Tensor) -> Tensor:
        lists: Tensor = ranker.fast_topk_v2(scores, ends, shape.topk)
        return lists

    if not shape.decode:
        inputs = (problem.q, problem.keys_of(0), problem.weights, torch.zeros_like(ends), ends)
        return lambda: best(scorer.fp8_mqa_logits(*inputs, clean_logits=False))
    q, lengths = problem.q.unflatten(0, (-1, shape.rows)), ends.view(-1, shape.rows)
    plan = scorer.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, scorer.get_num_sms())
    paged = (q, problem.cache, problem.weights, lengths, problem.table, plan, shape.keys)
    return lambda: best(scorer.fp8_paged_mqa_logits(*paged, clean_logits=False))


def workload(shape: Shape, device: str) -> Workload:
    found: dict[str, Contender] = {OURS: ours}
    if device == "cuda":
        found |= if_installed("deep_gemm", {"DeepGEMM and SGLang's top-k": deep_gemm})
    return Workload(Problem(shape, device), found)


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(workload(shape, device), rounds, replayed=shape.decode)

    return Case(name, str(shape), run, fp8=True)


CASES = [
    case("dsa-index-prefill", Shape(64, 1, 4096, 32_768)),
    case("dsa-index-prefill-long", Shape(32, 1, 2048, 131_072)),
    case("dsa-index-decode-b1", Shape(64, 1, 1, 131_072)),
    case("dsa-index-decode-b32-q2", Shape(64, 32, 2, 32_768)),
]
