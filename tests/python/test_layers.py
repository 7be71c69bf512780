"""The check of the C++ layers finds each kind of violation."""

import runpy
from pathlib import Path

import pytest

violations = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_layers.py"))["violations"]


@pytest.mark.parametrize(
    ("layer", "line", "allowed"),
    [
        ("src/kernels", '#include "tile/ring.cuh"', True),
        ("src/api", '#include "kernels/gpu.h"', True),
        ("src/api", '#include "kernels/dense/plan.h"', False),
        ("src/tile", '#include "kernels/gpu.h"', False),
        ("src/cpu", '#include "core/../arch/runtime.h"', False),
        ("src/binding", '#include "core/views.h"', False),
        ("include/foveal", "#include <cuda_runtime.h>", False),
        ("src/kernels", 'asm volatile("trap;");', False),
    ],
)
def test_layers(layer, line, allowed):
    assert (not list(violations(layer, line))) == allowed
