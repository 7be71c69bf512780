"""The two grids of FlashInfer's FP8 tests, at foveal's own bound and with unequal scales.

Each back end runs a sample. With FOVEAL_WHOLE_GRIDS=1, a GPU runs all 144 and 3456 cases.
"""

import itertools
import math
import os
import random

import pytest

import foveal
from foveal.check.compare import BOUNDS
from torch_support import attention_in_fp64, coin_flips, gaussians, relative_error, torch

# isort: split
from foveal.compat import flashinfer

HEAD_SIZES = (64, 128, 256)
TYPES = ("e4m3", "e5m2")
LENGTHS = (256, 512, 1024, 4096)

# A case begins with its queries, keys, heads and head size, whose product is its cost.
PREFILL = [
    (length, length, *rest)
    for length in (117, 509, 1011, 2372, 7777, 12315)
    for rest in itertools.product((24, 32), HEAD_SIZES, TYPES, (False, True))
]
BLOCK_SPARSE = list(
    itertools.product(LENGTHS, LENGTHS, (1, 8, 24, 32), HEAD_SIZES, TYPES, (1, 4, 16), (1, 4, 16))
)


def sampled(grid, cpu, emulator, gpu):
    """That many cases for each back end, from those that it can afford."""
    if os.environ.get("FOVEAL_WHOLE_GRIDS") == "1":
        gpu = len(grid)
    plans = {"cpu": (cpu, 2**29), "emulator": (emulator, 2**27), "gpu": (gpu, math.inf)}
    params = []
    for name, (count, budget) in plans.items():
        affordable = [case for case in grid if math.prod(case[:4]) <= budget]
        marks = [] if name == "cpu" else [getattr(pytest.mark, name)]
        for case in sorted(random.Random(name).sample(affordable, count)):
            params.append(
                pytest.param(name, case, marks=marks, id="-".join(map(str, (name, *case))))
            )
    return pytest.mark.parametrize(("back_end", "case"), params, indirect=["back_end"])


def quantized_inputs(device, queries, keys, heads, head_dim, dtype):
    """The FP8 tensors followed by their scales, and the real values."""
    shapes = [(tokens, heads, head_dim) for tokens in (queries, keys, keys)]
    sizes = torch.linspace(0.5, 1.5, heads, device=device)[:, None]
    q, k, v = gaussians(device, *shapes, dtype=torch.float32)
    inputs = [foveal.quantize(x, dtype) for x in (q * sizes, k / sizes, v * sizes.flip(0))]
    arguments = [x.data for x in inputs] + [x.scale.flatten() for x in inputs]
    return arguments, [x.data.float().double() * x.scale for x in inputs]


@sampled(PREFILL, cpu=6, emulator=3, gpu=16)
def test_prefill(device, case):
    *shape, dtype, causal = case
    arguments, real = quantized_inputs(device, *shape, dtype)
    out = flashinfer.single_prefill_with_kv_cache(
        *arguments, causal=causal, backend="fa3", o_dtype=torch.half
    )
    visible = torch.ones(shape[:2], dtype=torch.bool, device=device).tril() if causal else None
    assert relative_error(out, attention_in_fp64(*real, visible)) <= BOUNDS[dtype]


@sampled(BLOCK_SPARSE, cpu=24, emulator=10, gpu=150)
def test_block_sparse(device, case):
    queries, keys, heads, head_dim, dtype, block_rows, block_keys = case
    arguments, real = quantized_inputs(device, *case[:5])
    keep = coin_flips(device, (queries // block_rows, keys // block_keys), 0.25, seed=heads)
    indptr = torch.nn.functional.pad(keep.sum(1).cumsum(0), (1, 0)).int()
    indices = keep.nonzero()[:, 1].int()

    wrapper = flashinfer.BlockSparseAttentionWrapper(torch.empty(0, device=device), backend="fa3")
    sizes = (queries, keys, block_rows, block_keys, heads, heads, head_dim)
    wrapper.plan(indptr, indices, *sizes, q_data_type=arguments[0].dtype, o_data_type=torch.half)
    out = wrapper.run(*arguments, out=torch.full_like(real[0], torch.nan, dtype=torch.half))

    visible = keep.repeat_interleave(block_rows, 0).repeat_interleave(block_keys, 1)
    assert relative_error(out, attention_in_fp64(*real, visible)) <= BOUNDS[dtype]
