"""One random call, of which a short name says everything."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from foveal._tracing import torch
from foveal.check.case import BackEnd, Case
from foveal.check.compare import allowing_for_chance
from foveal.check.soak import attention, conv, delta, latent, paged, tokens, video
from foveal.check.soak.device import FencedDevice
from foveal.check.soak.dice import SIZES, Dice

# Each operation's draw, and its share of the calls.
OPERATIONS: dict[str, tuple[Callable[[Dice, str], Case], int]] = {
    "attention": (attention.attention, 6),
    "attention_state": (attention.attention_state, 1),
    "fp8": (attention.fp8, 3),
    "attention_backward": (attention.attention_backward, 3),
    "merge": (attention.merge, 1),
    "video": (video.video, 2),
    "video_backward": (video.video_backward, 2),
    "paged": (paged.paged, 2),
    "paged_lists": (paged.paged_lists, 3),
    "select_blocks": (paged.select_blocks, 1),
    "select_tokens": (tokens.select_tokens, 1),
    "append_kv": (paged.append_kv, 1),
    "extend_cache": (paged.extend_cache, 1),
    "latent": (latent.latent, 3),
    "append_latent": (latent.append_latent, 1),
    "quantize": (paged.quantize, 1),
    "short_conv": (conv.short_conv, 1),
    "short_conv_backward": (conv.short_conv_backward, 1),
    "delta_rule": (delta.delta_rule, 4),
    "delta_rule_backward": (delta.delta_rule_backward, 2),
}
KERNELS = {"best": 0.5, "general": 0.15, "portable": 0.35}  # and their shares of the calls
_ORDERS = ("early", "late", "random")  # the emulator's
# With random sizes, torch's cache would grow until other processes had no memory.
_MOST_CACHED_BYTES = 2 << 30
_NUM_SMS = ("4", "4", "1", "7", "132")  # the emulator's too; planners split a call by it
_CALLS: dict[BackEnd, int] = {"cpu": 2, "emulator": 2, "gpu": 4}


@dataclass(frozen=True)
class RandomCall:
    operation: str
    size: str
    kernels: str
    seed: int

    def __str__(self) -> str:
        return f"{self.operation}/{self.size}/{self.kernels}/{self.seed}"

    @classmethod
    def named(cls, name: str) -> "RandomCall":
        match name.split("/"):
            case [operation, size, kernels, seed] if (
                operation in OPERATIONS and size in SIZES and kernels in KERNELS and seed.isdigit()
            ):
                return cls(operation, size, kernels, int(seed))
        raise ValueError(f"{name!r} is not a call's name, such as attention/large/best/1234")

    def case(self, back_end: BackEnd) -> Case:
        """The first draw that the back end takes."""
        draw, _ = OPERATIONS[self.operation]
        dice = Dice(self.seed, SIZES[self.size])
        while not (case := draw(dice, f"{self.operation}-{self.seed}")).suits(back_end):
            pass
        repeats = back_end == "cpu" or getattr(case, "deterministic", True)
        calls = _CALLS[back_end] if repeats else 1
        return replace(case, calls=calls, computed_on="cuda" if back_end == "gpu" else "cpu")

    def run(self, back_end: BackEnd) -> float:
        """Returns the output's relative error, or raises `Mismatch`."""
        case, rng = self.case(back_end), np.random.default_rng([self.seed, 1])
        device = FencedDevice(str(case.computed_on), rng, case.has_negative_strides)
        settings = {"FOVEAL_KERNELS": self.kernels, "FOVEAL_EMULATOR_ORDER": rng.choice(_ORDERS)}
        settings["FOVEAL_EMULATOR_SMS"] = rng.choice(_NUM_SMS)
        # The other calls take the short way from torch, which has torch's allocator.
        scratch = device.guarding_scratch() if rng.random() < 0.6 else contextlib.nullcontext()
        with mock.patch.dict(os.environ, settings), allowing_for_chance(), scratch:
            error = case.check(device)
        if back_end == "gpu":
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
                torch.cuda.empty_cache()
        return error
