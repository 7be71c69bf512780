"""Attention on torch tensors, with its results laid out as other libraries return them."""

from typing import Any

from foveal import _library
from foveal._attention import ATTENTION, attention_call, compute
from foveal._frameworks import Array
from foveal._tracing import Tensor, is_traced, torch


def attend(
    q: Any,
    k: Any,
    v: Any,
    *,
    heads_first: bool = False,
    return_lse: bool = False,
    deterministic: bool = False,
    **options: Any,
) -> tuple[Array, Array]:
    """As `attention`, but the LSE is a contiguous [B, H, Lq] or [H, Tq], or else None.

    With `heads_first`, out is a view of a contiguous [B, H, Lq, Dv].
    """
    framework, call = attention_call(q, k, v, options)
    if not heads_first and not return_lse and type(q) is Tensor and not is_traced():
        out = _library.current.direct["attention"](call, False)
        if out is not None:
            return out, None
    if ATTENTION.takes_op(call):
        out, lse = compute("attention", call, None, deterministic, heads_first)
        return out, lse.mT.contiguous() if return_lse else None

    q, v = call["q"], call["v"]
    if heads_first:
        batch, tokens, heads, _ = q.shape
        dtype = torch.bfloat16 if framework.is_fp8(q) else q.dtype
        out = q.new_empty(batch, heads, tokens, v.shape[-1], dtype=dtype).transpose(1, 2)
    else:
        out = framework.empty_output(q, v, None)
    lse = None
    if return_lse:
        *outer, tokens, heads, _ = q.shape
        lse = q.new_empty(*outer, heads, tokens, dtype=torch.float32)
        call["lse"] = lse.mT
    call["out"] = out
    ATTENTION.run(call)
    return out, lse
