"""What the delta rule's layers need to know about a step, found once for a group of them."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID, mamba_get_block_table_tensor

from foveal.integrations.vllm.attention import is_decode


@dataclass(frozen=True, slots=True)
class Drafts:
    """Each request resumes from its last accepted token, and saves a state for each new one."""

    slots: Tensor  # [N, steps]
    accepted: Tensor  # [N]
    conv_slots: Tensor  # [N]: a slot of the pool even for padding, which gets the null block
    conv_columns: Tensor  # [N, W - 1]: where that slot has the inputs up to the accepted token
    rows: Tensor  # [N, steps]: the request's tokens, and then any others


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring requests that all verify drafts, or of which none does."""

    tokens: slice
    offsets: Tensor | None  # without them, each request has one token
    slots: Tensor
    drafts: Drafts | None


@dataclass(frozen=True, slots=True)
class DeltaStep:
    runs: list[Run]
    new_slots: Tensor | None  # of the requests that start here, which must be cleared


# The engine tells only subclasses of its own builder about drafts.
class DeltaBuilder(GDNAttentionMetadataBuilder):
    """Every index goes to a buffer of the builder's, where a CUDA graph finds it again."""

    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: Any) -> None:
        AttentionMetadataBuilder.__init__(self, spec, layer_names, config, device)
        self._drafts = config.num_spec_tokens_for_verification
        self._init_reorder_batch_threshold(1, self._drafts > 0)
        layer = config.compilation_config.static_forward_context[layer_names[0]]
        history, steps = layer.conv1d.weight.shape[-1] - 1, self._drafts + 1
        requests = max(
            config.scheduler_config.max_num_seqs,
            config.compilation_config.max_cudagraph_capture_size or 0,
        )

        def indices(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(requests, *shape, dtype=dtype, device=device)

        self._slots, self._accepted = indices(steps), indices()
        self._conv_slots, self._rows = indices(dtype=torch.int64), indices(steps)
        self._conv_columns = indices(history)
        self._steps = torch.arange(steps, dtype=torch.int32, device=device)
        self._history = torch.arange(-1, history - 1, dtype=torch.int32, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> DeltaStep:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        starts = step.query_start_loc_cpu.numpy()[: count + 1]
        lengths = starts[1:] - starts[:-1]
        real = max(int((lengths > 0).sum()), 1)  # padding comes last, and joins the last run
        slots = self._find_slots(step, real)

        new_slots = None
        if step.is_prefilling is not None:  # a graph's dummy batch looks new too, but is not this
            is_new = (lengths > 0) & (step.seq_lens_cpu_upper_bound.numpy()[:count] <= lengths)
            if len(new := (is_new & step.is_prefilling.numpy()[:count]).nonzero()[0]):
                new_slots = slots[async_tensor_h2d(new, slots.device), 0].long().clamp_(min=0)

        verifies = [False] * count
        if self._drafts and num_decode_draft_tokens_cpu is not None:
            assert num_accepted_tokens is not None
            self._accepted[:count].copy_(num_accepted_tokens[:count])
            verifies = (num_decode_draft_tokens_cpu >= 0).tolist()
        edges = [0, *(i for i in range(1, real) if verifies[i] != verifies[i - 1]), count]
        runs = []
        for first, end in itertools.pairwise(edges):
            tokens = slice(starts[first], starts[end] if end < count else step.num_actual_tokens)
            offsets = step.query_start_loc[first : end + 1]
            if first:
                offsets = offsets - int(starts[first])
            rows = slice(first, end)
            if verifies[first]:
                drafts = self._index_drafts(rows, offsets, tokens.stop - tokens.start)
                runs.append(Run(tokens, offsets, slots[rows, 0], drafts))
            else:
                runs.append(Run(tokens, None if is_decode(step) else offsets, slots[rows, 0], None))
        return DeltaStep(runs, new_slots)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> DeltaStep:
        step = common_attn_metadata.replace(is_prefilling=None)
        return self.build(0, step, torch.ones_like(step.seq_lens), torch.zeros(step.num_reqs))

    def _find_slots(self, step: CommonAttentionMetadata, real: int) -> Tensor:
        """[N, steps], with -1 for padding and for vLLM's null block."""
        table = mamba_get_block_table_tensor(
            step.block_table_tensor[: step.num_reqs],
            step.seq_lens,
            self.kv_cache_spec,
            self.vllm_config.cache_config.enable_prefix_caching,
            self._drafts,
        )[:, : self._drafts + 1]
        slots = self._slots[: step.num_reqs].copy_(table)
        if real < step.num_reqs:
            slots[real:] = NULL_BLOCK_ID
        return slots.masked_fill_(slots == NULL_BLOCK_ID, -1)

    def _index_drafts(self, rows: slice, offsets: Tensor, tokens: int) -> Drafts:
        slots, accepted = self._slots[rows], self._accepted[rows]
        return Drafts(
            slots,
            accepted,
            self._conv_slots[rows].copy_(slots[:, 0]).clamp_(min=NULL_BLOCK_ID),
            torch.add(accepted[:, None], self._history, out=self._conv_columns[rows]),
            torch.add(offsets[:-1, None], self._steps, out=self._rows[rows]).clamp_(max=tokens - 1),
        )


class DeltaBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[DeltaBuilder]:
        return DeltaBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
