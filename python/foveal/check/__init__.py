"""`python -m foveal check`: every operation against the fp64 reference, on this machine."""

import importlib.util
import re
import time
from collections.abc import Iterable, Sequence

import foveal
from foveal import _library
from foveal.check.case import BackEnd, Case
from foveal.check.cases import all_cases
from foveal.check.compare import Mismatch
from foveal.check.memory import CuPyDevice, Device, Host, TorchDevice, Unavailable

__all__ = [
    "Mismatch",
    "Unavailable",
    "back_end_of",
    "cases_for",
    "device_for",
    "run_cases",
    "sample",
]


def cases_for(back_end: BackEnd) -> list[Case]:
    return [case for case in all_cases() if case.suits(back_end)]


def sample(cases: Iterable[Case], *, by_family: bool = False) -> list[Case]:
    """Names spell options out, so this takes each case whose name has a word new to its operation.

    With `by_family`, the word need only be new to the cases whose names start as this one's.
    """
    chosen, met = [], set[tuple[type, str | None, str]]()
    for case in cases:
        words = re.findall(r"\b[a-z]\w*", case.name)
        family = words[0] if by_family else None
        # A large case takes long, so one stands for all.
        traits = {(type(case), family, word) for word in {"large"} & {*words} or words}
        if not traits <= met:
            chosen.append(case)
            met |= traits
    return chosen


def device_for(back_end: BackEnd, case: Case) -> Device:
    if back_end != "gpu":
        return Host()
    if not case.has_negative_strides and importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return TorchDevice()
    if importlib.util.find_spec("cupy"):
        return CuPyDevice()
    raise Unavailable("needs CuPy" if case.has_negative_strides else "needs CuPy or a CUDA torch")


def back_end_of(device: str | None) -> BackEnd:
    if _library.current.is_emulated:
        return "emulator"
    info = foveal.info()
    if device == "cuda" and not info.devices:
        raise SystemExit("--device is cuda, but foveal finds no GPU: see python -m foveal info")
    return "gpu" if info.devices and device != "cpu" else "cpu"


def route_names() -> set[str]:
    """Of both sets of kernels. `info` gives each with the options that it supports."""
    return {line.partition(":")[0] for line in foveal.info().kernels if ":" in line}


def run_cases(back_end: BackEnd, cases: Sequence[Case]) -> int:
    """Prints a line for each case, and returns an exit status."""
    start = time.monotonic()
    failed, skipped, routes = [], 0, set[str]()
    for number, case in enumerate(cases, 1):
        progress = f"{number}/{len(cases)}"
        print(f"{progress:>9} {case.name:<44}", end=" ", flush=True)  # first, to show what hangs
        try:
            with foveal.trace() as launches:
                print(f"ok    error {case.check(device_for(back_end, case)):.1e}")
            routes |= {launch.route for launch in launches}
        except Unavailable as reason:
            print(f"skip  {reason}")
            skipped += 1
        except Exception as error:
            kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
            print(f"FAIL  {kind}{error}")
            failed.append(case.name)
    passed = len(cases) - len(failed) - skipped
    print(
        f"{back_end}: {passed} passed, {len(failed)} failed, {skipped} skipped "
        f"in {time.monotonic() - start:.1f} s"
    )
    if failed:
        print("failed:", *failed)
    if back_end != "cpu":
        reached = sorted(routes & route_names())
        print(f"reached {len(reached)} routes:", *reached)
    return 0 if passed and not failed else 1
