"""The delta rule's part of the list of cases.

The sizes aim at the GPU kernels' edges: chunks have 16 to 64 tokens, head sizes 64 and 128 take
tensor cores, a long sequence may be cut among blocks, and the rest take the recurrent kernel.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from foveal.check.case import (
    ALIGNED_GAPS,
    HEADS_FIRST,
    SHORT_NAMES,
    UNALIGNED,
    Options,
    beside,
    gaussian,
    ragged,
    uniform,
)
from foveal.check.delta_case import DeltaCase as Delta
from foveal.check.delta_case import GateMaker
from foveal.check.memory import HostArray, Layout

KEYS_FIRST = Layout(swapped=(-2, -1))  # FLA's default [K, V] states
EDGE_LENGTHS = (0, 1, 15, 16, 17, 0, 0, 63, 64, 65, 31, 33, 129, 0)
STRONGEST = math.log(200)
SLOW = -6.0

GDN: Options = {"per_channel": False}
PREFILL: Options = {"tokens": (70, 0, 3, 130)}
DECODE: Options = {"tokens": 1, "batch": 5}
DRAFTS: Options = {"tokens": (4, 1, 0, 4, 3)}
PHASES = {"prefill": PREFILL, "decode": DECODE}


def given(gate: GateMaker) -> Options:
    return {"activation": None, "gate": gate}


def constant(value: float) -> Options:
    return given(lambda rng, shape: np.broadcast_to(beside(rng, np.array(value)), shape))


def half_strong(rng: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    return np.broadcast_to(beside(rng, np.resize([-30, -0.01], shape[-1])), shape)


def every_strength(rng: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    """Each channel keeps its own strength, from 1e-4 to 200."""
    g: HostArray = -np.exp(
        rng.uniform(-9, STRONGEST, shape[-1]) + 0.3 * gaussian(rng, shape, "float32")
    )
    return g


def spikes(value: float, share: float, whole_rows: bool = False) -> Options:
    """Slow decay, but for rare strong values: what follows one must still be exact."""

    def gate(rng: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
        struck = uniform(rng, (*shape[:-1], 1) if whole_rows else shape) < share
        return np.where(struck, value, -0.02 * uniform(rng, shape))

    return given(gate)


def one_slow_channel(_: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    g = np.full(shape, -4.0)
    g[..., -3] = -1e-4
    return g


def wide_logits(rng: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    """Far enough on both sides to overflow a careless softplus or sigmoid."""
    logits: HostArray = 60 * gaussian(rng, shape, "float32") - 20
    return logits


def gates() -> Iterator[Delta]:
    for a_log in (-12, SLOW, -1.5, 0, 1.5, 3, STRONGEST):
        yield Delta(f"softplus-{a_log:.2g}", a_log=a_log, heads=1)
        yield Delta(f"gdn-softplus-{a_log:.2g}", a_log=a_log, heads=1, **GDN)
    for strength in (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 20, 30, 60, 88, 200, math.inf):
        yield Delta(f"uniform-{strength}", tokens=130, heads=1, **constant(-strength))
    for kind, options in (("kda", {}), ("gdn", GDN)):
        yield Delta(f"{kind}-mixed-heads", a_log=(SLOW, STRONGEST, 0), heads=3, **options)
        yield Delta(f"{kind}-strongest-biased", a_log=STRONGEST, dt_bias=-7, **options)
        yield Delta(f"{kind}-resets", **spikes(-math.inf, 0.03), **options)
        yield Delta(f"{kind}-spikes", **spikes(-150, 0.1), **options)
        yield Delta(f"{kind}-huge-spikes", **spikes(-6e4, 0.05), **options)
        yield Delta(f"{kind}-wide-softplus", gate=wide_logits, **options)
        yield Delta(f"{kind}-no-bias", dt_bias=None, **options)
        bounded: Options = {"activation": "bounded", **options}
        yield Delta(f"{kind}-bounded", a_log=0.5, **bounded)
        yield Delta(f"{kind}-bounded-slow", a_log=0, dt_bias=-7, **bounded)
        yield Delta(f"{kind}-bounded-bare", a_log=None, dt_bias=None, lower_bound=-0.3, **bounded)
        yield Delta(f"{kind}-bounded-wide", a_log=1, gate=wide_logits, lower_bound=-40, **bounded)
    yield Delta("whole-resets", **spikes(-math.inf, 0.05, whole_rows=True))
    yield Delta("half-strong", tokens=128, **given(half_strong))
    yield Delta("every-strength", **given(every_strength))
    yield Delta("gdn-uniform-inf", **constant(-math.inf), **GDN)
    yield Delta("flat-bias", flat_bias=True)


def keys_and_betas() -> Iterator[Delta]:
    yield Delta("unit-keys", norms=(1, 1), sigmoid_beta=False, **given(every_strength))
    yield Delta("unnormalised", norms=(11, 1.1), scale=0.3)
    yield Delta("unnormalised-large", norms=(30, 4), beta=0.05, a_log=(1.5, -3))
    yield Delta("unnormalised-small", norms=(0.1, 0.1), a_log=(1.5, -3))
    yield Delta("zero-rows", zero_share=0.2)
    yield Delta("beta-0", beta=0)
    yield Delta("beta-1", beta=1)
    yield Delta("negative-eigenvalues", allow_neg_eigval=True)
    yield Delta("negative-scale", scale=-1.0)
    for phase, options in PHASES.items():
        yield Delta(f"beta-per-channel-{phase}", beta_per_channel=True, **options)


def lengths() -> Iterator[Delta]:
    for length in (0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 257):
        yield Delta(f"length-{length}", tokens=length, batch=2, heads=1)
    yield Delta("packed-edges", tokens=EDGE_LENGTHS, heads=1, margins=(3, 70))
    yield Delta("packed-edges-gdn", tokens=EDGE_LENGTHS, heads=1, index_dtype="int64", **GDN)
    yield Delta("packed-all-empty", tokens=(0, 0))
    yield Delta("packed-only-margins", tokens=(0, 0), margins=(5, 80), initial=False)
    yield Delta("packed-none", tokens=(), margins=(0, 20))
    yield Delta("packed-decode", tokens=(1, 1, 0, 1, 1), margins=(1, 3))
    yield Delta("packed-hundreds", tokens=ragged(300, 8, seed=1), heads=1, key_dim=64)
    yield Delta("packed-one-long", tokens=(1,) * 20 + (300,) + (2,) * 20, heads=1, key_dim=64)
    for group in (2, 3):
        yield Delta(f"group-{group}", group=group, tokens=90)
        yield Delta(f"group-{group}-gdn", group=group, tokens=90, **GDN)
    yield Delta("group-decode", group=2, **DECODE, **GDN)


def states() -> Iterator[Delta]:
    for phase, options in PHASES.items():
        pool: Options = {"pool": True, **options}
        yield Delta(f"no-initial-{phase}", initial=False, **options)
        yield Delta(f"no-final-{phase}", final=False, **options)
        yield Delta(f"keys-first-{phase}", state_layout=KEYS_FIRST, **options)
        yield Delta(f"pool-{phase}", padding=(0, 2), **pool)
        yield Delta(f"pool-bf16-{phase}", state_dtype="bfloat16", state_layout=ALIGNED_GAPS, **pool)
        yield Delta(f"pool-fp16-{phase}", state_dtype="float16", state_layout=KEYS_FIRST, **pool)
        yield Delta(f"pool-unaligned-{phase}", state_layout=UNALIGNED, index_dtype="int64", **pool)
        yield Delta(f"pool-read-only-{phase}", final=False, padding=(3,), **pool)
    yield Delta("chunk-states", tokens=EDGE_LENGTHS, heads=1, chunk_states="float32")
    yield Delta("chunk-states-batch", batch=2, chunk_states="bfloat16", state_layout=KEYS_FIRST)
    yield Delta("chunk-states-pool", chunk_states="bfloat16", pool=True, padding=(0,), **PREFILL)
    yield Delta("chunk-states-gdn", chunk_states="float32", initial=False, **PREFILL, **GDN)
    yield Delta("steps", steps="buffer", **DRAFTS)
    yield Delta("steps-verify", steps="buffer", pool=True, final=False, padding=(1,), **DRAFTS)
    yield Delta("steps-accepted", steps="pool", final=False, padding=(3,), **DRAFTS)
    yield Delta("steps-accepted-bf16", steps="pool", state_dtype="bfloat16", tokens=3, batch=4)
    yield Delta("steps-many", steps="buffer", tokens=70, heads=1, key_dim=64, **GDN)


def layouts_and_types() -> Iterator[Delta]:
    layouts = {"heads-first": HEADS_FIRST, "gaps": ALIGNED_GAPS, "unaligned": UNALIGNED}
    for phase, options in PHASES.items():
        for name, layout in layouts.items():
            yield Delta(f"{name}-{phase}", layout=layout, out_layout=layout, **options)
        yield Delta(f"projection-{phase}", projection=8, **options)
        yield Delta(f"projection-odd-{phase}", projection=1, heads=1, **options)
        yield Delta(f"projection-gdn-{phase}", projection=8, heads=1, group=2, **options, **GDN)
        yield Delta(f"odd-vectors-{phase}", vector_layout=UNALIGNED, pool=True, **options)
        yield Delta(f"fp32-gates-{phase}", gate_dtype="float32", beta_dtype="float32", **options)
        yield Delta(f"fp32-gates-gdn-{phase}", gate_dtype="float32", **options, **GDN)
        yield Delta(f"bf16-parameters-{phase}", parameter_dtype="bfloat16", **options)
        yield Delta(f"fp32-out-{phase}", out_dtype="float32", **options)
    yield Delta("batch-gaps", batch=3, tokens=70, heads=1, layout=ALIGNED_GAPS)
    yield Delta("fp32-given", gate_dtype="float32", **given(every_strength))
    yield Delta("bf16-gates", gate_dtype="bfloat16", beta_dtype="float16")
    yield Delta("fp16-gates", gate_dtype="float16", beta_dtype="bfloat16")


def head_sizes() -> Iterator[Delta]:
    for (size, per_channel), (phase, options) in itertools.product(
        itertools.product((64, 128), (True, False)), PHASES.items()
    ):
        name = f"{'kda' if per_channel else 'gdn'}-head-{size}-{phase}"
        yield Delta(name, key_dim=size, per_channel=per_channel, a_log=(1.5, -4), **options)


def odd_head_sizes() -> Iterator[Delta]:
    sizes = [(1, 1), (3, 5), (32, 32), (100, 100), (64, 128), (128, 64), (129, 7), (24, 256)]
    for turn, (key_dim, value_dim) in enumerate([*sizes, (192, 136), (256, 256)]):
        yield Delta(
            f"head-{key_dim}-{value_dim}",
            key_dim=key_dim,
            value_dim=value_dim,
            tokens=(67, 0, 1),
            per_channel=turn % 3 < 2,
            state_layout=KEYS_FIRST if turn % 2 else Layout(),
            dtype=list(SHORT_NAMES)[turn % 3 - 1],
        )


def mixed_batches() -> Iterator[Delta]:
    """Beside a prompt, a sequence of up to four tokens goes token by token."""
    mixed: Options = {"tokens": (1, 40, 2, 0, 4, 5, 1), "margins": (1, 9), "heads": 1, "group": 2}
    forms: list[tuple[int, int, Options]] = [
        (128, 128, {"pool": True, "padding": (2,), **GDN}),
        (128, 200, {"pool": True, "state_dtype": "bfloat16", "gate_dtype": "float32"}),
        (72, 40, {"state_layout": KEYS_FIRST, "dtype": "float16"}),
        (24, 128, {"state_layout": KEYS_FIRST, "state_dtype": "float16", **GDN}),
        (64, 64, {"initial": False, "layout": UNALIGNED, "out_layout": ALIGNED_GAPS}),
    ]
    for key_dim, value_dim, options in forms:
        name = f"mixed-head-{key_dim}-{value_dim}"
        yield Delta(name, key_dim=key_dim, value_dim=value_dim, **mixed, **options)


def state_forms() -> Iterator[Delta]:
    """The recurrent kernel has an instance for each width of key and each way to reach a state."""
    layouts = {"values-first": Layout(), "keys-first": KEYS_FIRST, "unaligned": UNALIGNED}
    for key_dim, dtype, (kind, layout), steps in itertools.product(
        (40, 128, 200), ("float32", "bfloat16"), layouts.items(), (None, "buffer")
    ):
        name = f"head-{key_dim}-{SHORT_NAMES[dtype]}-state-{kind}{'-steps' * bool(steps)}"
        state: Options = {"state_dtype": dtype, "state_layout": layout, "steps": steps}
        yield Delta(name, key_dim=key_dim, value_dim=48, tokens=3, batch=2, **state)


def in_fp32() -> Iterator[Delta]:
    """Under its far tighter bound."""
    exact: Options = {"dtype": "float32", "heads": 1, "key_dim": 64, "value_dim": 4}
    yield Delta("20000-tokens", tokens=20_000, **constant(-1e-4), **exact, **GDN)
    yield Delta("repeated-key", tokens=500, repeated_key=True, beta=0.98, a_log=SLOW, **exact)
    yield Delta("no-batch", batch=0, **exact)


def long() -> Iterator[Delta]:
    """With one head, so that a sequence is cut. Slow decay carries the state across every cut."""
    one: Options = {"tokens": 2000, "heads": 1}
    yield Delta("long-slow", a_log=SLOW, chunk_states="float32", **one)
    yield Delta("long-fast", a_log=1.5, **one)
    yield Delta("long-no-decay", beta=0.02, key_dim=64, **constant(0), **one)
    yield Delta("long-one-slow-channel", **given(one_slow_channel), **one)
    yield Delta("long-gdn", a_log=SLOW, dtype="float16", pool=True, **one, **GDN)
    yield Delta("long-packed", tokens=(30, 1500, 0, 470), heads=1, a_log=SLOW, pool=True)
    yield Delta("long-many-heads", tokens=850, heads=17, key_dim=24, value_dim=40, a_log=SLOW)
    cut: Options = {"heads": 1, "a_log": SLOW}
    for key_dim, value_dim, options in ((256, 256, {}), (200, 72, GDN), (72, 200, {})):
        sizes: Options = {"key_dim": key_dim, "value_dim": value_dim, **options}
        yield Delta(f"long-head-{key_dim}-{value_dim}", tokens=1500, **sizes, **cut)
    yield Delta("long-batch", tokens=1500, batch=2, key_dim=64, state_layout=KEYS_FIRST, **cut)
    several = (1400, 2, 0, 1700, 65, 900)
    yield Delta("long-several", tokens=several, key_dim=64, chunk_states="bfloat16", **cut)
    # Too short for a cut, so two blocks share a head's rows.
    yield Delta("long-halved", tokens=330, batch=2, value_dim=200, chunk_states="float32", **cut)
    halved: Options = {"tokens": (330, 1, 40, 300), "margins": (2, 7), "value_dim": 72}
    yield Delta("long-halved-packed", pool=True, **halved, **cut, **GDN)
    yield Delta("long-fp32", dtype="float32", a_log=SLOW, key_dim=64, **one)

    repeated: Options = {"repeated_key": True, "beta": 0.98, "heads": 1, "initial": False}
    for dtype, (kind, options) in itertools.product(
        ("bfloat16", "float16"), (("kda", constant(0)), ("slow", {"a_log": SLOW}), ("gdn", GDN))
    ):
        name = f"repeated-key-{kind}"
        yield Delta(name, dtype=dtype, tokens=300, bounds=(2e-2, 5e-2), **repeated, **options)


def large() -> Iterator[Delta]:
    def case(name: str, heads: int, spread_to_heads: int | None = None, **options: Any) -> Delta:
        return Delta(name, heads=heads, spread_to_heads=spread_to_heads, gpu_only=True, **options)

    yield case("large-150-heads", 3, 150, tokens=700, a_log=(1.5, SLOW, -2), dtype="float16")
    yield case("large-100000", 1, tokens=100_000, a_log=-9, steady=True)
    yield case("large-32-heads", 3, 32, tokens=8192, a_log=(1.5, SLOW, STRONGEST))
    yield case("large-8-heads", 2, 8, tokens=9000, a_log=(SLOW, 1.5), key_dim=64)
    yield case("large-gdn", 2, 16, tokens=(1300, 547, 271), group=2, a_log=(SLOW, 1.5, -2), **GDN)
    yield case("large-ragged", 1, 3, tokens=ragged(257, 130, seed=2), pool=True, padding=(5, 256))
    yield case("large-decode", 3, 32, tokens=1, batch=20, pool=True, padding=(7,))


def all_cases() -> list[Delta]:
    cases = [replace(case, dtype=dtype) for case in head_sizes() for dtype in SHORT_NAMES]
    cases += [*odd_head_sizes(), *mixed_batches(), *state_forms()]
    cases += [*in_fp32(), *long(), *large()]

    # The rest take turns at the 16-bit kernels. In fp32, they are held to a far tighter bound.
    turns = itertools.cycle(
        [(128, "bfloat16"), (64, "float16"), (128, "bfloat16"), (128, "float16"), (64, "bfloat16")]
    )
    for family in (gates, keys_and_betas, lengths, states, layouts_and_types):
        for case, (key_dim, dtype) in zip(family(), turns, strict=False):
            cases.append(replace(case, dtype=dtype, key_dim=min(key_dim, case.key_dim)))
            cases.append(replace(case, dtype="float32", key_dim=32))
    return [replace(case, name=f"delta-{case.name}/{SHORT_NAMES[case.dtype]}") for case in cases]
