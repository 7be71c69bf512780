"""How foveal and each peer compute a delta-rule problem.

A peer gets the arguments in the layout and types that it wants, so it pays for no conversion.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench.case import OURS, Call, Contender, Workload
from foveal.bench.delta_problem import LOWER_BOUND, Inputs, Problem, Results
from foveal.bench.harness import if_installed

DeltaCall = Callable[[], Results]

FUSED = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def ours(problem: Problem) -> Call:
    inputs, shape = problem.inputs, problem.shape
    options: dict[str, Any] = {"state": inputs.state, "decay": problem.decay}
    if shape.pool:
        options |= {"state": problem.pool, "state_slots": problem.slots}
    if shape.chunk_states:
        options["chunk_states"] = inputs.v.new_empty(shape.saved_states, *inputs.state.shape[1:])
    rule = partial(foveal.delta_rule, normalize_qk=True, sigmoid_beta=True, **options)
    call: DeltaCall = partial(rule, *inputs.tokens)
    if shape.packed:
        call = _with_batch_axis(
            partial(rule, *(x[0] for x in inputs.tokens), cu_seqlens=inputs.offsets)
        )
    return (lambda: call()[0]) if shape.pool else call


def fla(problem: Problem, v_first: bool = False, module: str | None = None) -> DeltaCall:
    inputs, shape = problem.inputs, problem.shape
    family = "kda" if shape.per_channel else "gated_delta_rule"
    form = "fused_recurrent" if shape.decode else "chunk"
    call = partial(
        load(module or f"fla.ops.{family}", f"{form}_{family}"),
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


def workload(inputs: Inputs, speed: str) -> Workload:
    """Ours, and the installed peers that have a kernel for the shape."""
    problem, found = Problem(inputs, "softplus", speed), dict[str, Contender]({OURS: ours})
    if inputs.device == "cpu":
        found |= if_installed("transformers", {"transformers": transformers})
        return Workload(problem, found)
    found |= if_installed("fla", {"FLA": fla})
    if inputs.shape.decode:
        found |= if_installed("fla", {"FLA V first": partial(fla, v_first=True)})
    elif inputs.shape.per_channel:
        found |= if_installed("flash_kda", {"FlashKDA": flash_kda})
        found |= if_installed("cudnn", {"cuDNN": cudnn})
    else:
        found |= if_installed("flash_qla", {"FlashQLA": flash_qla})
    # These two give NaN on an unbounded gate.
    bounded = dict.fromkeys(("FlashKDA", "cuDNN"), Problem(inputs, "bounded", speed))
    return Workload(problem, found, bounded)
