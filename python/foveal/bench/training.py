"""A whole training step of models from transformers, with foveal and with `sdpa`.

Each model has its default configuration, random fp32 weights and bf16 autocast. The time is the
wall time of the forward pass, the backward pass and AdamW's update, so it includes the host's.
"""

import importlib
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from foveal.bench import inputs
from foveal.bench.case import OURS, Call, Case, Result, Workload
from foveal.bench.harness import compare
from foveal.bench.timing import HostClock, synchronize

CHECKED_ROWS = 2  # of the batch


@dataclass(frozen=True)
class Shape:
    model_type: str
    head: str  # the class is transformers' AutoModelFor...
    batch: int
    tokens: int  # or the side of an image
    labels: int = 0  # the decoder's tokens, if it has its own
    padded: bool = False
    changes: dict[str, Any] = field(default_factory=dict)  # to the configuration

    def __str__(self) -> str:
        unit = "pixels a side" if self.head == "ImageClassification" else "tokens"
        return inputs.describe(
            f"{self.model_type}, a training step",
            f"batch {self.batch}",
            f"{self.tokens} {unit}",
            self.labels and f"{self.labels} labels",
            self.padded and "padded",
        )


class Problem:
    """What is checked is the gradient of the embeddings, without dropout, against fp32."""

    tolerance = 0.1  # every layer rounds to bf16, on the way up and again on the way down
    flops = bytes_moved = 0

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self._transformers = importlib.import_module("transformers")
        importlib.import_module("foveal.integrations.transformers")
        generator = inputs.generator_for(shape, device)

        def integers(count: int, *size: int) -> Tensor:
            return torch.randint(count, size, generator=generator, device=device)

        config = self._config()
        if shape.head == "ImageClassification":
            size = (shape.batch, 3, shape.tokens, shape.tokens)
            pixels = torch.randn(size, generator=generator, device=device)
            self.batch = {"pixel_values": pixels, "labels": integers(2, shape.batch)}
            return
        tokens = integers(config.vocab_size, shape.batch, shape.tokens)
        labels = integers(config.vocab_size, shape.batch, shape.labels) if shape.labels else tokens
        self.batch = {"input_ids": tokens, "labels": labels}
        if shape.padded:
            lengths = torch.tensor(inputs.lengths(shape.batch, shape.tokens // 4, shape.tokens))
            mask = torch.arange(shape.tokens) < lengths[:, None]
            self.batch["attention_mask"] = mask.long().to(device)

    def _config(self) -> Any:
        return self._transformers.AutoConfig.for_model(self.shape.model_type, **self.shape.changes)

    def model(self, implementation: str) -> Any:
        """Every call gives the same weights."""
        torch.manual_seed(0)
        auto = getattr(self._transformers, f"AutoModelFor{self.shape.head}")
        with torch.device(self.device):
            return auto.from_config(self._config(), attn_implementation=implementation)

    def checked_gradient(self, model: Any, autocast: bool) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=autocast):
            loss = model.eval()(**{name: x[:CHECKED_ROWS] for name, x in self.batch.items()}).loss
        gradient: Tensor = torch.autograd.grad(loss, next(model.parameters()))[0]
        return gradient

    def error_of(self, gradient: Tensor) -> float:
        return inputs.relative_error(gradient, self._answer)

    @cached_property
    def _answer(self) -> Tensor:
        return self.checked_gradient(self.model("eager"), autocast=False).double()


def training(implementation: str, problem: Problem) -> Call:
    model = problem.model(implementation)
    gradient = problem.checked_gradient(model, autocast=True)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step() -> Tensor:
        with torch.autocast(problem.device, torch.bfloat16):
            loss = model(**problem.batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        synchronize(problem.device)
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is {float(loss)}")
        return gradient

    return step


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        contenders = {OURS: partial(training, "foveal"), "PyTorch": partial(training, "sdpa")}
        return compare(Workload(Problem(shape, device), contenders), HostClock(device, 1), rounds)

    return Case(name, str(shape), run, most_rounds=12)


SHAPES = {
    "train-bert": Shape("bert", "MaskedLM", 32, 512, padded=True),
    "train-gpt2": Shape("gpt2", "CausalLM", 16, 1024),
    "train-t5": Shape("t5", "Seq2SeqLM", 64, 512, 128, True, {"decoder_start_token_id": 0}),
    "train-swin": Shape("swin", "ImageClassification", 128, 224),
}
CASES = [case(name, shape) for name, shape in SHAPES.items()]
