"""Mixins that run vLLM's Gated DeltaNet and KDA layers on `short_conv` and `delta_rule`."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

import foveal
from foveal.integrations.vllm.attention import refusal
from foveal.integrations.vllm.delta_steps import DeltaBackend, Run


class _DeltaLayer(GatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if envs.VLLM_BATCH_INVARIANT:
            raise refusal("VLLM_BATCH_INVARIANT with Gated DeltaNet or KDA layers")
        if self.cache_config.use_replayssm:
            raise refusal("--use-replayssm")
        if self.get_state_dtype()[0] != self.model_config.dtype:
            raise refusal("a --mamba-cache-dtype other than the model's type")
        if self.conv1d.weight.shape[-1] > 4:
            raise refusal("convolutions of more than 4 tokens")

    def get_attn_backend(self) -> type[DeltaBackend]:
        return DeltaBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """So the scheduler ends a chunk of a prompt wherever its prefix cache wants a state."""

    def _mix(self, qkv: Tensor, g: Tensor, beta: Tensor, out: Tensor, **options: Any) -> bool:
        """All four have a row for each token. Returns False if the engine only measures memory."""
        steps = get_forward_context().attn_metadata
        step = steps.get(self.prefix) if isinstance(steps, dict) else None
        if step is None:
            return False
        inputs, states = self.kv_cache
        if step.new_slots is not None:
            inputs.index_fill_(0, step.new_slots, 0)
            states.index_fill_(0, step.new_slots, 0)
        if not is_conv_state_dim_first():
            inputs = inputs.mT
        heads, v_size, k_size = states.shape[1:]
        k_width = (qkv.shape[1] - heads * v_size) // 2
        for run in step.runs:
            rows = run.tokens if run.offsets is not None else (run.tokens, None)
            mixed = self._convolve(qkv[rows], inputs, run)
            q, k, v = mixed.split_with_sizes((k_width, k_width, heads * v_size), -1)
            where: dict[str, Any] = {"state_slots": run.slots}
            if run.drafts is not None:
                where = {
                    "step_states": states,
                    "step_slots": run.drafts.slots,
                    "accepted_tokens": run.drafts.accepted,
                    "output_final_state": False,
                }
            foveal.delta_rule(
                torch.unflatten(q, -1, (-1, k_size)),
                torch.unflatten(k, -1, (-1, k_size)),
                torch.unflatten(v, -1, (heads, v_size)),
                g[rows],
                beta[rows],
                state=states,
                cu_seqlens=run.offsets,
                normalize_qk=True,
                sigmoid_beta=True,
                out=out[rows],
                **where,
                **options,
            )
        return True

    def _convolve(self, x: Tensor, pool: Tensor, run: Run) -> Any:
        """`pool` is [slots, C, W - 1 + drafts]."""
        weight = self.conv1d.weight[:, 0]
        options = {"bias": self.conv1d.bias, "cu_seqlens": run.offsets}
        if run.drafts is None:
            pool = pool[..., : weight.shape[1] - 1]
            out, _ = foveal.short_conv(x, weight, state=pool, state_slots=run.slots, **options)
            return out
        # As in vLLM, a slot keeps W - 2 earlier inputs, and then that of each new token.
        slots, pool = run.drafts.conv_slots, pool.mT
        earlier = pool[slots[:, None], run.drafts.conv_columns]
        out, _ = foveal.short_conv(x, weight, state=earlier.mT, output_final_state=False, **options)
        pool.index_copy_(0, slots, torch.cat([earlier[:, 1:], x[run.drafts.rows]], 1))
        return out


class GatedDeltaNet(_DeltaLayer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.activation not in ("silu", "swish"):
            raise refusal(f"the activation {self.activation} in Gated DeltaNet layers")
        self.enable_fused_gdn_spec_decode = False  # that path goes round `_forward_core`

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        decay = foveal.Softplus(self.A_log, self.dt_bias)
        self._mix(
            mixed_qkv, a, b, core_attn_out, decay=decay, allow_neg_eigval=self.beta_scale == 2
        )


class KimiDelta(_DeltaLayer):
    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        decay: foveal.Softplus | foveal.Bounded = foveal.Softplus(self.A_log, self.dt_bias)
        if self.gate_lower_bound is not None:
            decay = foveal.Bounded(self.gate_lower_bound, self.A_log, self.dt_bias)
        if self._mix(mixed_qkv, g1[0], beta[0], core_attn_out[0], decay=decay):
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))
