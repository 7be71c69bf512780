"""The soak test: a seeded sample of its calls, and that it finds faults and can replay them."""

import ctypes
import itertools
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from foveal import _frameworks, _library, reference
from foveal.__main__ import main
from foveal.check import Mismatch, attention_case, cases_for, soak
from foveal.check.attention_case import AttentionCase
from foveal.check.compare import allowing_for_chance
from foveal.check.soak import OPERATIONS, RandomCall, random_calls
from foveal.check.soak.device import FencedDevice
from foveal.reference.device_array import DeviceArray
from support import EMULATED_LIBRARY

torch = pytest.importorskip("torch")

CALLS_A_SHARE = {"cpu": 25, "emulator": 16, "gpu": 3}
CASE = AttentionCase("case", queries=40, keys=60, calls=2, computed_on="cpu")


def fenced(edge=None):
    device = FencedDevice("cpu", np.random.default_rng(0), negative_strides=False)
    device.next_edge = lambda: edge
    return device


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_sample_passes(operation, back_end):
    size = "large" if back_end.name == "gpu" else "small"
    count = CALLS_A_SHARE[back_end.name] * OPERATIONS[operation][1]
    for call in itertools.islice(random_calls(1, size, [operation]), count):
        try:
            call.run(back_end.name)
        except Exception as error:
            raise AssertionError(f"python -m foveal check --replay {call}") from error


def test_every_kind_of_case_is_drawn():
    drawn = {type(RandomCall(name, "small", "best", 0).case("cpu")) for name in OPERATIONS}
    assert drawn == {type(case) for case in cases_for("cpu")}


def test_large_calls_give_every_multiprocessor_several_tiles():
    calls = itertools.islice(random_calls(0, "large", ["attention"]), 200)
    cases = [case for call in calls if isinstance((case := call.case("gpu")).queries, int)]
    tiles = [case.batch * case.heads * case.queries / 128 for case in cases]
    assert np.mean(np.greater(tiles, 2 * 132)) > 0.15
    assert {case.heads // case.kv_heads for case in cases} >= {1, 3, 5, 7, 8}


def test_the_reference_gives_the_same_on_a_device():
    case = AttentionCase("case", batch=2, heads=6, kv_heads=2, window=(30, 4), kv_lens=[200, 9])
    arguments = case.reference_arguments(case.inputs())
    expected = reference.attention(**arguments)
    actual = reference.attention(
        **arguments | {n: DeviceArray.on("cpu", arguments[n]) for n in "qkv"}
    )
    assert isinstance(actual, DeviceArray)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=1e-13)


def after_each_call(monkeypatch, damage):
    """`damage` gets the call's arguments, and how many calls came before."""
    attention_into, counter = attention_case.attention_into, itertools.count()

    def faulty(**arguments):
        attention_into(**arguments)
        damage(arguments, next(counter))

    monkeypatch.setattr(attention_case, "attention_into", faulty)


def flip_a_last_bit(arguments, earlier_calls):
    arguments["out"].view(torch.int16)[0, 7, 1, 3] ^= earlier_calls


def write_before_out_once(arguments, earlier_calls):
    if not earlier_calls:
        ctypes.memset(arguments["out"].data_ptr() - 1, 0, 1)


def write_past_scratch(arguments, _):
    _, allocate = _frameworks.framework_of("q", arguments["q"]).context(arguments["q"])
    ctypes.memset(allocate(64).data_ptr(), 1, 65)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_last_bit, r"out does not repeat: 1 of 5120 .* first \[0, 7, 1, 3\]"),
        (write_before_out_once, "outside out"),
        (write_past_scratch, "outside scratch"),
        (lambda arguments, _: arguments["k"].zero_(), "input k"),
        (lambda arguments, _: arguments["out"].mul_(1.01), "relative error"),
    ],
)
def test_a_fault_is_caught_on_the_device(damage, message, monkeypatch):
    case = CASE if "input" not in message else replace(CASE, calls=1)
    case.run(fenced())
    after_each_call(monkeypatch, damage)
    device = fenced()
    with pytest.raises(Mismatch, match=message), allowing_for_chance(), device.guarding_scratch():
        case.run(device)


def test_a_wrong_long_row_does_not_hide_beside_short_ones(monkeypatch):
    case = replace(CASE, dtype="e4m3", queries=[1] * 2, keys=[1, 4000], heads=8)
    after_each_call(monkeypatch, lambda arguments, _: arguments["out"][1, 5].zero_())
    with pytest.raises(Mismatch, match="1 of 16 rows"), allowing_for_chance():
        case.run(fenced())


STRAY_READ = """
import ctypes, numpy as np
from foveal.check.memory import ROW_MAJOR, Placed
from foveal.check.soak.device import FencedDevice
device = FencedDevice("cpu", None, negative_strides=False)
device.next_edge = lambda: "{edge}"
address = Placed(device, np.ones(3, np.int32), ROW_MAJOR).array.data_ptr()
print(ctypes.string_at(address, 12).hex(), flush=True)
ctypes.string_at(address + {offset}, 1)
"""


@pytest.mark.parametrize(("edge", "offset"), [("start", -1), ("end", 12)])
def test_the_byte_beside_an_array_faults(edge, offset):
    program = STRAY_READ.format(edge=edge, offset=offset)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert (done.stdout.decode().strip(), done.returncode) == ("01000000" * 3, -11)


class Crash(RandomCall):
    def run(self, back_end):
        os._exit(1)


def test_a_crash_prints_its_replay_and_the_run_goes_on(monkeypatch, capsys):
    first, second = itertools.islice(random_calls(5, "small", ["merge"]), 2)
    monkeypatch.setattr(soak, "random_calls", lambda *_: iter([Crash(**vars(first)), second]))
    assert main(["check", "merge", "--random", "600", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    (failure,) = (line for line in lines if line.startswith("FAIL"))
    assert lines[-2].split()[:3] == ["merge", "1", "1"]

    assert main(shlex.split(failure, comments=True)[4:]) == 0
    assert str(first.case("cpu")) in capsys.readouterr().out


@pytest.mark.emulator
def test_the_command_runs_on_the_emulator(capsys):
    if not EMULATED_LIBRARY.path.is_file():
        pytest.skip("the emulated library is not built (FOVEAL_BUILD_TESTS)")
    with _library.using(EMULATED_LIBRARY):
        assert main(["check", "quantize|merge", "--random-calls", "4", "--seed", "3"]) == 0
    assert "emulator: 4 passed, 0 failed" in capsys.readouterr().out


def test_a_seed_fixes_the_calls():
    runs = [list(itertools.islice(random_calls(s, "large", [*OPERATIONS]), 9)) for s in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--seed", "1"], "need --random"),
        (["--replay", "attention/huge/best/1"], "not a call's name"),
        (["merge", "--replay", "merge/small/best/1"], "takes no pattern"),
        (["nothing", "--random", "1"], "is in none of attention"),
    ],
)
def test_a_useless_argument_is_an_error(arguments, reason):
    with pytest.raises(SystemExit, match=reason):
        main(["check", *arguments])
