"""The cases on a paged cache. Those with lists have MiniMax-M3's shape."""

from dataclasses import replace
from functools import partial

from foveal.bench import dense_contenders, dense_problem
from foveal.bench.case import Case, Result, Target
from foveal.bench.harness import throughput
from foveal.bench.paged_contenders import workload
from foveal.bench.paged_problem import Attention, Selection, Shape

PREFILL = Shape()
LONG = replace(PREFILL, keys=131_072)
MILLION = replace(PREFILL, keys=2**20)
DECODE = Shape(requests=32, rows=1, keys=32_768)
DENSE = Shape(heads=32, kv_heads=8, topk=None)
DENSE_DECODE = replace(DENSE, requests=32, rows=1, page_size=16)
SCRATCH_BOUND_BYTES = 640_000_000  # for prefill with lists, at any length


def measure(kind: type[Attention | Selection], shape: Shape, device: str, rounds: int) -> Result:
    replayed = shape.decode and device == "cuda"
    return throughput(workload(kind(shape, device)), device, rounds, replayed=replayed)


def measure_against_contiguous(shape: Shape, device: str, rounds: int) -> Result:
    contiguous = dense_problem.Shape(
        batch=shape.requests,
        tokens=shape.keys,
        queries=shape.rows,
        heads=shape.heads,
        group=shape.heads // shape.kv_heads,
        causal=True,
    )
    baseline = dense_contenders.workload(contiguous, device)
    return throughput(workload(Attention(shape, device)), device, rounds, baseline)


def attention(name: str, shape: Shape, target: Target | None = None) -> Case:
    run = partial(measure, Attention, shape, "cuda")
    bound = SCRATCH_BOUND_BYTES if shape.topk and not shape.decode else None
    return Case(name, "cuda", str(shape), run, target=target, scratch_bound_bytes=bound)


def selection(name: str, shape: Shape, target: Target | None = None) -> Case:
    description = f"scores and top {shape.topk}, {shape.batch_text}, {shape.kv_heads} heads"
    run = partial(measure, Selection, shape, "cuda")
    return replace(attention(name, shape, target), description=description, run=run)


def dense_prefill(name: str, shape: Shape, slowdown_allowed: float) -> Case:
    run = partial(measure_against_contiguous, shape, "cuda")
    floor = 1 / slowdown_allowed
    return Case(name, "cuda", str(shape), run, "our contiguous kernel", floor, per_score=False)


def vllm(microseconds: float, floor: float, goal: float) -> Target:
    return Target(floor, goal, "vLLM", microseconds)


def tp8(shape: Shape) -> Shape:
    """One GPU's share when eight serve the model."""
    return replace(shape, heads=8, kv_heads=1)


def fp8(shape: Shape) -> Shape:
    return replace(shape, fp8=True)


def correlated(shape: Shape) -> Shape:
    return replace(shape, lists="correlated")


CASES = [
    attention("topk-prefill", PREFILL, vllm(4184, 2.0, 3.2)),
    attention("topk-prefill-long", LONG, vllm(5708, 1.8, 3.0)),
    attention("topk-prefill-correlated", correlated(LONG), vllm(4755, 2.0, 3.5)),
    attention("topk-prefill-fp8", fp8(LONG), vllm(9165, 3.0, 5.0)),
    attention("topk-prefill-tp8", tp8(LONG), vllm(1408, 2.0, 4.0)),
    attention("topk-prefill-million", MILLION),
    attention("topk-decode-1", replace(DECODE, requests=1), vllm(12.2, 1.1, 1.5)),
    attention("topk-decode-32", DECODE, vllm(64.3, 1.1, 1.25)),
    attention("topk-decode-256", replace(DECODE, requests=256), vllm(383, 1.0, 1.1)),
    attention("topk-decode-tp8-32", tp8(DECODE), vllm(26.5, 1.15, 1.5)),
    attention("topk-decode-drafts", correlated(fp8(replace(DECODE, rows=4))), vllm(175, 1.5, 3.0)),
    attention("topk-decode-fp8-32", fp8(DECODE), vllm(58.7, 1.5, 1.9)),
    attention("topk-decode-fp8-256", fp8(replace(DECODE, requests=256)), vllm(320, 1.45, 1.75)),
    attention("topk-decode-million", replace(MILLION, rows=1)),
    selection("index-prefill-long", LONG, vllm(3478, 1.6, 2.2)),
    selection("index-prefill-million", MILLION),
    selection("index-decode-32", DECODE, vllm(108, 1.0, 1.15)),
    selection("index-decode-million", replace(MILLION, rows=1)),
    attention("paged-decode-32", DENSE_DECODE, Target(0.85, 0.97, "the limit", 336)),
    dense_prefill("paged-prefill-128", DENSE, 1.1),
    dense_prefill("paged-prefill-16", replace(DENSE, page_size=16), 1.2),
]
