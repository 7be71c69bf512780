"""The calls on a paged cache take each kind of array."""

from unittest import mock

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import foveal
from foveal import Quantized, _library, reference
from support import assert_close, assert_lse_close, assert_same, indices, qkv, zeros
from torch_support import KINDS, as_tensor, bare, torch


def serve(convert, v_scale):
    """Appends 260 tokens, and selects and attends for the last two."""
    q, k, v = qkv(rows=(2,), kv_rows=(260,), head_dim=16)
    k_cache, v_cache = (
        Quantized(convert(zeros(3, 128, 2, 16, dtype=float8_e4m3fn)), scale)
        for scale in (convert(zeros(3, 128, 2, 1, dtype=np.float32)), v_scale)
    )
    foveal.append_kv(convert(k), convert(v), k_cache, v_cache, convert(np.arange(260)))
    index_q, index_cache, _ = qkv(rows=(2,), kv_rows=(3, 128), heads=2, kv_heads=1, head_dim=16)
    batch = indices([0, 1, 2]), indices(260)
    blocks = foveal.select_blocks(
        *map(convert, (index_q, index_cache, *batch)), topk=2, request_tokens=2
    )
    out, lse = foveal.paged_attention(
        convert(q), k_cache, v_cache, *map(convert, batch),
        blocks=blocks, request_tokens=2, return_lse=True,
    )  # fmt: skip
    assert type(out) is type(lse) is type(blocks) is type(convert(q))

    rows = {"cu_seqlens_q": indices(0, 2)}
    expected = reference.select_blocks(index_q, index_cache[:, :, 0], *batch, topk=2, **rows)
    assert_same(bare(blocks), expected)
    stored = [Quantized(*map(bare, cache)) for cache in (k_cache, v_cache)]
    for cache, x in zip(stored, (k, v), strict=True):
        assert (
            reference.relative_error(reference.dequantize(cache).reshape(-1, 2, 16)[:260], x) < 0.03
        )
    expected_out, expected_lse = reference.paged_attention(
        q, *stored, *batch, blocks=expected, return_lse=True, **rows
    )
    assert_close(bare(out), expected_out)
    assert_lse_close(bare(lse), expected_lse)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_array(kind):
    serve(KINDS[kind], 0.25)


def test_plain_tensors_go_the_direct_way():
    general = dict.fromkeys(("paged_attention", "select_blocks", "append_kv"))
    with mock.patch.multiple(_library.current, **general), torch.inference_mode():
        serve(as_tensor, torch.tensor(0.25))


def test_a_gradient_is_refused_and_a_changed_cache_is_noticed():
    k, k_cache, v_cache = torch.ones(1, 1, 8), torch.ones(1, 4, 1, 8), torch.ones(1, 4, 1, 8)
    weight = torch.nn.Parameter(k.clone())
    with pytest.raises(NotImplementedError, match=r"^v requires a gradient"):
        foveal.append_kv(k, weight, k_cache, v_cache, torch.tensor([0]))
    loss = (weight * v_cache).sum()
    foveal.append_kv(k, k, k_cache, v_cache, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
