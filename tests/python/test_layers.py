"""The check of the C++ layers finds each kind of violation."""

import runpy
from pathlib import Path

import pytest

tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_layers.py"))


@pytest.mark.parametrize(
    ("layer", "line", "allowed"),
    [
        ("src/kernels", '#include "tile/ring.cuh"', True),
        ("src/api", '#include "kernels/gpu.h"', True),
        ("src/api", '#include "kernels/forward/sm90/dense/plan.h"', False),
        ("src/tile", '#include "kernels/gpu.h"', False),
        ("src/cpu", '#include "core/../arch/runtime.h"', False),
        ("src/binding", '#include "core/views.h"', False),
        ("include/foveal", "#include <cuda_runtime.h>", False),
        ("src/kernels", 'asm volatile("trap;");', False),
    ],
)
def test_layers(layer, line, allowed):
    assert (not list(tool["violations"](layer, line))) == allowed


@pytest.mark.parametrize(
    ("name", "header", "allowed"),
    [
        ("paged/launch.cpp", "plan/work.h", True),
        ("paged/launch.cpp", "forward/sm80/launch.h", True),
        ("paged/launch.cpp", "forward/sm80/params.h", False),
        ("common/merge.cu", "paged/launch.h", False),
    ],
)
def test_families(name, header, allowed):
    assert tool["may_use"](name, header) == allowed


def test_hopper_is_found_through_other_headers():
    files = {
        "a.cu": '#include "tile/b.cuh"',
        "tile/b.cuh": '#include "a.cu"\n#include "arch/sm90/tma.cuh"',
        "c.cu": '#include <bit>\n#include "arch/sm80/mma.cuh"',
        "arch/sm80/mma.cuh": "",
    }
    assert tool["path_to_hopper"]("a.cu", files.get) == ["a.cu", "tile/b.cuh", "arch/sm90/tma.cuh"]
    assert tool["path_to_hopper"]("c.cu", files.get) == []
    assert "kernels/common/merge.cu" in tool["portable_kernels"]()
