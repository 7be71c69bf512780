"""The list of `python -m foveal check` on each back end, and that it reaches every kernel."""

import functools
import itertools
import os
import re
from unittest import mock

import pytest

import foveal
from foveal._launches import compiled_kernels
from foveal.check import Unavailable, cases_for, device_for, route_names, sample
from foveal.check.attention_case import AttentionCase
from foveal.check.memory import Host
from support import emulated, has_hopper_kernels

EVERYTHING = os.environ.get("FOVEAL_ALL_CASES") == "1"
KERNEL_SETS = ("best", "portable", "general")
ORDERS = ("random", "early", "random", "late")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def differs(case, kernels):
    """The general kernels differ from the best only in 16-bit attention without a block mask."""
    dense = type(case) is AttentionCase and case.blocks is None and "float16" in case.dtype
    return kernels != "general" or (dense and not case.name.startswith(("short-", "medium-")))


def wider_sample(back_end):
    """Between them, the cases named for a head size or a row count meet each kernel instance."""
    cases = cases_for(back_end)
    names = {case.name for case in sample(cases) + sample(cases, by_family=True)}
    names |= {case.name for case in cases if EVERYTHING or re.search("head-|^rows-", case.name)}
    return [case for case in cases if case.name in names]


@each(cases_for("cpu"))
def test_cpu(case):
    case.check(Host())


@pytest.mark.parametrize("instruction_set", ["baseline", "avx2"], indirect=True)
@each(wider_sample("cpu"))
def test_older_cpus(case, instruction_set):
    case.check(Host())


CASES = {case.name: case for back_end in ("emulator", "gpu") for case in cases_for(back_end)}


@functools.cache
def launches_of(back_end, name, kernels, order="late", num_sms=4):
    """Checks a case, and gives its routes and kernels."""
    settings = {"KERNELS": kernels, "EMULATOR_ORDER": order, "EMULATOR_SMS": num_sms}
    settings = {f"FOVEAL_{setting}": str(value) for setting, value in settings.items()}
    with mock.patch.dict(os.environ, settings), foveal.trace() as launches:
        CASES[name].check(device_for(back_end, CASES[name]))
    return {(launch.route, launch.kernel) for launch in launches}


def assert_every_route_and_kernel_runs(back_end, runs):
    """After the tests of the cases, this only looks their launches up."""
    sampled = {case.name for case in sample(cases_for(back_end))}
    routes, kernels = set(), set()
    for name, *settings in runs:
        for route, kernel in launches_of(back_end, name, *settings):
            kernels.add(kernel)
            if name in sampled:
                routes.add(route)
    assert route_names() - routes == set()
    assert set(compiled_kernels()) - kernels == set()


def emulator_runs():
    """The cases take turns at the orders."""
    cases = wider_sample("emulator")
    for first, kernels in enumerate(KERNEL_SETS):
        for case, turn in zip(cases, itertools.cycle(ORDERS[first:] + ORDERS[:first])):
            for order in dict.fromkeys(ORDERS) if EVERYTHING else [turn]:
                if differs(case, kernels):
                    yield case.name, kernels, order, 4
        for case in cases_for("emulator"):
            # More SMs cut these into more parts.
            if re.match("delta-(backward-)?long|medium-.*cluster", case.name) and differs(
                case, kernels
            ):
                yield case.name, kernels, "late", 52


@pytest.mark.emulator
@pytest.mark.parametrize(("name", "setting", "order", "num_sms"), list(emulator_runs()))
def test_emulator(name, setting, order, num_sms):
    with emulated():
        launches_of("emulator", name, setting, order, num_sms)


@pytest.mark.emulator
def test_every_route_and_kernel_runs_on_the_emulator():
    with emulated():
        assert_every_route_and_kernel_runs("emulator", emulator_runs())


GPU_RUNS = [
    (case, kernels)
    for case in cases_for("gpu")
    for kernels in KERNEL_SETS
    if differs(case, kernels)
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "setting"), GPU_RUNS, ids=lambda each: getattr(each, "name", each)
)
def test_gpu(case, setting):
    try:
        launches_of("gpu", case.name, setting)
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.gpu
def test_every_route_and_kernel_runs_on_the_gpu(gpu):
    if not has_hopper_kernels():
        pytest.skip("only Hopper runs both sets of kernels")
    runs = [(case.name, kernels) for case, kernels in GPU_RUNS if not case.has_negative_strides]
    assert_every_route_and_kernel_runs("gpu", runs)
