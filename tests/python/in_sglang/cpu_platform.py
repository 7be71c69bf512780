"""A platform plugin that runs SGLang on the CPU, with Triton's interpreter.

SGLang's own CPU platform needs compiled code that its wheel lacks.
"""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class Platform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(supports_triton=True, graph_capture=True)

    def get_default_attention_backend(self):
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def support_mamba_cache_extra_buffer(self):
        return True

    def get_graph_runner_cls(self):
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_breakable_graph_backend_cls(self, phase):
        from in_sglang.graphs import BreakableGraphs

        return BreakableGraphs

    def get_full_graph_backend_cls(self):
        from in_sglang.graphs import RecordedGraphs

        return RecordedGraphs

    def get_speculative_graph_runner_cls(self, algorithm, phase):
        """As on CUDA, where only SGLang's own back ends get a graph for the other phase."""
        from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner

        return EAGLEDraftCudaGraphRunner if phase == "draft_decode" else None
