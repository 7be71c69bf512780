"""Fine-tunes a pretrained language model twice, stock and with foveal, and compares the losses.

python examples/finetune.py [--model NAME] [--text FILE]

With a hybrid such as Qwen/Qwen3.5-0.8B, foveal also computes the delta rule and its convolution.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# This import also registers attn_implementation="foveal".
from foveal.integrations.transformers import route_delta_rule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "README.md"
BATCH = 2
EPOCHS = 4
TOLERANCES = {"cpu": 1e-3, "cuda": 2e-2}  # of the first loss, in float32 and in bfloat16


def draw_batches(tokens: torch.Tensor, steps: int, length: int) -> torch.Tensor:
    """[steps, BATCH, length]: passages from seeded places, which come round in each epoch."""
    generator = torch.Generator().manual_seed(0)
    shape = (-(-steps // EPOCHS), BATCH, 1)
    starts = torch.randint(len(tokens) - length + 1, shape, generator=generator)
    return tokens[starts + torch.arange(length)].repeat(EPOCHS, 1, 1)[:steps]


def train(name: str, attention: str, batches: torch.Tensor, rate: float) -> torch.Tensor:
    """The loss at each step. Weights are float32, and a GPU computes in bfloat16."""
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )
    device = batches.device.type
    model.to(device).eval()  # without dropout, the two runs differ in their attention alone
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    losses = []
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps, length = (32, 512) if device == "cuda" else (8, 64)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="a file to train on")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--tokens", type=int, default=length, help="the length of a passage")
    parser.add_argument("--rate", type=float, default=1e-4, help="AdamW's learning rate")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    try:
        text = arguments.text.read_text(encoding="utf-8")
        config = AutoConfig.from_pretrained(arguments.model).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load the text or the model: {error}")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if not 2 <= arguments.tokens <= len(tokens):
        parser.error(f"--tokens must be from 2 to the text's {len(tokens)}, got {arguments.tokens}")

    batches = draw_batches(tokens, arguments.steps, arguments.tokens).to(device)
    print(f"Fine-tuning {arguments.model} on {arguments.text.name} ({device}) ...", flush=True)
    stock = train(arguments.model, "sdpa", batches, arguments.rate)
    is_hybrid = "linear_attention" in (getattr(config, "layer_types", None) or ())
    with route_delta_rule() if is_hybrid else contextlib.nullcontext():
        ours = train(arguments.model, "foveal", batches, arguments.rate)
    print("step     stock    foveal")
    for step, (expected, got) in enumerate(zip(stock, ours, strict=True), 1):
        print(f"{step:4}{expected:10.5f}{got:10.5f}")
    gap = float((ours - stock).abs().max() / stock[0])
    print(f"The widest gap is {gap:.1e} of the first loss.")
    if not gap < TOLERANCES[device]:
        sys.exit(f"The curves differ: the gap should be under {TOLERANCES[device]}.")


if __name__ == "__main__":
    main()
