"""The worker of the tests' platform."""

import contextlib

from triton.runtime.interpreter import InterpreterBuilder
from vllm.v1.worker.cpu_worker import CPUWorker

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
