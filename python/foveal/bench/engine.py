"""Tokens a second of a whole vLLM engine: `python -m foveal.bench.engine --backend FOVEAL`.

The model has random weights and the shape of Llama-8B, cut to 8 layers.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
import vllm

# As a Mistral, since vLLM runs a Llama through transformers' code and not its own.
MODEL: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": None,
}
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 33024, "max_num_seqs": 256}


@dataclass(frozen=True)
class Load:
    requests: int
    shortest: int  # of the prompts, after the prefix
    longest: int
    new_tokens: int  # if there is only one, the prompts' tokens are what is counted
    cached_prefix: int = 0


LOADS = {
    "chat": Load(256, 200, 4000, 128),
    "long-prompts": Load(4, 32768, 32768, 1),
    "shared-prefix": Load(64, 128, 128, 128, cached_prefix=8192),
}


def write_model(folder: Path, sizes: Mapping[str, Any]) -> None:
    """vLLM's own dummy weights are so small that attention would be uniform."""
    config = transformers.MistralConfig(
        **sizes, architectures=["MistralForCausalLM"], dtype="bfloat16"
    )
    with torch.device("meta"):
        shapes = transformers.MistralForCausalLM(config).state_dict()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, like in shapes.items():
        weight = torch.ones_like(like, dtype=torch.bfloat16, device=device)
        is_norm = weight.ndim == 1
        weights[name] = (weight if is_norm else weight.normal_(0, 0.02, generator=generator)).cpu()
    config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def tokens_per_second(engine: Any, load: Load, seed: int) -> float:
    """Each seed gives other tokens, so no run finds an earlier one's in the prefix cache."""
    vocabulary = engine.model_config.get_vocab_size()
    tokens = np.random.default_rng([seed, load.requests, load.longest])
    lengths = np.linspace(load.shortest, load.longest, load.requests, dtype=int)
    np.random.default_rng(0).shuffle(lengths)
    prefix = tokens.integers(vocabulary, size=load.cached_prefix).tolist()
    prompts = [prefix + tokens.integers(vocabulary, size=length).tolist() for length in lengths]

    def generate(prompts: list[list[int]], count: int) -> None:
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        engine.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)

    if prefix:
        generate([prefix], 1)
    start = time.perf_counter()
    generate(prompts, load.new_tokens)
    counted = load.requests * load.new_tokens if load.new_tokens > 1 else int(lengths.sum())
    return counted / (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m foveal.bench.engine", description=__doc__)
    parser.add_argument("--backend", help="such as FOVEAL or FLASH_ATTN; default: vLLM's choice")
    parser.add_argument("--kv-cache-dtype", default="auto", help="such as fp8")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--layers", type=int, default=MODEL["num_hidden_layers"], help="32 is all")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON: options of vllm.LLM")
    arguments = parser.parse_args(argv)
    for name in ("layers", "rounds"):
        if (count := getattr(arguments, name)) < 1:
            parser.error(f"--{name} must be at least 1, got {count}")

    choice = {"attention_backend": arguments.backend, "kv_cache_dtype": arguments.kv_cache_dtype}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), MODEL | {"num_hidden_layers": arguments.layers})
        engine = vllm.LLM(folder, **ENGINE | choice | arguments.engine)
        for name in arguments.loads:
            load = LOADS[name]
            _, *rates = (tokens_per_second(engine, load, n) for n in range(1 + arguments.rounds))
            print(
                f"{name:<14}{statistics.median(rates):>10,.0f} "
                f"{'new' if load.new_tokens > 1 else 'prompt'} tokens a second "
                f"({min(rates):,.0f} to {max(rates):,.0f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
