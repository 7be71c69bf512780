"""The recorded results, and the chart and tables that tools/record.py draws from them."""

import importlib
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("torch")

from foveal.bench import cli, report
from foveal.bench.case import OURS, Case, Measurement, Result

PAGE = "".join(
    f"<!-- results: {wanted} -->\nstale\n<!-- end of results -->\nAfter.\n"
    for wanted in ("hardware", "^dense-", "summary", "losses", "sweeps", "worst_of_sweeps")
)


@pytest.fixture
def record(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("record")


def output(folder, gpu, times, family=None):
    """`times` has our microseconds and a peer's for each case."""
    cases = []
    for name, pair in times.items():
        pairs = zip((OURS, "rival"), pair, strict=False)
        result = Result([Measurement(who, seconds=t * 1e-6, route="road") for who, t in pairs])
        cases.append(report.case_record(Case(name, "shape", None), result, None))
    sweeps = [report.sweep_record(family, 7, cases, ["later"])] if family else []
    machine = {"gpu": gpu, "cpu_threads": 1, "torch_version": "2"}
    (path := folder / gpu).write_text(
        json.dumps({"machine": machine, "sweeps": sweeps, "cases": cases})
    )
    return str(path)


def test_the_docs_match_their_record(record):
    drawn = record.drawn(record.RECORD, record.read(record.RECORD))
    stale = [file.name for file, text in drawn.items() if file.read_text() != text]
    assert not stale, "run python tools/record.py"
    headlines = {name for labels in record.record_chart.HEADLINES.values() for name in labels}
    assert headlines <= {case.name for case in cli.CASES}


def test_a_later_run_replaces_its_own_cases_and_sweeps_alone(record, tmp_path):
    (page := tmp_path / "page.md").write_text(PAGE)
    path = tmp_path / "results.json"
    for run in (
        ("gone", {"dense-d128": (1, 9)}),
        ("old sweep", {"paged/a/0": (1, 1), "paged/b/0": (1, 1)}, "paged"),
        ("A & B", {"dense-d128": (100, 800), "dense-short-causal": (10, 20)}),
        ("C", {"dense-short-causal": (10, 5), "gdn": (7,)}),
        ("D", {"paged/a/0": (1, 9), "paged/a/1": (4, 1)}, "paged"),
        ("part of a sweep", {"paged/a/0": (1, 1)}),
    ):
        record.main([output(tmp_path, *run), "--into", str(path)])

    runs = {each["machine"]["gpu"]: len(each["cases"]) for each in record.read(path)}
    assert runs == {"A & B": 1, "C": 2, "D": 2}
    hardware, results, summary, losses, sweeps, worst, _ = page.read_text().split("After.\n")
    assert hardware.startswith("<!-- results: hardware -->\n\n- A & B, ")
    assert "| `dense-d128` | shape | 100 | 800 | 8.00 |" in results
    assert "| Dense attention | 2 | 2.00 | 0.500 | 8.00 |" in summary
    assert "| `dense-short-causal` | shape | rival | **0.500** |" in losses
    assert "dense-d128" not in losses
    assert "| paged | 7 | 2 | 1.50 | 1 of 2 | 0.250 on `paged/a/1` | rival | later |" in sweeps
    assert "| **0.250** | road |" in worst
    bars = list(ElementTree.parse(tmp_path / "speedups.svg").iterfind(".//{*}rect"))
    widths = [float(bar.get("width")) / float(bars[1].get("width")) * 8 for bar in bars]
    assert widths == pytest.approx([1.5, 8, 0.5], rel=0.01)
    assert bars[1].get("fill") != bars[2].get("fill")


@pytest.mark.parametrize("text", ["", "[]", '{"runs": [{}]}', '{"machine": 1, "cases": [2]}'])
def test_a_file_that_is_no_record_is_refused_and_kept(record, tmp_path, text):
    (path := tmp_path / "results.json").write_text(text)
    with pytest.raises(SystemExit, match="must be a record"):
        record.main([output(tmp_path, "card", {"gdn": (1, 2)}), "--into", str(path)])
    assert path.read_text() == text
