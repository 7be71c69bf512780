"""The backward passes' reference, against PyTorch's fp64 autograd."""

import numpy as np
import pytest

from autograd_support import plain_attention
from foveal import reference
from foveal.check.video_case import VideoCase
from support import qkv
from torch_support import torch


def leaves(*arrays):
    return [torch.tensor(np.nan_to_num(reference.to_numpy(x)), requires_grad=True) for x in arrays]


def like(x, seed):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(tuple(x.shape)))


def assert_agree(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert reference.relative_error(ours, theirs) < 1e-12


def test_attention_with_every_option():
    q, k, v, sinks = leaves(*qkv(head_dim=8), np.arange(4.0))
    bias = like(torch.empty(2, 4, 40, 70), 1)
    distance = torch.arange(70) - torch.arange(30, 70)[:, None]
    hidden = (distance > 0) | (distance < -20)
    out, lse = plain_attention(q, k, v, visible=~hidden, bias=bias, softcap=1.5, sinks=sinks)
    d_out, d_lse = like(out, 2), like(lse, 3)
    expected = torch.autograd.grad((out, lse), (q, k, v, sinks), (d_out, d_lse))
    options = {"mask": bias, "window": (20, 0), "softcap": 1.5, "sinks": sinks}
    actual = reference.attention_backward(d_out, q, k, v, out, lse, d_lse=d_lse, **options)
    assert_agree(actual, expected)


def test_parts_of_the_keys_get_their_share():
    q, k, v = leaves(*qkv(head_dim=8))
    out, lse = plain_attention(q, k, v)
    d_out = like(out, 1)
    first, last = (
        reference.attention_backward(d_out, q, k[:, part], v[:, part], out, lse)
        for part in np.s_[:9, 9:]
    )
    joined = [first.q + last.q, np.hstack([first.k, last.k]), np.hstack([first.v, last.v])]
    assert_agree(joined, torch.autograd.grad(out, (q, k, v), d_out))


def test_packed_sequences_and_what_is_outside_them():
    q, k, v = leaves(*qkv((9,), (20,), head_dim=8))
    offsets = {"cu_seqlens_q": [1, 4, 8], "cu_seqlens_k": [0, 5, 19]}
    parts = [np.s_[1:4, 0:5], np.s_[4:8, 5:19]]
    d_out = like(q, 1)
    outs = [plain_attention(q[None, i], k[None, j], v[None, j])[0][0] for i, j in parts]
    expected = torch.autograd.grad(torch.cat(outs), (q, k, v), d_out[1:8])
    d_out[[0, 8]] = np.nan
    results = reference.attention(q, k, v, return_lse=True, **offsets)
    assert_agree(reference.attention_backward(d_out, q, k, v, *results, **offsets)[:3], expected)


def rounded(x):
    return x + (x.bfloat16() - x).detach()


@pytest.mark.parametrize("tiling", [{}, {"q_sizes": [64, 3, 40], "kv_sizes": [64, 16, 40, 1]}])
def test_video_attention(tiling):
    case = VideoCase("case", batch=2, heads=4, kv_heads=2, head_dim=8, nan_queries=False, **tiling)
    arrays = case.inputs()
    _, blocks = reference.video_sparse_attention(
        **arrays, **case.options, topk=2, return_blocks=True
    )
    q, k, v, gate = leaves(*(arrays[name] for name in ("q", "k", "v", "gate")))

    def membership(tiles, length, slots):
        members = torch.zeros(len(tiles.sizes), length, dtype=torch.float64)
        members[slots.nonzero()[0], tiles.slots[slots]] = 1
        return members

    def means(x, members):
        pooled = torch.einsum("tl,blhd->bhtd", members, x) / members.sum(1, keepdim=True)
        return rounded(pooled).repeat_interleave(4 // x.shape[2], 1)

    queries, keys = case.tiles
    rows = membership(queries, q.shape[1], queries.slots >= 0)
    real_rows = membership(queries, q.shape[1], queries.real)
    real_keys = membership(keys, k.shape[1], keys.real)
    scores = rounded(rounded(means(q, real_rows) @ means(k, real_keys).mT) / 8**0.5)
    coarse = torch.einsum("tl,bhtd->blhd", rows, scores.softmax(-1) @ means(v, real_keys))
    chosen = torch.zeros_like(scores).scatter(-1, torch.tensor(blocks), 1).detach()
    out = gate * coarse + plain_attention(q, k, v, visible=rows.T @ chosen @ real_keys)[0]

    d_out = like(out, 1)
    actual = reference.video_sparse_attention_backward(
        d_out, **arrays, **case.options, blocks=blocks
    )
    assert_agree(actual, torch.autograd.grad(out, (q, k, v, gate), d_out))
