"""MiniMax-M3's sparse layers, on `select_blocks` and `paged_attention`."""

from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.models.minimax_m3.common import indexer, sparse_attention

import foveal
from foveal.integrations.vllm.attention import (
    CacheViews,
    FovealBuilder,
    first_rows,
    offsets_of,
    refusal,
)


class _CommonMetadata:
    @staticmethod
    def get_builder_cls() -> type[FovealBuilder]:
        return FovealBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


class SparseBackend(_CommonMetadata, sparse_attention.MiniMaxM3SparseBackend):
    pass


class IndexerBackend(_CommonMetadata, indexer.MiniMaxM3IndexerBackend):
    pass


def _step_of(name: str) -> Any:
    """None while the engine measures its memory."""
    steps = get_forward_context().attn_metadata
    return steps[name] if isinstance(steps, dict) else None


class Indexer(nn.Module):
    """Takes the place, and the cache, of the engine's own."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        if stock.indexer_kv_dtype not in ("bf16", "fp8", "fp8_e4m3"):
            raise refusal(f"indexer_kv_dtype={stock.indexer_kv_dtype}")
        self.index_cache, self.num_index_heads = stock.index_cache, stock.num_index_heads
        self.index_cache.backend_cls = IndexerBackend
        self._lists = stock.topk_indices_buffer
        self._choice = {
            "topk": stock.topk_blocks,
            "init_blocks": stock.init_blocks,
            "local_blocks": stock.local_blocks,
        }

    def reserve_workspace(self) -> None:
        pass

    def forward(self, index_query: Tensor) -> None:
        if (step := _step_of(self.index_cache.prefix)) is None:
            return
        tokens = step.num_actual_tokens
        foveal.select_blocks(
            # Beside an FP8 cache the engine's queries are FP8 too, and bf16 holds them exactly.
            first_rows(index_query, tokens).bfloat16().view(tokens, self.num_index_heads, -1),
            self.index_cache.kv_cache,
            step.block_table_tensor,
            step.seq_lens,
            cu_seqlens_q=offsets_of(step),
            out=self._lists[:tokens],
            **self._choice,
        )


class SparseImpl(sparse_attention.MiniMaxM3SparseImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._caches = CacheViews(self.head_size, self.kv_cache_dtype)

    def forward(self, layer: Any, query: Tensor, kv_cache: Tensor, output: Tensor) -> Tensor:
        if (step := _step_of(layer.layer_name)) is None:
            return output
        tokens = step.num_actual_tokens
        shape = (tokens, self.num_heads, self.head_size)
        foveal.paged_attention(
            first_rows(query, tokens).view(shape),
            *self._caches.of(layer, kv_cache),
            step.block_table_tensor,
            step.seq_lens,
            cu_seqlens_q=offsets_of(step),
            blocks=layer.topk_indices_buffer[:tokens],
            scale=self.scale,
            out=first_rows(output, tokens).view(shape),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        return output


class SparseLayer(nn.Module):
    """A mixin. The engine's layer still writes both caches, in the kernel of its norms and RoPE."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        layer: Any = self
        layer.attn_backend = SparseBackend
        layer.impl = SparseImpl(
            layer.num_heads,
            layer.head_dim,
            layer.scaling,
            layer.num_kv_heads,
            layer.kv_cache_dtype,
            topk_blocks=layer.impl.topk_blocks,
            sparse_block_size=layer.impl.block_size,
        )
        layer.indexer.impl = Indexer(layer.indexer.impl)
