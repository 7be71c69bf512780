"""`python -m foveal check`: every operation against the fp64 reference, on this machine."""

import importlib.util
import re
import time

import foveal
from foveal.check.case import BackEnd, Case
from foveal.check.cases import all_cases
from foveal.check.compare import Mismatch
from foveal.check.memory import CuPyDevice, Device, Host, TorchDevice, Unavailable

__all__ = ["Mismatch", "Unavailable", "back_end_of", "cases_for", "device_for", "run_cases"]


def cases_for(back_end: BackEnd) -> list[Case]:
    return [case for case in all_cases() if case.suits(back_end)]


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
    info = foveal.info()
    if info.library.stem.endswith("emulated"):
        return "emulator"
    if device == "cuda" and not info.devices:
        raise SystemExit("--device is cuda, but foveal finds no GPU: see python -m foveal info")
    return "gpu" if info.devices and device != "cpu" else "cpu"


def run_cases(back_end: BackEnd, wanted: re.Pattern[str]) -> int:
    """Prints a line for each case whose name matches, and returns an exit status."""
    cases = [case for case in cases_for(back_end) if wanted.search(case.name)]
    if not cases:
        raise SystemExit(f"no case for the {back_end} has {wanted.pattern!r} in its name")

    start = time.monotonic()
    failed, skipped = [], 0
    for number, case in enumerate(cases, 1):
        progress = f"{number}/{len(cases)}"
        print(f"{progress:>9} {case.name:<44}", end=" ", flush=True)  # first, to show what hangs
        try:
            print(f"ok    error {case.check(device_for(back_end, case)):.1e}")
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
    return 0 if passed and not failed else 1
