"""The list of `python -m foveal check`, on each back end."""

import pytest

from foveal.check import Unavailable, cases_for, device_for
from foveal.check.memory import Host
from support import emulated


def each_case(back_end):
    return pytest.mark.parametrize("case", cases_for(back_end), ids=lambda case: case.name)


@each_case("cpu")
def test_cpu(case):
    case.run(Host())


def in_orders(cases):
    """Every case in a random order, and a quarter each in the two extreme ones, for CI's time."""
    for index, case in enumerate(cases):
        for order in ["random", *{0: ["early"], 1: ["late"]}.get(index % 4, [])]:
            yield pytest.param(case, order, id=f"{case.name}-{order}")


@pytest.mark.emulator
@pytest.mark.parametrize(("case", "order"), list(in_orders(cases_for("emulator"))))
def test_emulator(case, order, monkeypatch):
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", order)
    with emulated() as back_end:
        case.run(back_end.device)


@pytest.mark.emulator
@pytest.mark.parametrize(
    "case",
    [case for case in cases_for("emulator") if case.name.startswith("delta-long")],
    ids=lambda case: case.name,
)
def test_emulator_cuts_sequences_into_several_segments(case, monkeypatch):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "52")
    with emulated() as back_end:
        case.run(back_end.device)


@pytest.mark.gpu
@each_case("gpu")
def test_gpu(case):
    try:
        device = device_for("gpu", case)
    except Unavailable as reason:
        pytest.skip(str(reason))
    case.run(device)
