"""The named cases of the delta rule.

Some kernels' speed depends on the data, so each contender runs with fast decay and with slow, and
its slower time counts.
"""

from collections.abc import Callable
from dataclasses import replace

from foveal.bench.case import Case, Measurement, Result
from foveal.bench.delta_contenders import workload
from foveal.bench.delta_problem import Inputs, Shape
from foveal.bench.harness import throughput


def worst(speeds: tuple[str, ...], measurements: tuple[Measurement, ...]) -> Measurement:
    """A contender's slower time and larger error, with a note of each time."""
    if failed := [each for each in measurements if each.status != "ok"]:
        return failed[0]
    notes = (
        f"{speed} decay {(each.seconds or 0) * 1e6:.1f} us" + (f" ({each.note})" * bool(each.note))
        for speed, each in zip(speeds, measurements, strict=True)
    )
    slower = max(measurements, key=lambda each: each.seconds or 0)
    error = max(each.error or 0 for each in measurements)
    return replace(slower, error=error, note="; ".join(notes))


def forward(inputs: Inputs, speed: str, rounds: int) -> Result:
    return throughput(workload(inputs, speed), rounds, replayed=True)


def case(
    name: str,
    shape: Shape,
    speeds: tuple[str, ...] = ("fast", "slow"),
    measure: Callable[[Inputs, str, int], Result] = forward,
) -> Case:
    def run(device: str, rounds: int) -> Result:
        inputs = Inputs(shape, device)
        results = [measure(inputs, speed, rounds) for speed in speeds]
        by_contender = zip(*(result.measurements for result in results), strict=True)
        return replace(results[0], measurements=[worst(speeds, each) for each in by_contender])

    return Case(name, f"{shape}, {' and '.join(speeds)} decay", run)


def packed(shape: Shape, tokens: tuple[int, ...]) -> Shape:
    return replace(shape, sequences=len(tokens), tokens=tokens)


POOL = Shape(pool=True)
SHAPES = {
    "kda-h32": Shape(),
    "kda-h96": Shape(heads=96),
    "kda-packed": packed(Shape(), (1024,) * 8),
    "kda-long": Shape(tokens=32768, heads=8),
    "gdn": Shape(group=2, per_channel=False),
    **{f"kda-decode-{batch}": Shape(batch, 1) for batch in (1, 64, 256)},
    "kda-1024": packed(POOL, (1024,)),
    "kda-2048": packed(POOL, (2048,)),
    "kda-4096-tp8": packed(replace(POOL, heads=4), (4096,)),
    "kda-h48": packed(replace(POOL, heads=48), (8192,)),
    "kda-one-long-many-short": packed(POOL, (8000, *[1] * 63)),
    "kda-prefix-states": packed(replace(POOL, chunk_states=True), (8192,)),
    "kda-d256": packed(replace(POOL, heads=16, head_dim=256), (8192,)),
    "kda-drafts-4": Shape(64, 4, pool=True),
}

CASES = [
    *(case(name, shape) for name, shape in SHAPES.items()),
    replace(case("cpu-kda", Shape(1, 256, heads=4)), device="cpu"),
    replace(case("cpu-gdn", Shape(1, 1024, heads=8, group=2, per_channel=False)), device="cpu"),
]
