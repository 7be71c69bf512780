"""How foveal and each peer compute a dense problem."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import foveal
from foveal.bench.case import OURS, Call, Contender, Workload
from foveal.bench.dense_problem import Problem, Shape
from foveal.bench.harness import if_installed, is_listed

FLEX = "FlexAttention"
FA3_MODULES = ("fa3_fwd_interface", "flash_attn_interface")  # the first has no backward pass


def our_options(problem: Problem) -> dict[str, Any]:
    shape = problem.shape
    options: dict[str, Any] = {"causal": shape.causal}
    if shape.window:
        options["window"] = (shape.window - 1, 0)
    if shape.softcap:
        options["softcap"] = shape.softcap
    if shape.bias == "ALiBi":
        options["alibi_slopes"] = problem.slopes
    if shape.dropout:
        options |= {"dropout": shape.dropout, "seed": problem.seed}
    if shape.layout == "packed":
        options |= {"cu_seqlens_q": problem.offsets, "cu_seqlens_k": problem.offsets}
    elif shape.layout == "kv_lens":
        options["kv_lens"] = problem.lengths
    elif shape.rule:
        options["mask"] = foveal.BlockMask.from_flex(flex_mask(problem))
    elif problem.mask is not None:
        options["mask"] = problem.mask
    return options


def in_layout(problem: Problem, function: Callable[..., Any], *more: Tensor) -> Call:
    """Calls `function` on q, k, v and `more`, which lose their batch axis if they are packed."""
    tensors = (problem.q, problem.k, problem.v, *more)
    if problem.shape.layout != "packed":
        return partial(function, *tensors)
    packed = [x.squeeze(0) for x in tensors]

    def call() -> Any:
        out = function(*packed)
        return tuple(x[None] for x in out) if isinstance(out, tuple) else out[None]

    return call


def ours(problem: Problem) -> Call:
    call = in_layout(problem, partial(foveal.attention, **our_options(problem)))
    if (seed := problem.seed) is None:
        return call

    def drawing_a_seed() -> Any:
        """As a call without one does, but so that the answer can know it."""
        seed.random_()
        return call()

    return drawing_a_seed


def flash_attention(module_name: str, problem: Problem) -> Call:
    """FlashAttention-3 or 4, or a drop-in for one of them."""
    shape = problem.shape
    if shape.bias or (shape.layout != "kv_lens" and problem.mask is not None):
        raise NotImplementedError("it takes no mask")
    if shape.dropout:
        raise NotImplementedError("it has no dropout")
    module = importlib.import_module(module_name)
    options: dict[str, Any] = {"causal": shape.causal, "softcap": shape.softcap or 0.0}
    if shape.window:
        options["window_size"] = (shape.window - 1, 0)
    if shape.q_tokens < shape.tokens:
        options["num_splits"] = 0  # its own choice; the default never splits the keys
    function = module.flash_attn_func if shape.layout == "equal" else module.flash_attn_varlen_func
    if shape.layout == "packed":
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), problem.offsets)
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(shape.lengths))
    elif shape.layout == "kv_lens":
        options |= {"cu_seqlens_q": None, "cu_seqlens_k": None, "seqused_k": problem.lengths}
        options |= {"max_seqlen_q": shape.q_tokens, "max_seqlen_k": shape.tokens}

    def attend(*inputs: Tensor) -> Any:
        out = function(*inputs, **options)
        return out[0] if isinstance(out, tuple) else out  # FlashAttention-4 adds the LSE

    return in_layout(problem, attend)


def sdpa(
    backend: SDPBackend | None,
    problem: Problem,
    function: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention,
) -> Call:
    """PyTorch's attention, on one back end or on its own choice."""
    shape, mask = problem.shape, problem.mask
    if shape.softcap:
        raise NotImplementedError("it has no softcap")
    if shape.bias == "ALiBi":
        raise NotImplementedError("it would need a mask of every score")
    unaligned = mask is not None or shape.q_tokens != shape.tokens
    if shape.window or shape.layout == "packed" or (shape.causal and unaligned):
        if backend == SDPBackend.FLASH_ATTENTION and mask is None:
            return pytorch_flash(problem)
        raise NotImplementedError("it would need a mask of every score")
    q, k, v = (each.transpose(1, 2) for each in (problem.q, problem.k, problem.v))
    attend = partial(
        function, q, k, v, mask, shape.dropout, is_causal=shape.causal, enable_gqa=shape.group > 1
    )
    if backend is None:
        return lambda: attend().transpose(1, 2)

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return attend().transpose(1, 2)

    return call


def pytorch_flash(problem: Problem) -> Call:
    """The op behind SDPA's flash back end also has offsets, windows and our causal alignment."""
    shape = problem.shape
    sizes: tuple[Any, ...] = (None, None, shape.q_tokens, shape.tokens)
    if shape.layout == "packed":
        sizes = (problem.offsets, problem.offsets, max(shape.lengths), max(shape.lengths))
    window = {"window_size_left": shape.window - 1, "window_size_right": 0} if shape.window else {}
    op = partial(torch.ops.aten._flash_attention_forward, **window)
    options = (shape.dropout, shape.causal, False)
    return in_layout(problem, lambda *inputs: op(*inputs, *sizes, *options)[0])


def flex_mask(problem: Problem) -> Any:
    shape = problem.shape
    if not (problem.visibility or shape.causal):
        return None
    shift, window = shape.tokens - shape.q_tokens, shape.window or shape.tokens
    rule = problem.visibility or (lambda q, k: (k <= q + shift) & (q + shift - k < window))
    sizes = (None, None, shape.q_tokens, shape.tokens, problem.device)
    return flex_attention.create_block_mask(lambda _b, _h, q, k: rule(q, k), *sizes)


def flex(problem: Problem) -> Call:
    shape, bias, slopes = problem.shape, problem.bias, problem.slopes
    if shape.layout != "equal" or shape.softcap or shape.dropout:
        raise NotImplementedError("the benchmark gives it no lengths, softcap or dropout")

    score_mod = None
    if shape.bias == "ALiBi":
        score_mod = lambda score, _b, h, q, k: score + slopes[h] * (k - q)  # noqa: E731
    elif bias is not None:
        score_mod = lambda score, _b, h, q, k: score + bias[0, h, q, k]  # noqa: E731
    # After a few shapes Dynamo would stop compiling. A backward pass that reuses the memory of
    # its saved tensors could run only once.
    torch.compiler.reset()
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    compiled: Any = torch.compile(flex_attention.flex_attention, dynamic=False, fullgraph=True)
    q, k, v = (each.transpose(1, 2) for each in (problem.q, problem.k, problem.v))
    mods = (score_mod, flex_mask(problem))
    return lambda: compiled(q, k, v, *mods, enable_gqa=shape.group > 1).transpose(1, 2)


def peers(problem: Problem, *, backward: bool = False) -> dict[str, Contender]:
    if problem.device == "cpu":
        return {"PyTorch": partial(sdpa, None)}
    found: dict[str, Contender] = {}
    for module in FA3_MODULES[backward:]:
        found |= if_installed(module, {"FlashAttention-3": partial(flash_attention, module)})
    fa4 = partial(flash_attention, "flash_attn.cute")
    found |= if_installed("flash_attn", {"FlashAttention-4": fa4})
    found["PyTorch cuDNN"] = partial(sdpa, SDPBackend.CUDNN_ATTENTION)
    found["PyTorch flash"] = partial(sdpa, SDPBackend.FLASH_ATTENTION)
    found["PyTorch efficient"] = partial(sdpa, SDPBackend.EFFICIENT_ATTENTION)
    # It compiles for seconds on each shape, so by default it gets only the work that it is for.
    if problem.shape.rule or problem.shape.bias == "ALiBi" or is_listed(FLEX):
        found[FLEX] = flex
    return found


def workload(shape: Shape, device: str) -> Workload:
    problem = Problem(shape, device)
    found = peers(problem)
    variants = dict.fromkeys(found, problem.with_unknown_seed()) if shape.dropout else {}
    return Workload(problem, {OURS: ours, **found}, variants)
