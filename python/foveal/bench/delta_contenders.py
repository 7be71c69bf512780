"""How foveal and each peer compute a delta-rule problem.

Each function prepares the arguments, outside the timing, and returns the call to time. A peer gets
them in the layout and types that it wants, so it pays for no conversion.
"""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench.case import OURS
from foveal.bench.delta_problem import LOWER_BOUND, Activation, Problem, Results, Shape

DeltaCall = Callable[[], Results]

FUSED = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


@dataclass(frozen=True)
class Contender:
    package: str
    prepare: Callable[[Problem], DeltaCall]
    activation: Activation = "softplus"


def load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def ours(problem: Problem) -> DeltaCall:
    inputs = problem.inputs
    call = partial(
        foveal.delta_rule,
        state=inputs.state,
        decay=problem.decay,
        normalize_qk=True,
        sigmoid_beta=True,
    )
    if not problem.shape.packed:
        return partial(call, *inputs.tokens)
    return _with_batch_axis(
        partial(call, *(x[0] for x in inputs.tokens), cu_seqlens=inputs.offsets)
    )


def fla(problem: Problem, v_first: bool = False) -> DeltaCall:
    inputs, shape = problem.inputs, problem.shape
    family = "kda" if shape.per_channel else "gated_delta_rule"
    form = "fused_recurrent" if shape.decode else "chunk"
    call = partial(
        load(f"fla.ops.{family}", f"{form}_{family}"),
        **dict(zip(("q", "k", "v", "g", "beta"), inputs.tokens, strict=True)),
        A_log=problem.a_log,
        dt_bias=problem.dt_bias.flatten(),
        initial_state=inputs.state if v_first else inputs.state.mT.contiguous(),
        state_v_first=v_first,
        cu_seqlens=inputs.offsets.long() if shape.packed else None,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **FUSED,
    )
    return call if v_first else _with_state_transposed(call)


def flash_kda(problem: Problem) -> DeltaCall:
    inputs, forward = problem.inputs, load("flash_kda", "fwd")
    offsets = inputs.offsets.long() if problem.shape.packed else None
    scale = problem.shape.head_dim**-0.5

    def call() -> Results:
        out, final = torch.empty_like(inputs.v), torch.empty_like(inputs.state)
        gate = (problem.a_log, problem.dt_bias, LOWER_BOUND)
        forward(*inputs.tokens, scale, out, *gate, inputs.state, final, offsets)
        return out, final

    return call


def cudnn(problem: Problem) -> DeltaCall:
    q, k, v, g, beta = (x.flatten(0, 1) for x in problem.inputs.tokens)
    call = partial(
        load("cudnn.linear_attention", "kimi_delta_attention"),
        *(q, k, v, g.float(), beta.float(), problem.inputs.offsets),
        initial_state=problem.inputs.state,
        use_beta_sigmoid_in_kernel=True,
        safe_gate=True,
        gate_lower_bound=LOWER_BOUND,
        a_log=problem.a_log,
        dt_bias=problem.dt_bias,
        **FUSED,
    )
    return _with_batch_axis(call)


def flash_qla(problem: Problem) -> DeltaCall:
    """It cannot activate g and beta, and gets them ready-made."""
    inputs = problem.inputs
    call = partial(
        load("flash_qla", "chunk_gated_delta_rule"),
        *inputs.tokens[:3],
        *problem.activated(),
        initial_state=inputs.state.mT.contiguous(),
        cu_seqlens=inputs.offsets if problem.shape.packed else None,
        **FUSED,
    )
    return _with_state_transposed(call)


def transformers(problem: Problem) -> DeltaCall:
    """The chunked PyTorch form, with the activations that its models put before it."""
    model, name = "qwen3_next", "torch_chunk_gated_delta_rule"
    if problem.shape.per_channel:
        model, name = "kimi_linear", "chunk_kimi_delta_attention"
    # In some versions its decorator would hand even a CPU call to FLA, if that is installed.
    function = inspect.unwrap(load(f"transformers.models.{model}.modeling_{model}", name))
    inputs = problem.inputs
    q, k = (x.repeat_interleave(problem.shape.group, 2) for x in (inputs.q, inputs.k))
    state = inputs.state.mT.contiguous()
    return _with_state_transposed(
        lambda: function(q, k, inputs.v, *problem.activated(), initial_state=state, **FUSED)
    )


def _with_batch_axis(call: DeltaCall) -> DeltaCall:
    def batched() -> Results:
        out, state = call()
        return out[None], state

    return batched


def _with_state_transposed(call: DeltaCall) -> DeltaCall:
    def transposed() -> Results:
        out, state = call()
        return out, state.mT

    return transposed


def contenders(shape: Shape, device: str) -> dict[str, Contender]:
    """Ours, and the installed peers that have a kernel for the shape."""
    found = {OURS: Contender("foveal", ours)}
    if device == "cpu":
        found["transformers"] = Contender("transformers", transformers)
    else:
        found["FLA"] = Contender("fla", fla)
        if shape.decode:
            found["FLA V first"] = Contender("fla", partial(fla, v_first=True))
        elif shape.per_channel:
            found["FlashKDA"] = Contender("flash_kda", flash_kda, "bounded")
            found["cuDNN"] = Contender("cudnn", cudnn, "bounded")
        else:
            found["FlashQLA"] = Contender("flash_qla", flash_qla)
    return {name: each for name, each in found.items() if importlib.util.find_spec(each.package)}
