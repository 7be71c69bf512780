"""Results as records, which are the JSON output, and records as a table."""

import statistics
from dataclasses import asdict
from typing import Any

from foveal.bench.case import OURS, Case, Measurement, Result
from foveal.bench.machine import Ceilings, Machine

Record = dict[str, Any]

# Heading, key, factor and format.
COLUMNS = (
    ("time us", "seconds", 1e6, ".1f"),
    ("spread", "spread", 1, ".1%"),
    ("TFLOP/s", "flops_per_second", 1e-12, ".4g"),
    ("TB/s", "bytes_per_second", 1e-12, ".3g"),
    ("of limit", "share_of_limit", 1, ".1%"),
    ("error", "error", 1, ".1e"),
    ("scratch MB", "scratch_bytes", 1e-6, ".1f"),
)
NAME_WIDTH = 22
COLUMN_WIDTH = 11
WORST_SHOWN = 5


def case_record(case: Case, result: Result, ceilings: Ceilings | None) -> Record:
    limit_seconds = None
    if ceilings and case.device == "cuda" and result.flops and result.bytes_moved:
        limit_seconds = ceilings.limit_seconds(result.flops, result.bytes_moved, case.fp8)

    def contender_record(measurement: Measurement) -> Record:
        def over_time(amount: float | None) -> float | None:
            return amount / measurement.seconds if amount and measurement.seconds else None

        return asdict(measurement) | {
            "flops_per_second": over_time(result.flops),
            "bytes_per_second": over_time(result.bytes_moved),
            "share_of_limit": over_time(limit_seconds),
        }

    return {
        "name": case.name,
        "device": case.device,
        "description": case.description,
        "limit_seconds": limit_seconds,
        "best_peer": result.best_peer.contender if result.best_peer else None,
        "speedup": result.speedup,
        "baseline": case.baseline,
        "share_of_baseline": result.share_of_baseline,
        "contenders": [contender_record(each) for each in result.measurements],
    }


def heading(machine: Machine, rounds: int) -> str:
    lines = [
        f"PyTorch {machine.torch_version}, {machine.cpu_threads} CPU threads each,"
        f" medians of {rounds} rounds"
    ]
    if machine.why_no_gpu:
        lines.append(f"Only the CPU cases run: {machine.why_no_gpu}")
    elif machine.ceilings:
        lines.append(
            f"{machine.gpu}: the limit is the time at"
            f" {machine.ceilings.flops_per_second * 1e-12:g} TFLOP/s"
            f" ({machine.ceilings.fp8_flops_per_second * 1e-12:g} in FP8) or"
            f" {machine.ceilings.bytes_per_second * 1e-12:g} TB/s, whichever is longer"
        )
    else:
        lines.append(f"{machine.gpu}: no limit is shown, since its ceilings were not measured")
    headings = "".join(name.rjust(COLUMN_WIDTH) for name, *_ in COLUMNS)
    return "\n".join([*lines, "", " " * NAME_WIDTH + headings])


def contender_line(contender: Record) -> str:
    line = f"  {contender['contender']}".ljust(NAME_WIDTH)
    if contender["status"] == "cannot run":
        return f"{line}  cannot run: {contender['note']}"
    for _, key, factor, spec in COLUMNS:
        value = contender[key]
        line += ("-" if value is None else format(value * factor, spec)).rjust(COLUMN_WIDTH)
    if contender["status"] == "wrong":
        return f"{line}  WRONG: {contender['note']}"
    return f"{line}  {contender['note']}" if contender["note"] else line


def ours(record: Record) -> Record:
    contenders: list[Record] = record["contenders"]
    return next(each for each in contenders if each["contender"] == OURS)


def verdict(record: Record) -> str:
    us = ours(record)
    parts = [
        us["status"] != "ok" and f"{us['status']}: {us['note']}",
        record["speedup"] and f"{record['speedup']:.3f}x {record['best_peer']}",
        record["share_of_baseline"] and f"{record['share_of_baseline']:.3f}x {record['baseline']}",
        us["share_of_limit"] and f"{us['share_of_limit']:.0%} of the limit",
        us["route"],
    ]
    return "; ".join(filter(None, parts))


def case_text(record: Record) -> str:
    lines = [f"{record['name']} ({record['description']})"]
    lines += map(contender_line, record["contenders"])
    return "\n".join([*lines, f"  {verdict(record)}".rstrip()])


def sweep_record(family: str, seed: int, records: list[Record], waiting: list[str]) -> Record:
    """Only a case in which both we and a peer were right has a speed-up."""
    compared = sorted((each for each in records if each["speedup"]), key=lambda r: r["speedup"])
    speedups = [each["speedup"] for each in compared]
    failed = [each["name"] for each in records if ours(each)["status"] != "ok"]
    return {
        "family": family,
        "seed": seed,
        "drawn": len(records),
        "compared": len(compared),
        "slower": sum(speedup < 1 for speedup in speedups),
        "geometric_mean": statistics.geometric_mean(speedups) if speedups else None,
        "worst": [each["name"] for each in compared[:WORST_SHOWN]],
        "failed": failed,
        "without_peer": [
            r["name"] for r in records if not r["speedup"] and r["name"] not in failed
        ],
        "not_supported": waiting,
    }


def sweep_text(sweep: Record, records: list[Record]) -> str:
    lines = [
        f"\nThe {sweep['family']} sweep drew {sweep['drawn']} cases with --seed {sweep['seed']}."
    ]
    if mean := sweep["geometric_mean"]:
        lines.append(
            f"Over the fastest peer, the geometric mean is {mean:.3f}x, and foveal is slower on"
            f" {sweep['slower']} of {sweep['compared']}. The worst are:"
        )
    by_name = {each["name"]: each for each in records}
    for name in sweep["worst"]:
        lines += [f"  {name}: {verdict(by_name[name])}", f"    {by_name[name]['description']}"]
    for key, label in (
        ("failed", "foveal failed on"),
        ("without_peer", "No installed peer ran"),
        ("not_supported", "These kinds are not drawn, since foveal cannot run them yet"),
    ):
        if sweep[key]:
            lines.append(f"{label}: {', '.join(sweep[key])}.")
    return "\n".join(lines)
