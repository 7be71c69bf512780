"""Inputs whose logits are huge, and attention on them as PyTorch's math back end defines it."""

from foveal import reference
from foveal.check.compare import BOUNDS, GRADIENT_BOUNDS
from torch_support import torch


def inputs(device, dtype, queries=70, keys=150, heads=(2, 1), head_dim=64, batch=1):
    """d_out, q, k and v. Their scores are exact in fp32, so every back end rounds a logit alike."""
    generator = torch.Generator().manual_seed(0)
    sides = [(queries, heads[0])] * 2 + [(keys, heads[1])] * 2
    tensors = [torch.randn(batch, *side, head_dim, generator=generator) for side in sides]
    return [((8 * x).round() / 8).to(device, dtype) for x in tensors]


def lift(q, k, sign=1, rows=slice(None)):
    """Adds 2^17 to the scores of some rows, or takes it from them."""
    q[..., :2] = 0
    q[:, rows, :, :2] = 256 * sign
    k[..., :2] = 256


def row_bias(level, like, keys, rows=(0, 3, 31, 32, -1)):
    """Adds `level` to every score of some rows."""
    bias = torch.zeros(1, 1, like.shape[1], keys, device=like.device)
    bias[:, :, list(rows)] = level
    return bias


def math_attention(q, k, v, *, mask=None, causal=False, softcap=None, sinks=None, scale=None):
    """(out, lse) in fp64, but for the logits, which are rounded to fp32."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    logits = scores.detach().float()
    if mask is not None:
        logits = logits.where(mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    if causal:
        visible = torch.ones_like(logits, dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        logits = logits.where(visible, -torch.inf)
    logits = logits.double() + (scores - scores.detach())
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:-1], 1)], -1)
    top = logits.detach().amax(-1, keepdim=True)
    weights = logits.softmax(-1)[..., : k.shape[1]]
    lse = top[..., 0] + (logits - top).logsumexp(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse.mT


def differentiate(attend, d_out, q, k, v, d_lse=None, **options):
    """The output of `attend`, which returns it with the LSE, and the gradients by name."""
    leaves = {"q": q, "k": k, "v": v}
    if "sinks" in options:
        leaves["sinks"] = options.pop("sinks")
    if attend is math_attention:
        leaves = {name: x.double() for name, x in leaves.items()}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    out, lse = attend(**leaves, **options)
    results, d_results = ([out], [d_out]) if d_lse is None else ([out, lse], [d_out, d_lse])
    d_results = [d.to(x.dtype) for d, x in zip(d_results, results, strict=True)]
    gradients = torch.autograd.grad(results, list(leaves.values()), d_results)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_match(actual, expected, dtype, slack=0.0):
    """A gradient that should vanish is measured against the values'."""
    name = str(dtype).removeprefix("torch.")
    for key, result in actual.items():
        result, wanted = reference.to_numpy(result), reference.to_numpy(expected[key])
        size = abs(reference.to_numpy(expected["v"])).max()
        if abs(wanted).max() < 1e-6 * size:
            result, wanted = result + size, wanted + size
        error = reference.relative_error(result, wanted)
        bound = (BOUNDS if key == "out" else GRADIENT_BOUNDS)[name] + slack
        assert error <= bound, f"{key}: {error}"
