"""Finds the gate weights of a Wan checkpoint that was trained with Video Sparse Attention."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import safe_open

Weights = Mapping[str, torch.Tensor]
Checkpoint = str | os.PathLike[str] | Weights

GATE = "to_gate_compress"
# FastVideo keeps a gate in its block, and we in the block's self-attention.
_GATE_KEY = re.compile(rf"(?:^|\.)blocks\.(\d+)\.(?:attn1\.)?{GATE}\.(weight|bias)$")
_SUBFOLDERS = ("", "transformer", "transformer_2")
_WAY_OUT = "pass the transformer's folder, file or state dict as checkpoint, or pass gates=False"


def _roots(source: str) -> list[Path]:
    """A folder, or each cached revision of a hub repository: a model does not say which it is."""
    if Path(source).is_dir():
        return [Path(source)]
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *source.split("/")]))
    return sorted(repository.glob("snapshots/*"))


def _weight_files(source: str) -> list[list[Path]]:
    """The files of each transformer in a file, a folder, or a hub repository that is cached."""
    if Path(source).is_file():
        return [[Path(source)]]
    roots = _roots(source)
    folders = {root / name for root in roots for name in _SUBFOLDERS}
    # Nor does a model say which subfolder it came from, so any other Wan is a candidate too.
    others = (config for root in roots for config in root.glob("*/config.json"))
    folders |= {each.parent for each in others if b"WanTransformer3DModel" in each.read_bytes()}
    return [files for each in sorted(folders) if (files := sorted(each.glob("*.safetensors")))]


def _gates_in(files: list[Path]) -> Weights:
    found: dict[str, torch.Tensor] = {}
    for file in files:
        if file.suffix != ".safetensors":
            raise ValueError(f"checkpoint must be a .safetensors file, got {file}")
        with safe_open(file, "pt") as weights:
            keys = weights.keys()
            gates = {key: weights.get_tensor(key) for key in keys if GATE in key}
        for key in gates.keys() & found.keys():
            if not _same_but_for_rounding(gates[key], found[key]):
                raise ValueError(f"{file.parent} holds variants with unlike gates; {_WAY_OUT}")
        found |= gates
    return found


def _same_but_for_rounding(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=1e-2, atol=1e-6)


def _same_gates(a: Weights, b: Weights) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def _read(source: str) -> Weights:
    transformers = [_gates_in(files) for files in _weight_files(source)]
    if not transformers:
        raise ValueError(f"found no safetensors at {source!r} to look for gates in; {_WAY_OUT}")
    if not all(_same_gates(each, transformers[0]) for each in transformers[1:]):
        raise ValueError(f"{source!r} holds {len(transformers)} transformers; {_WAY_OUT}")
    return transformers[0]


def load_gates(checkpoint: Checkpoint, blocks: int, width: int) -> list[Weights]:
    """Each block's "weight" and perhaps "bias", or an empty list if the checkpoint has no gates."""
    if not isinstance(checkpoint, str | os.PathLike | Mapping):
        kind = type(checkpoint).__name__
        raise TypeError(f"checkpoint must be a path, a hub name or a state dict, got {kind}")
    weights = checkpoint if isinstance(checkpoint, Mapping) else _read(os.fspath(checkpoint))
    shapes = {"weight": (width, width), "bias": (width,)}
    gates: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in weights.items():
        if isinstance(tensor, Mapping):
            raise TypeError(f"checkpoint must be a flat state dict, but its {key!r} is another")
        if match := _GATE_KEY.search(key):
            if tensor.shape != shapes[match[2]]:
                raise ValueError(
                    f"checkpoint's {key} must have shape {shapes[match[2]]},"
                    f" got {tuple(tensor.shape)}"
                )
            gates.setdefault(int(match[1]), {})[match[2]] = tensor
        elif GATE in key:  # such as an adapter, or a scale
            raise ValueError(f"checkpoint's gates must be a plain weight and bias, got {key}")
    weighted = sorted(block for block, gate in gates.items() if "weight" in gate)
    if gates and weighted != list(range(blocks)):
        raise ValueError(
            f"checkpoint must have a {GATE}.weight for each of {blocks} blocks or for none,"
            f" got them for blocks {weighted}"
        )
    return [gates[block] for block in weighted]
