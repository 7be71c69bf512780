"""The worker of the tests' platform."""

import contextlib

from triton.runtime.interpreter import InterpreterBuilder
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

_load = InterpreterBuilder.create_masked_load


def _load_with_boolean_mask(builder, pointers, mask, *others, **options):
    """The interpreter makes integers of a mask that has a scalar term, and then refuses them."""
    mask.data = mask.data.astype(bool)
    return _load(builder, pointers, mask, *others, **options)


InterpreterBuilder.create_masked_load = _load_with_boolean_mask


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        super(CPUWorker, self).__init__(*arguments, **options)

    def _maybe_get_memory_pool_context(self, *arguments, **options):
        return contextlib.nullcontext()

    def compile_or_warm_up_model(self):
        if not self.model_runner.is_pooling_model:
            replay_decode_metadata(self.model_runner)
        return super().compile_or_warm_up_model()


def replay_decode_metadata(runner):
    """As under a full CUDA graph, a decode step builds its metadata but runs on the captured."""
    state, rows = runner.model_state, runner.decode_query_len
    buffers = runner.input_buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config
    captured = {
        (count, count * rows): prepare_inputs_to_capture(
            count, count * rows, state, *buffers, full_cudagraph=True, max_query_len=rows
        )[0]
        for count in range(1, runner.max_num_reqs + 1)
    }
    prepare = state.prepare_attn

    def prepare_and_replay(batch, *others, **options):
        built = prepare(batch, *others, **options)
        if batch.is_prefilling_np.any():
            return built
        return captured[batch.num_reqs, batch.num_tokens]

    state.prepare_attn = prepare_and_replay
