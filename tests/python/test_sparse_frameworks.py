"""Block masks, videos and FP8 take each kind of array, and other libraries' sparse patterns."""

import numpy as np
import pytest

import foveal
from foveal import BlockMask, Quantized, reference
from foveal._frameworks import dtype_name
from support import assert_close, assert_same, qkv
from torch_support import KINDS, as_tensor, bare, torch


@pytest.fixture(params=KINDS)
def convert(request):
    return KINDS[request.param]


def element_mask():
    """For `qkv()`. In blocks of 4 x 5, some are empty, some full and some in part visible."""
    rng = np.random.default_rng(0)
    return rng.random((40, 70)) < rng.choice([0, 0.5, 1], (10, 14)).repeat(4, 0).repeat(5, 1)


def assert_masks_as(mask, visible, convert=as_tensor, **options):
    inputs = qkv(dtype="float32")
    out = foveal.attention(*map(convert, inputs), mask=mask, **options)
    expected = reference.attention(*inputs, mask=visible[None, None], **options)
    assert_close(bare(out), expected, "float32")


def test_a_block_mask_of_each_kind(convert):
    keep = element_mask()[::4, ::5].copy()
    mask = BlockMask.from_blocks(convert(keep[None, None]), block=(4, 5))
    assert_masks_as(mask, keep.repeat(4, 0).repeat(5, 1), convert)


def test_a_masks_arrays_are_of_the_inputs_kind():
    mask = BlockMask.from_blocks(np.ones((1, 1, 1, 2), bool), block=64)
    with pytest.raises(TypeError, match=r"^keep .*torch.Tensor.*numpy.ndarray"):
        foveal.attention(*map(as_tensor, qkv()), mask=mask)


@pytest.mark.parametrize("layout", ["bsr", "full bsr", "csr"])
def test_a_scipy_matrix_serves_every_kind(layout):
    sparse = pytest.importorskip("scipy.sparse")
    visible = element_mask()
    if layout == "full bsr":
        visible = visible[::4, ::5].repeat(4, 0).repeat(5, 1)
    matrix = sparse.csr_array(visible * -2.5)
    mask = BlockMask.from_bsr(matrix if layout == "csr" else matrix.tobsr((4, 5)))
    assert (mask.inner is not None) == (layout == "bsr")
    for convert in KINDS.values():
        assert_masks_as(mask, visible, convert)


@pytest.mark.gpu
def test_a_scipy_matrix_follows_the_inputs_to_the_gpu():
    sparse = pytest.importorskip("scipy.sparse")
    mask = BlockMask.from_bsr(sparse.bsr_matrix(element_mask(), blocksize=(4, 5)))
    q, k, v = (as_tensor(x).cuda() for x in qkv())
    expected = reference.attention(q, k, v, mask=element_mask()[None, None])
    assert_close(foveal.attention(q, k, v, mask=mask), expected)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dtype", ["bool", "float32"])
def test_a_torch_sparse_tensor(dtype):
    dense = torch.from_numpy(element_mask().astype(dtype))
    for matrix in (dense.to_sparse_bsr((4, 5)), dense.to_sparse_csr()):
        assert_masks_as(BlockMask.from_bsr(matrix), element_mask())
    with pytest.raises(TypeError, match=r"sparse_coo.*to_sparse_bsr"):
        BlockMask.from_bsr(dense.to_sparse())
    with pytest.raises(ValueError, match=r"^block is given with a sparse matrix"):
        BlockMask.from_bsr(dense.to_sparse_csr(), block=4)


VIDEO = {"grid": (5, 3, 6), "topk": 2}


@pytest.mark.parametrize("shape", [None, (), (16,), (2, 1), (90, 1, 1), (2, 1, 2, 16)], ids=str)
def test_a_gate_broadcasts_in_any_way(convert, shape):
    inputs = qkv((2, 90), (2, 90), heads=2, head_dim=16, dtype="float32")
    values = np.array(np.random.default_rng(1).standard_normal(shape or ()), np.float32)
    gate = float(values) if shape is None else convert(values)
    out, blocks = foveal.video_sparse_attention(
        *map(convert, inputs), **VIDEO, gate=gate, return_blocks=True
    )
    expected, chosen = reference.video_sparse_attention(
        *inputs, **VIDEO, gate=values, return_blocks=True
    )
    assert type(out) is type(blocks) is type(convert(values))
    assert dtype_name(blocks.dtype) == "int32"
    assert_same(bare(blocks), chosen)
    assert_close(bare(out), expected, "float32")


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_gate_whose_channels_are_not_adjacent(kind):
    q, k, v = map(KINDS[kind], qkv((1, 90), (1, 90), heads=2, head_dim=16, dtype="float32"))
    gate = v.reshape(1, 90, 16, 2).swapaxes(2, 3)
    out = foveal.video_sparse_attention(q, k, v, **VIDEO, gate=gate)
    assert_close(out, reference.video_sparse_attention(q, k, v, **VIDEO, gate=gate), "float32")


@pytest.mark.parametrize(("sparsity", "topk"), [(0, 10), (0.7, 4), (0.75, 3), (0.8, 2), (1, 1)])
def test_sparsity_is_rounded_in_python_floats(sparsity, topk):
    """1 - 0.7 is a little over 0.3, and checkpoints were trained with that."""
    q, k, v = qkv((1, 40), (1, 40), head_dim=8)
    options = {"grid": (40, 1, 1), "sparsity": sparsity, "return_blocks": True}
    assert foveal.video_sparse_attention(q, k, v, **options)[1].shape == (1, 4, 10, topk)


@pytest.mark.parametrize(("short", "name"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_fp8_of_each_kind(convert, short, name):
    inputs = qkv()
    quantized = [foveal.quantize(convert(x), short) for x in inputs]
    real = []
    for x, (data, scale) in zip(inputs, quantized, strict=True):
        assert type(data) is type(scale) is type(convert(x))
        assert dtype_name(data.dtype) == name
        expected_data, expected_scale = reference.quantize(x, short)
        assert_same(bare(data), expected_data)
        assert_same(bare(scale), expected_scale)
        real.append(expected_data * expected_scale)
    out = foveal.attention(*quantized)
    assert dtype_name(out.dtype) == "bfloat16"
    assert_close(bare(out), reference.attention(*real))


def test_numbers_and_absent_scales(convert):
    q, k, v = (foveal.quantize(convert(x), scale=0.5) for x in qkv())
    assert bare(q.scale) == 0.5
    stored = [reference.to_numpy(bare(x.data)) for x in (q, k, v)]
    out = foveal.attention(Quantized(q.data, 0.25), k.data, Quantized(v.data, np.float32(3)))
    assert_close(bare(out), reference.attention(stored[0] / 4, stored[1], stored[2] * 3))
    out = foveal.attention(q.data, k.data, v.data)
    assert dtype_name(out.dtype) == "bfloat16"
    assert_close(bare(out), reference.attention(*stored))


@pytest.mark.parametrize("shape", [(), (4, 1), (40, 1, 1), (2, 40, 4, 1)], ids=str)
def test_a_given_scale_broadcasts_in_any_way(shape):
    x = qkv()[0]
    scale = np.array(np.random.default_rng(0).uniform(0.01, 1, shape), np.float32)
    for given in (scale, np.broadcast_to(scale, x.shape)):
        quantized = foveal.quantize(x, scale=given)
        assert quantized.scale is given
        assert_same(quantized.data, reference.quantize(x, scale=scale)[0])


def test_quantize_fills_the_callers_buffers(back_end):
    x = back_end.qkv()[0]
    buffers = foveal.quantize(back_end.qkv(seed=1)[0], "e5m2", per="batch_head")
    result = foveal.quantize(x, "e5m2", per="batch_head", out=buffers)
    expected = reference.quantize(x, "e5m2", per="batch_head")
    for returned, buffer, values in zip(result, buffers, expected, strict=True):
        assert returned is buffer
        assert_same(buffer, values)


@pytest.mark.parametrize("per", ["tensor", "head", "batch_head"])
@pytest.mark.parametrize("shape", [(0, 5, 3, 16), (2, 0, 3, 16), (2, 5, 0, 16)], ids=str)
def test_nothing_to_quantize_gives_the_smallest_scale(back_end, shape, per):
    data, scale = foveal.quantize(back_end.put(np.zeros(shape, np.float16)), per=per)
    assert tuple(data.shape) == shape
    assert_same(scale, reference.quantize(np.zeros(shape), per=per)[1])
