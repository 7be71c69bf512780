"""The cases of Video Sparse Attention, on the grids of Wan 2.1."""

import math
from dataclasses import replace
from functools import partial

from foveal.bench import dense_contenders, dense_problem
from foveal.bench.case import Case, Result, Target
from foveal.bench.harness import throughput
from foveal.bench.video_contenders import workload
from foveal.bench.video_problem import Problem, Shape

P448 = Shape((20, 28, 52), heads=12, topk=46)  # every tile is full
P480 = Shape((21, 30, 52), heads=12, topk=125)
P720 = Shape((21, 45, 80), heads=40, topk=144)
SLOWDOWN_ALLOWED = 1.2  # against our dense kernel, for the same number of scores


def measure(shape: Shape, device: str, rounds: int) -> Result:
    problem = Problem(shape, device)
    result = throughput(workload(problem), device, rounds)
    if result.ours.status == "ok":
        result.ours.note = f"consecutive tiles share {problem.shared_with_next:.0%} of their blocks"
    return result


def measure_against_dense(shape: Shape, device: str, rounds: int) -> Result:
    whole = dense_problem.Shape(tokens=shape.tokens, heads=shape.heads, head_dim=shape.head_dim)
    sparse = workload(Problem(shape, device), with_peers=False)
    return throughput(sparse, device, rounds, dense_contenders.workload(whole, device))


def case(name: str, shape: Shape, target: Target | None = None) -> Case:
    return Case(name, "cuda", str(shape), partial(measure, shape, "cuda"), target=target)


def fastvideo(microseconds: float, floor: float, goal: float) -> Target:
    return Target(floor, goal, "FastVideo", microseconds)


def nearly_dense(name: str, shape: Shape, sparsity: float) -> Case:
    """Training ramps the sparsity up from zero."""
    shape = replace(shape, form="layer", topk=math.ceil((1 - sparsity) * shape.tiles))
    return Case(
        f"{name}-sparsity-{sparsity:g}",
        "cuda",
        str(shape),
        partial(measure_against_dense, shape, "cuda"),
        baseline="our dense kernel",
        baseline_floor=1 / SLOWDOWN_ALLOWED,
    )


def uniform(shape: Shape) -> Shape:
    return replace(shape, form="fine", selection="uniform")


CASES = [
    case("vsa-480p", P480, fastvideo(4602, 1.3, 1.8)),
    case("vsa-720p", P720, fastvideo(44116, 1.5, 2.2)),
    case("vsa-448p", P448, fastvideo(1684, 1.3, 1.7)),
    case("vsa-480p-256", replace(P480, tile=(4, 8, 8), topk=34), fastvideo(6987, 2.0, 2.8)),
    case("vsa-480p-layer", replace(P480, form="layer"), fastvideo(7436, 2.0, 2.9)),
    case("vsa-480p-fine", uniform(P480), fastvideo(3798, 1.1, 1.45)),
    case("vsa-720p-fine", uniform(P720), fastvideo(38068, 1.15, 1.55)),
    case("vsa-448p-fine", replace(P448, form="fine"), fastvideo(1061, 0.97, 1.25)),
    case("vsa-480p-correlated", replace(P480, selection="correlated")),
    *(
        nearly_dense(name, shape, sparsity)
        for name, shape in (("vsa-448p", P448), ("vsa-480p", P480))
        for sparsity in (0, 0.1, 0.5)
    ),
]
