"""Graphs on the CPU that keep CUDA's rules, for SGLang's own graph runners to capture and replay.

A capture lists the kernels that ran, with their arguments. A replay runs that list and no other
Python, so numbers from the host stay as they were, and tensors stay where they were.
"""

import contextlib
from unittest import mock

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner_backend.base_breakable_graph_backend import (
    BaseBreakableGraphBackend,
)
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph as breakable
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from in_sglang.record import FUNCTIONS, note


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture read a tensor"
        return self.launch(op, *arguments, **options or {})

    def launch(self, kernel, /, *arguments, **options):
        with _disable_current_modes():
            result = kernel(*arguments, **options)
        self.kernels.append((kernel, arguments, options, result))
        return result

    def capture(self, forward):
        import foveal

        def recorded(kernel):
            return lambda *arguments, **options: self.launch(kernel, *arguments, **options)

        with contextlib.ExitStack() as stack:
            for owner, name in [(GridExecutor, "__call__"), *((foveal, f) for f in FUNCTIONS)]:
                stack.enter_context(mock.patch.object(owner, name, recorded(getattr(owner, name))))
            with self:
                self.output = forward()

    @torch.inference_mode()
    def replay(self):
        for kernel, arguments, options, result in self.kernels:
            fresh = kernel(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output


class RecordedGraphs(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, runner, **options):
        self.runner, self.graphs = runner, {}

    def capture_session(self, stream):
        return contextlib.nullcontext()

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        forward_fn()
        if post_warmup_hook is not None:
            post_warmup_hook()
        self.graphs[shape_key] = Graph()
        self.capture(self.graphs[shape_key], forward_fn)

    def capture(self, graph, forward):
        graph.capture(forward)

    def can_run(self, forward_batch, shape_key):
        return shape_key in self.graphs

    def replay_session(self):
        return contextlib.nullcontext()

    def replay(self, shape_key, static_forward_batch, **options):
        note(self.describe())
        return self.graphs[shape_key].replay()

    def describe(self):
        runner = self.runner
        owner = "draft" if runner.model_runner.is_draft_worker else runner.capture_forward_mode.name
        return f"{'padded ' * (runner.raw_bs < runner.bs)}{owner.lower()} graph"

    def cleanup(self):
        self.graphs.clear()


class Breaks:
    """Puts the calls that run between a prefill graph's parts into its list."""

    def __init__(self, graph):
        self.graph = graph

    def register_eager_call(self, call):
        self.graph.kernels.append((call, (), {}, None))

    def retain_for_replay(self, value):
        return value

    def end_current_segment(self):
        pass

    def begin_next_segment(self):
        pass


class BreakableGraphs(RecordedGraphs, BaseBreakableGraphBackend):
    def capture_session(self, stream):
        return breakable.enable_breakable_cuda_graph()

    def replay_session(self):
        return breakable.enable_breakable_cuda_graph()

    def capture(self, graph, forward):
        with breakable.use_breakable_capture_recorder(Breaks(graph)):
            graph.capture(forward)

    def describe(self):
        return "prefill graph"


def enable():
    """SGLang would skip its graph runners on the CPU, and ask for a CUDA stream."""

    class Device(str):
        """Passes for a GPU in the first comparison, which is that check."""

        __hash__ = str.__hash__
        is_checked = False

        def __eq__(self, other):
            was_checked, self.is_checked = self.is_checked, True
            return was_checked and str(self) == other

    def on_a_gpu(capture, *, model_runner, **options):
        with mock.patch.object(model_runner, "device", Device("cpu")):
            return capture(model_runner=model_runner, **options)

    def no_stream(stream=None):
        return contextlib.nullcontext(mock.Mock(stream=None))

    for phase in ("decode", "prefill"):
        target = f"{cuda_graph_setup.__name__}.capture_{phase}_graph"
        HookRegistry.register(target, on_a_gpu, HookType.AROUND)
    target = "sglang.srt.distributed.parallel_state.graph_capture"
    HookRegistry.register(target, no_stream, HookType.REPLACE)
    HookRegistry.apply_hooks()
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
