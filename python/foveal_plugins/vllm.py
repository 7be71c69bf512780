"""Adds `--attention-backend FOVEAL` to vLLM."""

import functools
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.worker_base import WorkerBase

NAME = "FOVEAL"


def register() -> Any:
    """Returns the back end's member of vLLM's enumeration."""
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "foveal.integrations.vllm.attention.FovealBackend")
        # A spawned process unpickles its configuration before it loads any plugin.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
        _watch_workers()
    return AttentionBackendEnum[NAME]


def is_chosen(config: Any) -> bool:
    return config is not None and config.attention_config.backend is AttentionBackendEnum[NAME]


def _watch_workers() -> None:
    """A worker's start is the first time that its process knows which back end was chosen."""
    start = WorkerBase.__init__

    @functools.wraps(start)
    def start_and_adapt(worker: Any, *arguments: Any, **options: Any) -> None:
        start(worker, *arguments, **options)
        if is_chosen(worker.vllm_config):
            from foveal.integrations.vllm.hooks import adapt_engine

            adapt_engine(worker.vllm_config)

    WorkerBase.__init__ = start_and_adapt
