"""Draws of `delta_rule` and its backward pass."""

import math

from foveal.check import delta_cases
from foveal.check.backward.delta_case import DeltaBackwardCase
from foveal.check.backward.delta_cases import REPEATED_KEY_BOUNDS
from foveal.check.case import Options
from foveal.check.delta_case import DeltaCase
from foveal.check.soak.dice import Dice
from foveal.reference.delta import CHUNK_TOKENS

_STATE_ELEMENTS_A_SCORE = 8  # how many of them, each through one token, take a score's time
# Keys of so few channels are nearly parallel, so they get the bounds of a repeated key.
_FEW_CHANNELS, _PARALLEL_BOUNDS = 32, (2e-2, 5e-2)
_FEWEST_NORMALIZED = 4
_BACKWARD_COST = 5


def _head_size(dice: Dice) -> int:
    clipped = 16 * dice.between(1, 7)  # it leaves part of a kernel's tile empty
    return dice.pick(64, 128, 128, clipped, clipped, dice.head_dim(), dice.between(1, 256))


def _gate(dice: Dice) -> Options:
    strengths = (-12, delta_cases.SLOW, -2.5, 0, 1.5, delta_cases.STRONGEST)
    parameters: Options = {
        "a_log": tuple(dice.pick(*strengths) for _ in range(3)),
        "dt_bias": dice.maybe(0.8, dice.pick(0.0, -3.0)),
        "flat_bias": dice.chance(0.3),
        "parameter_dtype": dice.pick("float32", dice.any_float()),
    }
    bounded: Options = {"activation": "bounded", "lower_bound": dice.pick(-0.3, -5.0, -40.0)}
    bounded["a_log"] = dice.maybe(0.8, dice.pick(0.0, 0.5))
    return dice.pick(
        parameters,
        parameters,
        parameters | {"gate": delta_cases.wide_logits},
        parameters | bounded,
        delta_cases.given(delta_cases.every_strength),
        delta_cases.constant(-dice.pick(0.001, 0.1, 3, 30)),
        delta_cases.spikes(dice.pick(-150, -math.inf), 0.03, whole_rows=dice.chance(0.5)),
    )


def _states(dice: Dice, count: int, longest: int) -> Options:
    steps = dice.pick("buffer", "pool") if 0 < longest <= 8 and dice.chance(0.5) else None
    pool = steps != "pool" and dice.chance(0.5)
    has_slots = pool or steps == "pool"
    return {
        "steps": steps,
        "pool": pool,
        "initial": has_slots or dice.chance(0.7),
        "final": dice.chance(0.85),
        "padding": [each for each in range(count) if has_slots and dice.chance(0.15)],
        "chunk_states": None if steps else dice.maybe(0.2, dice.any_float()),
        "state_dtype": dice.pick("float32", "float32", dice.any_float()),
        "state_layout": dice.layout(4, any_order=True),
    }


def delta_rule(dice: Dice, name: str, cost: float = 1) -> DeltaCase:
    """`cost` is that of the check, over a forward pass's."""
    is_prefill = dice.chance(0.65)
    count = dice.count(dice.pick(4, 4, dice.size.sequences) if is_prefill else dice.size.sequences)
    longest = dice.length(dice.size.tokens / 2 / count**0.4) if is_prefill else dice.count(8)
    packed = dice.maybe(0.5, dice.ragged(count, longest))
    lengths = packed or [longest] * count
    call = _states(dice, count, max(lengths)) | _gate(dice)

    key_dim = _head_size(dice)
    value_dim = dice.pick(key_dim, _head_size(dice))
    tokens, states = sum(lengths), count + 3
    if call["steps"] or call["chunk_states"]:
        states += count * longest // (1 if call["steps"] else CHUNK_TOKENS)
    heads, group = dice.heads(
        cost * tokens * key_dim * value_dim / _STATE_ELEMENTS_A_SCORE,
        max(tokens * max(key_dim, value_dim), states * key_dim * value_dim),
        groups=(1, 1, 1, 1, 2, 2, 3, 4, 5, 7),
    )

    dtype, axes = dice.dtype(), 3 if packed else 4
    if dice.chance(0.15):
        call["projection"] = dice.pick(1, 8)
    else:
        call["gate_dtype"] = dice.pick(None, "float32", dice.any_float())
        call["beta_dtype"] = dice.pick(None, dice.any_float())
    if key_dim < _FEW_CHANNELS and dtype != "float32":
        call["bounds"] = _PARALLEL_BOUNDS
    # Without the call's norms, a key may be too long for the recurrence to be stable.
    norms = dice.maybe(0.15 * (key_dim >= 32), (dice.pick(1.0, 5.0), 0.8))
    return DeltaCase(
        name,
        dtype=dtype,
        out_dtype=dice.maybe(0.2, dice.any_float()),
        index_dtype=dice.index_dtype(),
        tokens=packed or longest,
        batch=count,
        margins=dice.margins() if packed else (0, 0),
        heads=heads,
        group=group,
        key_dim=key_dim,
        value_dim=value_dim,
        per_channel=dice.chance(0.6),
        norms=norms,
        zero_share=dice.pick(0, 0, 0, 0.1),
        sigmoid_beta=(sigmoid_beta := dice.chance(0.7)),
        beta_per_channel=dice.chance(0.1),
        allow_neg_eigval=sigmoid_beta and not norms and dice.chance(0.2),
        scale=dice.maybe(0.2, dice.pick(1.0, -0.3)),
        layout=dice.layout(axes),
        out_layout=dice.layout(axes),
        vector_layout=dice.layout(1),
        **call,
    )


def delta_rule_backward(dice: Dice, name: str) -> DeltaBackwardCase:
    forward = delta_rule(dice, name, _BACKWARD_COST)
    changes: Options = {
        "pool": False, "padding": (), "steps": None, "chunk_states": None, "out_dtype": None,
        "saving": dice.chance(0.6), "state_gradient": dice.chance(0.7),
        "parameter_gradients": dice.chance(0.85),
    }  # fmt: skip
    if forward.bounds:
        changes["bounds"] = REPEATED_KEY_BOUNDS
    # The norm of a key with so few channels leaves little of its gradient but rounding.
    if forward.key_dim < _FEWEST_NORMALIZED:
        changes |= {"norms": (1.0, 0.25), "allow_neg_eigval": False}
    return DeltaBackwardCase(**vars(forward) | changes)
