"""Gradients through torch's autograd. `foveal check` covers the backward kernels themselves."""

import gc

import pytest

from autograd_support import assert_same_gradients, dtype_on, plain_attention
from torch_support import coin_flips, gaussians, integers, on_each_device, torch

# isort: split
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import BlockMask, State, _library
from foveal.compat import fastvideo_kernel, flash_attn, flash_attn_interface


def qkv(device, rows=70, keys=50, heads=4, kv_heads=2, batch=2):
    shapes = (batch, rows, heads, 64), *[(batch, keys, kv_heads, 64)] * 2
    return gaussians(device, *shapes, dtype=dtype_on(device))


def learned(tensors):
    return [x.requires_grad_() for x in tensors]


def spread(keep, block, rows, keys):
    return keep.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :rows, :keys]


@on_each_device
@pytest.mark.parametrize(
    "results", [slice(0, 1), slice(1, 2), slice(2)], ids=["out", "lse", "both"]
)
def test_attention_with_sinks(device, results):
    sinks, bias = gaussians(device, (4,), (1, 4, 70, 50), dtype=torch.float32, seed=1)
    q, k, v = qkv(device)
    options = {"causal": True, "scale": 0.1, "softcap": 3.0}

    def ours(q, k, sinks):
        return foveal.attention(q, k, v, sinks=sinks, mask=bias, return_lse=True, **options)[
            results
        ]

    def formula(q, k, sinks):
        return plain_attention(q, k, v.double(), sinks=sinks, bias=bias, **options)[results]

    assert_same_gradients(ours, formula, [q, k, sinks], None if device == "cpu" else 1e-2)


@on_each_device
def test_a_block_mask_with_empty_rows_and_an_fp32_output(device):
    keep = coin_flips(device, (2, 4, 5, 4), 0.4)
    keep[:, :, 1] = False
    mask = BlockMask.from_blocks(keep, block=16)
    assert_same_gradients(
        lambda *x: foveal.attention(*x, mask=mask, return_lse=True, out_dtype="float32"),
        lambda *x: plain_attention(*x, visible=spread(keep, 16, 70, 50)),
        qkv(device),
    )


@on_each_device
def test_states_and_merges_train_as_one_attention(device):
    """Causal rows 0 to 19 see no key at all, and rows up to 49 none of the last part."""

    def in_parts(q, k, v, sinks=None):
        def part(function, first, end, **options):
            keys = k[:, first:end], v[:, first:end]
            return function(q, *keys, causal=True, q_offset=-20 - first, **options)

        early = [part(foveal.attention_state, 0, 10), part(foveal.attention_state, 10, 30)]
        last = part(foveal.attention, 30, 50, return_lse=True, out_dtype="float32")
        state = foveal.merge([foveal.merge(early), State.from_output(*last)], sinks=sinks)
        return state.out, state.lse

    def whole(q, k, v, sinks=None):
        return plain_attention(q, k, v, causal=True, sinks=sinks)

    inputs, sinks = qkv(device), gaussians(device, (4,), dtype=torch.float32)
    assert_same_gradients(in_parts, whole, inputs)
    assert_same_gradients(in_parts, whole, inputs + sinks, None if device == "cpu" else 1e-2)


@pytest.mark.parametrize("normalised", [False, True])
def test_a_states_own_members_carry_the_gradient(normalised):
    def by_hand(q, k, v):
        if normalised:
            state = State.from_output(*foveal.attention(q, k, v, return_lse=True))
        else:
            state = foveal.attention_state(q, k, v)
        return state.acc / state.row_sum[..., None], state.row_max + state.row_sum.log()

    assert_same_gradients(by_hand, plain_attention, qkv("cpu"))


@pytest.mark.parametrize("empty", [-torch.inf, torch.inf])
def test_an_empty_row_of_a_merged_state_may_hold_nan(empty):
    outs = gaussians("cpu", *[(3, 2, 8)] * 2, dtype=torch.float32)
    lses = gaussians("cpu", *[(3, 2)] * 2, dtype=torch.float32)
    outs[0][:2], lses[0][:2] = torch.nan, empty
    outs[1][:1], lses[1][:1] = torch.nan, empty
    leaves = learned(outs + lses)
    state = foveal.merge(map(State.from_output, outs, lses))
    weights = [torch.ones(3, 2, 8), torch.ones(3, 2)]
    for weight in weights:
        weight[0] = torch.nan
    d_first, d_second, d_first_lse, d_second_lse = torch.autograd.grad(
        [state.out, state.lse], leaves, weights
    )
    for zeros in (d_first[:2], d_first_lse[:2], d_second[0], d_second_lse[0]):
        assert (zeros == 0).all()
    torch.testing.assert_close(d_second[1], torch.ones(2, 8))
    torch.testing.assert_close(d_second_lse[1], torch.ones(2))


def plain_video(q, k, v, gate, tile_of, blocks):
    """`tile_of` has each token's tile."""
    members = torch.nn.functional.one_hot(tile_of).double()
    means = (torch.einsum("lt,blhd->bthd", members / members.sum(0), x) for x in (q, k, v))
    keep = torch.nn.functional.one_hot(blocks.long(), members.shape[1]).any(-2)
    fine, _ = plain_attention(q, k, v, visible=keep[:, :, tile_of][..., tile_of])
    return gate * plain_attention(*means)[0][:, tile_of] + fine


@on_each_device
@pytest.mark.parametrize("gate_shape", [(2, 210, 4, 64), (4, 1), (64,), None])
def test_video_sparse_attention(device, gate_shape):
    t, h, w = (torch.arange(side, device=device) // 4 for side in (5, 6, 7))
    tile_of = (4 * t[:, None, None] + 2 * h[:, None] + w).flatten()
    inputs = qkv(device, 210, 210)
    options = {"grid": (5, 6, 7), "topk": 3}
    _, blocks = foveal.video_sparse_attention(*inputs, return_blocks=True, **options)
    if gate_shape:
        inputs += gaussians(device, gate_shape, dtype=dtype_on(device), seed=1)
    assert_same_gradients(
        lambda q, k, v, gate=0.5: foveal.video_sparse_attention(q, k, v, gate=gate, **options),
        lambda q, k, v, gate=0.5: plain_video(q, k, v, gate, tile_of, blocks),
        inputs,
        None if device == "cpu" else 1e-2,
    )


@on_each_device
def test_fastvideos_functions_train(device):
    inputs = [x.transpose(1, 2).contiguous() for x in qkv(device, 128, 128, 2, 2, batch=1)]
    sizes, offsets = integers([64, 64], device), integers([0, 128], device)
    lists, counts = integers([[[[1], [0]]] * 2], device), integers([[[1, 1]] * 2], device)
    keep = torch.nn.functional.one_hot(lists[..., 0].long()).bool()
    tile_of = torch.arange(128, device=device) // 64

    def ours(q, k, v):
        out, lse = fastvideo_kernel.block_sparse_attn(q, k, v, keep, sizes)
        whole = fastvideo_kernel.video_sparse_attn(q, k, v, sizes, sizes, 2, 64, v)
        assert all(x.is_contiguous() for x in (out, lse, whole))
        packed = [x[0].transpose(0, 1) for x in (q, k, v)]
        pattern = offsets, offsets, [lists], [counts], [sizes]
        return out, lse, whole, fastvideo_kernel.block_sparse_attn_varlen(*packed, *pattern)

    def formula(*tensors):
        q, k, v = (x.transpose(1, 2) for x in tensors)
        out, lse = plain_attention(q, k, v, visible=spread(keep, 64, 128, 128))
        whole = plain_video(q, k, v, v, tile_of, torch.cat([lists, 1 - lists], -1))
        return out.transpose(1, 2), lse.mT, whole.transpose(1, 2), out[0]

    assert_same_gradients(ours, formula, inputs, None if device == "cpu" else 1e-2)


@on_each_device
def test_flash_attention_3_trains_on_packed_sequences(device):
    q_offsets, k_offsets = integers([0, 30, 70], device), integers([0, 5, 50], device)
    visible = torch.block_diag(torch.ones(30, 5), torch.ones(40, 45)).to(device)

    def ours(q, k, v):
        return flash_attn_interface.flash_attn_varlen_func(
            q[0], k[0], v[0], q_offsets, k_offsets, 40, 45, return_attn_probs=True
        )

    def formula(q, k, v):
        out, lse = plain_attention(q, k, v, visible=visible)
        return out[0], lse[0].T

    assert_same_gradients(ours, formula, qkv(device, batch=1))


LAYERS = {
    "dense": lambda x, **options: foveal.attention(x, x, x, causal=True, **options),
    "video": lambda x, **options: foveal.video_sparse_attention(
        x, x, x, grid=(5, 6, 7), topk=3, gate=x, **options
    ),
}


@on_each_device
@pytest.mark.parametrize("layer", LAYERS)
def test_d_out_may_have_any_strides(device, layer):
    (x,) = learned(qkv(device, 210)[:1])
    out = LAYERS[layer](x, deterministic=True)
    for d_out in (x[0, 0, 0, 0], x[0, 0, 0], x[..., :1], x.mT.contiguous().mT):
        d_out = d_out.detach().expand(out.shape)
        (actual,) = torch.autograd.grad(out, x, d_out, retain_graph=True)
        (expected,) = torch.autograd.grad(out, x, d_out.contiguous(), retain_graph=True)
        assert torch.equal(actual, expected)


@pytest.fixture
def deterministic_flags(monkeypatch):
    """What each backward pass of `attention` tells C++."""
    flags, direct = [], _library.current.direct["attention_backward"]

    def spy(call, *others, **more):
        flags.append(call["deterministic"])
        return direct(call, *others, **more)

    monkeypatch.setitem(_library.current.direct, "attention_backward", spy)
    yield flags
    torch.use_deterministic_algorithms(False)


def test_determinism_is_decided_when_the_backward_runs(deterministic_flags):
    q, k, v = learned(qkv("cpu", 9, 9))
    compiled = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    for function, before, during in ((foveal.attention, False, True), (compiled, True, False)):
        torch.use_deterministic_algorithms(before)
        out = function(q, k, v)
        for setting in (during, before):
            torch.use_deterministic_algorithms(setting)
            torch.autograd.grad(function(q, k, v) if setting == before else out, q, q.detach())
    assert deterministic_flags == [True, False, False, True]


@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface])
def test_the_drop_ins_honour_deterministic(module, deterministic_flags):
    q, k, v = learned(qkv("cpu", 9, 9))
    offsets = integers([0, 9], "cpu")
    for wanted in (True, False):
        module.flash_attn_func(q, k, v, deterministic=wanted).sum().backward()
        arguments = q[0], k[0], v[0], offsets, offsets, 9, 9
        module.flash_attn_varlen_func(*arguments, deterministic=wanted).sum().backward()
    assert deterministic_flags == [True, True, False, False]


def memory_in_use(device):
    """On the CPU, what Python can see."""
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.layout == torch.strided)
    return sum(x.nbytes for x in tensors)


# A GPU's autograd thread can hold its last tensor for a moment after the step returns.
@on_each_device
@torch.autograd.set_multithreading_enabled(False)
def test_checkpointed_steps_leave_no_memory_behind(device):
    (x,) = learned(qkv(device, 9 * 14 * 14, heads=1, batch=1)[:1])

    def layer(x):
        return foveal.video_sparse_attention(
            x, x, x, grid=(9, 14, 14), topk=2, gate=x, deterministic=True
        ).tanh()

    def step(run):
        hidden = x
        for _ in range(4):
            hidden = run(hidden)
        return torch.autograd.grad(hidden.sum(), x)[0]

    expected = step(layer)
    assert torch.equal(step(lambda x: checkpoint(layer, x, use_reentrant=False)), expected)
    gc.collect()
    gc.disable()  # a cycle would keep a step's tensors
    try:
        start = memory_in_use(device)
        for _ in range(3):
            step(lambda x: checkpoint(layer, x, use_reentrant=False))
            assert memory_in_use(device) == start
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "layer",
    [*LAYERS.values(), lambda x: foveal.merge([State.from_output(x, x[..., 0])]).acc],
    ids=[*LAYERS, "merge"],
)
def test_a_second_derivative_is_refused(layer):
    (x,) = learned(qkv("cpu", 210)[:1])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_training_may_follow_a_call_in_inference_mode():
    matrix = pytest.importorskip("scipy.sparse").eye(64, format="csr")
    mask, (x,) = BlockMask.from_bsr(matrix), learned(qkv("cpu", 64)[:1])

    def layers():
        sizes = fastvideo_kernel.build_vsa_metadata((64, 1, 1), (64, 1, 1), "cpu")
        sizes = [sizes["variable_block_sizes"]] * 2
        video = fastvideo_kernel.video_sparse_attn_bshd(x, x, x, *sizes, 1)
        return video + foveal.attention(x, x, x, mask=mask)

    with torch.inference_mode():
        layers()
    assert torch.autograd.grad(layers().sum(), x)[0].isfinite().all()


def test_merge_does_not_fold_a_batch_into_a_packed_state():
    batched = foveal.attention_state(*qkv("cpu", 9, 9))
    packed = State(batched.acc[0], batched.row_max[0], batched.row_sum[0])
    with pytest.raises(ValueError, match=r"^states\[1\]\.acc has shape \[2, 9, 4, 64\]"):
        foveal.merge([packed, batched])


def test_a_tangent_is_refused():
    q, k, v = qkv("cpu", 9, 9)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"^v has a tangent"):
        foveal.attention(q, k, torch._make_dual(v, k, level=0))


def test_what_gets_no_gradient_is_refused():
    q, k, v = qkv("cpu", 9, 9)
    number, one = torch.nn.Parameter(torch.ones(1, 1, 1, 1)), integers([1], "cpu")
    fp8, cache = foveal.quantize(q), k[:, :8]
    calls = {
        "alibi_slopes .* only q, k, v, mask": lambda: foveal.attention(
            q, k, v, alibi_slopes=number.flatten().repeat(4)
        ),
        "v_scale .* FP8": lambda: foveal.attention(fp8, fp8, foveal.Quantized(fp8.data, number)),
        "sinks .* FP8": lambda: foveal.attention(fp8, fp8, fp8, sinks=number.flatten().repeat(4)),
        "x .* quantize has no": lambda: foveal.quantize(q * number),
        "q .* paged_attention has no": lambda: foveal.paged_attention(
            (q * number)[0, :1], cache, cache, one[None], one
        ),
    }
    for message, call in calls.items():
        with pytest.raises(NotImplementedError, match=f"^{message}"):
            call()
        with torch.no_grad():
            call()
