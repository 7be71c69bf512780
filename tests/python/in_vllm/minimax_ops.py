"""What vLLM's MiniMax-M3 needs where there is no CUTLASS, or no GPU."""

import sys
import types

import torch


def leave_out_cutlass():
    """The model imports these Blackwell kernels on any device."""
    package = "vllm.models.minimax_m3.nvidia.ops"
    for name, members in {
        "index_decode_score": {"minimax_m3_index_decode_score_cutedsl": None},
        "dense_gemm1_mxfp8": {"can_fuse_gemm1": lambda *_: False},
    }.items():
        module = sys.modules[f"{package}.{name}"] = types.ModuleType(f"{package}.{name}")
        vars(module).update(members)


def norm_rotate_and_cache(
    qkv, q_weight, k_weight, angles, positions, heads, kv_heads, rotary_size, eps,
    index_q_weight, index_k_weight, index_heads, slots, index_slots, cache, index_cache, page_size,
    q_out, index_q_out, cache_dtype, **_,
):  # fmt: skip
    """In torch, the CUDA kernel that writes a sparse layer's two caches."""
    cos, sin = angles[positions, None].float().chunk(2, -1)

    def prepare(x, weight):
        x = torch.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps)
        a, b = x[..., :rotary_size].chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., rotary_size:]], -1)

    counts = [heads, kv_heads, kv_heads, index_heads, 1]
    q, k, v, index_q, index_k = qkv.unflatten(1, (sum(counts), -1)).split(counts, 1)
    q_out.copy_(prepare(q, q_weight).flatten(1))
    index_q_out.copy_(prepare(index_q, index_q_weight).flatten(1))
    rows = torch.cat([prepare(k, k_weight), v], -1)
    cache[slots // page_size, :, slots % page_size] = rows.to(cache.dtype)
    rows = prepare(index_k, index_k_weight)[:, 0]
    index_cache[index_slots // page_size, index_slots % page_size] = rows.to(index_cache.dtype)
