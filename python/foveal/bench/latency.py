"""What a call costs apart from its arithmetic: the first one, and each later one on the host.

Run as a module, with a device, this is the fresh process that makes the first calls.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from functools import partial

import torch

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


def small_workload(device: str) -> Workload:
    return workload(SHAPES[device], device, each_backend=False)


def host_time(device: str, rounds: int) -> Result:
    return compare(small_workload(device), device, HostClock(device), rounds)


def first_call(device: str, _rounds: int) -> Result:
    process = subprocess.run(
        [sys.executable, "-m", __name__, device],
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


def make_first_calls(device: str) -> None:
    """Drawing the inputs creates PyTorch's CUDA context. We go first, and so pay for whatever
    else the contenders share."""
    small = small_workload(device)
    print(json.dumps([asdict(check(name, small, device)) for name in small.contenders]))


CASES = [
    Case(prefix + name, device, f"{what}; {SHAPES[device]}", partial(run, device))
    for device, prefix in (("cuda", ""), ("cpu", "cpu-"))
    for name, what, run in (
        ("first-call", "the first call of a process, after import", first_call),
        ("host-time", "the host's time for an eager call", host_time),
    )
]

if __name__ == "__main__":
    make_first_calls(sys.argv[1])
