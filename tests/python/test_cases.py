"""The list of `python -m foveal check`, on each back end."""

import itertools
import os

import pytest

from case_sample import RARE, sample, seconds, traits
from foveal.check import Unavailable, cases_for, device_for
from foveal.check.memory import Host
from support import emulated

EMULATOR_CASES = cases_for("emulator")
EMULATOR_SECONDS = {"best": 45, "portable": 40}  # as `case_sample` estimates them
ORDERS = ("random", "early", "random", "late")


def each_case(back_end):
    return pytest.mark.parametrize("case", cases_for(back_end), ids=lambda case: case.name)


@each_case("cpu")
def test_cpu(case):
    case.check(Host())


def emulator_runs():
    """A sample, which takes turns at the orders, or with FOVEAL_ALL_CASES=1 everything."""
    everything = os.environ.get("FOVEAL_ALL_CASES") == "1"
    for kernels, budget in EMULATOR_SECONDS.items():
        cases = EMULATOR_CASES if everything else sample(EMULATOR_CASES, budget, kernels)
        for case, turn in zip(cases, itertools.cycle(ORDERS)):
            for order in dict.fromkeys(ORDERS) if everything else [turn]:
                yield pytest.param(case, kernels, order, id=f"{case.name}-{kernels}-{order}")


@pytest.mark.emulator
@pytest.mark.parametrize(("case", "setting", "order"), list(emulator_runs()))
def test_emulator(case, setting, order, monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", setting)
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", order)
    with emulated() as back_end:
        case.check(back_end.device)


def test_the_sample_meets_every_instance_and_option():
    def met(cases):
        return set().union(*map(traits, cases))

    few = sample(EMULATOR_CASES, 0, "seed")
    assert met(few) == met(EMULATOR_CASES)
    assert {case.name for case in few} >= RARE
    assert sum(map(seconds, few)) < sum(map(seconds, EMULATOR_CASES)) / 2


@pytest.mark.emulator
@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(
    "case",
    [case for case in EMULATOR_CASES if case.name.startswith("delta-long")],
    ids=lambda case: case.name,
)
def test_emulator_cuts_sequences_into_several_segments(case, monkeypatch):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "52")
    with emulated() as back_end:
        case.check(back_end.device)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernel_set")
@each_case("gpu")
def test_gpu(case):
    try:
        device = device_for("gpu", case)
    except Unavailable as reason:
        pytest.skip(str(reason))
    case.check(device)
