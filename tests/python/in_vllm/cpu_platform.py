"""A platform plugin that runs vLLM's GPU model runner on the CPU, with Triton's interpreter.

vLLM's own CPU platform needs compiled code that its wheel lacks, and ignores the chosen back end.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from in_vllm.minimax_ops import norm_rotate_and_cache


class Platform(CpuPlatform):
    _enum = PlatformEnum.OOT

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        from vllm import _custom_ops

        _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = norm_rotate_and_cache

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def get_device_communicator_cls(cls):
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "in_vllm.cpu_worker.Worker"
        config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Validates the choice, as the CUDA platform does."""
        triton = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        backend = selected_backend or AttentionBackendEnum[triton]
        request = attn_selector_config._asdict()
        if reasons := backend.get_class().validate_configuration(device_capability=None, **request):
            raise ValueError(f"Selected backend {backend} is not valid. Reason: {reasons}")
        return backend.get_path()
