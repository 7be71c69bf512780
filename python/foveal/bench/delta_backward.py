"""The named cases of the delta rule's backward pass alone, with fast decay and with slow."""

from dataclasses import replace
from typing import Any

from foveal.bench import delta
from foveal.bench.case import Case, Result
from foveal.bench.delta_backward_contenders import workload
from foveal.bench.delta_problem import Inputs, Shape
from foveal.bench.harness import throughput


def measure(inputs: Inputs, speed: str, rounds: int) -> Result:
    """Each note says what the contender's forward pass keeps, apart from its inputs."""
    work = workload(inputs, speed)
    result = throughput(work, rounds)
    for each in result.measurements:
        problem: Any = work.variants.get(each.contender, work.problem)
        if each.status == "ok":
            each.note = f"keeps {problem.kept_bytes[each.contender] * 1e-6:.1f} MB"
    return result


def case(name: str, shape: Shape, speeds: tuple[str, ...] = ("fast", "slow")) -> Case:
    return replace(delta.case(name, shape, speeds, measure), most_rounds=12)


CASES = [case(f"backward-{name}", delta.SHAPES[name]) for name in ("kda-h32", "kda-packed", "gdn")]
