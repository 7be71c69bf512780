"""A pretrained model through foveal, by way of the example that `make run` runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def pretrained(example):
    try:
        return example["load"](example["MODELS"])
    except SystemExit:
        pytest.skip("no pretrained model could be downloaded")


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padding_does_not_change_a_prompts_logits(example, pretrained, side):
    model, tokenizer = pretrained
    tokenizer.padding_side = side
    prompts = [example["SHORT_PROMPT"], example["LONG_PROMPT"]]

    def logits(prompts, attention):
        return example["logits"](model, example["encode"](tokenizer, prompts, "cpu"), attention)

    expected = torch.cat([logits([prompt], "eager") for prompt in prompts])
    assert (logits(prompts, "foveal") - expected).norm() / expected.norm() < 2e-5


@pytest.mark.usefixtures("pretrained")
def test_the_example_writes_what_the_stock_model_writes(example, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["generate.py", "The capital of France is", "--tokens", "8"])
    example["main"]()
    printed = capsys.readouterr().out
    assert printed.count("The stock model writes the same") == 3
    errors = [float(error) for error in re.findall(r"foveal +relative error (\S+),", printed)]
    assert len(errors) == 2
    assert all(0 < error < 2e-5 for error in errors)
