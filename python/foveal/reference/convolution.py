"""The causal depthwise convolution, and its gradients."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.reference.arrays import Floats, to_numpy


class _Line(NamedTuple):
    """Each sequence's initial state and then its tokens, as rows, one sequence after another."""

    rows: Floats
    tokens: NDArray[Any]  # the rows of x that belong to a sequence
    places: NDArray[Any]  # where those lie among `rows`
    initial: NDArray[Any]  # [N, columns]: where the states lie
    final: NDArray[Any]


def short_conv(
    x: Any,
    weight: Any,
    *,
    bias: Any = None,
    activation: str | None = "silu",
    cu_seqlens: Any = None,
    state: Any = None,
    state_slots: Any = None,
    state_columns: int | None = None,
) -> tuple[Floats, Floats]:
    """The output and the final state. With `state_slots`, that is an updated copy of the pool."""
    x, weight = to_numpy(x), to_numpy(weight)
    initial = None if state is None else to_numpy(state)
    if state_slots is not None:
        pool, slots = to_numpy(state).copy(), to_numpy(state_slots)
        initial = np.zeros((len(slots), *pool.shape[1:]), like=x)
        initial[slots >= 0] = pool[slots[slots >= 0]]
    columns = weight.shape[1] - 1 if state_columns is None else state_columns
    line = _line(x, cu_seqlens, initial, columns)
    sums = _sums(line, weight, bias)
    out = _as_tokens(line, sums * _sigmoid(sums) if activation else sums, x)
    final = line.rows[line.final].mT
    if state_slots is None:
        return out, final
    pool[slots[slots >= 0]] = final[slots >= 0]
    return out, pool


def short_conv_backward(
    d_out: Any,
    x: Any,
    weight: Any,
    *,
    bias: Any = None,
    activation: str | None = "silu",
    cu_seqlens: Any = None,
    state: Any = None,
    d_final_state: Any = None,
) -> dict[str, Floats]:
    """The gradients of x, weight, bias and state, by name. The last two may have been absent."""
    x, weight = to_numpy(x), to_numpy(weight)
    width = weight.shape[1]
    columns = width - 1 if d_final_state is None else d_final_state.shape[2]
    line = _line(x, cu_seqlens, None if state is None else to_numpy(state), columns)
    d_sums = _flat(to_numpy(d_out))[line.tokens]
    if activation:
        sums = _sums(line, weight, bias)
        d_sums = d_sums * _sigmoid(sums) * (1 + sums * _sigmoid(-sums))

    d_rows, d_weight = np.zeros_like(line.rows), np.zeros_like(weight)
    for tap in range(width):
        places = line.places - (width - 1) + tap
        d_rows[places] += d_sums * weight[:, tap]
        d_weight[:, tap] = np.sum(d_sums * line.rows[places], axis=0)
    if d_final_state is not None:
        d_rows[line.final] += to_numpy(d_final_state).mT
    return {
        "x": _as_tokens(line, d_rows[line.places], x),
        "weight": d_weight,
        "bias": np.sum(d_sums, axis=0),
        "state": d_rows[line.initial].mT,
    }


def _line(x: Floats, cu_seqlens: Any, initial: Floats | None, columns: int) -> _Line:
    """`columns` are those of a state of zeros."""
    offsets = np.arange(len(x) + 1) * x.shape[1] if cu_seqlens is None else to_numpy(cu_seqlens)
    lengths = np.diff(offsets)
    columns = columns if initial is None else initial.shape[2]
    tokens = np.arange(offsets[0], offsets[-1])
    places = tokens - offsets[0] + columns * np.repeat(np.arange(len(lengths)) + 1, lengths)
    starts = offsets[:-1] - offsets[0] + columns * np.arange(len(lengths))
    first_state = starts[:, None] + np.arange(columns)
    rows = np.zeros((len(tokens) + columns * len(lengths), x.shape[-1]), like=x)
    rows[places] = _flat(x)[tokens]
    if initial is not None:
        rows[first_state] = initial.mT
    return _Line(rows, tokens, places, first_state, first_state + lengths[:, None])


def _sums(line: _Line, weight: Floats, bias: Any) -> Floats:
    width = weight.shape[1]
    sums: Floats = line.rows[line.places] * weight[:, -1]
    for tap in range(width - 1):
        sums += line.rows[line.places - (width - 1) + tap] * weight[:, tap]
    return sums if bias is None else sums + to_numpy(bias)


def _flat(x: Floats) -> Floats:
    return x if x.ndim == 2 else x.reshape(x.shape[0] * x.shape[1], x.shape[2])


def _as_tokens(line: _Line, values: Floats, x: Floats) -> Floats:
    """Shaped like x, with zeros outside the sequences."""
    result = np.zeros(_flat(x).shape, like=x)
    result[line.tokens] = values
    return result.reshape(x.shape)


def _sigmoid(x: Floats) -> Floats:
    values: Floats = np.exp(-np.logaddexp(0, -x))
    return values
