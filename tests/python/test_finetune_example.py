"""The fine-tuning example, on a tiny random model in a local folder."""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from torch_support import torch
from transformers_support import GROUPED, LINEAR, pair, transformers

fla = importlib.import_module("foveal.compat.fla")

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_losses_fall_together(kind, device, tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer()
    sizes = LINEAR.get(kind, GROUPED)
    _, model = pair(kind, sizes | {"vocab_size": len(tokenizer), "initializer_range": 0.1})
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text("The fovea is a small pit in the retina. " * 4)
    options = f"--model {tmp_path} --text {text} --steps 6 --tokens 40 --rate 3e-3"
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options.split()])
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    rule = mock.Mock(wraps=fla.fused_recurrent_gated_delta_rule)
    monkeypatch.setattr(fla, "fused_recurrent_gated_delta_rule", rule)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert rule.call_count == (6 if kind in LINEAR else 0)

    rows = [row.split() for row in capsys.readouterr().out.splitlines()[2:-1]]
    _, stock, ours = torch.tensor([list(map(float, row)) for row in rows]).T
    assert len(ours) == 6
    assert ours[-1] < 0.8 * ours[0]
    assert (ours - stock).abs().max() < (5e-2 if device == "cuda" else 1e-3)
