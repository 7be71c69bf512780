"""Measures the error of FP8 attention, beside bf16's, on a pretrained model's own q, k and v.

python examples/fp8_error.py [a text file]
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

import foveal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
FORMATS = ("bf16", "e4m3", "e5m2")

Inputs = tuple[torch.Tensor, ...]  # q, k and v as [B, S, H, D], after the rotary embedding


class Errors(NamedTuple):
    """Relative L2 errors of a layer's causal attention. Exact means computed in fp64."""

    inputs: float  # exact attention on the rounded inputs, against that on the model's
    kernel: float  # foveal against exact attention, both on the rounded inputs
    total: float  # foveal on the rounded inputs, against exact attention on the model's


def exact_attention(inputs: Inputs) -> torch.Tensor:
    q, k, v = (each.double().transpose(1, 2) for each in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got.double() - expected).norm() / expected.norm())


def errors_of(inputs: Inputs, format_name: str) -> Errors:
    halves = tuple(each.bfloat16() for each in inputs)
    if format_name == "bf16":
        rounded, out = halves, foveal.attention(*halves, causal=True)
    else:
        quantized = [foveal.quantize(each, format_name) for each in halves]
        rounded = tuple(data.double() * scale for data, scale in quantized)
        out = foveal.attention(*quantized, causal=True)
    exact, exact_on_rounded = exact_attention(inputs), exact_attention(rounded)
    return Errors(
        inputs=relative_error(exact_on_rounded, exact),
        kernel=relative_error(out, exact_on_rounded),
        total=relative_error(out, exact),
    )


def print_errors(layers: Mapping[int, Inputs], device: str) -> None:
    names = (f"{name} {part}" for name in FORMATS for part in Errors._fields)
    print("layer" + "".join(f"{name:>13}" for name in names))
    for layer, inputs in layers.items():
        on_device = tuple(each.to(device) for each in inputs)
        errors = (error for name in FORMATS for error in errors_of(on_device, name))
        print(f"{layer:5}" + "".join(f"{error:13.1e}" for error in errors), flush=True)


@torch.no_grad()
def record_inputs(model_name: str, text: str, tokens: int) -> dict[int, Inputs]:
    """What each layer hands to its attention when the model reads `text` in float32."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers: dict[int, Inputs] = {}
    stock_attention = AttentionInterface()["sdpa"]

    def record(module: Any, *arguments: Any, **options: Any) -> Any:
        layers[module.layer_idx] = tuple(x.transpose(1, 2).contiguous() for x in arguments[:3])
        return stock_attention(module, *arguments, **options)

    AttentionInterface.register("record", record)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name, attn_implementation="record", dtype=torch.float32)
    model(tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids)
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, default=TEXT, help="default: the licence")
    parser.add_argument("--model", default=MODEL, help="a Llama-like model's name or folder")
    parser.add_argument("--tokens", type=int, default=1024, help="the most tokens to read")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {arguments.tokens}")
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        text = arguments.text.read_text(errors="replace")
        if not text.strip():
            parser.error(f"{arguments.text} has no text")
        layers = record_inputs(arguments.model, text, arguments.tokens)
    except OSError as error:
        sys.exit(f"Could not load the text or the model: {error}")
    if not layers:
        sys.exit(f"{arguments.model} does not use transformers' attention interface.")
    length = next(iter(layers.values()))[0].shape[1]
    print(f"{arguments.model}, {length} tokens, on {device}. FP8 has a scale for each head.")
    print_errors(layers, device)


if __name__ == "__main__":
    main()
