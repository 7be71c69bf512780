"""How foveal and each peer compute the delta rule's backward pass.

Each function runs the forward pass, outside the timing, and returns the call to time. A peer's is
autograd's walk of the graph that it recorded.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.bench import delta_contenders, delta_problem
from foveal.bench.case import OURS, Call, Contender, Workload
from foveal.bench.delta_backward_problem import Problem
from foveal.bench.harness import if_installed


def ours(problem: Problem) -> Call:
    inputs, packed = problem.forward.inputs, problem.shape.packed
    d_out, q, k, v, g, beta = (x[0] if packed else x for x in (problem.d_out, *inputs.tokens))
    offsets = inputs.offsets if packed else None
    saved = q.new_empty(foveal.delta_saved_size(q, v, beta, offsets))
    options: dict[str, Any] = {
        "state": inputs.state, "cu_seqlens": offsets, "decay": problem.forward.decay,
        "normalize_qk": True, "sigmoid_beta": True, "saved": saved,
    }  # fmt: skip
    foveal.delta_rule(q, k, v, g, beta, **options)
    problem.kept_bytes[OURS] = saved.nbytes

    def call() -> tuple[Any, ...]:
        gradients = foveal.delta_rule_backward(
            d_out, q, k, v, g, beta, d_final_state=problem.d_state, **options
        )
        return *(x[None] if packed else x for x in gradients[:5]), *gradients[5:]

    return call


def fused_peer(name: str, contender: Contender, problem: Problem) -> Call:
    """For a forward contender that takes the raw inputs, and [K, V] states."""
    forward = copy.copy(problem.forward)
    inputs = forward.inputs = copy.copy(forward.inputs)
    state, d_state = (x.mT.contiguous().mT for x in (inputs.state, problem.d_state))
    leaves = _leaves(*inputs.tokens, state, forward.a_log, forward.dt_bias)
    inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta, inputs.state = leaves[:6]
    forward.a_log, forward.dt_bias = leaves[6:]
    return _recorded(name, problem, contender(forward), leaves, (problem.d_out, d_state))


def cudnn(problem: Problem) -> Call:
    name = "kimi_delta_attention" if problem.shape.per_channel else "gated_delta_net"
    inputs = problem.forward.inputs
    *tokens, state = leaves = _leaves(*problem.tokens, inputs.state)
    call = partial(
        delta_contenders.load("cudnn.linear_attention", name),
        *(x.flatten(0, 1) for x in tokens),
        inputs.offsets,
        initial_state=state,
        output_final_state=True,
    )
    return _recorded("cuDNN", problem, call, leaves, (problem.d_out.flatten(0, 1), problem.d_state))


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().requires_grad_() for x in tensors]


def _recorded(
    name: str, problem: Problem, forward: Call, leaves: list[Tensor], d_results: Sequence[Tensor]
) -> Call:
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = forward()
    given = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    problem.kept_bytes[name] = sum(size for address, size in kept.items() if address not in given)
    return partial(torch.autograd.grad, results, leaves, d_results, retain_graph=True)


def workload(inputs: delta_problem.Inputs, speed: str) -> Workload:
    """Ours, and the installed peers."""
    problem = Problem(delta_problem.Problem(inputs, "softplus", speed))
    found: dict[str, Contender] = {OURS: ours}
    if inputs.device == "cpu":
        peer = partial(fused_peer, "transformers", delta_contenders.transformers)
        return Workload(problem, found | {**if_installed("transformers", {"transformers": peer})})
    found |= if_installed("fla", {"FLA": partial(fused_peer, "FLA", delta_contenders.fla)})
    found |= if_installed("cudnn", {"cuDNN": cudnn})
    # cuDNN has no norms, activations or groups of heads here, and KDA's gate must be bounded.
    gate = delta_problem.Problem(
        inputs, "bounded" if inputs.shape.per_channel else "softplus", speed
    )
    return Workload(problem, found, {"cuDNN": Problem(gate, activated=True)})
