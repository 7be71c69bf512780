"""The command line of the benchmark."""

import argparse
import contextlib
import datetime
import fnmatch
import json
import multiprocessing
import re
import secrets
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

import torch

from foveal.bench import (
    backward,
    blocks,
    conv,
    delta,
    delta_backward,
    dense,
    hybrid_layer,
    latency,
    latent,
    machine,
    paged,
    portable,
    report,
    sweeps,
    tokens,
    training,
    video,
)
from foveal.bench.case import OURS, Case, Measurement, Result, is_peer
from foveal.bench.harness import first_line

FAMILIES = (
    dense, video, blocks, paged, latent, tokens, conv, delta, backward, delta_backward,
    hybrid_layer, training, portable, latency,
)  # fmt: skip
CASES: list[Case] = [case for family in FAMILIES for case in family.CASES]
DEFAULT_ROUNDS, SWEEP_ROUNDS = 24, 8
DEFAULT_DRAWS = 3


def select(cases: Sequence[Case], pattern: str) -> list[Case]:
    """The cases that `pattern` matches as a name or glob, or else as a regular expression."""
    if by_glob := [case for case in cases if fnmatch.fnmatchcase(case.name, pattern)]:
        return by_glob
    try:
        return [case for case in cases if re.search(pattern, case.name)]
    except re.error:
        return []


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m foveal bench",
        description="Checks and times foveal beside every peer that is installed.",
        epilog="FOVEAL_BENCH_PEERS names the peers to run, with commas between, or is 'none'. "
        "FlexAttention compiles slowly, so unless named it runs only on masks and ALiBi. "
        "The exit status is 1 if foveal is wrong on a case or cannot run it.",
    )
    parser.add_argument(
        "pattern", nargs="?", default="*", help="a case's name, a glob or a regular expression"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--list", action="store_true", help="name the cases and run none")
    parser.add_argument(
        "--rounds",
        type=positive,
        help=f"timed calls of each (default {DEFAULT_ROUNDS}, or {SWEEP_ROUNDS} in a sweep)",
    )
    parser.add_argument(
        "--warm",
        type=positive,
        metavar="PROCESSES",
        help="first run each case once, on this many processes, to fill the peers' compile caches",
    )
    parser.add_argument(
        "--sweep", choices=[*sweeps.FAMILIES, "all"], help="draw random cases from real models"
    )
    parser.add_argument("--seed", type=int, help="of the sweep (default: a fresh one)")
    parser.add_argument(
        "--draws", type=positive, help=f"cases for each kind of work (default {DEFAULT_DRAWS})"
    )
    arguments = parser.parse_args(argv)
    if not arguments.sweep and (arguments.seed is not None or arguments.draws):
        parser.error("--seed and --draws need --sweep")
    arguments.families = [name for name in sweeps.FAMILIES if arguments.sweep in (name, "all")]
    arguments.rounds = arguments.rounds or (SWEEP_ROUNDS if arguments.sweep else DEFAULT_ROUNDS)
    if arguments.seed is None:
        arguments.seed = secrets.randbelow(10**6)
    return arguments


def tell(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def candidates(arguments: argparse.Namespace) -> list[Case]:
    seed, draws = arguments.seed, arguments.draws or DEFAULT_DRAWS
    return [case for name in arguments.families for case in sweeps.draw(name, seed, draws)] or CASES


def attempt(case: Case, rounds: int) -> Result:
    """A case that raises fails alone."""
    try:
        if case.device == "cuda":
            torch.cuda.empty_cache()
        with contextlib.redirect_stdout(sys.stderr):  # a peer may print, and would spoil the JSON
            return case.run(case.device, rounds)
    except Exception as error:
        return Result([Measurement(OURS, "cannot run", first_line(error))])


def warm_one(arguments: argparse.Namespace, name: str) -> None:
    torch.set_num_threads(1)
    attempt(next(case for case in candidates(arguments) if case.name == name), rounds=1)


def warm(cases: list[Case], arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    with ProcessPoolExecutor(arguments.warm, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(warm_one, arguments, case.name) for case in cases]
    done = sum(not job.exception() for job in jobs)
    tell(f"Warmed {done} of {len(jobs)} cases in {time.perf_counter() - start:.0f} s.")


def run(cases: list[Case], host: machine.Machine, arguments: argparse.Namespace) -> int:
    if not arguments.json:
        print(report.heading(host, arguments.rounds), flush=True)
    elif host.why_no_gpu:
        tell(f"Only the CPU cases run: {host.why_no_gpu}")
    records: list[report.Record] = []
    failures, summaries = [], []
    for number, case in enumerate(cases, 1):
        tell(f"[{number}/{len(cases)}] {case.name} ", end="")
        start = time.perf_counter()
        rounds = min(arguments.rounds, case.most_rounds or arguments.rounds)
        result = attempt(case, rounds)
        records.append(report.case_record(case, result, host.ceilings) | {"rounds": rounds})
        tell(f"({time.perf_counter() - start:.1f} s) {report.verdict(records[-1])}")
        if not arguments.json:
            print(report.case_text(records[-1]), flush=True)
        ours = [each for each in result.measurements if not is_peer(each.contender)]
        failures += [f"{case.name}: {each.note}" for each in ours if each.status != "ok"]
    # A part of a sweep weighs its kinds unequally, and so has no summary.
    for family in arguments.families if arguments.pattern == "*" else ():
        own = [each for each in records if each["name"].startswith(f"{family}/")]
        summaries.append(report.sweep_record(family, arguments.seed, own, sweeps.waiting(family)))
        (tell if arguments.json else print)(report.sweep_text(summaries[-1], own))
    if arguments.json:
        about = {
            "machine": asdict(host),
            "date": str(datetime.date.today()),
            "rounds": arguments.rounds,
        }
        print(json.dumps(about | {"sweeps": summaries, "cases": records}, indent=2))
    for failure in failures:
        tell(f"foveal failed {failure}")
    return 1 if failures else 0


def main(argv: list[str]) -> int:
    arguments = parse(argv)
    if arguments.sweep:
        tell(f"The cases are drawn with --seed {arguments.seed}.")
    cases = select(candidates(arguments), arguments.pattern)
    if not cases:
        tell(f"The pattern {arguments.pattern!r} matches no case. --list names the cases.")
        return 2
    if arguments.list:
        width = max(len(case.name) for case in cases)
        for case in cases:
            print(f"{case.name:{width}}  {case.description}")
        return 0
    host = machine.prepare()
    runnable = [case for case in cases if host.has(case.device)]
    if not runnable:
        tell(f"Every case that {arguments.pattern!r} matches needs a GPU: {host.why_no_gpu}")
        return 2
    if arguments.warm:
        warm(runnable, arguments)
    return run(runnable, host, arguments)
