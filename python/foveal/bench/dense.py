"""The named cases of dense attention."""

from dataclasses import replace

import torch

from foveal.bench.case import Case, Result
from foveal.bench.dense_contenders import workload
from foveal.bench.dense_problem import Rule, Shape
from foveal.bench.harness import throughput
from foveal.bench.inputs import lengths


def case(name: str, shape: Shape, baseline: Shape | None = None) -> Case:
    def run(device: str, rounds: int) -> Result:
        plain = workload(baseline, device) if baseline else None
        return throughput(workload(shape, device), rounds, plain, per_score=True)

    return Case(
        name, str(shape), run, baseline="plain causal, for each score" if baseline else None
    )


def packed(shape: Shape, sizes: tuple[int, ...]) -> Shape:
    return replace(shape, batch=1, tokens=sum(sizes), layout="packed", lengths=sizes)


CAUSAL = Shape(causal=True)
LLAMA = replace(CAUSAL, group=4)
PADDED = Shape(4, heads=16, lengths=(8192, 7013, 5790, 4321))
FLEX = Shape(heads=16)
CPU = Shape(1, 2048, 8, 64, dtype=torch.float32)

# A shape's first four numbers are its batch, tokens, heads and head size.
SHAPES = {
    "dense-d128": Shape(),
    "dense-d128-causal": CAUSAL,
    "dense-d64": Shape(head_dim=64),
    "dense-d256": Shape(heads=16, head_dim=256),
    "dense-odd-causal": replace(CAUSAL, tokens=12315),
    "dense-short-causal": Shape(16, 1024, 16, causal=True),
    "dense-gqa-causal": replace(LLAMA, tokens=16384),
    **{f"decode-{count}": Shape(8, 32768, group=4, queries=count) for count in (1, 4, 16)},
    "d96-causal": replace(CAUSAL, head_dim=96),
    "d192-128-causal": replace(CAUSAL, head_dim=192, value_dim=128),
    "fp16-causal": replace(CAUSAL, dtype=torch.float16),
    "bias": Shape(4, 2048, 16, bias="learned"),
    "prefill-512": replace(LLAMA, tokens=512),
    "vit-b": Shape(64, 197, 12, 64),
    "bert-128": Shape(256, 128, 12, 64),
    "bert-512-padded": Shape(32, 512, 12, 64, layout="right mask", lengths=lengths(32, 128, 512)),
    "siglip-d72": Shape(16, 729, 16, 72),
    "whisper": Shape(8, 1500, 20, 64),
    "sd15-d40": Shape(4, 4096, 8, 40),
    "sdxl-cross-77": Shape(4, 77, 10, 64, queries=4096),
    "swin-bias-d32": Shape(2048, 49, 4, 32, bias="learned"),
    "alphafold-bias-d32": Shape(384, 384, 4, 32, bias="learned"),
    "t5-bias": Shape(16, 512, 32, 64, bias="learned"),
    "temporal-16": Shape(4096, 16, 16, 64),
    "packed-short": packed(Shape(heads=12, head_dim=64), lengths(1024, 8, 128)),
    "packed-vl-windows": packed(Shape(heads=16, head_dim=80), (64,) * 256),
    "packed-sft": packed(LLAMA, lengths(32, 60, 3000)),
    "llama-256": replace(LLAMA, tokens=256),
    "llama-2048": replace(LLAMA, tokens=2048),
    "gpt2": Shape(32, 1024, 12, 64, causal=True),
    "gemma-d256-1k": Shape(8, 1024, 16, 256, group=2, causal=True),
    "oss-window-128": Shape(2, 4096, 64, 64, group=8, causal=True, window=128),
    "chunk-64-8k": replace(LLAMA, batch=4, queries=64),
    "step-1-1k": Shape(1, 1024, group=4, queries=1),
    "step-1-8k": Shape(group=4, queries=1),
    "step-64-512-mha": Shape(64, 512, 12, 64, queries=1),
    "data-peaked-causal": Shape(heads=16, causal=True, logits="peaked"),
    "data-local": Shape(heads=16, logits="local"),
    "flex-documents": replace(FLEX, rule=Rule("documents", (700, 2100, 300, 1500, 900, 1900, 792))),
    "flex-prefix-lm": replace(FLEX, rule=Rule("prefix", (1500,))),
    "flex-sink-window": replace(FLEX, rule=Rule("sink window", (1024, 4))),
    "flex-neighbourhood-2d": replace(FLEX, rule=Rule("neighbourhood", (128, 13))),
    "flex-alibi": replace(FLEX, causal=True, bias="ALiBi"),
}
SHAPES |= {
    f"{name}-dropout": replace(SHAPES[name], dropout=0.1) for name in ("bert-512-padded", "gpt2")
}
# These show what an option costs.
OPTIONS = {
    "packed-causal": packed(CAUSAL, (5011, 311, 8192, 1530, 77, 2749, 6200, 903, 3803)),
    "window-4096": replace(CAUSAL, window=4096),
    "window-1024": replace(CAUSAL, window=1024),
    "padded-lens": replace(PADDED, layout="kv_lens"),
    "padded-mask": replace(PADDED, layout="right mask"),
    "padded-left-causal": replace(PADDED, layout="left mask", causal=True),
    # Models cap at 30 or 50, which would change Gaussian scores too little for the check to see.
    "softcap-causal": replace(CAUSAL, softcap=5.0),
}

CASES = [
    *(case(name, shape) for name, shape in SHAPES.items()),
    *(case(name, shape, CAUSAL) for name, shape in OPTIONS.items()),
    replace(case("cpu-fp32", CPU), device="cpu"),
    replace(case("cpu-fp32-causal", replace(CPU, causal=True)), device="cpu"),
]
