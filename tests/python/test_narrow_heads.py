"""Heads that leave a whole TMA box of a tile empty, for which an H100 may read other memory."""

import numpy as np
import pytest

import foveal
from delta_support import assert_recurs, inputs, put
from support import assert_attends, qkv
from torch_support import gaussians, relative_error, torch

KEY_DIMS = [32, 80, 96]


@pytest.mark.parametrize("key_dim", KEY_DIMS)
def test_kda_with_an_fp32_gate(kernels, key_dim):
    arrays = inputs(key_dim=key_dim, value_dim=64)
    arrays["g"] = arrays["g"].astype(np.float32)
    assert_recurs(**put(kernels, arrays))


@pytest.mark.parametrize(("head_dim", "value_dim"), [(96, 8), (128, 64), (192, 128), (192, 136)])
def test_values_narrower_than_keys(kernels, head_dim, value_dim):
    q, k, _ = kernels.qkv(head_dim=head_dim)
    assert_attends(q, k, kernels.put(qkv(head_dim=value_dim)[2]))


@pytest.mark.gpu
@pytest.mark.parametrize("key_dim", KEY_DIMS)
def test_kda_with_an_fp32_gate_in_fresh_allocations(gpu, key_dim):
    for seed in range(5):
        torch.cuda.empty_cache()
        keys, values, heads = (3, 1695, 32, key_dim), (3, 1695, 32, 64), (3, 1695, 32)
        g = -gaussians("cuda", keys, dtype=torch.float32, seed=seed)[0].abs()
        q, k, v, beta = gaussians("cuda", keys, keys, values, heads, seed=seed + 5)
        options = {"normalize_qk": True, "sigmoid_beta": True}
        out, _ = foveal.delta_rule(q, k, v, g, beta, **options)
        expected = foveal.reference.delta_rule(
            *(x[:1, :, :1] for x in (q, k, v, g, beta)), **options
        )
        assert relative_error(out[:1, :, :1].cpu(), torch.from_numpy(expected[0])) <= 5e-3
