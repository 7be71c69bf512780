"""Attention on torch tensors, with its results laid out as other libraries return them."""

from typing import Any

from foveal import _library
from foveal._attention import ATTENTION, attention_call, compute
from foveal._frameworks import Array
from foveal._tracing import Tensor, is_traced, torch

_HEAD_SIZE_STEP = 8
_LARGEST_HEAD_SIZE = 256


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


def attend_any_size(
    q: Array, k: Array, v: Array, *, scale: float | None, **options: Any
) -> tuple[Array, Array]:
    """As `attend`, but a head that is not a multiple of 8 is copied, with channels of zeros."""
    if not _needs_padding(q, k, v):
        return attend(q, k, v, scale=scale, **options)
    padded = [_padded(x) for x in (q, k, v)]
    out, lse = attend(*padded, scale=q.shape[-1] ** -0.5 if scale is None else scale, **options)
    return out[..., : v.shape[-1]].clone(), lse  # dense, with its axes in the same order


def _padded(x: Array) -> Array:
    """torch may take a broadcast input for channels-last, and lay the result out that way."""
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % _HEAD_SIZE_STEP)).contiguous()


def _needs_padding(q: Array, k: Array, v: Array) -> bool:
    """False too for shapes that C++ will refuse, so that it names the caller's own sizes."""
    if min(q.ndim, k.ndim, v.ndim) == 0:
        return False
    size, v_size = q.shape[-1], v.shape[-1]
    if size % _HEAD_SIZE_STEP == 0 and v_size % _HEAD_SIZE_STEP == 0:
        return False
    return bool(k.shape[-1] == size > 0 and max(size, v_size) <= _LARGEST_HEAD_SIZE)
