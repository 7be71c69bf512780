"""The fine stage's output, which a forward call can keep for the backward pass."""

import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16

import foveal
from foveal import reference
from foveal.check.case import ALIGNED_GAPS, UNALIGNED, gaussian
from foveal.check.memory import Placed
from support import assert_close, assert_refuses, assert_same, zeros
from torch_support import as_tensor, on_each_device, torch

# isort: split
import foveal.compat.fastvideo_kernel as fastvideo

GRID = {"grid": (4, 5, 8)}
D_Q_BOUND = 2.5e-2  # the fine stage alone errs by 2e-2 on keys and values with a mean of 1


def large_gates(tokens, heads=1, head_dim=128):
    """d_out, q, k, v and the gate."""
    normals = gaussian(np.random.default_rng(0), (5, 1, tokens, heads, head_dim), "float32")
    normals[2:4] += 1
    normals[4] *= 30
    return list(normals.astype(bfloat16))


def assert_gradients(actual, arrays, **options):
    expected = reference.video_sparse_attention_backward(*arrays[:4], gate=arrays[4], **options)
    errors = [reference.relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert errors[0] < D_Q_BOUND
    assert np.max(errors[1:]) < 6e-3, errors


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(
    ("padded", "head_dim", "layout"), [(False, 128, ALIGNED_GAPS), (True, 40, UNALIGNED)]
)
def test_a_call_keeps_it_and_the_backward_pass_needs_no_out(back_end, padded, head_dim, layout):
    arrays = large_gates(192 if padded else 160, 2, head_dim)
    d_out, q, k, v, gate = map(back_end.put, arrays)
    sizes = back_end.put([64, 33, 50])
    tiling = {"q_block_sizes": sizes, "kv_block_sizes": sizes} if padded else GRID
    fine = Placed.poisoned(back_end.device, arrays[1].shape, bfloat16, layout)
    out, lse, blocks = foveal.video_sparse_attention(
        q, k, v, topk=2, gate=gate, fine=fine.array, return_lse=True, return_blocks=True, **tiling
    )
    assert_same(out, foveal.video_sparse_attention(q, k, v, topk=2, gate=gate, **tiling))
    tiling = tiling | {"blocks": blocks}
    assert_close(fine.read("fine"), reference.video_sparse_attention(q, k, v, gate=0, **tiling))

    out[...] = np.nan
    gradients = foveal.video_sparse_attention_backward(
        d_out, q, k, v, out, lse, fine=fine.array, gate=gate, **tiling
    )
    assert_gradients(gradients, arrays, **tiling)


@pytest.mark.parametrize(
    ("fine", "error"),
    [(zeros(1, 160, 1, 8), ValueError), (zeros(1, 160, 1, 16, dtype="f"), TypeError)],
)
def test_a_wrong_buffer_is_refused(back_end, fine, error):
    arguments = dict.fromkeys(("q", "k", "v", "out"), zeros(1, 160, 1, 16))
    arguments |= {"fine": fine, "topk": 1, **GRID}
    assert_refuses(back_end, foveal.video_sparse_attention, arguments, error, "^fine ")


def native(q, k, v, gate):
    return foveal.video_sparse_attention(q, k, v, grid=(4, 4, 8), topk=2, gate=gate)


def drop_in(q, k, v, gate):
    sizes = torch.full((2,), 64, device=q.device)
    return fastvideo.video_sparse_attn_bshd(q, k, v, sizes, sizes, 2, 64, gate)


BOTH_TILES = {"blocks": np.array([[[[0, 1], [0, 1]]]])}
TILINGS = {
    native: {"grid": (4, 4, 8)},
    drop_in: {"q_block_sizes": np.full(2, 64), "kv_block_sizes": np.full(2, 64)},
}


@on_each_device
@pytest.mark.parametrize(("layer", "compiled"), [(native, False), (native, True), (drop_in, False)])
def test_autograd_has_an_accurate_d_q(device, layer, compiled):
    arrays = large_gates(128)
    d_out, *inputs = (as_tensor(x).to(device) for x in arrays)
    leaves = [x.requires_grad_() for x in inputs]
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    gradients = torch.autograd.grad(run(*leaves), leaves, d_out)
    assert_gradients(gradients, arrays, **BOTH_TILES, **TILINGS[layer])


def test_autograd_saves_it_in_place_of_out():
    _, *inputs = map(as_tensor, large_gates(128))
    out = native(*(x.requires_grad_() for x in inputs))
    loss, memory = out.sum(), weakref.ref(out.untyped_storage())
    del out
    assert memory() is None
    loss.backward()


def test_jax_has_an_accurate_d_q():
    jax = pytest.importorskip("jax")
    import foveal.jax

    def layer(q, k, v, gate):
        return foveal.jax.video_sparse_attention(q, k, v, topk=2, gate=gate, **TILINGS[native])

    arrays = large_gates(128)
    d_out, *inputs = map(jax.numpy.asarray, arrays)
    gradients = jax.vjp(layer, *inputs)[1](d_out)
    assert_gradients(gradients, arrays, **BOTH_TILES, **TILINGS[native])
    with pytest.raises(TypeError, match=r"^fine must be None"):
        foveal.jax.video_sparse_attention(*inputs[:3], topk=2, fine=d_out, **TILINGS[native])
