"""The example that measures FP8's error on a pretrained model."""

import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "fp8_error.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_inputs_that_need_no_rounding_leave_only_the_kernels_error(example):
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (3, 1, 40, 2, 64), generator=generator) * 2.0 - 1
    errors = example["errors_of"](tuple(signs), "e4m3")
    assert errors.inputs < 1e-6
    assert 1e-4 < errors.kernel < 3e-3
    assert errors.total == pytest.approx(errors.kernel, rel=1e-2)


def test_coarser_types_lose_more_in_every_layer(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fp8_error.py", "--tokens", "48", "--device", "cpu"])
    try:
        example["main"]()
    except SystemExit as stop:
        pytest.skip(f"the pretrained model could not be downloaded: {stop}")
    _, _, *rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 30
    for row in rows:
        bf16, e4m3, e5m2 = map(float, row.split()[1::3])
        assert 0 < bf16 < e4m3 < e5m2
