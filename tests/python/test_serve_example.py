"""The example that serves requests from a paged cache."""

import runpy
import sys
from pathlib import Path

import pytest

import foveal

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve.py"


def run_example(monkeypatch, device):
    monkeypatch.setattr(sys, "argv", ["serve.py", "--device", device])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_each_request_gets_its_reply(device, monkeypatch, capsys):
    run_example(monkeypatch, device)
    replies = capsys.readouterr().out.splitlines()[::2]
    assert [reply.count(",") for reply in replies] == [6, 12, 3]


@pytest.mark.parametrize(
    ("name", "fault"), [("paged_attention", {"scale": 0.09}), ("select_blocks", {"init_blocks": 1})]
)
def test_its_check_catches_a_fault(name, fault, monkeypatch):
    call = getattr(foveal, name)
    monkeypatch.setattr(foveal, name, lambda *args, **options: call(*args, **options, **fault))
    with pytest.raises(SystemExit, match="differ"):
        run_example(monkeypatch, "cpu")
