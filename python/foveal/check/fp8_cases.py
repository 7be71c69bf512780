"""The cases of attention on FP8 inputs: its own, and a share of the 16-bit ones run again."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from foveal.check import masks
from foveal.check.attention_case import AttentionCase as Attention
from foveal.check.case import FP8_TYPES, SHORT_NAMES, Options
from foveal.check.memory import Layout
from foveal.check.patterns import Pattern, uneven

GROUPED: Options = {"heads": 4, "kv_heads": 2}


def head_sizes() -> Iterator[Attention]:
    equal = [(size, size) for size in (16, 48, 64, 96, 128, 144, 192, 256)]
    for d, dv in [*equal, (192, 128), (64, 128), (128, 64), (32, 256), (256, 16)]:
        name = f"head-{d}" if d == dv else f"head-{d}-{dv}"
        sizes: Options = {"head_dim": d, "value_dim": dv}
        yield Attention(f"{name}-long", queries=205, keys=421, **sizes)
        yield Attention(f"{name}-short", queries=7, keys=700, heads=8, kv_heads=2, **sizes)
    for d, dv in [(72, 72), (64, 21)]:
        yield Attention(f"padded-head-{d}-{dv}", head_dim=d, value_dim=dv)
    for size in (64, 128):
        yield Attention(f"block-head-{size}", blocks=Pattern(padded=True), head_dim=size)
    for size in (64, 128, 256):
        shared: Options = {"queries": 130, "keys": 200, "heads": 16, "kv_heads": 1}
        yield Attention(f"shared-keys-head-{size}", head_dim=size, **shared)


def options_by_head_size() -> Iterator[Attention]:
    kinds: dict[str, Options] = {
        "causal": {"causal": True},
        "softcap": {"softcap": 4.0, "window": (150, 20)},
        "mask": {"mask": masks.random("qk")},
        "bias": {"mask": masks.additive("float32", masks.random("hk")), "state": True},
        "blocks-64": {"blocks": Pattern(64, "counted", padded=True)},
        "blocks-128": {"blocks": Pattern(128, keep=uneven(0.8))},
        "blocks-4": {"blocks": Pattern(4, "bsr", uneven(0.25))},
    }
    for (kind, options), size in itertools.product(kinds.items(), (64, 128, 256)):
        shape: Options = {"queries": 290, "keys": 530, "heads": 1, "head_dim": size}
        yield Attention(f"{kind}-head-{size}", **shape, **options)


def holes() -> Iterator[Attention]:
    """Hopper loads values in groups of 16, so one may lie before the first key of a work item."""
    for size in (64, 128, 256):
        shape: Options = {"heads": 1, "head_dim": size}
        before_row_384: Options = {"mask": masks.without(slice(376, 377)), "window": (5, 0)}
        yield Attention(f"hole-window-{size}", queries=400, keys=400, **before_row_384, **shape)
        in_each_group = masks.without(slice(2, None, 16))
        yield Attention(f"hole-split-{size}", queries=8, keys=1279, mask=in_each_group, **shape)


def short_rows() -> Iterator[Attention]:
    """Several rows of blocks in a tile."""
    shape: Options = {"queries": 1100, "keys": 2000, "heads": 1}
    yield Attention(
        "blocks-short-16", blocks=Pattern(16, "bsr", uneven(0.03)), head_dim=128, **shape
    )
    padded = Pattern((32, 48), "counted", uneven(0.1), tidy=True, padded=True)
    yield Attention("blocks-short-32", blocks=padded, causal=True, **shape)
    rare: Options = {"queries": 90, "keys": 5000, "heads": 1}
    yield Attention("blocks-short-odd-width", blocks=Pattern((32, 24), "bsr", uneven(0.01)), **rare)
    inner = Pattern(16, "bsr", uneven(0.01), inner=True)
    yield Attention("blocks-short-inner", blocks=inner, head_dim=128, **rare)


def scales() -> Iterator[Attention]:
    batched: Options = {"batch": 3, "queries": 70, "keys": 140, **GROUPED}
    packed: Options = {"queries": [70, 0, 1, 130], "keys": [130, 50, 9, 200], **GROUPED}
    for axes in ("bh", "b", "h", ""):
        name, same = f"scales-over-{axes or 'nothing'}", (axes, axes, axes)
        yield Attention(name, scales=same, **batched)
        yield Attention(f"{name}-packed", scales=same, margins=(3, 2), **packed)
    yield Attention("scales-absent", scales=(None, None, None), **batched)
    yield Attention("scales-mixed", scales=(None, "bh", ""), **batched)
    yield Attention("scales-strided", scales=("bh",) * 3, scale_layout=Layout(gap=3), **batched)
    decode: Options = {"batch": 2, "queries": 8, "keys": 2500, "heads": 4, "kv_heads": 1}
    yield Attention("scales-split-keys", scales=("bh",) * 3, sinks="float32", **decode)
    yield Attention("scales-split-state", scales=("bh",) * 3, state=True, **decode)


def weight_range() -> Iterator[Attention]:
    """FP8 weights have little range, so a maximum that lags or leads loses them quickly."""
    shape: Options = {"queries": 140, "keys": 900, "heads": 1, "score_size": 24}
    kinds: dict[str, Options] = {
        "jumps-up": {"trend": lambda j: j // 300 * 12},
        "jumps-down": {"trend": lambda j: j // 300 * -12},
        "creeps-up": {"trend": lambda j: j // 64 * 1.5},
        "creeps-down": {"trend": lambda j: j // 64 * -1.5},
        "spike": {"trend": lambda j: (j == 450) * 8},
        "negative": {"trend": lambda j: j * 0 - 24},
    }
    for kind, options in kinds.items():
        yield Attention(f"range-{kind}", causal=True, **shape, **options)
        yield Attention(f"range-{kind}-blocks", blocks=Pattern(), **shape, **options)
    yield Attention("range-many-keys", queries=64, keys=20_000, heads=1)


def shared_keys() -> Iterator[Attention]:
    """With so many rows for each key, the portable kernels widen K and V beforehand."""
    shape: Options = {"queries": 130, "keys": 200, "heads": 16, "kv_heads": 1}
    kinds: dict[str, Options] = {
        "causal": {"causal": True, "value_dim": 48, "sinks": "float32"},
        "lengths": {"scales": (None, None, None), "kv_lens": [150]},
        "split": {"keys": 1100, "head_dim": 16},
        "state": {"state": True},
        "no-lse": {"lse": False},
        "softcap": {"softcap": 4.0},
        "alibi": {"alibi": "h"},
        "bias": {"mask": masks.additive("float32", masks.random("hk"))},
        "jumps-up": {"trend": lambda j: j // 70 * 12, "score_size": 24},
        "blocks": {"blocks": Pattern(16, "bsr", uneven(0.4)), "queries": 420, "keys": 330},
        "batched": {"batch": 2, "heads": 32, "kv_heads": 2, "keys": 70, "scales": ("bh",) * 3},
        "packed": {"queries": [200, 70], "keys": [70, 130], "margins": (3, 2)},
        "mask": {"mask": masks.random("qk")},
        "gaps": {"kv_layout": Layout(gap=16), "heads": 32, "kv_heads": 2, "keys": 270},
    }
    # Short rows of blocks leave fewer warps than a tile has pieces.
    for heads in (2, 4):
        sizes: Options = {"queries": 6000 // heads, "keys": 330, "heads": heads}
        kinds[f"blocks-{heads}-heads"] = sizes | {"blocks": Pattern(16, "bsr", uneven(0.4))}
    for kind, options in kinds.items():
        yield Attention(f"shared-keys-{kind}", **shape | options)


def outputs() -> Iterator[Attention]:
    for dtype, short in SHORT_NAMES.items():
        yield Attention(f"out-{short}", out_dtype=dtype, causal=True)
        yield Attention(f"out-{short}-state", out_dtype=dtype, state=True)


def layouts() -> Iterator[Attention]:
    """Sixteen bytes are now 16 elements."""
    for kind, layout in {"gaps": Layout(gap=16), "eight-byte": Layout(gap=8, shift=8)}.items():
        yield Attention(f"bytes-{kind}", q_layout=layout, kv_layout=layout, batch=2, **GROUPED)


def _can_borrow(case: Attention) -> bool:
    """Huge scores would need more bits than FP8 tensor cores keep of them."""
    sizes_fit = case.head_dim % 16 == 0 and (case.value_dim or 0) % 16 == 0
    return sizes_fit and case.score_size <= 24 and not case.has_negative_strides


def all_cases(others: Iterable[Attention], large: Iterable[Attention]) -> list[Attention]:
    cases = [case.typed(dtype) for case in head_sizes() for dtype in FP8_TYPES]
    types = itertools.cycle(FP8_TYPES)
    for case in (*options_by_head_size(), *large, *short_rows(), *holes()):
        cases.append(case.typed(next(types)))
    own = (*scales(), *weight_range(), *outputs(), *layouts())
    borrowed = [case for case in others if _can_borrow(case)]
    turns = itertools.cycle(itertools.product((128, 64, 128, 256), FP8_TYPES))
    cases += [case.taking_turn(*next(turns)) for case in (*own, *borrowed, *shared_keys())]
    return [replace(case, name=f"fp8-{case.name}") for case in cases]
