"""An nvcc that is too old gives the CPU build and says why, unless the GPU's was asked for."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on the path")


@pytest.mark.parametrize("asked", [[], ["-DFOVEAL_CUDA=ON"]])
def test_an_old_nvcc(tmp_path, asked):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'\n")
    nvcc.chmod(0o755)
    options = [f"-DCMAKE_CUDA_COMPILER={nvcc}", "-DFOVEAL_PYTHON=OFF", *asked]
    folders = ["-S", Path(__file__).parents[2], "-B", tmp_path / "build"]
    run = subprocess.run(["cmake", *folders, *options], capture_output=True, text=True)
    said = " ".join(run.stderr.split())
    assert "is from CUDA 12.4, and the GPU back end needs CUDA 12.8 or later" in said
    assert (run.returncode != 0) == bool(asked)
    assert ("building the CPU back end alone" in said) != bool(asked)
