"""Checks and times the contenders of a workload."""

import importlib.util
import math
import os
import time
import warnings
from collections.abc import Mapping

import torch

import foveal
from foveal.bench.case import OURS, Call, Contender, Measurement, Result, Workload, is_peer
from foveal.bench.timing import Clock, CpuClock, GpuClock, as_graph, interleave, synchronize


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_listed(name: str) -> bool:
    return name.lower() in os.environ.get("FOVEAL_BENCH_PEERS", "").lower().split(",")


def is_invited(name: str) -> bool:
    """Every peer takes part, unless FOVEAL_BENCH_PEERS lists some."""
    return not is_peer(name) or not os.environ.get("FOVEAL_BENCH_PEERS") or is_listed(name)


def if_installed(package: str, peers: Mapping[str, Contender]) -> Mapping[str, Contender]:
    return peers if importlib.util.find_spec(package) else {}


def route_of(call: Call) -> str | None:
    with foveal.trace() as launches:
        call()
    return " + ".join(dict.fromkeys(each.route or each.kernel for each in launches)) or None


def check(name: str, workload: Workload) -> tuple[Measurement, Call | None]:
    """Prepares a contender's call and makes it once. The time is that first call's wall time."""
    problem = workload.variants.get(name, workload.problem)
    on_gpu = problem.device == "cuda"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns about each back end that it passes over
            call = workload.contenders[name](problem)
            synchronize(problem.device)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
                held_bytes = torch.cuda.memory_stats()["requested_bytes.all.current"]
            start = time.perf_counter()
            out = call()
            synchronize(problem.device)
        measurement = Measurement(name, seconds=time.perf_counter() - start)
        tensors = out if isinstance(out, tuple) else (out,)
        if on_gpu:
            peak_bytes = torch.cuda.memory_stats()["requested_bytes.all.peak"]
            result_bytes = sum(tensor.nbytes for tensor in tensors)
            measurement.scratch_bytes = max(peak_bytes - held_bytes - result_bytes, 0)
        error = problem.error_of(*tensors)
        # The next contender may be handed this memory.
        for tensor in tensors:
            tensor.detach().fill_(math.nan if tensor.is_floating_point() else -1)
    except Exception as refusal:  # each library refuses in its own way
        return Measurement(name, "cannot run", first_line(refusal)), None

    measurement.error = error if math.isfinite(error) else None
    if not error <= problem.tolerance:
        measurement.status = "wrong"
        measurement.note = f"error {error:.1e}, accepted up to {problem.tolerance:.0e}"
    return measurement, call


def replay_of(call: Call, measurement: Measurement) -> Call:
    """A peer that cannot be captured is timed as it is."""
    try:
        return as_graph(call)
    except RuntimeError as error:
        if not is_peer(measurement.contender):
            raise
        measurement.note = measurement.note or f"not as a graph: {first_line(error)}"
        return call


def compare(
    workload: Workload,
    clock: Clock,
    rounds: int,
    baseline: Workload | None = None,
    replayed: bool = False,
) -> Result:
    """Checks every contender, then interleaves those that ran, and us on `baseline`.

    With `replayed`, what is timed on a GPU is a CUDA graph of each call.
    """
    checked = [check(name, workload) for name in filter(is_invited, workload.contenders)]
    result = Result([measurement for measurement, _ in checked])
    if baseline:
        checked.append(check(OURS, baseline))
    running = [(measurement, call) for measurement, call in checked if call]
    if not running:
        return result
    for measurement, call in running:
        if measurement.contender == OURS:
            measurement.route = route_of(call)
    replayed = replayed and workload.problem.device == "cuda"
    calls = [replay_of(call, measurement) if replayed else call for measurement, call in running]
    for (measurement, _), timing in zip(running, interleave(calls, clock, rounds), strict=True):
        measurement.seconds, measurement.spread = timing.median, timing.spread
    ours, plain = result.ours, checked[-1][0]
    if baseline and ours.status == plain.status == "ok" and ours.seconds and plain.seconds:
        result.share_of_baseline = plain.seconds / ours.seconds
    return result


def throughput(
    workload: Workload,
    rounds: int,
    baseline: Workload | None = None,
    *,
    per_score: bool = False,
    replayed: bool = False,
) -> Result:
    """With `per_score`, the share of the baseline is one of FLOP/s, and not of calls a second."""
    problem = workload.problem
    clock = GpuClock() if problem.device == "cuda" else CpuClock()
    result = compare(workload, clock, rounds, baseline, replayed)
    result.flops, result.bytes_moved = problem.flops, problem.bytes_moved
    if per_score and baseline and result.share_of_baseline:
        result.share_of_baseline *= problem.flops / baseline.problem.flops
    return result
