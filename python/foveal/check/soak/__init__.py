"""`python -m foveal check --random`: random calls of every operation. See docs/checking.md.

The calls run in a child process. So a crash or a hang costs one call, and is reported like any
other failure.
"""

import faulthandler
import itertools
import math
import multiprocessing
import os
import re
import secrets
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import numpy as np

from foveal import _library
from foveal._tracing import torch
from foveal.check.case import BackEnd
from foveal.check.compare import Mismatch
from foveal.check.memory import Unavailable
from foveal.check.soak.call import KERNELS, OPERATIONS, RandomCall

_SIZES: dict[BackEnd, str] = {"emulator": "small", "cpu": "medium", "gpu": "large"}
_HANG_SECONDS = 90
_PROGRESS_SECONDS = 10


@dataclass
class _Tally:
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    seconds: float = 0
    worst: float = 0  # of the relative errors that passed

    def __str__(self) -> str:
        counts = f"{self.passed:>8}{self.failed:>8}{self.skipped:>8}"
        return f"{counts}{self.seconds:>9.1f}{self.worst:>13.1e}"


def random_calls(seed: int, size: str, operations: list[str]) -> Iterator[RandomCall]:
    """Without end. Each round has every operation, as often as its share says."""
    rng = np.random.default_rng(seed)
    turns = [name for name in operations for _ in range(OPERATIONS[name][1])]
    while True:
        for operation in rng.permutation(turns).tolist():
            kernels = os.environ.get("FOVEAL_KERNELS") or str(
                rng.choice(list(KERNELS), p=list(KERNELS.values()))
            )
            yield RandomCall(operation, size, kernels, int(rng.integers(2**32)))


def soak(
    back_end: BackEnd,
    wanted: re.Pattern[str],
    *,
    seconds: float | None,
    count: int | None,
    seed: int | None,
    size: str | None,
) -> int:
    """Stops after `seconds` or `count` calls, prints a summary and returns an exit status."""
    _require_torch(back_end)
    operations = [name for name in OPERATIONS if wanted.search(name)]
    if not operations:
        raise SystemExit(f"{wanted.pattern!r} is in none of {', '.join(OPERATIONS)}")
    seed, size = secrets.randbits(32) if seed is None else seed, size or _SIZES[back_end]
    print(f"{back_end}: {size} random calls with --seed {seed}", flush=True)

    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    worker = _start_worker(back_end)
    start = reported = time.monotonic()
    for done, call in enumerate(itertools.islice(random_calls(seed, size, operations), count)):
        now = time.monotonic()
        if now - start >= (math.inf if seconds is None else seconds):
            break
        if now - reported >= _PROGRESS_SECONDS:
            print(f"{done} calls in {now - start:.0f} s", flush=True)
            reported = now
        tally = tallies[call.operation]
        try:
            tally.worst = max(tally.worst, worker.submit(_run, call, back_end).result())
            tally.passed += 1
        except Unavailable:
            tally.skipped += 1
        except Exception as error:
            tally.failed += 1
            print(f"FAIL  {_replay_command(call, back_end)}  # {_reason(error)}", flush=True)
            if not isinstance(error, Mismatch):
                worker.shutdown()
                worker = _start_worker(back_end)
        tally.seconds += time.monotonic() - now
    worker.shutdown()

    print(f"{'operation':<20}  passed  failed skipped  seconds  worst error")
    for name in operations:
        print(f"{name:<20}{tallies[name]}")
    passed, failed, skipped = (
        sum(getattr(each, name) for each in tallies.values())
        for name in ("passed", "failed", "skipped")
    )
    print(
        f"{back_end}: {passed} passed, {failed} failed, {skipped} skipped "
        f"in {time.monotonic() - start:.1f} s"
    )
    return 0 if passed and not failed else 1


def replay(name: str, back_end: BackEnd) -> int:
    """Runs one call in this process, where a debugger or a sanitizer finds it."""
    _require_torch(back_end)
    try:
        call = RandomCall.named(name)
    except ValueError as error:
        raise SystemExit(f"--replay: {error}") from None
    print(call.case(back_end), flush=True)
    try:
        print(f"ok    error {call.run(back_end):.1e}")
    except Mismatch as error:
        print(f"FAIL  {error}")
        return 1
    return 0


def _require_torch(back_end: BackEnd) -> None:
    if torch is None or (back_end == "gpu" and not torch.cuda.is_available()):
        raise SystemExit("random calls need a torch that can use the device, for their reference")


def _replay_command(call: RandomCall, back_end: BackEnd) -> str:
    command = f"python -m foveal check --replay {call}"
    if back_end == "emulator":
        return f"FOVEAL_LIBRARY={shlex.quote(str(_library.current.path))} {command}"
    return f"{command} --device {'cuda' if back_end == 'gpu' else 'cpu'}"


def _reason(error: Exception) -> str:
    return "the process crashed or hung" if isinstance(error, BrokenProcessPool) else str(error)


def _start_worker(back_end: BackEnd) -> ProcessPoolExecutor:
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    worker.submit(_prepare, str(_library.current.path), back_end).result()
    return worker


def _prepare(library: str, back_end: BackEnd) -> None:
    _library.current = _library.Library(library)
    faulthandler.enable()
    torch.ones(1, device="cuda" if back_end == "gpu" else "cpu")


def _run(call: RandomCall, back_end: BackEnd) -> float:
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        return call.run(back_end)
    except (Mismatch, Unavailable):
        raise
    except Exception as error:  # whose own type may not survive the way to the parent
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        may_lose_context = back_end == "gpu" and not isinstance(error, ValueError | TypeError)
        raise (RuntimeError if may_lose_context else Mismatch)(reason) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
