"""Merges outputs of `python -m foveal bench --json` into docs/results.json, and redraws the docs.

The record holds runs. Each has its machine, its date, and the cases and sweeps that no later run
has repeated.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import record_chart
import record_tables
from record_tables import Record

RECORD = Path(__file__).parents[1] / "docs" / "results.json"
DIGITS = 5


def read(path: Path) -> list[Record]:
    """The runs of a record, or the one run of an output of `--json`."""
    try:
        document = json.loads(path.read_text())
        runs = list(document["runs"]) if "runs" in document else [document]
        if not all(run["machine"] and all(case["name"] for case in run["cases"]) for run in runs):
            raise ValueError("a run has no machine, or a case no name")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise SystemExit(f"{path} must be a record or an output of --json: {error!r}") from None
    return runs


def latest(runs: Sequence[Record]) -> list[Record]:
    """A sweep's cases, named family/kind/number, stay and go with its summary."""
    kept: list[Record] = []
    seen: set[str] = set()
    for run in reversed(runs):
        sweeps = [each for each in run.get("sweeps", []) if each["family"] not in seen]
        families = {each["family"] for each in sweeps}
        named = {case["name"] for case in run["cases"] if "/" not in case["name"]} - seen
        cases = [case for case in run["cases"] if case["name"].split("/")[0] in named | families]
        seen |= named | families
        if cases:
            kept.insert(0, run | {"sweeps": sweeps, "cases": cases})
    return kept


def trimmed(value: Any) -> Any:
    """Without absent fields, or digits that mean nothing."""
    if isinstance(value, dict):
        return {key: trimmed(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(trimmed, value))
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value


def drawn(path: Path, runs: Sequence[Record]) -> dict[Path, str]:
    """What the record, and the chart and Markdown pages beside it, should hold."""
    runs = trimmed(latest(runs))
    text = json.dumps({"runs": runs})
    for start in ('{"machine"', '{"family"', '{"name"'):  # a line for each, to keep diffs short
        text = text.replace(f" {start}", start).replace(start, f"\n{start}")
    pages = {
        page: record_tables.filled(page.read_text(), runs) for page in path.parent.glob("*.md")
    }
    return {path: text + "\n", path.with_name("speedups.svg"): record_chart.svg(runs), **pages}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outputs", type=Path, nargs="*", help="later ones replace earlier ones")
    parser.add_argument("--into", type=Path, default=RECORD, help="default: docs/results.json")
    arguments = parser.parse_args(argv)
    sources = [arguments.into] * arguments.into.exists() + arguments.outputs
    for file, text in drawn(
        arguments.into, [run for path in sources for run in read(path)]
    ).items():
        file.write_text(text)


if __name__ == "__main__":
    main()
