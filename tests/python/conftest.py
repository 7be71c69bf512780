"""The three back ends as fixtures, and a summary of what was skipped."""

import collections
import sys

import hypothesis
import pytest

import foveal
from support import emulated, on_gpu, plain_cpu

hypothesis.settings.register_profile(
    "foveal",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    # A back end keeps no state, so one fixture can serve every example.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("foveal")

BACK_ENDS = {"cpu": plain_cpu, "emulator": emulated, "gpu": on_gpu}
KERNEL_PARAMS = [
    pytest.param("emulator", marks=pytest.mark.emulator),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


def why_no_gpu():
    info = foveal.info()
    if not info.cuda:
        return "no GPU: this build has the CPU back end alone"
    if not info.devices:
        return "no GPU was found"
    if info.devices[0].endswith("not supported"):
        return f"no supported GPU: {info.devices[0]}"
    return None


def pytest_collection_modifyitems(items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests and (reason := why_no_gpu()):
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(r.longrepr[2].removeprefix("Skipped: ") for r in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"skipped {count}: {reason}")


@pytest.fixture(scope="module", autouse=True)
def torch_threads():
    """The benchmark gives torch every core, and its threads would spin against other workers."""
    torch = sys.modules.get("torch")
    count = torch and torch.get_num_threads()
    yield
    if torch:
        torch.set_num_threads(count)


@pytest.fixture(params=["cpu", *KERNEL_PARAMS])
def back_end(request):
    with BACK_ENDS[request.param]() as chosen:
        yield chosen


@pytest.fixture(params=KERNEL_PARAMS)
def kernels(request):
    """The back ends that run the GPU's code."""
    with BACK_ENDS[request.param]() as chosen:
        yield chosen


@pytest.fixture(params=["best", "portable"])
def kernel_set(request, monkeypatch):
    monkeypatch.setenv("FOVEAL_KERNELS", request.param)


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FOVEAL_CPU_ISA", request.param)
    try:
        assert foveal.info().cpu_instruction_set == request.param
    except ValueError as error:  # this processor lacks it
        pytest.skip(str(error))


@pytest.fixture
def device(back_end):
    """Where a torch tensor must be to reach each back end."""
    return "cuda" if back_end.name == "gpu" else "cpu"


@pytest.fixture
def gpu():
    with on_gpu() as back_end:
        yield back_end
