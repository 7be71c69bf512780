"""A CUDA graph replays the calls on a paged cache with new contents in all its buffers.

A capture also fails on any synchronisation.
"""

import pytest

import foveal
from foveal import Quantized, reference
from support import assert_close, assert_lse_close, assert_same
from torch_support import captured, gaussians, torch
from vllm_support import Batch, integers

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
E4M3 = torch.float8_e4m3fn


def serve(batch, requests, seed):
    """Puts other requests, with other pages and queries, into the batch's buffers."""
    rows, keys = (integers(values, DEVICE) for values in zip(*requests, strict=True))
    batch.offsets[1:] = rows.cumsum(0)
    batch.seq_lens.copy_(keys)
    batch.prefix_lens.copy_((keys - rows).clamp(min=0))
    pages = torch.randperm(batch.table.numel(), generator=torch.Generator().manual_seed(seed))
    batch.table.copy_(pages.view_as(batch.table))
    batch.q.copy_(batch.q.roll(1, -1))
    batch.idx_q.copy_(batch.idx_q.roll(1, -1))


# The rows and keys of each request: at the capture, and then at each replay.
STEPS = {
    "decode": [
        [(1, 0), (1, 1500), (1, 0)],
        [(1, 1500), (1, 129), (1, 900)],
        [(1, 1), (1, 0), (1, 1300)],
    ],
    "mixed": [
        [(1, 1500), (1, 9), (200, 200)],
        [(150, 1400), (0, 0), (4, 700)],
        [(2, 800), (1, 0), (1, 130)],
    ],
}


@pytest.mark.parametrize("with_lists", [False, True])
@pytest.mark.parametrize("kind", STEPS)
def test_a_whole_step(gpu, kind, with_lists):
    first, *later = STEPS[kind]
    batch = Batch(DEVICE, first, prefill=False)
    k_data, v_data = batch.kv_cache.to(E4M3).transpose(1, 2).chunk(2, -1)
    k_cache = Quantized(k_data, torch.ones((*k_data.shape[:3], 1), device=DEVICE))
    v_cache = Quantized(v_data, torch.ones((), device=DEVICE))
    k, v = gaussians(DEVICE, (2, 2, 128), (2, 2, 128), seed=1)
    slots = integers([-1, -1], DEVICE)
    requests = {"block_table": batch.table, "seq_lens": batch.seq_lens}
    requests["cu_seqlens_q"] = batch.offsets if kind == "mixed" else None

    def step():
        foveal.append_kv(k, v, k_cache, v_cache, slots)
        lists = foveal.select_blocks(batch.idx_q, batch.index_cache, topk=4, **requests)
        options = {"blocks": lists if with_lists else None, "return_lse": True}
        return lists, *foveal.paged_attention(batch.q, k_cache, v_cache, **requests, **options)

    replay = captured(step)
    for seed, each in enumerate(later):
        serve(batch, each, seed)
        for cache in (k_cache, v_cache):
            cache.scale.mul_(0.7)
        slots.copy_(batch.table[::2, 0] * 128)
        stored = [Quantized(*reference.appended(*x, slots)) for x in ((k, k_cache), (v, v_cache))]
        lists, out, lse = replay()
        assert_same(lists.transpose(0, 1), batch.expected_lists())
        options = {"blocks": lists if with_lists else None, "return_lse": True}
        expected_out, expected_lse = reference.paged_attention(
            batch.q, *stored, **requests, **options
        )
        assert_close(out, expected_out)
        assert_lse_close(lse, expected_lse)


@pytest.mark.parametrize("rows", [1, 4])
def test_vllms_decode(gpu, rows):
    first, *later = ([(rows, keys) for _, keys in step] for step in STEPS["decode"])
    batch = Batch(DEVICE, first, prefill=False, group=16)
    batch.kv_cache = batch.kv_cache.to(E4M3)
    scales = torch.ones(2, device=DEVICE)
    buffer = integers(0, DEVICE).repeat(16, 2, 4).transpose(0, 1)

    def step():
        lists = batch.select(out=buffer)
        return lists, batch.attend(lists, k_scale=scales[:1], v_scale=scales[1:])

    replay = captured(step)
    for seed, each in enumerate(later):
        serve(batch, each, seed)
        scales *= torch.tensor([0.7, 3], device=DEVICE)
        lists, output = replay()
        assert_same(lists, batch.expected_lists())
        assert_close(output, batch.expected_output(lists, *scales))
