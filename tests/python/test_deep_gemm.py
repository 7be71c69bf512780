"""The DeepGEMM drop-in, against the fp64 reference."""

import numpy as np
import pytest
import torch

from foveal import reference
from foveal.compat import deep_gemm
from foveal.reference import tokens
from support import assert_same

FP8 = torch.float8_e4m3fn


def inputs(device, count=6, heads=32, keys=192):
    generator = torch.Generator().manual_seed(0)
    shapes = (count, heads, 128), (keys, 128), (keys,), (count, heads)
    q, k, scales, weights = (torch.randn(s, generator=generator).to(device) for s in shapes)
    return q.to(FP8), (k.to(FP8), scales.abs()), weights


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def packed(kv, order):
    """Pages of 64 keys, with the keys' page i at order[i]."""
    parts = [part.view(torch.uint8).view(len(order), -1) for part in kv]
    return torch.cat(parts, 1)[np.argsort(order)].view(len(order), 64, 1, 132)


def assert_rows(scores, q, kv, weights, spans, *, from_start=False, clean=False):
    assert scores.dtype == torch.float32
    assert scores.stride(0) % 256 == 0
    for token, (start, end) in enumerate(spans):
        wanted = tokens.token_scores(q[token], weights[token], *(x[start:end] for x in kv))
        row, first = reference.to_numpy(scores[token]), 0 if from_start else start
        assert reference.relative_error(row[first : first + len(wanted)], wanted) < 1e-3
        assert not clean or np.isneginf(row).sum() == len(row) - len(wanted)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("columns", [0, 150])
def test_keys_end_to_end(device, columns):
    q, kv, weights = inputs(device, keys=191)
    spans = [(0, 1), (3, 150), (70, 70), (90, 20), (65, 191), (190, 191)]
    bounds = integers(spans, device).unbind(1)
    scores = deep_gemm.fp8_mqa_logits(q, kv, weights, *bounds, max_seqlen_k=columns)
    assert scores.shape == (6, columns or 191)
    assert_rows(scores, q, kv, weights, spans, from_start=columns > 0, clean=True)
    newer = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, *bounds, columns)
    assert_rows(newer, q, kv, weights, spans, from_start=columns > 0)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("each_token", [False, True])
def test_a_paged_cache(device, each_token):
    q, kv, weights = inputs(device, heads=64)
    ends = [[188, 189, 190], [0, 1, 2]]
    lengths = integers(ends if each_token else [190, 2], device)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    assert plan.shape == (deep_gemm.get_num_sms() + 1, 2)
    table = integers([[2, 0, 1], [2, -1, -1]], device)
    batch = (packed(kv, [2, 0, 1]), weights, lengths, table, plan, 300)
    scores = deep_gemm.fp8_paged_mqa_logits(q.unflatten(0, (2, 3)), *batch, clean_logits=True)
    assert scores.shape == (6, 300)
    spans = [(0, end) for end in np.ravel(ends)]
    assert_rows(scores, q, kv, weights, spans, clean=True)
    newer = deep_gemm.fp8_fp4_paged_mqa_logits((q.unflatten(0, (2, 3)), None), *batch)
    assert_rows(newer, q, kv, weights, spans)


def test_it_compiles_as_one_graph():
    q, kv, weights = inputs("cpu")
    arguments = (q, kv, weights, integers([1] * 6), integers([77] * 6))
    compiled = torch.compile(deep_gemm.fp8_mqa_logits, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*arguments), deep_gemm.fp8_mqa_logits(*arguments))


def test_bad_input():
    q, kv, weights = inputs("cpu")
    starts, ends = integers([0] * 6), integers([100] * 6)
    flat = {"q": q, "kv": kv, "weights": weights}
    flat |= {"cu_seq_len_k_start": starts, "cu_seq_len_k_end": ends}
    paged = {"q": q[:, None], "kv_cache": packed(kv, [0, 1, 2]), "weights": weights}
    paged |= {"context_lens": ends, "block_table": integers([[0, 1]] * 6)}
    paged |= {"schedule_meta": None, "max_context_len": 128}
    for changes, error, message in [
        ({"kv": kv[0]}, TypeError, "kv must be a pair"),
        ({"kv": (kv[0], kv[1][:5])}, ValueError, "scale has shape"),
        ({"q": q[0]}, ValueError, r"q must be \[T, H, D\]"),
        ({"cu_seq_len_k_end": ends[:5]}, ValueError, "cu_seq_len_k_end must have shape"),
        ({"cu_seq_len_k_end": ends + 93}, ValueError, r"ends\[0\] is 193"),
        ({"cu_seq_len_k_start": starts - 1}, ValueError, r"starts\[0\] is -1"),
        ({"max_seqlen_k": 99}, ValueError, r"ends\[0\] is 100"),
        ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be"),
    ]:
        with pytest.raises(error, match=message):
            deep_gemm.fp8_mqa_logits(**flat | changes)
    for changes, error, message in [
        ({"indices": starts}, NotImplementedError, "Blackwell"),
        ({"block_table": integers([[0, 1]] * 3)}, ValueError, "block_table must have 6 rows"),
        ({"block_table": integers([[0, 3]] * 6)}, ValueError, r"block_table\[0, 1\] is 3"),
        ({"context_lens": ends.float()}, TypeError, "context_lens must be int32"),
        ({"max_context_len": 99}, ValueError, r"ends\[0\] is 100"),
    ]:
        with pytest.raises(error, match=message):
            deep_gemm.fp8_paged_mqa_logits(**paged | changes)
    with pytest.raises(NotImplementedError, match="FP4"):
        deep_gemm.fp8_fp4_mqa_logits(**flat | {"q": (q, weights)})
