"""What a call costs apart from its arithmetic: the first one, and each later one on the host.

Run as a module, with a key of `FIRST_CALLS` and a device, this is the fresh process that makes
the first calls.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial

import torch

from foveal.bench import (
    blocks_contenders,
    blocks_problem,
    paged_contenders,
    paged_problem,
    video_contenders,
    video_problem,
)
from foveal.bench.case import OURS, Case, Measurement, Result, Workload
from foveal.bench.dense_contenders import workload
from foveal.bench.dense_problem import Shape
from foveal.bench.harness import check, compare
from foveal.bench.timing import HostClock

SHAPES = {
    "cuda": Shape(tokens=128, heads=8, causal=True),
    # A CPU call returns only when it is done, so it is given next to nothing to do.
    "cpu": Shape(tokens=2, heads=2, head_dim=64, causal=True, dtype=torch.float32),
}
PAGED_DECODE = paged_problem.Shape(requests=2, rows=1, keys=1024, topk=4)


def small_workload(device: str) -> Workload:
    return workload(SHAPES[device], device, each_backend=False)


def host_time(device: str, rounds: int) -> Result:
    return compare(small_workload(device), device, HostClock(device), rounds)


def decode_host_time(rounds: int) -> Result:
    decode = paged_contenders.workload(paged_problem.Attention(PAGED_DECODE, "cuda"))
    return compare(decode, "cuda", HostClock("cuda"), rounds)


def first_call(operations: str, device: str, _rounds: int) -> Result:
    process = subprocess.run(
        [sys.executable, "-m", __name__, operations, device],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode != 0:
        last_words = "".join(process.stderr.strip().splitlines()[-1:])
        note = f"the fresh process ended with status {process.returncode}: {last_words}"
        return Result([Measurement(OURS, "cannot run", note)])
    return Result([Measurement(**each) for each in json.loads(process.stdout.splitlines()[-1])])


def first_dense_calls(device: str) -> list[Measurement]:
    """Drawing the inputs creates PyTorch's CUDA context. We go first, and so pay for whatever
    else the contenders share."""
    small = small_workload(device)
    return [check(name, small, device) for name in small.contenders]


def first_sparse_calls(device: str) -> list[Measurement]:
    os.environ["FOVEAL_BENCH_PEERS"] = "none"
    video = video_problem.Shape((5, 8, 8), heads=2, topk=3, form="layer")
    dense = blocks_problem.Shape(tokens=256, heads=2)
    workloads = {
        "video": video_contenders.workload(video_problem.Problem(video, device)),
        "blocks": video_contenders.workload(
            video_problem.Problem(replace(video, form="fine"), device)
        ),
        "BSR": blocks_contenders.workload(replace(dense, block=4), device),
        "quantize": blocks_contenders.quantize_workload(dense, device),
        "FP8": blocks_contenders.workload(replace(dense, fp8=True), device),
    }
    return slowest_first_call(workloads, device)


def first_paged_calls(device: str) -> list[Measurement]:
    os.environ["FOVEAL_BENCH_PEERS"] = "none"
    prefill = replace(PAGED_DECODE, rows=256, heads=8, kv_heads=1)
    problems: dict[str, paged_problem.Attention | paged_problem.Selection] = {
        "decode": paged_problem.Attention(PAGED_DECODE, device),
        "prefill": paged_problem.Attention(prefill, device),
        "dense prefill": paged_problem.Attention(replace(prefill, topk=None), device),
        "index decode": paged_problem.Selection(PAGED_DECODE, device),
        "index prefill": paged_problem.Selection(prefill, device),
    }
    workloads = {name: paged_contenders.workload(each) for name, each in problems.items()}
    return slowest_first_call(workloads, device)


def slowest_first_call(workloads: dict[str, Workload], device: str) -> list[Measurement]:
    """Our slowest first call, or the first that fails, with a note of each time."""
    checked = {name: check(OURS, each, device) for name, each in workloads.items()}
    for name, each in checked.items():
        if each.status != "ok":
            return [replace(each, note=f"{name}: {each.note}")]
    times = (f"{name} {(each.seconds or 0) * 1e6:.0f} us" for name, each in checked.items())
    return [replace(max(checked.values(), key=lambda m: m.seconds or 0), note="; ".join(times))]


FIRST_CALLS = {"dense": first_dense_calls, "sparse": first_sparse_calls, "paged": first_paged_calls}
PREFIXES = {"cuda": "", "cpu": "cpu-"}

CASES = [
    Case(prefix + name, device, f"{what}; {SHAPES[device]}", partial(run, device))
    for device, prefix in PREFIXES.items()
    for name, what, run in (
        ("first-call", "the first call of a process, after import", partial(first_call, "dense")),
        ("host-time", "the host's time for an eager call", host_time),
    )
] + [
    Case(
        f"{prefix}first-call-sparse",
        device,
        "the slowest first call of the sparse and FP8 operations, in one fresh process",
        partial(first_call, "sparse", device),
    )
    for device, prefix in PREFIXES.items()
]
CASES += [
    Case(
        "first-call-paged",
        "cuda",
        "the slowest first call of the operations on a paged cache, in one fresh process",
        partial(first_call, "paged", "cuda"),
    ),
    Case(
        "host-time-paged",
        "cuda",
        f"the host's time for an eager decode; {PAGED_DECODE}",
        decode_host_time,
    ),
]

if __name__ == "__main__":
    print(json.dumps([asdict(each) for each in FIRST_CALLS[sys.argv[1]](sys.argv[2])]))
