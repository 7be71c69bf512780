"""`BlockMask.from_flex` shows what FlexAttention does."""

import dataclasses

import numpy as np
import pytest

import foveal
from foveal import BlockMask, reference
from foveal._attention import attention_call
from foveal.check.compare import GRADIENT_BOUNDS
from support import assert_close, assert_same, qkv
from torch_support import as_tensor, attention_in_fp64, gaussians, relative_error, torch

# isort: split
from torch.nn.attention.flex_attention import BlockMask as FlexMask
from torch.nn.attention.flex_attention import (
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
)

BATCH, HEADS = 2, 4


def causal(_batch, _head, query, key):
    return key <= query


def documents(ends, device="cpu"):
    """Causal within each document. `ends` has a row for each batch entry."""
    tokens = torch.arange(ends[0][-1])
    ids = torch.stack([torch.bucketize(tokens, torch.tensor(row), right=True) for row in ends])
    ids = ids.to(device)
    return and_masks(causal, lambda batch, _, query, key: ids[batch, query] == ids[batch, key])


def windows(_batch, head, query, key):
    return (query - key).abs() <= 9 + 25 * head


def inputs(device, queries, keys, batch=BATCH, **options):
    return [as_tensor(x).to(device) for x in qkv((batch, queries), (batch, keys), **options)]


def shown_by(flex, batch=BATCH):
    """As the compiled FlexAttention: the full blocks, and `mask_mod` in the partial ones."""
    shape, device = flex.seq_lengths, flex.kv_indices.device
    options = {"shape": shape, "block": flex.BLOCK_SIZE}
    options["kv_blocks"] = -(-shape[1] // flex.BLOCK_SIZE[1])
    shown = reference.mask_from_indices(flex.kv_indices, flex.kv_num_blocks, **options)
    shown = shown & create_mask(flex.mask_mod, batch, HEADS, *shape, device).cpu().numpy()
    if flex.full_kv_indices is not None:
        full = flex.full_kv_indices, flex.full_kv_num_blocks
        shown = shown | reference.mask_from_indices(*full, **options)
    return shown


def assert_as_flex(flex, mask=None, batch=BATCH, attention=foveal.attention, **options):
    """The output and the gradients."""
    q, k, v = (x.requires_grad_() for x in inputs(flex.kv_indices.device, *flex.seq_lengths, batch))
    out = attention(q, k, v, mask=mask or BlockMask.from_flex(flex), **options)
    d_out = q.detach().flip(1)
    gradients = torch.autograd.grad(out, (q, k, v), d_out)
    options["mask"] = shown_by(flex, batch)
    q, k, v = q.detach(), k.detach(), v.detach()
    results = reference.attention(q, k, v, return_lse=True, **options)
    assert_close(out.detach(), results[0])
    expected = reference.attention_backward(d_out, q, k, v, *results, **options)
    for actual, wanted in zip(gradients, expected, strict=False):
        assert reference.relative_error(actual, wanted) < GRADIENT_BOUNDS["bfloat16"]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_two_documents_do_not_see_each_other():
    flex = create_block_mask(documents([[100, 256]]), None, None, 256, 256, "cpu")
    q, k, v = inputs("cpu", 256, 256, batch=1, dtype="float32")
    out = foveal.attention(q, k, v, mask=BlockMask.from_flex(flex))
    expected = flex_attention(
        *(x.transpose(1, 2).double() for x in (q, k, v)), block_mask=flex, enable_gqa=True
    )
    assert_close(out, expected.transpose(1, 2), "float32")


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("block", [128, (16, 48), (24, 4)], ids=str)
def test_documents_that_differ_by_batch_entry(device, block):
    mask_mod = documents([[100, 200], [7, 150, 200]], device)
    assert_as_flex(create_block_mask(mask_mod, BATCH, None, 200, 200, device, block))


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("heads", [HEADS, None])
def test_windows_that_differ_by_head(device, heads):
    """With H of 1 the blocks are the first head's, but `mask_mod` still gets each head's index."""
    flex = create_block_mask(windows, None, heads, 70, 330, device, 32)
    assert_as_flex(flex, kv_lens=torch.tensor([330, 50], device=device))


USUAL_MASKS = {
    "prefix": lambda _b, _h, q, k: (k <= q) | (k < 150),
    "sink-window": lambda _b, _h, q, k: (k <= q) & ((q - k < 200) | (k < 4)),
    "neighbourhood": lambda _b, _h, q, k: ((q // 50 - k // 50).abs() < 2) & ((q - k) % 50 < 4),
    "by-head": windows,
}


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("head_dim", [64, 96, 128])
@pytest.mark.parametrize("name", USUAL_MASKS)
def test_usual_masks_over_many_tiles(device, name, head_dim):
    flex = create_block_mask(USUAL_MASKS[name], None, None, 900, 900, device)
    q, k, v = inputs(device, 900, 900, batch=1, head_dim=head_dim)
    out = foveal.attention(q, k, v, mask=BlockMask.from_flex(flex))
    assert_close(out, reference.attention(q, k, v, mask=shown_by(flex, 1)))


def test_blocks_that_all_share_get_masks_for_each_call_size_once():
    lengths, runs = torch.tensor([90, 40, 65]), []

    def unpadded(batch, head, _query, key):
        runs.append(None)
        return key < lengths[batch] - head

    lists = torch.arange(3, dtype=torch.int32).expand(1, 1, 2, 3)
    counts = torch.full((1, 1, 2), 3, dtype=torch.int32)
    flex = FlexMask.from_kv_blocks(
        counts, lists, BLOCK_SIZE=32, mask_mod=unpadded, seq_lengths=(50, 90)
    )
    mask = BlockMask.from_flex(flex)
    for batch in (3, 1):
        assert_as_flex(flex, mask, batch)
    runs.clear()
    foveal.attention(*inputs("cpu", 50, 90, 3), mask=mask)
    assert not runs


def test_only_blocks_that_are_cut_keep_a_mask():
    lists = torch.arange(4, dtype=torch.int32).expand(1, 1, 4, 4)
    counts = torch.full((1, 1, 4), 4, dtype=torch.int32)
    flex = FlexMask.from_kv_blocks(
        counts, lists, BLOCK_SIZE=16, mask_mod=and_masks(causal), seq_lengths=(60, 60)
    )
    mask = BlockMask.from_flex(flex).for_sizes(BATCH, HEADS)
    assert mask.inner.shape == (4, 16, 16)
    assert int((mask.indices >= 0).sum()) == 10
    assert_as_flex(flex)


def test_mask_mod_runs_on_the_partial_blocks_alone():
    rows = 1024
    diagonal = torch.arange(rows, dtype=torch.int32).view(1, 1, rows, 1)
    ones = torch.ones(1, 1, rows, dtype=torch.int32)
    flex = FlexMask.from_kv_blocks(
        ones, diagonal, ones, (diagonal - 1).clamp(min=-1), 128, causal, (128 * rows,) * 2, False
    )
    mask = BlockMask.from_flex(flex)
    assert mask.indices.shape == (1, 1, rows, 2)
    assert_same(mask.inner, np.broadcast_to(np.tri(128, dtype=bool), (rows, 128, 128)))


def test_lists_without_a_mask_mod_are_whole_blocks():
    counts, lists = torch.tensor([[[1]]]).int(), torch.tensor([[[[1, 0]]]]).int()
    flex = FlexMask.from_kv_blocks(counts, lists, BLOCK_SIZE=64, seq_lengths=(40, 70))
    assert BlockMask.from_flex(flex).inner is None
    assert_as_flex(flex)


def test_a_block_far_larger_than_the_sequence():
    counts, lists = torch.ones(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int()
    flex = FlexMask.from_kv_blocks(
        counts, lists, BLOCK_SIZE=2**30, mask_mod=causal, seq_lengths=(40, 300)
    )
    assert_as_flex(flex)


@pytest.mark.parametrize("shown", [False, True])
def test_a_mask_without_partial_blocks(device, shown):
    flex = create_block_mask(lambda b, h, i, j: (i >= 0) == shown, 1, 1, 32, 64, device, 16)
    q, k, v = inputs(device, 32, 64)
    out = foveal.attention(q, k, v, mask=BlockMask.from_flex(flex))
    assert_close(out, reference.attention(q, k, v) * shown)


def test_a_sliced_mask_needs_its_mask_mod_again():
    flex = create_block_mask(causal, None, None, 96, 96, "cpu", 32)[:, :, 1:]
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        BlockMask.from_flex(flex)
    flex.mask_mod = lambda batch, head, query, key: causal(batch, head, query + 32, key)
    assert_as_flex(flex)


@pytest.mark.parametrize(
    ("options", "needs_inner"),
    [
        ({"window": (40, 0), "q_offset": 0}, False),
        ({"window": (50, -1), "causal": True, "q_offset": 0}, True),
        ({"window": (20, 5), "causal": True, "q_offset": -20}, False),
        ({"window": (41, 0), "q_offset": 0}, True),
        ({"window": (40, 1), "q_offset": 0}, True),
        ({"window": (40, 0)}, True),
        ({"causal": True, "q_offset": 0}, True),
    ],
    ids=str,
)
def test_a_window_that_hides_as_much_takes_the_place_of_inner_masks(options, needs_inner):
    def band(_batch, _head, query, key):
        return (key <= query) & (key >= query - 40)

    flex = create_block_mask(band, None, None, 100, 110, "cpu", 16)
    mask, q = BlockMask.from_flex(flex), torch.empty(1, 100, 1, 8)
    _, call = attention_call(q, q, q, {"mask": mask, **options})
    assert (call["inner"] is mask.inner) == needs_inner
    assert_as_flex(flex, mask, **options)


@pytest.mark.parametrize("lengths", [(), ("q_lens",), ("kv_lens",)], ids=str)
def test_causal_on_top_follows_the_lengths(lengths):
    flex = create_block_mask(causal, None, None, 70, 70, "cpu", 32)
    assert_as_flex(flex, causal=True, **{name: torch.tensor([70, 41]) for name in lengths})


def test_masks_pass_into_a_compiled_function():
    compiled = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    for ends in ([[50, 96], [7, 96]], [[3, 20, 40, 96], [64, 96]]):
        flex = create_block_mask(documents(ends), BATCH, None, 96, 96, "cpu", 16)
        assert_as_flex(flex, attention=compiled)
    assert_as_flex(create_block_mask(windows, None, None, 96, 96, "cpu", 16), attention=compiled)
    flex = create_block_mask(causal, None, None, 96, 96, "cpu", 16)
    assert_as_flex(flex, attention=compiled, causal=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernel_set")
def test_long_documents_replay_in_a_graph():
    tokens = 4096
    mask_mod = documents([[100, 256, 1500, 1501, 3000, tokens]], "cuda")
    mask = BlockMask.from_flex(create_block_mask(mask_mod, 1, None, tokens, tokens, "cuda"))
    q, k, v = gaussians("cuda", *[(1, tokens, 8, 128)] * 3)
    foveal.attention(q, k, v, mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = foveal.attention(q, k, v, mask=mask)
    graph.replay()
    visible = create_mask(mask_mod, 1, 1, tokens, tokens, "cuda")[0, 0]
    assert relative_error(out[0], attention_in_fp64(q[0], k[0], v[0], visible)) < 3e-3


def test_bad_masks_are_refused():
    flex = create_block_mask(causal, None, None, 40, 70, "cpu", 32)
    mask = BlockMask.from_flex(flex)
    with pytest.raises(TypeError, match=r"^flex_block_mask .*Tensor"):
        BlockMask.from_flex(flex.kv_indices)
    with pytest.raises(ValueError, match=r"shape is \[40, 70\].*\[40, 75\]"):
        foveal.attention(*inputs("cpu", 40, 75), mask=mask)
    for changes, message in [
        ({"inner": mask.inner[:1]}, r"^inner_indices\[0, 0, 1, 1\] is 1, .*below 1"),
        ({"inner": mask.inner[:, :16]}, r"^inner .*\[2, 16, 32\]"),
        ({"inner": None}, "^inner_indices is given"),
        ({"inner_indices": None}, "^inner is given"),
        ({"inner_indices": mask.inner_indices[..., :1]}, "^inner_indices .*must end with 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            foveal.attention(*inputs("cpu", 40, 70), mask=dataclasses.replace(mask, **changes))
