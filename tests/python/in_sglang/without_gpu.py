"""Gets the parts of SGLang that are not attention, but assume a GPU, to run on the CPU."""

from unittest import mock

import torch
from sglang.kernels.ops.mamba.causal_conv1d_triton import CausalConv1dOp
from sglang.kernels.ops.speculative import cache_locs, spec_tree
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def adapt():
    # SGLang has Triton versions of its kernels for drafts, but uses them only on Intel's GPUs.
    cache_locs._is_xpu = spec_tree._is_xpu = True
    CausalConv1dOp.forward_native = CausalConv1dOp.forward_triton
    torch.Tensor.pin_memory = lambda self: self
    # This is a Triton kernel too, behind a check of the device.
    scatter = hybrid_linear_attn_backend.scatter_mamba_states_after_mtp_verify
    on_gpu = mock.patch.object(torch.Tensor, "is_cuda", True)
    hybrid_linear_attn_backend.scatter_mamba_states_after_mtp_verify = on_gpu(scatter)
    # MLA's other method gives wrong results with SGLang's back end in plain torch.
    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
    # This would replace torch's products and norms with kernels for GPUs.
    ModelRunner.maybe_enable_batch_invariant_mode = lambda self: None

    # The interpreter gives some masks of SGLang's convolution an integer type, and rejects them.
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def boolean(mask):
        return TensorHandle(mask.data.astype(bool), mask.dtype)

    InterpreterBuilder.create_masked_load = lambda self, pointers, mask, *rest: load(
        self, pointers, boolean(mask), *rest
    )
    InterpreterBuilder.create_masked_store = lambda self, pointers, value, mask, *rest: store(
        self, pointers, value, boolean(mask), *rest
    )
