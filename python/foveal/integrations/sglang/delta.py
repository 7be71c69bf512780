"""Gated DeltaNet and KDA layers. Their convolutions and their pools of states stay SGLang's."""

import logging
from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.kernels.kernel_backend import LinearAttnKernelBase
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from torch import Tensor

import foveal
from foveal.integrations.sglang.batch import without_padding

_CHUNK_TOKENS = 64  # between saved states, in SGLang as in foveal

_log = logging.getLogger(__name__)


class _Kernel(LinearAttnKernelBase):
    """SGLang gives each method many keywords that only guide its other kernels."""

    defers_prefill_gates = True
    supports_strided_target_verify_qkv = True
    supports_safe_gate_verify = True
    supports_track_state_snapshot = False

    def __init__(self) -> None:
        self.start_step()

    def start_step(self) -> None:
        """A step's first layer works out the slots, and the others reuse them."""
        self._given_slots: Tensor | None = None
        self._step_slots: Tensor | None = None

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        return self._run(q, k, v, a, b, call)

    def target_verify(
        self, *, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any
    ) -> Tensor:
        states, slots = call["intermediate_states_buffer"], self._state_slots(call)
        if self._step_slots is None:
            steps = torch.arange(call["cache_steps"], dtype=torch.int32, device=slots.device)
            firsts = call["intermediate_state_indices"][: len(slots), None] * states.shape[1]
            self._step_slots = (firsts + steps).masked_fill_(slots[:, None] < 0, -1)
        saved = {"step_states": states.view(-1, *states.shape[2:]), "step_slots": self._step_slots}
        return self._run(q, k, v, a, b, call, output_final_state=False, **saved)

    def _state_slots(self, call: dict[str, Any]) -> Tensor:
        if self._given_slots is not call["cache_indices"]:
            self._given_slots, self._step_slots = call["cache_indices"], None
            self._slots = without_padding(call["cache_indices"][: len(call["query_start_loc"]) - 1])
        return self._slots

    def _chunk_states(self, q: Tensor, call: dict[str, Any], dtype: torch.dtype) -> Tensor:
        count = q.shape[1] // _CHUNK_TOKENS + len(call["query_start_loc"]) - 1
        return q.new_empty((count, *call["ssm_states"].shape[1:]), dtype=dtype)

    def _run(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, call: Any, **options: Any
    ) -> Tensor:
        """q, k and v are [1, T, heads, size]. The gates `a` and `b` are raw, in any shape."""
        beta = b.reshape(v.shape[1:3])
        g = a.reshape(beta.shape if a.numel() == beta.numel() else (*beta.shape, k.shape[-1]))
        # A convolution may leave the tokens as the contiguous axis.
        q, k, v, g = (x if x.stride(-1) == 1 else x.contiguous() for x in (q[0], k[0], v[0], g))
        gate, bound = (call["A_log"].flatten(), call["dt_bias"].flatten()), call.get("lower_bound")
        out: Tensor = foveal.delta_rule(
            q,
            k,
            v,
            g,
            beta,
            state=call["ssm_states"],
            state_slots=self._state_slots(call),
            cu_seqlens=call["query_start_loc"],
            decay=foveal.Softplus(*gate) if bound is None else foveal.Bounded(bound, *gate),
            normalize_qk=True,
            sigmoid_beta=True,
            **options,
        )[0]
        return out[None]


class _GdnKernel(_Kernel):
    def extend(
        self, q: Tensor, k: Tensor, v: Tensor, g: None, beta: None, **call: Any
    ) -> tuple[Tensor, None, Tensor | None]:
        """The last result is the state before each chunk, for the radix cache to choose from."""
        saved = self._chunk_states(q, call, q.dtype) if call["needs_track_state"] else None
        out = self._run(q, k, v, call["a"], call["b"], call, chunk_states=saved)
        return out, None, None if saved is None else saved[None]


class _KdaKernel(_Kernel):
    supports_track_state_snapshot = True

    def extend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
        """`track_state` receives the states that the radix cache has chosen."""
        tracked = call["track_state"]
        saved = None if tracked is None else self._chunk_states(q, call, tracked.dtype)
        out = self._run(q, k, v, g, beta, call, chunk_states=saved)
        if saved is not None:
            tracked[call["track_ssm_h_batch_src"]] = saved[call["track_ssm_h_src"]]
        return (out, None) if call["return_intermediate_states"] else out


class _Backend(MambaAttnBackendBase):
    kernel_type: type[_Kernel]

    def _create_kernel_dispatcher(self, backends: Any) -> Any:
        """A dispatcher is built only from SGLang's kernels, so ours replaces them afterwards."""
        triton = LinearAttnKernelBackend.TRITON
        dispatcher = super()._create_kernel_dispatcher(LinearAttnBackends(triton, triton, triton))
        self._kernel = kernel = self.kernel_type()
        dispatcher.decode_kernel = dispatcher.extend_kernel = dispatcher.verify_kernel = kernel
        dispatcher.supports_packed_decode = False
        dispatcher.decode = kernel.decode  # KDA's own would keep bounded gates for Triton
        _log.info("foveal's kernels take the place of these.")
        return dispatcher

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._kernel.start_step()

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self._kernel.start_step()


class FovealGdnBackend(_Backend, GDNAttnBackend):
    kernel_type = _GdnKernel


class FovealKdaBackend(_Backend, KDAAttnBackend):
    kernel_type = _KdaKernel


BACKENDS = {GDNAttnBackend: FovealGdnBackend, KDAAttnBackend: FovealKdaBackend}
