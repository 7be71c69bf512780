"""The checker itself: it must fail when the library is wrong."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.__main__ import main
from foveal.check import Mismatch, attention_case
from foveal.check.attention_case import AttentionCase
from foveal.check.cases import all_cases
from foveal.check.memory import Host, Layout, TorchDevice
from foveal.check.patterns import Pattern
from foveal.check.selection import require_top_blocks
from foveal.check.video_case import VideoCase
from support import emulated

CASE = AttentionCase("case", queries=90, keys=60, causal=True, state=True, out_layout=Layout(gap=8))


def write_past_a_row(arrays):
    out = arrays["out"]
    wider = np.lib.stride_tricks.as_strided(out.view(np.uint16), (65,), (2,))
    wider[64] = 0


def scale(name, index, factor):
    def damage(arrays):
        arrays[name][index] = arrays[name][index] * factor

    return damage


def assign(name, index, value):
    return lambda arrays: arrays[name].__setitem__(index, value)


FAULTS = {
    "a small error everywhere": (scale("out", ..., 1.005), "relative error"),
    "one wrong row": (scale("out", (0, 35, 1), 1.03), "1 of 180 rows"),
    "an unwritten element": (assign("out", (0, 89, 0, 63), np.nan), "should be finite"),
    "a finite LSE in an empty row": (assign("lse", (0, 0, 0), -5e4), "the row is empty"),
    "a tiny value in an empty row": (assign("out", (0, 0, 0, 0), 1e-30), "the row is empty"),
    "an inexact maximum": (scale("row_max", (0, 80, 0), 1.001), "row_max"),
    "an inexact sum": (scale("row_sum", (0, 80, 0), 1.001), "row_sum"),
    "a write into a gap": (write_past_a_row, "outside out"),
    "a write to an input": (assign("k", (0, 0, 0, 0), 7), "input k"),
}


def damage_results(monkeypatch, damage):
    attention_into = attention_case.attention_into

    def faulty(**arguments):
        attention_into(**arguments)
        damage(arguments)

    monkeypatch.setattr(attention_case, "attention_into", faulty)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault, monkeypatch):
    damage, message = FAULTS[fault]
    CASE.run(Host())
    damage_results(monkeypatch, damage)
    with pytest.raises(Mismatch, match=message):
        CASE.run(Host())


def test_what_must_not_count_is_nan():
    case = AttentionCase("nan", queries=4, keys=9, window=(1, 0), kv_lens=[7], q_lens=[3])
    arrays = case.inputs()
    poisoned = {n: np.isnan(arrays[n][0, :, 0, 0]).nonzero()[0].tolist() for n in "qkv"}
    assert poisoned == {"q": [3], "k": [0, 1, 2, 7, 8], "v": [0, 1, 2, 7, 8]}


def test_padding_and_blocks_that_no_row_has_are_nan():
    keep = np.array([[[[True, False, False, True]]]])
    pattern = Pattern((8, 4), "counted", lambda *_: keep, padded=True)
    arrays = AttentionCase("nan", queries=8, keys=16, blocks=pattern).inputs()
    assert arrays["kv_block_sizes"].tolist() == [3, 4, 0, 1]
    assert np.isfinite(arrays["v"][0, :, 0, 0]).nonzero()[0].tolist() == [0, 1, 2, 12]


def unrounded_scores(q, k, queries, keys):
    q_means, k_means = (t.means(reference.to_numpy(x), 1) for t, x in ((queries, q), (keys, k)))
    return reference.top_blocks(q_means @ k_means.mT, 60)


def later_tile_wins_ties(*arguments):
    scores = reference.coarse_scores(*arguments)
    return reference.top_blocks(scores + 1e-12 * np.arange(scores.shape[-1]), 60)


@pytest.mark.parametrize("select", [unrounded_scores, later_tile_wins_ties])
def test_a_nearly_right_selection_is_caught(select):
    case = VideoCase("case", q_sizes=[64] * 60, kv_sizes=[64] * 300, heads=1, head_dim=40)
    arrays = case.inputs()
    arguments = (arrays["q"], arrays["k"], *case.tiles)
    right = reference.top_blocks(reference.coarse_scores(*arguments), 60)
    require_top_blocks(right, *arguments, 60)
    with pytest.raises(Mismatch, match="rows are wrong"):
        require_top_blocks(select(*arguments), *arguments, 60)


def test_names_are_unique():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)


def test_cases_run_through_torch_views():
    pytest.importorskip("torch")
    wanted = ("layout-", "mask-odd", "length-no", "lens-keys", "merge-unaligned", "merge-9")
    wanted += ("block-lists-", "bsr-inner-strided", "fp8-scales-", "vsa-gate-", "quantize-given")
    wanted += ("topk-layout-joined", "paged-no-", "select-both-", "append-layout-", "append-e4m3-")
    cases = [c for c in all_cases() if c.name.startswith(wanted) and not c.has_negative_strides]
    assert cases
    for case in cases:
        case.run(TorchDevice("cpu"))


def test_the_command_goes_on_after_a_failure(monkeypatch, capsys):
    command = ["check", "dsv4|merge-2-parts", "--device", "cpu"]
    assert main(command) == 0
    damage_results(monkeypatch, scale("out", ..., 2))
    capsys.readouterr()
    assert main(command) == 1
    lines = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [["1/2", "dsv4", "FAIL"], ["2/2", "merge-2-parts", "ok"]]


def test_the_command_runs_a_sample_unless_it_is_asked_for_more(monkeypatch, capsys):
    names = ["a-1-causal", "a-2-causal", "a-2-window", "b-causal", "b-large-1", "b-large-window"]
    cases = [AttentionCase(name, queries=20, keys=20) for name in names]
    monkeypatch.setattr("foveal.check.all_cases", lambda: cases)
    for arguments, run in (([], [0, 2, 3, 4]), (["--all"], range(6)), (["causal"], [0, 1, 3])):
        assert main(["check", "--device", "cpu", *arguments]) == 0
        *lines, _ = capsys.readouterr().out.splitlines()
        assert [line.split()[1] for line in lines] == [names[index] for index in run]


@pytest.mark.emulator
def test_the_command_names_the_routes_that_it_reached(capsys):
    with emulated():
        assert main(["check", "dsv4|delta-length-1/"]) == 0
    assert capsys.readouterr().out.endswith(
        "reached 2 routes: delta/recurrent forward/sm90/medium\n"
    )


@pytest.mark.parametrize(("pattern", "reason"), [("nothing-at-all", "no case"), ("(", "regular")])
def test_a_useless_pattern_is_an_error(pattern, reason):
    with pytest.raises(SystemExit, match=reason):
        main(["check", pattern])


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"foveal {foveal.info().version}\n"
