"""The named cases of the backward passes alone. Each times the deterministic mode too."""

from dataclasses import replace

from foveal.bench import backward_lists, dense_problem, video_problem
from foveal.bench.backward_contenders import dense_workload, video_workload
from foveal.bench.backward_problem import Dense, Video
from foveal.bench.case import Case, Result
from foveal.bench.dense import LLAMA, OPTIONS, SHAPES
from foveal.bench.harness import throughput
from foveal.bench.video import P480, P720

FINE_480 = replace(P480, form="fine")
# The forward cases whose backward pass is a case too.
FORWARD_NAMES = (
    *("dense-d128", "dense-d128-causal", "dense-d64", "dense-d256", "window-1024", "vit-b"),
    *("bert-128", "bert-512-padded", "siglip-d72", "sdxl-cross-77", "swin-bias-d32", "t5-bias"),
    *("llama-2048", "gpt2", "oss-window-128", "packed-short", "packed-sft"),
    *("bert-512-padded-dropout", "gpt2-dropout"),
    *(name for name in SHAPES if name.startswith("flex-")),
)


def dense(name: str, shape: dense_problem.Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(dense_workload(Dense(shape, device)), rounds)

    return Case(name, str(shape), run)


def video(
    name: str, shape: video_problem.Shape, most_rounds: int = 8, padding_counts: bool = False
) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(video_workload(Video(shape, device, padding_counts)), rounds)

    description = str(shape) + (", d_out in padded rows too" if padding_counts else "")
    return Case(name, description, run, most_rounds=most_rounds)


CASES = [
    *(
        dense(f"backward-{name.removeprefix('dense-')}", (SHAPES | OPTIONS)[name])
        for name in FORWARD_NAMES
    ),
    *(
        dense(f"backward-{name}-gradient", replace(SHAPES[name], bias_gradient=True))
        for name in ("t5-bias", "swin-bias-d32")
    ),
    dense("backward-gqa-causal", LLAMA),
    *backward_lists.CASES,
    video("backward-vsa-480p", FINE_480, 12),
    video("backward-vsa-720p", replace(P720, form="fine"), 4),
    video("backward-vsa-480p-padding", FINE_480, padding_counts=True),
    video("backward-vsa-480p-layer", replace(P480, form="layer")),
]
