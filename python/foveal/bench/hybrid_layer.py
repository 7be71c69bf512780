"""A training step of a hybrid model's whole linear-attention layer, forward and backward.

The layer is its projections, the short convolutions, the delta rule and the gated norm. Both
contenders run the same code with their own kernels. foveal has no norm, so its is compiled PyTorch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveal.bench import delta_problem
from foveal.bench.case import OURS, Call, Case, Result, Workload
from foveal.bench.delta_contenders import load
from foveal.bench.harness import if_installed, throughput
from foveal.bench.inputs import describe, generator_for, relative_error

CONV_WIDTH = 4
EPSILON = 1e-6
Weights = dict[str, Tensor]
# The first axis of every other weight goes by heads.
SHARED = ("norm", "g_down", "z_down")
# The gradients that are checked. One head's of A_log and dt_bias are too few numbers to judge.
CHECKED = ("q", "k", "v", "q_conv", "k_conv", "v_conv", "g", "beta", "z", "out")


@dataclass(frozen=True)
class Shape:
    """With KDA, the decay and the norm's gate go through a low rank, as in Kimi Linear."""

    model: str
    hidden: int
    rule: delta_problem.Shape

    def __str__(self) -> str:
        return describe(f"{self.model}'s layer", f"width {self.hidden}", self.rule)


class Kernels(NamedTuple):
    """With FLA's arguments."""

    convolve: Callable[..., Any]
    rule: Callable[..., Any]
    norm: Callable[..., Tensor]


def layer(x: Tensor, weights: Weights, kernels: Kernels) -> Tensor:
    size, is_kda = len(weights["norm"]), "g_down" in weights

    def project(name: str) -> Tensor:
        down = weights.get(f"{name}_down")
        return functional.linear(x if down is None else functional.linear(x, down), weights[name])

    def heads(channels: Tensor) -> Tensor:
        return channels.view(*x.shape[:2], -1, size)

    q, k, v = (
        heads(kernels.convolve(project(name), weights[f"{name}_conv"], activation="silu")[0])
        for name in "qkv"
    )
    out, _ = kernels.rule(
        q=q,
        k=k,
        v=v,
        g=heads(project("g")) if is_kda else project("g"),
        beta=project("beta"),
        A_log=weights["A_log"],
        dt_bias=weights["dt_bias"],
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
    activation = "sigmoid" if is_kda else "swish"
    out = kernels.norm(out, heads(project("z")), weights["norm"], activation=activation)
    return out.flatten(2) @ weights["out"]


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, activation: str) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    rows, gate = x.to(wide), gate.to(wide)
    gate = gate.sigmoid() if activation == "sigmoid" else functional.silu(gate)
    return (rows * (rows.square().mean(-1, True) + EPSILON).rsqrt() * weight * gate).to(x.dtype)


def plain_convolution(x: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor, None]:
    windows = functional.pad(x, (0, 0, CONV_WIDTH - 1, 0)).unfold(1, CONV_WIDTH, 1)
    return functional.silu((windows * weight).sum(-1)), None


def plain_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """The recurrence, for the value heads of one key head."""
    q, k = (x * (x.square().sum(-1, True) + EPSILON).rsqrt() for x in (q, k))
    gate = g.reshape(*v.shape[:3], -1) + dt_bias.view(len(A_log), -1)
    decay = (-A_log.exp()[:, None] * functional.softplus(gate)).exp()
    columns = [x[..., None].unbind(1) for x in (q, v, beta.sigmoid()[..., None])]
    rows = [x[..., None, :].unbind(1) for x in (k, decay)]
    state, outputs = v.new_zeros(len(v), *v.shape[2:], q.shape[-1]), []
    for query, value, strength, key, factor in zip(*columns, *rows, strict=True):
        state = state * factor
        state = state + strength * (value - state @ key.mT) * key
        outputs.append(state @ query)
    return torch.stack(outputs, 1).squeeze(-1) * q.shape[-1] ** -0.5, None


class Problem:
    """bf16 weights as at the start of training, with fp32 parameters of the gate."""

    tolerance = 3e-2  # a gradient has been rounded to bf16 about ten times

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        rule, generator = shape.rule, generator_for(shape, device)
        size, values = rule.head_dim, rule.heads * rule.head_dim
        keys, gates = values // rule.group, values if rule.per_channel else rule.heads
        rank = size if rule.per_channel else shape.hidden

        def normal(*sizes: int, deviation: float = 1) -> Tensor:
            return (torch.randn(sizes, generator=generator, device=device) * deviation).bfloat16()

        def uniform(count: int, low: float, high: float) -> Tensor:
            return low + (high - low) * torch.rand(count, generator=generator, device=device)

        sizes = {"g": (gates, rank), "z": (values, rank), "beta": (rule.heads, shape.hidden)}
        for name, channels in (("q", keys), ("k", keys), ("v", values)):
            sizes |= {name: (channels, shape.hidden), f"{name}_conv": (channels, CONV_WIDTH)}
        sizes["out"] = values, shape.hidden
        if rule.per_channel:
            sizes["g_down"] = sizes["z_down"] = rank, shape.hidden
        self.weights = {name: normal(*s, deviation=s[1] ** -0.5) for name, s in sizes.items()}
        self.weights["norm"] = 1 + normal(size, deviation=0.1)
        self.weights["A_log"] = uniform(rule.heads, 1, 16).log()
        self.weights["dt_bias"] = uniform(gates, math.log(1e-3), math.log(0.1))
        self.x, self.d_out = (normal(rule.sequences, rule.lengths[0], shape.hidden) for _ in "xd")
        for leaf in (self.x, *self.weights.values()):
            leaf.requires_grad_()

        # A backward pass has twice the products of its forward pass.
        parameters = sum(map(math.prod, sizes.values()))
        self.flops = 3 * (2 * parameters * sum(rule.lengths) + rule.flops)
        self.bytes_moved = 2 * (4 * self.x.numel() + 2 * parameters)

    def step(self, kernels: Kernels) -> tuple[Tensor, ...]:
        """The output, and the gradients of x and of each weight."""
        out = layer(self.x, self.weights, kernels)
        return out.detach(), *torch.autograd.grad(out, (self.x, *self.weights.values()), self.d_out)

    def error_of(self, *results: Tensor) -> float:
        """The largest error of a gradient, in the last key head. All results must be finite."""
        if not all(each.isfinite().all() for each in results):
            return math.nan
        gradients = self._last_head(dict(zip(self.weights, results[2:], strict=True)))
        return max(relative_error(gradients[name], self._answer[name]) for name in CHECKED)

    def _last_head(self, weights: Weights) -> Weights:
        count = self.shape.rule.heads // self.shape.rule.group
        return {name: w if name in SHARED else w.chunk(count)[-1] for name, w in weights.items()}

    @cached_property
    def _answer(self) -> Weights:
        """The heads' outputs add up, so a layer of one key head gives that head's gradients."""
        own = {
            n: w.detach().double().requires_grad_()
            for n, w in self._last_head(self.weights).items()
        }
        out = layer(
            self.x.detach().double(), own, Kernels(plain_convolution, plain_rule, gated_norm)
        )
        gradients = torch.autograd.grad(out, [own[name] for name in CHECKED], self.d_out.double())
        return dict(zip(CHECKED, gradients, strict=True))


def _family(problem: Problem) -> str:
    return "kda" if problem.shape.rule.per_channel else "gated_delta_rule"


def ours(problem: Problem) -> Call:
    convolve = load("foveal.compat.fla", "causal_conv1d")
    rule = load("foveal.compat.fla", f"chunk_{_family(problem)}")
    norm = torch.compile(gated_norm, dynamic=False, disable=problem.device == "cpu")
    return partial(problem.step, Kernels(convolve, rule, norm))


def fla(problem: Problem) -> Call:
    convolve = load("fla.modules.causal_conv1d", "causal_conv1d")
    rule = load(f"fla.ops.{_family(problem)}", f"chunk_{_family(problem)}")
    norm = load("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
    # Its own layers choose this layout of the state.
    kernels = Kernels(
        convolve, partial(rule, state_v_first=True), partial(norm, bias=None, eps=EPSILON)
    )
    return partial(problem.step, kernels)


def case(name: str, shape: Shape) -> Case:
    def run(device: str, rounds: int) -> Result:
        peers = if_installed("fla", {"FLA": fla}) if device == "cuda" else {}
        return throughput(Workload(Problem(shape, device), {OURS: ours, **peers}), rounds)

    return Case(name, f"{shape}, forward and backward", run)


CASES = [
    case(
        "train-hybrid-layer-gdn",
        Shape("Qwen3.5 9B", 4096, delta_problem.Shape(group=2, per_channel=False)),
    ),
    case("train-hybrid-layer-kda", Shape("Kimi Linear", 2304, delta_problem.Shape())),
]
