"""Recorded results as Markdown, between a page's markers.

    <!-- results: ^dense- -->
    <!-- end of results -->

The first marker has a key of `SECTIONS`, or a regular expression for the cases' names.
"""

import re
import statistics
from collections.abc import Sequence
from typing import Any

Record = dict[str, Any]
Row = dict[str, str]  # by heading

MARKERS = re.compile(
    r"^(<!-- results: ([^\n]+) -->\n).*?^(<!-- end of results -->)", re.MULTILINE | re.DOTALL
)
NOISE = 0.03
LOSSES_SHOWN = 12
# A named case belongs to the first operation that matches.
OPERATIONS = {
    None: "first-call|^cpu-host|/",
    "Host time of a call": "^host-time",
    "Portable kernels, on the same card": "^portable-",
    "CPU": "^cpu-",
    "Short convolution": "^(backward-)?short-conv",
    "Video Sparse Attention, backward": "^backward-vsa",
    "Training step of a hybrid layer": "^train-hybrid",
    "Training step of a whole model": "^train-",
    "Delta rule, backward": "^backward-(kda|gdn)",
    "Dense attention, backward": "^backward-",
    "FP8 attention": "^fp8-d",
    "Rounding to FP8": "^fp8-",
    "Block masks": "^(bsr|flex)-",
    "Video Sparse Attention": "^vsa-",
    "Paged attention": "^paged-",
    "Paged top-k attention and its indexer": "^(topk|index)-",
    "Lightning indexer": "^dsa-index-",
    "Latent attention": "^(mla|dsa|v4)-",
    "Delta rule": "^(kda|gdn)",
    "Dense attention": "",
}


def filled(page: str, runs: Sequence[Record]) -> str:
    def section(wanted: str) -> str:
        if wanted in SECTIONS:
            return SECTIONS[wanted](runs)
        return results([case for case in cases_of(runs) if re.search(wanted, case["name"])])

    return MARKERS.sub(lambda found: f"{found[1]}\n{section(found[2])}\n\n{found[3]}", page)


def cases_of(runs: Sequence[Record]) -> list[Record]:
    return [case for run in runs for case in run["cases"]]


def ours(case: Record) -> Record:
    contenders: list[Record] = case["contenders"]
    return next(each for each in contenders if each["contender"] == "foveal")


def operation_of(case: Record) -> str | None:
    return next(name for name, pattern in OPERATIONS.items() if re.search(pattern, case["name"]))


def figure(value: float) -> str:
    """With three digits, or as a whole number if it has more."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[Row], headings: Sequence[str] = ()) -> str:
    if not rows:
        return "None has been recorded."
    headings = [name for name in headings or rows[0] if any(row.get(name) for row in rows)]
    lines = [headings, ["---"] * len(headings)]
    lines += [[row.get(name, "") for name in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells(case: Record) -> Row:
    """Times are in microseconds, and a loss is bold."""
    us = ours(case)
    row = {"Case": f"`{case['name']}`", "Shape": case["description"], "Route": us.get("route", "")}
    for each in case["contenders"]:
        if each["status"] == "ok":
            row[each["contender"]] = figure(each["seconds"] * 1e6)
        elif each["status"] == "wrong" or each is us:
            row[each["contender"]] = each["status"]
    if speedup := case.get("speedup"):
        row["Speed-up"] = figure(speedup) if speedup >= 0.9995 else f"**{figure(speedup)}**"
        row["Fastest peer"] = case["best_peer"]
    if share := case.get("share_of_baseline"):
        row["Relative speed"] = f"{figure(share)} of {case['baseline']}"
    if us["status"] == "ok" and (share := us.get("share_of_limit")):
        row["Of the limit"] = f"{share:.0%}"
    if error := us.get("error"):
        row["Error"] = f"{error:.1e}".replace("e-0", "e-")
    return row


def results(cases: Sequence[Record]) -> str:
    names = dict.fromkeys(each["contender"] for case in cases for each in case["contenders"])
    times = sorted(names, key=lambda name: not name.startswith("foveal"))
    figures = ["Speed-up", "Relative speed", "Of the limit", "Error"]
    return table(list(map(cells, cases)), ["Case", "Shape", *times, *figures])


def hardware(runs: Sequence[Record]) -> str:
    def line(run: Record) -> str:
        machine = run["machine"]
        cpu = f"{machine['cpu_threads']} threads of {machine.get('cpu', 'a CPU')}"
        parts = [machine.get("gpu"), cpu, f"torch {machine['torch_version']}", run.get("date")]
        return "- " + ", ".join(filter(None, parts))

    return "\n".join(dict.fromkeys(map(line, runs)))


def compared(runs: Sequence[Record]) -> list[Record]:
    """The named cases that a peer ran, from the worst to the best."""
    found = [case for case in cases_of(runs) if case.get("speedup") and operation_of(case)]
    return sorted(found, key=lambda case: case["speedup"])


def summary(runs: Sequence[Record]) -> str:
    rows = []
    for name in reversed(OPERATIONS):
        if speedups := [case["speedup"] for case in compared(runs) if operation_of(case) == name]:
            rows.append(
                {
                    "Operation": str(name),
                    "Cases": str(len(speedups)),
                    "Mean speed-up": figure(statistics.geometric_mean(speedups)),
                    "Lowest": figure(speedups[0]),
                    "Highest": figure(speedups[-1]),
                }
            )
    return table(rows)


def losses(runs: Sequence[Record]) -> str:
    cases = compared(runs)
    lost = [case for case in cases if case["speedup"] < 1 - NOISE]
    text = (
        f"Of the {len(cases)} named cases that a peer ran, foveal is more than {NOISE:.0%} slower"
    )
    if not lost:
        return f"{text} on none."
    worst = table(
        list(map(cells, lost[:LOSSES_SHOWN])), ["Case", "Shape", "Fastest peer", "Speed-up"]
    )
    return f"{text} on {len(lost)}.\nThese are the worst:\n\n{worst}"


def sweeps_of(runs: Sequence[Record]) -> list[Record]:
    return [sweep for run in runs for sweep in run.get("sweeps", [])]


def sweeps(runs: Sequence[Record]) -> str:
    by_name = {case["name"]: case for case in cases_of(runs)}
    rows = []
    for sweep in sweeps_of(runs):
        row = {"Sweep": sweep["family"], "Seed": str(sweep["seed"]), "Cases": str(sweep["drawn"])}
        if sweep["worst"]:
            worst = by_name[sweep["worst"][0]]
            row["Mean speed-up"] = figure(sweep["geometric_mean"])
            row["Slower on"] = f"{sweep['slower']} of {sweep['compared']}"
            row["Worst"] = f"{figure(worst['speedup'])} on `{worst['name']}`"
        cases = [case for name, case in by_name.items() if name.startswith(f"{sweep['family']}/")]
        row["Fastest peers"] = ", ".join(
            sorted({case.get("best_peer", "") for case in cases} - {""})
        )
        row["Failed"] = ", ".join(sweep["failed"])
        rows.append(row | {"Not supported yet": ", ".join(sweep["not_supported"])})
    figures = [
        "Mean speed-up",
        "Slower on",
        "Worst",
        "Fastest peers",
        "Failed",
        "Not supported yet",
    ]
    return table(rows, ["Sweep", "Seed", "Cases", *figures])


def worst_of_sweeps(runs: Sequence[Record]) -> str:
    by_name = {case["name"]: case for case in cases_of(runs)}
    rows = [cells(by_name[name]) for sweep in sweeps_of(runs) for name in sweep["worst"]]
    return table(rows, ["Case", "Shape", "Fastest peer", "Speed-up", "Of the limit", "Route"])


SECTIONS = {each.__name__: each for each in (hardware, summary, losses, sweeps, worst_of_sweeps)}
