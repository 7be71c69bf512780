"""The named cases of FP8 attention and of BSR masks."""

from dataclasses import replace

import torch

from foveal.bench.blocks_contenders import quantize_workload, workload
from foveal.bench.blocks_problem import Shape
from foveal.bench.case import Case, Result
from foveal.bench.harness import throughput

BSR = Shape(tokens=4096, group=4)
LONG = Shape(tokens=32768, block=16, density=0.01)
CPU = Shape(1, 2048, 8, 64, dtype=torch.float32, block=64, density=0.1)


def case(name: str, shape: Shape, baseline: str | None = None, plain: Shape | None = None) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(
            workload(shape, device), rounds, workload(plain, device) if plain else None
        )

    return Case(name, str(shape), run, baseline=baseline, fp8=shape.fp8)


def fp8(name: str, shape: Shape) -> Case:
    return case(name, replace(shape, fp8=True), "our bf16", replace(shape, fp8=False))


def sparse(name: str, shape: Shape) -> Case:
    return case(name, shape, "our dense kernel", replace(shape, block=None))


def measure_quantize(device: str, rounds: int) -> Result:
    return throughput(quantize_workload(Shape(), device), rounds)


SIDES = (1, 4, 16, 128)
LONG_GQA = replace(LONG, group=4)

CASES = [
    fp8("fp8-d128", Shape()),
    fp8("fp8-d128-causal", Shape(causal=True)),
    fp8("fp8-d64", Shape(head_dim=64)),
    fp8("fp8-d256", Shape(heads=16, head_dim=256)),
    Case("fp8-quantize", f"one tensor to e4m3; {Shape()}", measure_quantize),
    *(case(f"bsr-{side}x{side}", replace(BSR, block=side)) for side in SIDES),
    *(fp8(f"bsr-fp8-{side}x{side}", replace(BSR, block=side)) for side in SIDES),
    sparse("bsr-long-gqa", LONG_GQA),
    sparse("bsr-long", LONG),
    case("bsr-long-inner", replace(LONG_GQA, inner=True), "the same without masks", LONG_GQA),
    replace(case("cpu-sparse", CPU), device="cpu"),
]
