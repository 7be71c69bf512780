"""The benchmark's harness, sweeps and command line. Nothing here asserts a speed."""

import itertools
import json
import os
from collections import Counter
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from foveal import bench  # noqa: E402
from foveal.bench import cli, delta, harness, machine, portable, report, sweeps, timing  # noqa: E402
from foveal.bench.case import OURS, OURS_DETERMINISTIC, Case, Measurement, Workload  # noqa: E402


class ScriptedClock:
    """Reads a call's time from the tensor that it returns."""

    def time(self, call):
        seconds = float(call()[0])
        return lambda: seconds


def scripted(**scripts):
    """Each contender is (seconds, error), or the reason that it cannot run."""

    def prepare(script):
        if isinstance(script, str):
            raise ImportError(script)
        return lambda: torch.tensor(script)

    problem = SimpleNamespace(device="cpu", tolerance=0.5, error_of=lambda out: float(out[1]))
    return Workload(problem, {name: lambda _, s=s: prepare(s) for name, s in scripts.items()})


def scripted_case(name="scripted", **scripts):
    def run(_device, rounds):
        return harness.compare(scripted(**scripts), ScriptedClock(), rounds)

    return Case(name, "", run, "cpu")


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_every_contender_has_every_place_equally_often(count):
    orders = list(timing.turns(count, cli.DEFAULT_ROUNDS))
    assert all(sorted(order) == list(range(count)) for order in orders)
    places = Counter(itertools.chain.from_iterable(map(enumerate, orders)))
    assert set(places.values()) == {cli.DEFAULT_ROUNDS // count}


def test_the_median_leaves_out_the_warm_up():
    seconds = iter([100.0] * timing.WARM_UP_ROUNDS + [1.0, 9.0, 2.0] * 3)
    (measured,) = timing.interleave([lambda: torch.tensor([next(seconds)])], ScriptedClock(), 9)
    assert measured.median == 2


@pytest.mark.parametrize(("fp8", "share"), [(False, 2), (True, 1)])
def test_the_best_peer_is_the_fastest_that_is_right(fp8, share):
    work = scripted(foveal=(2.0, 0), slow=(8.0, 0), fast=(3.0, 0), broken=(1.0, 1), absent="gone")
    result = harness.compare(work, ScriptedClock(), 2, scripted(foveal=(1.0, 0)))
    result.flops, result.bytes_moved = 96, 60
    case = Case("scripted", "", None, baseline="plain", fp8=fp8)
    record = report.case_record(case, result, machine.Ceilings(24, 40, 48))
    assert report.verdict(record) == f"1.500x fast; 0.500x plain; {share:.0%} of the limit"
    text = report.case_text(record)
    assert "cannot run: gone" in text
    assert text.count("WRONG") == 1


def test_the_slower_decay_counts():
    both = (Measurement(OURS, seconds=1, error=0.2), Measurement(OURS, seconds=2, error=0.1))
    worst = delta.worst(("fast", "slow"), both)
    assert (worst.seconds, worst.error) == (2, 0.2)


@pytest.mark.parametrize(
    "failing",
    [
        scripted_case(foveal=(1.0, 1), peer=(2.0, 0)),
        scripted_case(foveal="no such kernel", peer=(2.0, 0)),
        scripted_case(foveal=(1.0, 0), **{OURS_DETERMINISTIC: (1.0, 1)}),
        Case("scripted", "", lambda *_: 1 / 0, "cpu"),
    ],
)
def test_our_failure_claims_no_speed_and_fails_the_run_at_its_end(failing, capsys, monkeypatch):
    monkeypatch.setattr(cli, "CASES", [failing, scripted_case(foveal=(1.0, 0), peer=(2.0, 0))])
    assert bench.main(["--json"]) == 1
    printed = capsys.readouterr()
    assert [case["speedup"] for case in json.loads(printed.out)["cases"]] == [None, 2]
    assert "foveal failed scripted" in printed.err


@pytest.mark.parametrize(("listed", "peers"), [("", "ab"), ("none", ""), ("B,c", "b")])
def test_peers_can_be_left_out(listed, peers, monkeypatch):
    monkeypatch.setenv("FOVEAL_BENCH_PEERS", listed)
    result = scripted_case(foveal=(1.0, 0), a=(2.0, 0), b=(3.0, 0)).run("cpu", 1)
    assert [each.contender for each in result.measurements] == [OURS, *peers]


@pytest.mark.parametrize(("listed", "peers"), [("fla,cuDNN", "FLA"), ("x", "none")])
def test_a_portable_case_forces_its_kernels_while_it_runs(listed, peers, monkeypatch):
    monkeypatch.setenv("FOVEAL_BENCH_PEERS", listed)
    before = dict(os.environ)
    during = portable.portable(Case("", "", lambda *_: dict(os.environ))).run("cpu", 1)
    assert during == before | {"FOVEAL_KERNELS": "portable", "FOVEAL_BENCH_PEERS": peers}
    assert os.environ == before


@pytest.mark.parametrize("family", sweeps.FAMILIES)
def test_a_sweep_draws_equally_from_each_kind_and_repeats_by_its_seed(family):
    def drawn(seed, draws):
        return {case.name: case.description for case in sweeps.draw(family, seed, draws)}

    kinds = Counter(name.split("/")[1] for name in drawn(1, 20))
    assert set(kinds.values()) == {20}
    assert {*kinds, *sweeps.waiting(family)} == set(sweeps.FAMILIES[family])
    assert drawn(1, 2).items() < drawn(1, 20).items()
    assert drawn(1, 2) != drawn(2, 2)


def test_a_sweep_reports_its_mean_its_worst_and_what_it_left_out(monkeypatch, capsys):
    times = {f"kind-{n}": {"peer": (2.0**n, 0)} for n in (3, -1, 2, 0, 1, 7)} | {"alone": {}}
    kinds = {k: lambda _, t=t: scripted_case(foveal=(1.0, 0), **t) for k, t in times.items()}
    monkeypatch.setitem(sweeps.FAMILIES, "video", kinds | {"later": None})
    assert bench.main(["--sweep", "video", "--draws", "1", "--json"]) == 0
    printed = capsys.readouterr()
    (sweep,) = json.loads(printed.out)["sweeps"]
    assert (sweep["geometric_mean"], sweep["slower"]) == (pytest.approx(4), 1)
    assert sweep["worst"] == [f"video/kind-{n}/0" for n in range(-1, 4)]
    assert (sweep["without_peer"], sweep["not_supported"]) == (["video/alone/0"], ["later"])
    assert f"--seed {sweep['seed']}" in printed.err


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("dense-d128", ["dense-d128"]),
        ("decode-1*", ["decode-1", "decode-16"]),
        ("^(dense|fp8)-(d64|d256)", ["dense-d64", "dense-d256", "fp8-d64", "fp8-d256"]),
        ("(", []),
    ],
)
def test_patterns(pattern, names):
    assert [case.name for case in cli.select(cli.CASES, pattern)] == names


@pytest.mark.parametrize(("pattern", "reason"), [("nothing", "no case"), ("dense", "needs a GPU")])
def test_nothing_to_run_is_an_error(pattern, reason, capsys):
    assert bench.main([pattern]) == 2
    assert reason in capsys.readouterr().err


def test_without_a_gpu_the_cpu_cases_run(capsys):
    pattern = "^(cpu-)?(first-call|host-time)$"
    assert bench.main([pattern, "--json", "--rounds", "1", "--warm", "1"]) == 0
    printed = capsys.readouterr()
    assert "Only the CPU cases run" in printed.err
    assert "Warmed 2 of 2" in printed.err
    for case in json.loads(printed.out)["cases"]:
        statuses = {each["contender"]: each["status"] for each in case["contenders"]}
        assert statuses == {OURS: "ok", "PyTorch": "ok"}
