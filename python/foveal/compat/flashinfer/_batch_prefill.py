"""Attention for any number of each request's tokens, over pages or over packed keys."""

import functools
from typing import Any

from torch import Tensor

from foveal.compat._forward_only import forward_only
from foveal.compat.flashinfer._attend import NO_BACKWARD, refuse_position_encoding
from foveal.compat.flashinfer._batch import BatchWrapper, DType, Heads, Pair, Plan, Scores, refuse
from foveal.compat.flashinfer._layout import PageLists, host_offsets, request_masks


class BatchPrefillWithPagedKVCacheWrapper(BatchWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        _refuse_variants(jit_args, jit_kwargs, variant_owns_mask, use_cuda_graph, custom_mask_buf)
        buffers = {
            "qo_indptr_buf": qo_indptr_buf,
            "paged_kv_indptr_buf": paged_kv_indptr_buf,
            "paged_kv_indices_buf": paged_kv_indices_buf,
            "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
        }
        super().__init__(
            float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Turns the lists of pages into a table, for every later run. A mask replaces `causal`."""
        _refuse_modes(pos_encoding_mode, prefix_len_ptr, token_pos_in_items_ptr, max_item_len_ptr)
        refuse("FP4 caches", v_sf_swizzled=v_sf_swizzled)
        rows = host_offsets("qo_indptr", qo_indptr)
        given = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        lists = PageLists.checked("paged_kv_", given, page_size, len(rows) - 1)
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo
        invariant = disable_split_kv or (fixed_split_size or 0) > 0
        plan = Plan(
            Heads.of(sizes, q_data_type, kv_data_type, o_data_type),
            Scores(
                causal,
                window_left,
                sm_scale,
                logits_soft_cap,
                invariant,
                use_token_head_sf,
                has_sinks,
            ),
            rows.tolist(),
            rows,
            lists.lengths,
            lists.lengths.tolist(),
            request_masks(custom_mask, packed_custom_mask, rows.diff(), lists.lengths, self.device),
            page_size=page_size,
        )
        self._adopt(
            plan, [qo_indptr, paged_kv_indptr, lists.indices, paged_kv_last_page_len], lists
        )

    begin_forward = plan

    @forward_only(NO_BACKWARD)
    def run(
        self,
        q: Tensor,
        paged_kv_cache: Pair,
        *args: Any,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Pair | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Takes packed q [rows, H, D]. Returns o, or (o, lse)."""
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
            lse_base=lse_base,
            lse_layout=lse_layout,
        )

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Pair,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        scores = {"window_left": window_left, "softcap": logits_soft_cap, "scale": sm_scale}
        self._replace_scores(pos_encoding_mode, causal=causal, **scores)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    forward_return_lse = functools.partialmethod(forward, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(BatchWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        _refuse_variants(jit_args, jit_kwargs, variant_owns_mask, use_cuda_graph, custom_mask_buf)
        buffers = {"qo_indptr_buf": qo_indptr_buf, "kv_indptr_buf": kv_indptr_buf}
        super().__init__(
            float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Copies the offsets for every later run. A mask replaces `causal`."""
        _refuse_modes(pos_encoding_mode, prefix_len_ptr, token_pos_in_items_ptr, max_item_len_ptr)
        rows = host_offsets("qo_indptr", qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu)
        keys = kv_indptr if kv_indptr_cpu is None else kv_indptr_cpu
        keys = host_offsets("kv_indptr", keys, len(rows) - 1)
        for name, given, ours in (("v_indptr", v_indptr, keys), ("o_indptr", o_indptr, rows)):
            if given is not None and not host_offsets(name, given).equal(ours):
                raise NotImplementedError(f"{name} must hold the offsets of k or of q, got others")
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo
        invariant = disable_split_kv or (fixed_split_size or 0) > 0
        plan = Plan(
            Heads.of(sizes, q_data_type, kv_data_type, o_data_type),
            Scores(
                causal,
                window_left,
                sm_scale,
                logits_soft_cap,
                invariant,
                use_token_head_sf,
                has_sinks,
            ),
            rows.tolist(),
            rows,
            keys,
            keys.tolist(),
            request_masks(custom_mask, packed_custom_mask, rows.diff(), keys.diff(), self.device),
        )
        self._adopt(plan, [qo_indptr, kv_indptr])

    begin_forward = plan

    @forward_only(NO_BACKWARD)
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Pair | None = None,
    ) -> Any:
        """Takes packed q, k and v. Returns o, or (o, lse)."""
        if o_scale not in (None, 1):
            raise NotImplementedError(f"o_scale is {o_scale}, but foveal has no FP8 outputs")
        factors, results = (q_scale, k_scale, v_scale), (out, lse, return_lse)
        return self._run(
            q, (k, v), args, factors, kv_cache_sf, results, lse_base=lse_base, lse_layout=lse_layout
        )

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The old form of `run`. Its options replace the plan's."""
        scores = {"window_left": window_left, "softcap": logits_soft_cap, "scale": sm_scale}
        self._replace_scores(pos_encoding_mode, causal=causal, **scores)
        return self.run(q, k, v, return_lse=return_lse)

    forward_return_lse = functools.partialmethod(forward, return_lse=True)


def _refuse_variants(args: Any, kwargs: Any, owns_mask: bool, in_graph: bool, masks: Any) -> None:
    refuse("custom kernels", jit_args=args, jit_kwargs=kwargs, variant_owns_mask=owns_mask)
    refuse("custom masks under use_cuda_graph=True", custom_mask_buf=masks if in_graph else None)


def _refuse_modes(encoding: str, prefixes: Any, positions: Any, longest: Any) -> None:
    refuse_position_encoding(encoding)
    refuse(
        "multi-item scoring",
        prefix_len_ptr=prefixes,
        token_pos_in_items_ptr=positions,
        max_item_len_ptr=longest,
    )
