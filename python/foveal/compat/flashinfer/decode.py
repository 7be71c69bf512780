"""Attention for the last token, or the last few, of each request."""

import functools
from typing import Any

from torch import Tensor

from foveal.compat._forward_only import forward_only
from foveal.compat._tensors import require_axes
from foveal.compat.flashinfer._attend import NO_BACKWARD, refuse_position_encoding
from foveal.compat.flashinfer._batch import BatchWrapper, DType, Heads, Pair, Plan, Scores, refuse
from foveal.compat.flashinfer._layout import PageLists
from foveal.compat.flashinfer.prefill import single_prefill_with_kv_cache

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "single_decode_with_kv_cache",
]


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Takes q [H, D]. Returns o [H, Dv], or (o, lse)."""
    size = require_axes("q", q, "H, D").shape[-1]
    if q_scale is not None:
        sm_scale = q_scale * (size**-0.5 if sm_scale is None else sm_scale)
    results = single_prefill_with_kv_cache(
        q[None],
        k,
        v,
        kv_layout=kv_layout,
        pos_encoding_mode=pos_encoding_mode,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        return_lse=return_lse,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    return (results[0][0], results[1][0]) if return_lse else results[0]


class BatchDecodeWithPagedKVCacheWrapper(BatchWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse("custom kernels", jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = {
            "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
            "paged_kv_indices_buffer": paged_kv_indices_buffer,
            "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
        }
        super().__init__(
            float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant
        )
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Turns the lists of pages into a table, for every later run."""
        refuse_position_encoding(pos_encoding_mode)
        refuse("FP4 caches", v_sf_swizzled=v_sf_swizzled)
        refuse("right window in this wrapper", window_right=window_right or None)
        if q_len_per_req < 1:
            raise ValueError(f"q_len_per_req must be at least 1, got {q_len_per_req}")
        types = q_data_type or data_type, kv_data_type or data_type, o_data_type
        heads = Heads.of((num_qo_heads, num_kv_heads, head_dim, None), *types)
        causal = is_causal is None or is_causal or q_len_per_req == 1
        invariant = disable_split_kv or (fixed_split_size or 0) > 0
        scores = Scores(
            causal, window_left, sm_scale, logits_soft_cap, invariant, use_token_head_sf, has_sinks
        )
        lists = PageLists.checked("", (indptr, indices, last_page_len), page_size, None)
        rows = list(range(0, len(indptr) * q_len_per_req, q_len_per_req))
        keys = lists.lengths, lists.lengths.tolist()
        plan = Plan(heads, scores, rows, None, *keys, page_size=page_size)
        self._adopt(plan, [indptr, lists.indices, last_page_len], lists)

    begin_forward = plan

    @forward_only(NO_BACKWARD)
    def run(
        self,
        q: Tensor,
        paged_kv_cache: Pair,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Pair | None = None,
    ) -> Any:
        """Takes q [B * q_len_per_req, H, D]. Returns o, or (o, lse)."""
        if q_len_per_req is not None and self._planned().q_offsets[1:2] not in (
            [],
            [q_len_per_req],
        ):
            raise ValueError(f"q_len_per_req must be the plan's, got {q_len_per_req}")
        factors, results = (q_scale, k_scale, v_scale), (out, lse, return_lse)
        return self._run(
            q,
            paged_kv_cache,
            args,
            factors,
            kv_cache_sf,
            results,
            window_left=window_left,
            sinks=sinks,
        )

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Pair,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The old form of `run`. Its options replace the plan's."""
        self._replace_scores(
            pos_encoding_mode, window_left=window_left, softcap=logits_soft_cap, scale=sm_scale
        )
        return self.run(
            q,
            paged_kv_cache,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            return_lse=return_lse,
        )

    forward_return_lse = functools.partialmethod(forward, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)
