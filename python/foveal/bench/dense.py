"""The cases of dense attention."""

from dataclasses import replace

import torch

from foveal.bench.case import Case, Result
from foveal.bench.dense_contenders import workload
from foveal.bench.dense_problem import Shape
from foveal.bench.harness import throughput

CAUSAL = Shape(causal=True)
DECODE = Shape(batch=8, tokens=32768, group=4)
PADDED = Shape(batch=4, heads=16, lengths=(8192, 7013, 5790, 4321))
PACKED_LENGTHS = (5011, 311, 8192, 1530, 77, 2749, 6200, 903, 3803)
CPU = Shape(tokens=2048, heads=8, head_dim=64, dtype=torch.float32)


def case(name: str, shape: Shape, device: str = "cuda", baseline: Shape | None = None) -> Case:
    def run(rounds: int) -> Result:
        plain = workload(baseline, device) if baseline else None
        return throughput(workload(shape, device), device, rounds, plain)

    return Case(name, device, str(shape), run, "plain causal" if baseline else None)


def variant(name: str, shape: Shape) -> Case:
    """A case that should cost no more for each visible score than plain causal attention."""
    return case(name, shape, baseline=CAUSAL)


CASES = [
    case("dense-d128", Shape()),
    case("dense-d128-causal", CAUSAL),
    case("dense-d64", Shape(head_dim=64)),
    case("dense-d256", Shape(heads=16, head_dim=256)),
    case("dense-odd-causal", replace(CAUSAL, tokens=12315)),
    case("dense-short-causal", replace(CAUSAL, batch=16, heads=16, tokens=1024)),
    case("dense-gqa-causal", replace(CAUSAL, group=4, tokens=16384)),
    variant(
        "packed-causal",
        replace(CAUSAL, layout="packed", lengths=PACKED_LENGTHS, tokens=sum(PACKED_LENGTHS)),
    ),
    variant("window-4096", replace(CAUSAL, window=4096)),
    variant("window-1024", replace(CAUSAL, window=1024)),
    variant("padded-lens", replace(PADDED, layout="kv_lens")),
    variant("padded-mask", replace(PADDED, layout="right mask")),
    variant("padded-left-causal", replace(PADDED, layout="left mask", causal=True)),
    # Models cap at 30 or 50, which would change Gaussian scores too little for the check to see.
    variant("softcap-causal", replace(CAUSAL, softcap=5.0)),
    case("decode-1", replace(DECODE, queries=1)),
    case("decode-4", replace(DECODE, queries=4)),
    case("decode-16", replace(DECODE, queries=16)),
    case("d96-causal", replace(CAUSAL, head_dim=96)),
    case("d192-128-causal", replace(CAUSAL, head_dim=192, value_dim=128)),
    case("fp16-causal", replace(CAUSAL, dtype=torch.float16)),
    case("bias", Shape(batch=4, heads=16, tokens=2048, bias=True)),
    case("prefill-512", replace(CAUSAL, group=4, tokens=512)),
    case("cpu-fp32", CPU, "cpu"),
    case("cpu-fp32-causal", replace(CPU, causal=True), "cpu"),
]
