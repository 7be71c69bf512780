"""The back end for softmax attention."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

import foveal
from foveal.integrations.sglang.arguments import refusal
from foveal.integrations.sglang.batch import Batch, Pages

_POOLS = (MHATokenToKVPool, SWAKVPool, HybridLinearKVPool)


class FovealBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    forward_metadata: Batch | None

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.kv_cache_dtype = runner.kv_cache_dtype
        self.pages = Pages(runner)
        self._is_draft = runner.is_draft_worker
        self._is_invariant = get_exec().deterministic.enable_deterministic_inference
        self._verify_mask = None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_idle():
            return
        # While drafts are in flight, the host's lengths may lag.
        is_known = forward_batch.spec_info is None and forward_batch.seq_lens_cpu is not None
        longest = int(forward_batch.seq_lens_cpu.max()) if is_known else None
        self.forward_metadata = self.pages.describe(forward_batch, longest)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """The graph records this too, so a replay needs no work on the host."""
        self.forward_metadata = None  # frees the last graph's tables for this one
        self.forward_metadata = self.pages.describe(forward_batch)

    def draft_extend_metadata_captured_in_graph(self) -> bool:
        return True

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        # Chains need no mask, but without a buffer for one SGLang waits for the device to size it.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=self._is_draft,
            skip_prefill=False,
            max_bs=max_bs,
            max_kv_len=self.req_to_token_pool.row_width,
            num_draft_tokens=get_spec().speculative_num_draft_tokens,
            device=self.req_to_token_pool.device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """Nothing here depends on which tokens were drafted."""

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None and value is not False:
                raise refusal(f"attention layers that pass {name}")
        batch = self.forward_metadata
        assert batch is not None
        pool = int(self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW))
        caches = self._caches(layer)
        if save_kv_cache and k is not None and v is not None:
            slots = batch.slots[pool]
            if len(slots) != len(k):  # data parallelism pads one of them
                rows = min(len(slots), len(k))
                k, v, slots = k[:rows], v[:rows], slots[:rows]
            foveal.append_kv(k, v, *caches, slots)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = forward_batch._attn_output  # the input of a prefill graph's next part
        if out is not None:
            out = out.view(-1, layer.tp_q_head_num, layer.v_head_dim)
        return self._attend(q, caches, layer, batch, pool, sinks, out).flatten(1)

    forward_decode = forward_extend

    def _caches(self, layer: Any) -> tuple[Any, Any]:
        k, v = self.kv_layers.read(layer.layer_id).kv()
        k = paged_kv_view(k, self.pages.size, layer.tp_k_head_num, layer.qk_head_dim)
        v = paged_kv_view(v, self.pages.size, layer.tp_v_head_num, layer.v_head_dim)
        if k.itemsize == 1 and layer.k_scale is not None:
            return foveal.Quantized(k, layer.k_scale), foveal.Quantized(v, layer.v_scale)
        return k, v

    def _attend(
        self,
        q: Tensor,
        caches: tuple[Any, Any],
        layer: Any,
        batch: Batch,
        pool: int = 0,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        offsets, tokens = batch.cu_seqlens_q, batch.request_tokens
        if offsets is None and len(q) != (rows := len(batch.seq_lens) * tokens):
            offsets = torch.arange(0, rows + 1, tokens, dtype=torch.int32, device=q.device)
            tokens = 1
        causal, reach = layer.attn_type is AttentionType.DECODER, layer.sliding_window_size
        result: Tensor = foveal.paged_attention(
            q,
            *caches,
            batch.tables[pool],
            batch.seq_lens,
            cu_seqlens_q=offsets,
            request_tokens=tokens,
            causal=causal,
            window=(reach, 0 if causal else reach) if reach >= 0 else None,
            scale=layer.scaling,
            softcap=layer.logit_cap or None,
            sinks=sinks,
            batch_invariant=self._is_invariant,
            out=out,
        )
        return result

    def check_model(self, runner: Any) -> None:
        """Refuses a model now that would otherwise fail at its first request, or answer wrongly."""
        layers = [
            module
            for module in runner.model.modules()
            if isinstance(module, RadixAttention) and module.layer_id in self.kv_layers.layer_ids()
        ]
        if what := next(self._unsupported(runner, layers), None):
            raise refusal(what)
        zero = self.req_to_token_pool.req_to_token.new_zeros(1)
        empty = Batch(zero, None, 1, [zero[None]], [])
        for layer in layers:
            q = zero.new_zeros((1, layer.tp_q_head_num, layer.qk_head_dim), dtype=runner.dtype)
            try:
                with torch.no_grad():
                    self._attend(q, self._caches(layer), layer, empty)
            except (NotImplementedError, TypeError, ValueError) as error:
                raise refusal(f"layer {layer.layer_id} ({error})") from error

    def _unsupported(self, runner: Any, layers: list[Any]) -> Iterator[str]:
        if type(self.token_to_kv_pool) not in _POOLS:
            yield f"the cache {type(self.token_to_kv_pool).__name__}"
        if getattr(runner, "prefill_aware_swa", False):
            yield "windows that also keep the prompt (prefill_aware_swa)"
        for layer in layers:
            cache = self.kv_layers.layer(layer.layer_id).view
            if type(cache) is not MHATokenToKVPool or cache.is_quantized_kv_cache:
                yield f"the cache {type(cache).__name__} of type {runner.kv_cache_dtype_str}"
            if cache.use_hnd and self.pages.size != runner.page_size:
                yield f"SGLANG_USE_HND_KVCACHE with --page-size {runner.page_size}"
            features = {
                "cross-attention": layer.is_cross_attention,
                "attention in chunks": layer.use_irope and runner.attention_chunk_size,
                "a temperature that grows with the length": layer.xai_temperature_len > 0,
                "a window that is anchored at a block": layer.window_anchor_at_start,
                f"an output of type {layer.out_dtype}": layer.out_dtype not in (None, runner.dtype),
                f"the cap {layer.logit_capping_method}": layer.logit_capping_method != "tanh",
                f"the positions {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
            }
            yield from (f"{name} (layer {layer.layer_id})" for name, on in features.items() if on)
