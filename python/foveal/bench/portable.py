"""Cases of the other families with the portable kernels forced, as other GPUs would run them.

Their peers are those that also run on such GPUs.
"""

import os
from dataclasses import replace
from unittest import mock

from foveal.bench import backward, blocks, delta, delta_backward, dense, paged, video
from foveal.bench.case import Case, Result
from foveal.bench.harness import is_invited

PEERS = ("PyTorch flash", "FastVideo Triton", "FlashInfer fa2", "vLLM", "FLA", "FLA V first")
NAMES = (
    *("dense-d128", "dense-d128-causal", "dense-d64", "dense-d256", "vsa-480p", "bsr-16x16"),
    *("topk-prefill-long", "index-prefill-long", "kda-h32", "fp8-d128", "fp8-d128-causal"),
    *("bsr-fp8-16x16", "backward-d128", "backward-d128-causal", "backward-vsa-480p"),
    "backward-kda-h32",
)


def portable(usual: Case) -> Case:
    def run(device: str, rounds: int) -> Result:
        peers = ",".join(filter(is_invited, PEERS)) or "none"
        with mock.patch.dict(os.environ, FOVEAL_KERNELS="portable", FOVEAL_BENCH_PEERS=peers):
            return usual.run(device, rounds)

    return replace(usual, name=f"portable-{usual.name}", run=run)


CASES = [
    portable(case)
    for family in (dense, video, blocks, paged, delta, delta_backward, backward)
    for case in family.CASES
    if case.name in NAMES or ("decode" in case.name and "million" not in case.name)
]
