"""Softmax attention: the three classes of one of vLLM's back ends."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

import foveal
from foveal_plugins.vllm import NAME

_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"The attention back end {NAME} does not support {what}")


def is_decode(step: CommonAttentionMetadata) -> bool:
    """Row i is request i's one token. Under a CUDA graph, vLLM promises that of every replay."""
    return bool(step.max_query_len == 1 and step.num_actual_tokens == step.num_reqs)


def offsets_of(step: CommonAttentionMetadata) -> Tensor | None:
    return None if is_decode(step) else step.query_start_loc


def first_rows(tensor: Tensor, count: int) -> Tensor:
    return tensor if tensor.shape[0] == count else tensor[:count]


class CacheViews:
    """A layer's [pages, Hkv, page, D + Dv] as two caches. It keeps them, since views are slow."""

    def __init__(self, head_size: int, cache_dtype: str) -> None:
        if cache_dtype not in FovealBackend.supported_kv_cache_dtypes:
            raise refusal(f"kv_cache_dtype={cache_dtype}")
        self._head_size, self._fp8_type = head_size, _FP8_TYPES.get(cache_dtype)
        self._cache: Tensor | None = None
        self._views: tuple[Any, Any] = (None, None)

    def of(self, layer: Any, cache: Tensor) -> tuple[Any, Any]:
        if cache is not self._cache:
            data = cache if self._fp8_type is None else cache.view(self._fp8_type)
            k, v = data.transpose(1, 2).tensor_split([self._head_size], -1)
            self._cache, self._views = cache, (k, v)
            if self._fp8_type is not None:  # with one scale, or one for each head
                self._views = (
                    foveal.Quantized(k, layer._k_scale.view(-1, 1)),
                    foveal.Quantized(v, layer._v_scale.view(-1, 1)),
                )
        return self._views


class FovealBuilder(AttentionMetadataBuilder):
    """The kernels plan on the device, from the engine's own buffers, so this builds nothing."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        step, requests = common_attn_metadata, common_attn_metadata.num_reqs
        return step.replace(
            query_start_loc=first_rows(step.query_start_loc, requests + 1),
            seq_lens=first_rows(step.seq_lens, requests),
            block_table_tensor=first_rows(step.block_table_tensor, requests),
        )

    def update_draft_decode_metadata(self, metadata: CommonAttentionMetadata) -> None:
        pass


class FovealImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        for name, value in unknown.items():
            if value is not None:
                raise refusal(name)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._caches = CacheViews(head_size, kv_cache_dtype)
        self._options: dict[str, Any] = {"softcap": logits_soft_cap or None}
        if alibi_slopes is not None:
            self._options["alibi_slopes"] = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        if sliding_window is not None:  # a causal mask closes its right side
            self._options["window"] = (sliding_window - 1, sliding_window - 1)
        if envs.VLLM_BATCH_INVARIANT:
            self._options["batch_invariant"] = True

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _WITHOUT_CACHE and (tokens := slot_mapping.shape[0]):
            k, v = first_rows(key, tokens), first_rows(value, tokens)
            foveal.append_kv(k, v, *self._caches.of(layer, kv_cache), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise refusal("a quantised output")
        step = attn_metadata
        if step is None:  # the engine is measuring its memory
            return output.zero_()
        tokens = step.num_actual_tokens
        q, out = first_rows(query, tokens), first_rows(output, tokens)
        if self.attn_type in _WITHOUT_CACHE:
            foveal.attention(
                q,
                first_rows(key, tokens),
                first_rows(value, tokens),
                cu_seqlens_q=step.query_start_loc,
                cu_seqlens_k=step.query_start_loc,
                scale=self.scale,
                sinks=self.sinks,
                out=out,
                **self._options,
            )
        else:
            foveal.paged_attention(
                q,
                *self._caches.of(layer, kv_cache),
                step.block_table_tensor,
                step.seq_lens,
                cu_seqlens_q=offsets_of(step),
                causal=step.causal,
                scale=self.scale,
                sinks=self.sinks,
                out=out,
                **self._options,
            )
        return output


class FovealBackend(AttentionBackend):
    """vLLM refuses, by name, whatever is not declared here."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", *_FP8_TYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[FovealImpl]:
        return FovealImpl

    @staticmethod
    def get_builder_cls() -> type[FovealBuilder]:
        return FovealBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 16 == 0 and head_size <= 256

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        sizes = (head_size, head_size_v)
        return head_size_v <= head_size and all(map(cls.supports_head_size, sizes))

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        on_cpu = current_platform.device_type == "cpu"
        return dtype in (torch.bfloat16, torch.float16) or (dtype == torch.float32 and on_cpu)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    supports_batch_invariance = supports_non_causal = supports_per_head_quant_scales = (
        supports_sink
    ) = supports_sliding_window = staticmethod(lambda: True)
