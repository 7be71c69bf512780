"""The cases of the delta rule's backward pass. Many take their inputs from the forward pass's."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from foveal.check import delta_cases as forward
from foveal.check.backward.delta_case import DeltaBackwardCase as Backward
from foveal.check.case import (
    ALIGNED_GAPS,
    HEADS_FIRST,
    SHORT_NAMES,
    UNALIGNED,
    Options,
    gaussian,
    ragged,
    uniform,
)
from foveal.check.delta_case import DeltaCase
from foveal.check.delta_cases import GDN, KEYS_FIRST, SLOW, STRONGEST, constant, given
from foveal.check.memory import HostArray

KINDS: dict[str, Options] = {"kda": {}, "gdn": GDN}
PACKED: Options = {"tokens": (70, 0, 3, 81), "margins": (2, 5), "heads": 1}
REPEATED_KEY_BOUNDS = (0.1, 0.2)


def infinite_logits(rng: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    """Some tokens reset the state, and some keep all of it."""
    lot = uniform(rng, shape)
    logits = np.where(lot < 0.03, math.inf, gaussian(rng, shape, "float32"))
    return np.where(lot > 0.9, -math.inf, logits)


def borrowed(cases: Iterable[DeltaCase]) -> Iterator[Backward]:
    """With one key head where two were only the default."""
    for case in cases:
        is_default = case.heads == DeltaCase.heads and case.group == 1
        yield replace(Backward(**vars(case)), heads=1 if is_default else case.heads)


def gates() -> Iterator[Backward]:
    for case in borrowed(forward.gates()):
        kind, _, strength = case.name.partition("-")
        if kind != "uniform" or strength in ("0", "1", "5", "12", "200", "inf"):
            # Under slow decay a head's d_g is nearly one sum, which may cancel by chance.
            is_one_sum = not case.per_channel and case.a_log == SLOW
            yield replace(case, heads=4) if is_one_sum else case
    for (kind, options), activation in itertools.product(KINDS.items(), ("softplus", "bounded")):
        infinite: Options = {"activation": activation, "gate": infinite_logits, "heads": 1}
        yield Backward(f"{kind}-{activation}-infinite", **infinite, **options)


def keys_and_betas() -> Iterator[Backward]:
    yield from borrowed(forward.keys_and_betas())
    yield Backward("beta-2", beta=2, heads=1)
    yield Backward("beta-0-gdn", beta=0, heads=1, **GDN)


def lengths() -> Iterator[Backward]:
    yield from borrowed(forward.lengths())
    yield Backward("no-batch", batch=0)


def states() -> Iterator[Backward]:
    yield Backward("no-initial", initial=False, **PACKED)
    yield Backward("no-final", final=False, **PACKED)
    yield Backward("no-states", initial=False, final=False, state_gradient=False, **PACKED)
    yield Backward("frozen-parameters", parameter_gradients=False, **PACKED)
    yield Backward("keys-first", state_layout=KEYS_FIRST, value_dim=40, **PACKED)
    yield Backward("bf16-states", state_dtype="bfloat16", state_layout=ALIGNED_GAPS, **PACKED)
    yield Backward("fp16-states", state_dtype="float16", state_layout=UNALIGNED, **PACKED)


def layouts_and_types() -> Iterator[Backward]:
    layouts = {"heads-first": HEADS_FIRST, "gaps": ALIGNED_GAPS, "unaligned": UNALIGNED}
    for name, layout in layouts.items():
        yield Backward(f"{name}-inputs", layout=layout, tokens=70, batch=2)
        yield replace(Backward(f"{name}-gradients", out_layout=layout, **PACKED), heads=2)
        yield Backward(f"{name}-gdn", layout=layout, out_layout=layout, tokens=70, group=2, **GDN)
    yield Backward("projection", projection=8, **PACKED)
    yield Backward("projection-odd", projection=1, **PACKED)
    yield Backward("odd-vectors", vector_layout=UNALIGNED, index_dtype="int64", **PACKED)
    yield Backward("bf16-parameters", parameter_dtype="bfloat16", **PACKED)
    for (kind, options), (dtype, short) in itertools.product(KINDS.items(), SHORT_NAMES.items()):
        types: Options = {"gate_dtype": dtype, "beta_dtype": dtype, "heads": 1, "tokens": 70}
        yield Backward(f"{kind}-{short}-gates", **types, **options)
    yield Backward("fp32-given", gate_dtype="float32", heads=1, **given(forward.every_strength))


def head_sizes() -> Iterator[Backward]:
    """Each width of key meets both rules and both 16-bit types."""
    values = itertools.cycle((64, 128, 8, 192, 128, 256, 64, 8))
    for key_dim, (kind, options) in itertools.product(
        (8, 64, 72, 96, 128, 192, 256), KINDS.items()
    ):
        for turn, dtype in enumerate(("bfloat16", "float16")):
            value_dim = 192 if key_dim == 96 else next(values)
            yield Backward(
                f"{kind}-head-{key_dim}-{value_dim}",
                dtype=dtype,
                key_dim=key_dim,
                value_dim=value_dim,
                tokens=83,
                heads=1,
                a_log=(-4, 1.5)[turn],
                saving=(kind == "kda") == (turn == 0),
                bounds=REPEATED_KEY_BOUNDS if key_dim == 8 else None,  # its keys are near parallel
                **options,
            )
    yield Backward("kda-head-128-128-grouped", tokens=83, heads=1, group=2)
    yield Backward("gdn-head-128-128", tokens=83, heads=1, group=2, **GDN)
    for kind, options in KINDS.items():
        wide: Options = {"key_dim": 136, "value_dim": 40, "tokens": (83, 0, 30), "heads": 2}
        yield Backward(f"{kind}-head-136-40-grouped", group=3, **wide, **options)
    yield Backward("kda-head-256-256", key_dim=256, tokens=67, heads=1)
    for turn, (key_dim, value_dim) in enumerate([(1, 1), (3, 5), (100, 36), (129, 7), (250, 33)]):
        yield Backward(
            f"head-{key_dim}-{value_dim}",
            dtype=list(SHORT_NAMES)[turn % 3 - 1],
            key_dim=key_dim,
            value_dim=value_dim,
            tokens=(67, 0, 1),
            heads=1,
            group=2,
            per_channel=turn != 2,
            beta_per_channel=turn % 2 == 1,
            norms=(1, 0.3) if key_dim == 1 else None,  # a lone channel's norm has no gradient
        )


def parameters() -> Iterator[Backward]:
    many: Options = {"many_heads": True, "heads": 6, "group": 4, "key_dim": 32, "tokens": 100}
    for (kind, options), a_log in itertools.product(KINDS.items(), (SLOW, 0, 1.5, 2.8, STRONGEST)):
        yield Backward(f"many-heads-{kind}-{a_log:.2g}", a_log=a_log, **many, **options)
    for kind, options in KINDS.items():
        bounded: Options = {"activation": "bounded", "a_log": 0.5}
        yield Backward(f"many-heads-{kind}-bounded", **bounded, **many, **options)


def long() -> Iterator[Backward]:
    """With one head, so that a sequence is cut. Slow decay carries a state across every cut."""
    one: Options = {"tokens": 1100, "heads": 1, "key_dim": 64}
    yield replace(Backward("long-slow", a_log=SLOW, **one), key_dim=128)
    yield Backward("long-fast", a_log=1.5, saving=False, **one)
    yield Backward("long-no-decay", beta=0.02, final=False, **constant(0), **one)
    yield Backward("long-gdn", a_log=SLOW, dtype="float16", group=2, saving=False, **one, **GDN)
    yield Backward(
        "long-among-short", a_log=SLOW, tokens=(3, 1, 1200, 0, 70, 1), heads=1, key_dim=64
    )
    yield replace(Backward("long-head-200-72", a_log=SLOW, value_dim=72, **one), key_dim=200)
    yield Backward("long-halved", a_log=SLOW, tokens=(320, 3), heads=1, key_dim=64, value_dim=128)
    yield Backward("long-fp32", dtype="float32", a_log=SLOW, **one)

    repeated: Options = {"repeated_key": True, "beta": 0.98, "heads": 1, "tokens": 300}
    gates = {"kda": constant(0), "slow": {"a_log": SLOW}, "gdn": GDN}
    for (kind, options), dtype in zip(gates.items(), ("bfloat16", "float16") * 2, strict=False):
        name = f"repeated-key-{kind}"
        yield Backward(name, dtype=dtype, bounds=REPEATED_KEY_BOUNDS, **repeated, **options)


def repeated_calls() -> Iterator[Backward]:
    for kind, options in KINDS.items():
        shape: Options = {"tokens": (130, 0, 37), "heads": 1, "group": 2, "key_dim": 64}
        yield Backward(f"{kind}-repeats", calls=2, **shape, **options)


def large() -> Iterator[Backward]:
    cases: dict[str, Options] = {
        "32-heads": {"heads": 2, "spread_to_heads": 32, "tokens": 2500, "a_log": (1.5, SLOW)},
        "150-heads": {"heads": 3, "spread_to_heads": 150, "tokens": 300, "dtype": "float16"},
        "4-heads": {"heads": 1, "spread_to_heads": 4, "tokens": 9000, "a_log": SLOW},
        "gdn": {"heads": 1, "spread_to_heads": 16, "group": 2, "tokens": (1300, 547, 271), **GDN},
        "olmo": {"heads": 1, "spread_to_heads": 30, "key_dim": 96, "value_dim": 192, **GDN},
        "ragged": {"heads": 1, "spread_to_heads": 3, "tokens": ragged(100, 130, seed=2)},
        "fp32": {"heads": 1, "spread_to_heads": 32, "tokens": 700, "dtype": "float32"},
    }
    for turn, (name, options) in enumerate(cases.items()):
        every: Options = {"gpu_only": True, "calls": 2, "saving": turn % 2 == 0, "tokens": 1000}
        yield Backward(f"large-{name}", **every | options)


def all_cases() -> list[Backward]:
    cases = [*head_sizes(), *parameters(), *long(), *repeated_calls(), *large()]

    # The rest take turns at the 16-bit kernels and at `saved`. In fp32, the bound is far tighter.
    turns = itertools.cycle(
        [(128, "bfloat16"), (64, "float16"), (64, "bfloat16"), (128, "float16"), (64, "bfloat16")]
    )
    families = (gates, keys_and_betas, lengths, states, layouts_and_types)
    rest = itertools.chain.from_iterable(family() for family in families)
    for turn, (case, (key_dim, dtype)) in enumerate(zip(rest, turns, strict=False)):
        key_dim = min(key_dim, case.key_dim)
        cases.append(replace(case, dtype=dtype, key_dim=key_dim, saving=turn % 3 > 0))
        cases.append(replace(case, dtype="float32", key_dim=20))
    return [replace(x, name=f"delta-backward-{x.name}/{SHORT_NAMES[x.dtype]}") for x in cases]
