"""Which kernels each GPU gets from each build, with the emulator standing in for both."""

import pytest

import foveal
from foveal.check import cases_for
from foveal.check.memory import Host
from support import emulated

pytestmark = pytest.mark.emulator

RELEASE = "80,90a,100,120,80-ptx"


@pytest.fixture
def pretend(monkeypatch):
    def set_up(capability, build=RELEASE, kernels="best"):
        monkeypatch.setenv("FOVEAL_EMULATOR_CAPABILITY", str(capability))
        monkeypatch.setenv("FOVEAL_EMULATOR_ARCHITECTURES", build)
        monkeypatch.setenv("FOVEAL_KERNELS", kernels)

    with emulated():
        yield set_up


@pytest.mark.parametrize(
    ("capability", "build", "kernels", "ending"),
    [
        (90, RELEASE, "best", "Hopper's kernels"),
        (90, RELEASE, "portable", "portable kernels for sm_90a, as FOVEAL_KERNELS asks"),
        (80, RELEASE, "best", "portable kernels for sm_80"),
        (89, RELEASE, "best", "portable kernels for sm_80"),
        (89, "86,80", "best", "portable kernels for sm_86"),
        (103, RELEASE, "best", "portable kernels for sm_100"),
        (121, RELEASE, "best", "portable kernels for sm_120"),
        (110, RELEASE, "best", "from PTX for sm_80"),
        (90, "80,80-ptx", "best", "from PTX for sm_80"),
        (90, "90", "best", "portable kernels for sm_90"),
        (75, RELEASE, "best", "8.0 (Ampere) or later: not supported"),
        (80, "86,86-ptx", "best", "-DFOVEAL_ARCHITECTURES=80): not supported"),
        (90, "80", "best", "-DFOVEAL_ARCHITECTURES=90a): not supported"),
        (100, "90a", "portable", "-DFOVEAL_ARCHITECTURES=100): not supported"),
    ],
)
def test_info_says_what_a_device_gets(pretend, capability, build, kernels, ending):
    pretend(capability, build, kernels)
    info = foveal.info()
    assert info.devices[0].endswith(ending)
    assert any("sm90" in name for name in info.kernels) == ("90a" in build)


@pytest.mark.parametrize(("capability", "build"), [(86, RELEASE), (120, RELEASE), (90, "80-ptx")])
@pytest.mark.parametrize(
    "name", ["delta-group-2/fp16", "select-decode-edges", "paged-decode-edges/fp16"]
)
def test_other_cards_compute(pretend, capability, build, name):
    """The emulator fails if one of Hopper's kernels is launched."""
    pretend(capability, build)
    next(case for case in cases_for("emulator") if case.name.startswith(name)).run(Host())
