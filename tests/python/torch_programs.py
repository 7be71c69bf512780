"""Small programs that between them call every op and every drop-in.

Each is a function of tensors, and a function from a length to those tensors. The lengths are
multiples of 128 plus a little.
"""

from torch_support import coin_flips, gaussians, integers, torch

# isort: split
import foveal
from foveal import BlockMask, Quantized, State
from foveal.compat import (
    deep_gemm,
    fastvideo_kernel,
    fla,
    flash_attn,
    flash_attn_interface,
    flash_mla,
    flashinfer,
    vllm,
)

D = 64


def qkv(device, length, kv_heads=2):
    return gaussians(device, (1, length, 4, D), *[(1, length, kv_heads, D)] * 2)


def dense_inputs(device, length):
    blocks = -(-length // 32)
    return (
        *qkv(device, length),
        gaussians(device, (4,), dtype=torch.float32)[0],
        coin_flips(device, (1, 1, length, length), 0.5),
        coin_flips(device, (1, 4, blocks, blocks), 0.5),
        integers([0, 7, length], device),
    )


def dense(q, k, v, sinks, visible, keep, offsets):
    options = {"causal": True, "window": (40, None), "scale": 0.1, "softcap": 9.0, "sinks": sinks}
    out, lse = foveal.attention(q, k, v, mask=visible, return_lse=True, **options)
    near = foveal.attention_state(q, k, v, mask=BlockMask.from_blocks(keep, block=32))
    merged = foveal.merge([near, State.from_output(out, lse)], sinks=sinks)
    packed = flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 0, 0)
    heads_first = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    sdpa = foveal.scaled_dot_product_attention(*heads_first, visible[0, 0], enable_gqa=True)
    invariant = foveal.attention(q, k, v, causal=True, batch_invariant=True)
    return merged.out, merged.lse, packed, sdpa, invariant


def buffers(q, k, v, sinks, visible, keep, offsets):
    rows, length = keep.shape[2], q.shape[1]
    columns = torch.arange(rows, device=q.device)
    lists = BlockMask.from_indices(columns[None, None, :, None], kv_blocks=rows, block=32)
    diagonal = BlockMask.from_bsr(
        torch.arange(rows + 1, device=q.device), columns, shape=(length, length), block=32
    )
    out, lse = foveal.attention(q, k, v, mask=lists, return_lse=True, out=torch.empty_like(q))
    fp8 = foveal.quantize(q), foveal.quantize(k, scale=0.5), foveal.quantize(v, per="tensor")
    foveal.quantize(q * 2, out=fp8[0])
    foveal.quantize(k * 2, scale=0.5, out=fp8[1].data)
    low = foveal.attention(*fp8, q_offset=length - 9, causal=True, out_dtype=torch.float16)
    grads = foveal.attention_backward(q, q, k, v, out, lse, mask=diagonal, deterministic=True)
    more = [torch.empty_like(x) for x in (q, k, v)]
    foveal.attention_backward(q, q, k, v, out, lse, mask=lists, deterministic=True, grads=more)
    prefill = flashinfer.single_prefill_with_kv_cache(q[0], k[0], v[0], return_lse=True)
    third = flash_attn_interface.flash_attn_func(q, k, v, return_attn_probs=True)
    return out, low, *grads[:3], *more, *flashinfer.merge_state(*prefill, *prefill), *third


def video_inputs(device, length):
    tiles = length // 64
    sizes = integers([64, 20] * (tiles // 2), device)
    return *qkv(device, tiles * 64, kv_heads=4), gaussians(device, (4, 1), seed=1)[0], sizes


def video(q, k, v, gate, sizes):
    grid = (q.shape[1] // 32, 4, 8)
    out = foveal.video_sparse_attention(q, k, v, grid=grid, sparsity=0.5, gate=gate)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return out, fastvideo_kernel.video_sparse_attn(q, k, v, sizes, sizes, 2)


def video_buffers(q, k, v, gate, sizes):
    options = {"q_block_sizes": sizes, "kv_block_sizes": sizes, "gate": 0.5}
    out, lse, blocks = foveal.video_sparse_attention(
        q, k, v, topk=2, return_lse=True, return_blocks=True, out=torch.empty_like(q), **options
    )
    options |= {"blocks": blocks, "deterministic": True}
    grads = [torch.empty_like(x) for x in (q, k, v)]
    foveal.video_sparse_attention_backward(q, q, k, v, out, lse, grads=grads, **options)
    fresh = foveal.video_sparse_attention_backward(q, q, k, v, out, lse, **options)
    return out, blocks, *grads, *fresh


def paged_inputs(device, length):
    pages, tokens = -(-length // 128), length // 16
    tensors = gaussians(
        device, (tokens, 4, 128), (tokens, 2, 128), *[(pages, 128, 2, 128)] * 2, (pages, 128, 128)
    )
    indices = [list(range(pages))], [length], [0, tokens], list(range(length - tokens, length))
    return *tensors, *(integers(each, device) for each in indices)


def paged(q, k, k_cache, v_cache, index_cache, table, lengths, offsets, slots):
    foveal.append_kv(k, -k, k_cache, v_cache, slots)
    batch, rows = (table, lengths), {"cu_seqlens_q": offsets}
    blocks = foveal.select_blocks(k, index_cache, *batch, topk=2, **rows)
    sparse = foveal.paged_attention(q, k_cache, v_cache, *batch, blocks=blocks, **rows)
    fp8 = Quantized(k_cache.to(torch.float8_e4m3fn), 0.5)
    out = foveal.paged_attention(q, fp8, fp8, *batch, out=torch.empty_like(q), **rows)
    before, longest = lengths - q.shape[0], table.shape[1] * 128
    scores = vllm.minimax_m3_index_score(
        k, index_cache, table, offsets, lengths, before, 1, longest, 2
    )
    lists = vllm.minimax_m3_index_topk(scores, offsets, before, 1, 2, 0, 1)
    new = k[None, :1]
    step = flash_attn.flash_attn_with_kvcache(
        q[None, :1], k_cache, v_cache, new, new, cache_seqlens=before, block_table=table
    )
    again = flash_attn.flash_attn_with_kvcache(
        q[None, :1], k_cache, v_cache, cache_seqlens=before, block_table=table
    )
    options = {"causal": False, "batch_invariant": True, **rows}
    narrow = foveal.paged_attention(q, k_cache, v_cache[..., :64], *batch, **options)
    keys = Quantized(index_cache[:, :, None].to(torch.float8_e4m3fn), 0.5)
    foveal.append_kv(k[:, :1], None, keys, None, slots)
    rounded = foveal.select_blocks(k, keys, *batch, topk=2, **rows)
    return blocks, sparse, out, narrow, rounded, lists, step, again, k_cache


def latent_inputs(device, length):
    pages, tokens = -(-length // 64), length // 32
    q, x, plain = gaussians(device, (tokens, 4, 576), (tokens, 576), (pages, 64, 1, 576))
    packed = torch.zeros(pages, 64, 1, 656, dtype=torch.uint8, device=device)
    indices = [list(range(pages))], [length], [0, tokens], list(range(length - tokens, length))
    return q, x, plain, packed, *(integers(each, device) for each in indices)


def latent(q, x, plain, packed, table, lengths, offsets, slots):
    foveal.append_latent((x[:, :512], x[:, 512:]), packed, slots)
    lists = torch.stack([slots, slots - 1, slots // 8], -1)
    window = foveal.Latents(packed, table, lengths, window=(9, 0))
    pooled = foveal.Latents(packed, table, lengths, tokens=lists, ratio=4)
    options = {"scale": 0.1, "cu_seqlens_q": offsets}
    both = foveal.latent_attention(q, window, pooled, return_lse=True, **options)
    dense = foveal.latent_attention(
        (q[..., :512], q[..., 512:]), foveal.Latents(plain, table, lengths), **options
    )
    peer = flash_mla.flash_mla_sparse_fwd(q, plain.flatten(0, 1), lists[:, None], 0.1)
    step = flash_mla.flash_mla_with_kvcache(q[None, :1], packed, table, lengths, 512, None)
    return *both, dense, *peer, *step


def indexer(q, k, k_cache, v_cache, index_cache, table, lengths, offsets, slots):
    keys, weights = foveal.Latents(index_cache, table, lengths, ratio=2), q[..., 0].float()
    chosen = foveal.select_tokens(q, weights, keys, topk=9, cu_seqlens_q=offsets)
    kv = index_cache[0].to(torch.float8_e4m3fn), index_cache[0, :, 0].float()
    out = torch.empty_like(chosen)
    foveal.select_tokens(q, weights, keys, topk=9, cu_seqlens_q=offsets, out=out)
    scores = deep_gemm.fp8_mqa_logits(q, kv, weights, slots % 7, slots % 100)
    return chosen, out, scores.clamp(min=-99)


def conv_inputs(device, length):
    floats = gaussians(device, (length, 32), (24, 4), (24,), (2, 24, 3))
    return *floats, integers([0, 7, length], device), integers([1, -1], device)


def conv(projection, weight, bias, state, offsets, slots):
    x = projection[:, 8:]
    packed = foveal.short_conv(x, weight, bias=bias, state=state, cu_seqlens=offsets)
    return *packed, *foveal.short_conv(x[None], weight, activation=None, state_columns=4)


def conv_buffers(projection, weight, bias, pool, offsets, slots):
    x = projection[:, 8:]
    out, _ = foveal.short_conv(x, weight, state=pool, state_slots=slots, cu_seqlens=offsets)
    d_x = torch.empty_like(out)
    foveal.short_conv_backward(out, x, weight, cu_seqlens=offsets, d_x=d_x)
    fresh = foveal.short_conv_backward(out, x, weight, bias=bias, cu_seqlens=offsets)
    return out, pool, d_x, *fresh[:3]


def delta_inputs(device, length):
    q, k, v = qkv(device, length // 16, kv_heads=4)
    pool, a_log = gaussians(device, (3, 4, D, D), (4,), dtype=torch.float32)
    return q, k, v, pool, a_log, integers([2], device)


def delta(q, k, v, pool, a_log, slots):
    beta = v[..., 0].sigmoid()
    options = {"normalize_qk": True, "decay": foveal.Softplus(a_log)}
    fresh = foveal.delta_rule(q, k, v, q, beta, **options)
    out, _ = foveal.delta_rule(q, k, v, q, beta, state=pool, state_slots=slots, **options)
    peer = fla.chunk_gated_delta_rule(
        q, k, v, -beta, beta, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return *fresh, out, pool, *peer


def delta_training(q, k, v, pool, a_log, slots):
    options = {"normalize_qk": True, "sigmoid_beta": True, "decay": foveal.Softplus(a_log)}
    return foveal.delta_rule(q, k, v, q, v[..., 0], state=pool[:1], **options)


def delta_buffers(q, k, v, pool, a_log, slots):
    beta, options = v[..., 0].sigmoid(), {"normalize_qk": True, "decay": foveal.Softplus(a_log)}
    options["saved"] = q.new_empty(foveal.delta_saved_size(q, v, beta), dtype=torch.bfloat16)
    out, _ = foveal.delta_rule(q, k, v, q, beta, **options)
    grads = [torch.empty_like(x) for x in (q, k, v, q, beta)]
    given = foveal.delta_rule_backward(out, q, k, v, q, beta, grads=grads, **options)
    fresh = foveal.delta_rule_backward(out, q, k, v, q, beta, **options)
    return *grads, given.A_log, *fresh[:5]


# The function, its inputs, and how many of the first of those need gradients.
PROGRAMS = {
    "dense": (dense, dense_inputs, 4),
    "buffers": (buffers, dense_inputs, 0),
    "video": (video, video_inputs, 4),
    "video_buffers": (video_buffers, video_inputs, 0),
    "conv": (conv, conv_inputs, 4),
    "conv_buffers": (conv_buffers, conv_inputs, 0),
    "paged": (paged, paged_inputs, 0),
    "latent": (latent, latent_inputs, 0),
    "indexer": (indexer, paged_inputs, 0),
    "delta": (delta, delta_inputs, 0),
    "delta_training": (delta_training, delta_inputs, 5),
    "delta_buffers": (delta_buffers, delta_inputs, 0),
}


def results_of(name, device, length, function=None):
    """The program's results on fresh inputs, followed by any gradients."""
    program, make_inputs, learned = PROGRAMS[name]
    inputs = make_inputs(device, length)
    leaves = [x.requires_grad_() for x in inputs[:learned]]
    results = (function or program)(*inputs)
    if not leaves:
        return results
    weights = gaussians(device, *(x.shape for x in results), seed=2)
    weights = [w.to(x.dtype) for w, x in zip(weights, results, strict=True)]
    return *results, *torch.autograd.grad(results, leaves, weights)
