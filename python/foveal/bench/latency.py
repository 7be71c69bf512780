"""What a call costs apart from its arithmetic: the first one, and each later one on the host.

Run as a module, with a key of `FIRST_CALLS` and a device, this is the fresh process that makes
the first calls.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench import (
    backward_contenders,
    backward_problem,
    blocks_contenders,
    blocks_problem,
    delta_contenders,
    delta_problem,
    dense,
    dense_contenders,
    paged_contenders,
    paged_problem,
    video_contenders,
    video_problem,
)
from foveal.bench.case import OURS, Call, Case, Contender, Measurement, Result, Workload
from foveal.bench.dense_problem import Problem, Shape
from foveal.bench.harness import check, compare, is_invited
from foveal.bench.timing import HostClock

SMALL = Shape(1, 128, 8, causal=True)
STEP = Shape(1, 128, 8, queries=1)
# A CPU call returns only when it is done, so it is given next to nothing to do.
TINY = Shape(1, 2, 2, 64, causal=True, dtype=torch.float32)
PAGED_DECODE = paged_problem.Shape(requests=2, rows=1, keys=1024, topk=4)
DELTA_DECODE = delta_problem.Shape(1, 1, heads=8)
NATIVE = f"{OURS} native"
# Choosing one of PyTorch's back ends would take host time too.
PYTORCH = partial(dense_contenders.sdpa, None)
SDPA = partial(PYTORCH, function=foveal.scaled_dot_product_attention)
DROP_IN = partial(dense_contenders.flash_attention, "foveal.compat.flash_attn")


def through(interface: Contender | None, shape: Shape, device: str) -> Workload:
    """An interface of ours, beside the native call and PyTorch's own."""
    found = (
        {OURS: interface, NATIVE: dense_contenders.ours}
        if interface
        else {OURS: dense_contenders.ours}
    )
    return Workload(Problem(shape, device), {**found, "PyTorch": PYTORCH})


def appending(problem: Problem) -> Call:
    """Writes the last key and value where they already are."""
    q, k, v = problem.q, problem.k, problem.v
    held = torch.full((len(q),), k.shape[1] - 1, dtype=torch.int32, device=problem.device)
    function = delta_contenders.load("foveal.compat.flash_attn", "flash_attn_with_kvcache")
    return partial(function, q, k, v, k[:, -1:].clone(), v[:, -1:].clone(), cache_seqlens=held)


def autograd(shape: Shape, device: str) -> Workload:
    def step(contender: Contender, problem: backward_problem.Dense) -> Call:
        forward, leaves = backward_contenders.recorded(contender, problem)
        return lambda: torch.autograd.grad(forward(), leaves, problem.d_out)

    found = {OURS: partial(step, dense_contenders.ours), "PyTorch": partial(step, PYTORCH)}
    return Workload(backward_problem.Dense(shape, device), found)


def paged_step(shape: paged_problem.Shape, device: str) -> Workload:
    return paged_contenders.workload(paged_problem.Attention(shape, device))


def delta_step(shape: delta_problem.Shape, device: str) -> Workload:
    return delta_contenders.workload(delta_problem.Inputs(shape, device), "slow")


def fla_step(shape: delta_problem.Shape, device: str) -> Workload:
    native = delta_step(shape, device)
    drop_in = partial(delta_contenders.fla, v_first=True, module="foveal.compat.fla")
    return replace(
        native, contenders={**native.contenders, OURS: drop_in, NATIVE: delta_contenders.ours}
    )


def host_time(name: str, what: str, build: Callable[[Any, str], Workload], shape: object) -> Case:
    def run(device: str, rounds: int) -> Result:
        return compare(build(shape, device), HostClock(device), rounds)

    return Case(name, f"{what}; {shape}", run)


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
    small = through(None, SMALL if device == "cuda" else TINY, device)
    return [check(name, small)[0] for name in filter(is_invited, small.contenders)]


def first_sparse_calls(device: str) -> list[Measurement]:
    video = video_problem.Shape((5, 8, 8), heads=2, topk=3, form="layer")
    whole = blocks_problem.Shape(tokens=256, heads=2)
    workloads = {
        "video": video_contenders.workload(video_problem.Problem(video, device)),
        "blocks": video_contenders.workload(
            video_problem.Problem(replace(video, form="fine"), device)
        ),
        "BSR": blocks_contenders.workload(replace(whole, block=4), device),
        "quantize": blocks_contenders.quantize_workload(whole, device),
        "FP8": blocks_contenders.workload(replace(whole, fp8=True), device),
    }
    return slowest_first_call(workloads)


def first_paged_calls(device: str) -> list[Measurement]:
    prefill = replace(PAGED_DECODE, rows=256, heads=8, kv_heads=1)
    problems: dict[str, paged_problem.Attention | paged_problem.Selection] = {
        "decode": paged_problem.Attention(PAGED_DECODE, device),
        "prefill": paged_problem.Attention(prefill, device),
        "dense prefill": paged_problem.Attention(replace(prefill, topk=None), device),
        "index decode": paged_problem.Selection(PAGED_DECODE, device),
        "index prefill": paged_problem.Selection(prefill, device),
    }
    workloads = {name: paged_contenders.workload(each) for name, each in problems.items()}
    return slowest_first_call(workloads)


def slowest_first_call(workloads: dict[str, Workload]) -> list[Measurement]:
    """Our slowest first call, or the first that fails, with a note of each time."""
    checked = {name: check(OURS, each)[0] for name, each in workloads.items()}
    for name, each in checked.items():
        if each.status != "ok":
            return [replace(each, note=f"{name}: {each.note}")]
    times = (f"{name} {(each.seconds or 0) * 1e6:.0f} us" for name, each in checked.items())
    return [replace(max(checked.values(), key=lambda m: m.seconds or 0), note="; ".join(times))]


FIRST_CALLS = {"dense": first_dense_calls, "sparse": first_sparse_calls, "paged": first_paged_calls}
SLOWEST = "in a fresh process, the slowest first call of"
MASKED = replace(SMALL, causal=False, layout="right mask", lengths=(100,))
NATIVELY = partial(through, None)

FRESH = [
    Case("first-call", "the first call of a process, after import", partial(first_call, "dense")),
    Case(
        "first-call-sparse",
        f"{SLOWEST} the sparse and FP8 operations",
        partial(first_call, "sparse"),
    ),
]
HOST_TIMES = [
    host_time("host-time", "attention", NATIVELY, SMALL),
    host_time("host-time-split", "attention with split-KV", NATIVELY, replace(STEP, tokens=4096)),
    host_time("host-time-mask", "attention", NATIVELY, MASKED),
    host_time("host-time-sdpa", "scaled_dot_product_attention", partial(through, SDPA), SMALL),
    host_time("host-time-flash-attn", "flash_attn_func", partial(through, DROP_IN), SMALL),
    host_time(
        "host-time-varlen",
        "flash_attn_varlen_func",
        partial(through, DROP_IN),
        dense.packed(SMALL, (128,)),
    ),
    host_time(
        "host-time-kvcache", "flash_attn_with_kvcache, appending", partial(through, appending), STEP
    ),
    host_time("host-time-paged", "paged_attention", paged_step, PAGED_DECODE),
    host_time("host-time-delta", "delta_rule", delta_step, DELTA_DECODE),
    host_time("host-time-fla", "fused_recurrent_kda", fla_step, DELTA_DECODE),
    replace(
        host_time("host-time-autograd", "forward and backward", autograd, SMALL), most_rounds=8
    ),
]
CASES = [
    *FRESH,
    Case("first-call-paged", f"{SLOWEST} the paged operations", partial(first_call, "paged")),
    *HOST_TIMES,
    *(
        replace(case, name=f"cpu-{case.name}", device="cpu")
        for case in (*FRESH, host_time("host-time", "attention", NATIVELY, TINY))
    ),
]

if __name__ == "__main__":
    print(json.dumps([asdict(each) for each in FIRST_CALLS[sys.argv[1]](sys.argv[2])]))
