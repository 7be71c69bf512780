"""The back ends of a draft model, which proposes a chain of tokens for each request."""

import functools
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from foveal.integrations.sglang.attention import FovealBackend
from foveal.integrations.sglang.batch import Batch
from foveal_plugins.sglang import NAME


class DraftSteps(AttentionBackend):
    """A back end for each step of the chain. They share the tables of the last."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        super().__init__()
        self.runner_ids = runner.runner_ids
        # The last draft is only sampled.
        self.attn_backends = [FovealBackend(runner) for _ in range(steps - 1)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph allocates what it needs."""

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        backends, pages = self.attn_backends, self.attn_backends[0].pages
        for backend in backends:
            backend.forward_metadata = None  # frees the last tables for these
        cached = forward_batch.seq_lens.int()
        seq_lens = [cached + (step + 1) for step in range(len(backends))]
        tables = pages.tables(forward_batch.req_pool_indices, seq_lens[-1], None)
        pools = pages.slots(forward_batch.out_cache_loc.view(len(cached), -1).T.contiguous())
        for step, backend in enumerate(backends):
            slots = [each[step] for each in pools]
            backend.forward_metadata = Batch(seq_lens[step], None, 1, tables, slots)


@functools.cache
def register() -> None:
    """SGLang's tables of draft back ends have no entry point."""
    target = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(target, _add_to_table, HookType.BEFORE)
    HookRegistry.apply_hooks()


def _add_to_table(
    factory: Any, field: str, table: dict[str, Any], error: str, stamps_children: bool = False
) -> None:
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps
    if stamps_children:
        table[NAME] = lambda: (NAME, DraftSteps(runner, steps))
    else:
        table[NAME] = lambda: (NAME, FovealBackend(runner))
