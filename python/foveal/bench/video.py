"""The named cases of Video Sparse Attention, on the grids of Wan 2.1."""

import math
from dataclasses import replace

from foveal.bench import dense_contenders, dense_problem
from foveal.bench.case import OURS, Case, Result, Workload
from foveal.bench.harness import throughput
from foveal.bench.video_contenders import ours, workload
from foveal.bench.video_problem import Problem, Shape

P448 = Shape((20, 28, 52), heads=12, topk=46)  # every tile is full
P480 = Shape((21, 30, 52), heads=12, topk=125)
P720 = Shape((21, 45, 80), heads=40, topk=144)


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(workload(Problem(shape, device)), rounds)

    return Case(name, str(shape), run)


def with_sparsity(shape: Shape, sparsity: float) -> Shape:
    return replace(shape, topk=math.ceil((1 - sparsity) * shape.tiles))


def nearly_dense(name: str, shape: Shape, sparsity: float) -> Case:
    """Training ramps the sparsity up from zero."""
    shape = with_sparsity(replace(shape, form="layer"), sparsity)
    whole = dense_problem.Shape(1, shape.tokens, shape.heads, shape.head_dim)

    def run(device: str, rounds: int) -> Result:
        sparse = Workload(Problem(shape, device), {OURS: ours})
        return throughput(sparse, rounds, dense_contenders.workload(whole, device), per_score=True)

    baseline = "our dense kernel, for each score"
    return Case(f"{name}-sparsity-{sparsity:g}", str(shape), run, baseline=baseline)


CASES = [
    case("vsa-480p", P480),
    case("vsa-720p", P720),
    case("vsa-448p", P448),
    case("vsa-480p-256", replace(P480, tile=(4, 8, 8), topk=34)),
    case("vsa-480p-layer", replace(P480, form="layer")),
    case("vsa-480p-fine", replace(P480, form="fine", selection="uniform")),
    case("vsa-720p-fine", replace(P720, form="fine", selection="uniform")),
    case("vsa-448p-fine", replace(P448, form="fine")),
    case("vsa-480p-correlated", replace(P480, selection="correlated")),
    *(
        nearly_dense(name, shape, sparsity)
        for name, shape in (("vsa-448p", P448), ("vsa-480p", P480))
        for sparsity in (0, 0.1, 0.5)
    ),
]
