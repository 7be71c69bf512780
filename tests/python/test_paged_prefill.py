"""What only the GPU's prefill without lists can get wrong: splits, and its loaders' order."""

import pytest

from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from support import takes

LONG_AMONG_SHORT = {"requests": [(2, 300), (60, 2500), (1, 0)], "margins": (2, 3)}
SPLIT = {
    "one request": {"requests": [(20, 3001)], "page_size": 16, "sinks": "float32"},
    "equal requests": {"requests": decode(2100, 50, rows=33), "head_dim": 96},
    "a window": {"requests": [(20, 3001)], "window": 2200, "page_size": 64},
    "mostly empty splits": {"requests": [(40, 130)], "spare_columns": 40},
    "short requests": LONG_AMONG_SHORT,
    "kept padding": LONG_AMONG_SHORT | {"keep_padding": True},
}


@pytest.mark.parametrize("name", SPLIT)
def test_splits_for_a_whole_gpu(kernels, monkeypatch, name):
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "132")
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")
    with takes(kernels, "paged/prefill/sm80"):
        PagedCase(name, kv_heads=1, **SPLIT[name]).run(kernels.device)


@pytest.mark.parametrize("order", ["early", "late", "random"])
@pytest.mark.parametrize("head_dim", [128, 192])
def test_keys_and_values_share_a_ring(kernels, monkeypatch, order, head_dim):
    monkeypatch.setenv("FOVEAL_EMULATOR_ORDER", order)
    shape = {"requests": [(100, 901), (70, 75)], "page_size": 16, "kv_heads": 1}
    with takes(kernels, "paged/prefill/sm90"):
        PagedCase("ring", head_dim=head_dim, batch_invariant=True, **shape).run(kernels.device)
