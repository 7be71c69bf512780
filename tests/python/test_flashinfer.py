"""The FlashInfer drop-in."""

import math

import numpy as np
import pytest

import foveal
from foveal import reference
from support import assert_close, assert_lse_close, assert_same
from torch_support import (
    assert_does_not_synchronise,
    coin_flips,
    gaussians,
    integers,
    parameters_of,
    torch,
)

# isort: split
from foveal.compat import flashinfer

prefill = flashinfer.prefill.single_prefill_with_kv_cache
Wrapper = flashinfer.sparse.BlockSparseAttentionWrapper

SCALES = "scale_q=None scale_k=None scale_v=None"
SIGNATURES = {
    flashinfer.single_prefill_with_kv_cache: (
        f"q k v {SCALES} o_dtype=None custom_mask=None packed_custom_mask=None causal=False "
        "kv_layout='NHD' pos_encoding_mode='NONE' use_fp16_qk_reduction=False sm_scale=None "
        "window_left=-1 logits_soft_cap=None rope_scale=None rope_theta=None backend='auto' "
        "return_lse=False kv_cache_sf=None k_scale=None v_scale=None"
    ),
    flashinfer.BlockSparseAttentionWrapper: "float_workspace_buffer backend='auto'",
    Wrapper.plan: (
        "self indptr indices M N R C num_qo_heads num_kv_heads head_dim mask=None packed_mask=None "
        "causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False logits_soft_cap=None "
        "sm_scale=None rope_scale=None rope_theta=None q_data_type='float16' kv_data_type=None "
        "o_data_type='float16' non_blocking=True block_mask=None kv_block_lens=None "
        "q2k_indices=None q2k_num=None kv_splits=None use_clc=None q_scale=None k_scale=None "
        "v_scale=None"
    ),
    Wrapper.run: f"self q k v {SCALES} out=None lse=None return_lse=False enable_pdl=None",
    flashinfer.merge_state: "v_a s_a v_b s_b",
    flashinfer.cascade.merge_state_in_place: "v s v_other s_other mask=None",
    flashinfer.merge_states: "v s",
}

# Three block rows, of which the last is short, over seven columns.
M, N, R, C = 13, 21, 5, 3
BLOCK_ROWS = [[6, 0, 3], [], [2, 5, 1, 4]]


def tensors(device, queries=M, keys=N):
    return gaussians(device, (queries, 4, 64), *[(keys, 2, 64)] * 2, dtype=torch.half)


def assert_attends(results, q, k, v, bound="float16", **options):
    expected = reference.attention_state(q[None], k[None], v[None], **options)
    assert_close(results[0], expected.out[0], bound)
    assert_lse_close(results[1] * math.log(2), expected.lse[0])


def packed_bits(mask):
    return np.packbits(mask.cpu().numpy(), bitorder="little")


def planned(device, backend="auto", **options):
    wrapper = Wrapper(torch.empty(16, dtype=torch.uint8, device=device), backend)
    indptr = torch.tensor(np.cumsum([0, *map(len, BLOCK_ROWS)])).int()
    indices = torch.tensor(np.concatenate(BLOCK_ROWS), device=device).int()
    wrapper.plan(indptr, indices, M, N, R, C, 4, 2, 64, **options)
    indices.zero_()  # the plan has its own copy
    return wrapper


def gathered_mask(sees):
    """`sees(block row, row in it, its height, its list's length)` picks places in the list."""
    visible = np.zeros((1, 1, M, N), bool)
    for query in range(M):
        block_row, row = divmod(query, R)
        keys = np.array([c * C + t for c in BLOCK_ROWS[block_row] for t in range(C)], int)
        places = sees(block_row, row, min(R, M - block_row * R), len(keys))
        visible[0, 0, query, keys[places]] = True
    return visible


WHOLE_BLOCKS = gathered_mask(lambda *_: slice(None))


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_parameters_are_the_peers(function):
    assert parameters_of(function) == SIGNATURES[function]


def test_prefill_options_in_both_layouts(device):
    q, k, v = tensors(device, 90, 70)
    options = {"causal": True, "sm_scale": 0.2, "window_left": 30}
    ours = {"causal": True, "scale": 0.2, "window": (30, 0)}
    assert_attends(prefill(q, k, v, return_lse=True, backend="fa2", **options), q, k, v, **ours)
    heads_first = (x.transpose(0, 1).contiguous() for x in (k, v))
    results = flashinfer.single_prefill_with_kv_cache_return_lse(q, *heads_first, kv_layout="HND")
    assert_attends(results, q, k, v)


def test_prefill_with_a_cap_and_scalar_k_and_v_scales(device):
    q, k, v = tensors(device)
    out = prefill(q, k, v, o_dtype=torch.bfloat16, logits_soft_cap=2.0, k_scale=1.5, v_scale=0.3)
    real = (q[None], 1.5 * k[None].double(), 0.3 * v[None].double())
    assert out.dtype == torch.bfloat16
    assert_close(out, reference.attention(*real, softcap=2.0)[0])


def test_a_custom_mask_replaces_causal_but_not_the_window(device):
    q, k, v = tensors(device)
    mask = coin_flips(device, (M, N), 0.5)
    options = {"causal": True, "window_left": 6, "return_lse": True}
    ours = {"mask": mask[None, None], "window": (6, -1)}
    assert_attends(prefill(q, k, v, custom_mask=mask, **options), q, k, v, **ours)
    packed = torch.tensor(packed_bits(mask), device=device)
    results = prefill(q, k, v, custom_mask=~mask, packed_custom_mask=packed, **options)
    assert_attends(results, q, k, v, **ours)


def test_fp8_scales_of_each_form(device):
    q, k, v = tensors(device, 100, 200)
    q, k = (foveal.quantize(x) for x in (q, k))
    v = foveal.quantize(v, scale=0.02)
    out = prefill(q.data, k.data, v.data, q.scale.flatten(), k.scale.flatten(), 0.02, torch.half)
    assert_close(
        out, reference.attention(*(reference.dequantize(x)[None] for x in (q, k, v)))[0], "e4m3"
    )
    assert out.dtype == torch.half


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_16_bit_queries_on_fp8_keys_and_values(device, dtype):
    q, k, v = tensors(device)
    k, v = k.to(dtype), v.to(dtype)
    results = prefill(q, k, v, return_lse=True, k_scale=0.5, v_scale=0.25)
    assert_attends(results, q, k.double() * 0.5, v.double() * 0.25)
    results = planned(device, kv_data_type=dtype).run(q, k, v, return_lse=True)
    assert_attends(results, q, k.double(), v.double(), mask=WHOLE_BLOCKS)


def test_scales_of_an_fp8_cache_need_fp8_queries():
    q, k, v = tensors("cpu")
    with pytest.raises(ValueError, match=r"^scale_k and scale_v need an FP8 q"):
        prefill(q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn), scale_k=0.5)


def test_the_wrapper_serves_many_runs_and_fills_buffers(device):
    wrapper = planned(device, sm_scale=0.2)
    q, k, v = tensors(device)
    assert_attends(wrapper.run(q, k, v, return_lse=True), q, k, v, mask=WHOLE_BLOCKS, scale=0.2)
    out, lse = torch.full_like(q, torch.nan), torch.full((M, 4), torch.nan, device=device)
    assert wrapper.run(q, v, k, out=out, lse=lse) is out
    assert_attends((out, lse), q, v, k, mask=WHOLE_BLOCKS, scale=0.2)

    capped = reference.attention(q[None], k[None], v[None], mask=WHOLE_BLOCKS, softcap=9.0)
    assert_close(wrapper.forward(q, k, v, logits_soft_cap=9.0), capped[0])


def test_the_wrappers_output_is_fp16_unless_planned_otherwise():
    q, k, v = (x.bfloat16() for x in tensors("cpu"))
    assert planned("cpu", q_data_type="bfloat16").run(q, k, v).dtype == torch.half
    assert planned("cpu", q_data_type=q.dtype, o_data_type=q.dtype).run(q, k, v).dtype == q.dtype


@pytest.mark.parametrize(
    "backend", ["vsa_sm100_blk128", "vsa_sm100_blk64", "vsa_sm120_blk64", "vsa_blackwell", "cake"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_vsa_back_ends_give_a_natural_lse_and_the_inputs_type(device, backend, dtype):
    q, k, v = (x.to(dtype) for x in tensors(device))
    out, lse = planned(device, backend, kv_splits="auto", use_clc=True).run(
        q, k, v, return_lse=True
    )
    expected = reference.attention_state(q[None], k[None], v[None], mask=WHOLE_BLOCKS)
    assert out.dtype == planned(device, "cutile").run(q, k, v).dtype == dtype
    assert_close(out, expected.out[0])
    assert_lse_close(lse, expected.lse[0])


@pytest.mark.parametrize("form", ["lists", "counted lists", "bsr", "a mask for each KV head"])
def test_other_forms_of_a_pattern_with_short_blocks(device, form):
    q, k, v = tensors(device)
    lists = gaussians(device, (4, 3, 7))[0].argsort(-1)[..., :4].int()
    counts, sizes = lists[..., 0] % 4 + 1, integers([3, 1, 2, 3, 3, 2, 1], device)
    keep = torch.zeros(4, 3, 7, dtype=torch.bool, device=device).scatter_(2, lists.long(), True)
    pattern, options = (None, None), {"q2k_indices": lists}
    if form == "counted lists":
        is_listed = torch.arange(4, device=device) < counts[..., None]
        keep.scatter_(2, lists.long(), is_listed)
        options = {"q2k_indices": lists.where(is_listed, -1), "q2k_num": counts}
    elif form == "bsr":
        pattern, options = (integers([0, 4, 8, 12], device), lists[0].flatten()), {}
        keep = keep[[0] * 4]
    elif form == "a mask for each KV head":
        keep, options = keep[[0, 0, 1, 1]], {"block_mask": keep[:2]}
    wrapper = Wrapper(q, "cake")
    wrapper.plan(*pattern, M, N, R, C, 4, 2, 64, kv_block_lens=sizes, **options)
    is_real = (torch.arange(C, device=device) < sizes[:, None]).flatten()
    k[~is_real] = v[~is_real] = torch.nan
    visible = keep.repeat_interleave(R, 1).repeat_interleave(C, 2)[:, :M] & is_real
    expected = reference.attention(q[None], k[None], v[None], mask=visible[None])
    assert_close(wrapper.run(q, k, v), expected[0], "float16")


def test_sage_scales_go_by_query_by_16_keys_and_by_channel(device):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in tensors(device))
    shapes = (1, 4, M), (1, 2, 2), (2, 64)
    q_scale, k_scale, v_scale = (x.float().abs() + 0.25 for x in gaussians(device, *shapes))
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    out = planned(device, "vsa_sm100_blk64", q_data_type=q.dtype, **scales).run(q, k, v)
    by_key = k_scale[0, :, torch.arange(N, device=device) // 16]
    real = (
        q.double() * q_scale[0].T[..., None],
        k.double() * by_key.T[..., None],
        v.double() * v_scale,
    )
    expected = reference.attention(*(x[None] for x in real), mask=WHOLE_BLOCKS)
    assert out.dtype == torch.bfloat16
    assert reference.relative_error(out, expected[0]) < 1e-2
    with pytest.raises(TypeError, match=r"^k_scale must be a torch\.Tensor"):
        planned(device, q_scale=q_scale)


def test_the_wrappers_causal_counts_places_in_the_gathered_list(device):
    q, k, v = tensors(device)
    mask = gathered_mask(lambda _, row, height, n: np.arange(n) <= row + n - height)
    assert_attends(planned(device, causal=True).run(q, k, v, return_lse=True), q, k, v, mask=mask)


def test_masks_inside_blocks_replace_causal(device):
    q, k, v = tensors(device)
    inner = coin_flips(device, (7, R, C), 0.5)
    side_by_side = [x.transpose(0, 1).flatten(1).cpu() for x in inner.split([3, 0, 4])]
    mask = gathered_mask(lambda block_row, row, *_: side_by_side[block_row][row].numpy())
    packed = torch.tensor(np.concatenate([packed_bits(x) for x in side_by_side]), device=device)
    for options in ({"mask": inner}, {"packed_mask": packed, "mask": ~inner}):
        results = planned(device, causal=True, **options).run(q, k, v, return_lse=True)
        assert_attends(results, q, k, v, mask=mask)


def test_a_pattern_for_each_head(device):
    q, k, v = tensors(device)
    keep = coin_flips(device, (4, 3, 7), 0.5)
    mask = reference.mask_from_blocks(keep[None], shape=(M, N), block=(R, C))
    results = planned(device, block_mask=keep).run(q, k, v, return_lse=True)
    assert_attends(results, q, k, v, mask=mask)


@pytest.mark.parametrize("causal", [False, True])
def test_a_pattern_without_blocks(device, causal):
    wrapper = Wrapper(torch.empty(0, device=device))
    indptr = torch.zeros(4, dtype=torch.int32, device=device)
    wrapper.begin_forward(indptr, indptr[:0], M, N, R, C, 4, 2, 64, causal=causal)
    out, lse = wrapper.run(*tensors(device), return_lse=True)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.gpu
def test_calls_do_not_synchronise(gpu):
    q, k, v = tensors("cuda")
    indptr, indices = torch.arange(4, device="cuda"), torch.arange(3, device="cuda")
    bits = torch.full((64,), 0xA5, dtype=torch.uint8, device="cuda")
    wrapper = Wrapper(bits)

    def work():
        first = prefill(q, k, v, packed_custom_mask=bits, return_lse=True)
        for options in ({"causal": True}, {"packed_mask": bits}):
            wrapper.plan(indptr, indices, M, N, R, C, 4, 2, 64, **options)
            flashinfer.merge_state_in_place(*first, *wrapper.run(q, k, v, return_lse=True))

    assert_does_not_synchronise(work)


def test_merges(device):
    q, k, v = tensors(device)
    a, b = (prefill(q, k[cut], v[cut], return_lse=True) for cut in np.s_[:8, 8:])
    bound = "bfloat16"  # the parts have been rounded already
    merged = flashinfer.merge_state(*a, *b)
    assert_attends(merged, q, k, v, bound)
    stacks = (torch.stack(pair, dim=1) for pair in zip(a, b, strict=True))
    assert_attends(flashinfer.merge_states(*stacks), q, k, v, bound)

    rows = torch.arange(M, device=device) % 2 == 0
    updated = [x.clone() for x in a]
    flashinfer.merge_state_in_place(*updated, *b, mask=rows)
    for after, before, whole in zip(updated, a, merged, strict=True):
        assert_same(after[rows], whole[rows])
        assert_same(after[~rows], before[~rows])


def test_merging_empty_results_is_empty_and_changes_no_other(device):
    def empty(*parts):
        v = torch.zeros(1, *parts, 1, 64, dtype=torch.half, device=device)
        return v, torch.full(v.shape[:-1], -torch.inf, device=device)

    in_place = empty()
    flashinfer.merge_state_in_place(*in_place, *empty())
    real = (
        gaussians(device, (1, 1, 64), dtype=torch.half)[0],
        torch.full((1, 1), 1.25, device=device),
    )
    for v, s in (
        in_place,
        flashinfer.merge_state(*empty(), *empty()),
        flashinfer.merge_states(*empty(3)),
    ):
        assert_same(v, empty()[0])
        assert_same(s, empty()[1])
        v, s = flashinfer.merge_state(v, s, *real)
        assert_same(v, real[0])
        assert_lse_close(s, real[1])


def test_hopper_is_recognised(device):
    assert flashinfer.utils.is_sm90a_supported(torch.device(device)) == (device == "cuda")


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("pos_encoding_mode", "ROPE_LLAMA", NotImplementedError),
        ("kv_cache_sf", torch.ones(1), NotImplementedError),
        ("kv_layout", "HDN", ValueError),
        ("scale_k", 0.5, ValueError),
        ("custom_mask", torch.ones(N, M), ValueError),
        ("packed_custom_mask", torch.ones(M * N // 8, dtype=torch.uint8), ValueError),
        ("packed_custom_mask", torch.ones(M * N), TypeError),
    ],
)
def test_bad_prefill_options(option, value, error):
    with pytest.raises(error, match=f"^{option} "):
        prefill(*tensors("cpu"), **{option: value})


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("pos_encoding_mode", "ALIBI", NotImplementedError),
        ("mask", torch.ones(7, C, R), ValueError),
        ("packed_mask", torch.ones(3, dtype=torch.uint8), ValueError),
        ("q_data_type", "halve", TypeError),
        ("o_data_type", torch.float8_e4m3fn, TypeError),
    ],
)
def test_bad_plan_options(option, value, error):
    with pytest.raises(error, match=f"^{option} "):
        planned("cpu", **{option: value})


def test_a_run_must_match_a_valid_plan():
    q, k, v = tensors("cpu")
    wrapper = Wrapper(torch.empty(0))
    with pytest.raises(ValueError, match=r"^indices must be from 0 to 6, got 7"):
        wrapper.plan(torch.arange(4), torch.tensor([0, 7, 1]), M, N, R, C, 4, 2, 64)
    with pytest.raises(ValueError, match="call plan before run"):
        wrapper.run(q, k, v)
    with pytest.raises(ValueError, match=r"^k must have shape \[21, 2, 64\], got \[18, 2, 64\]"):
        planned("cpu").run(q, k[3:], v[3:])
    with pytest.raises(TypeError, match=r"^q must be torch\.float16, as planned"):
        planned("cpu").run(q.bfloat16(), k, v)
