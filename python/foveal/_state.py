"""Attention over part of the keys, and how parts are joined."""

from collections.abc import Iterable, Sequence

from foveal import _library
from foveal._frameworks import Array, framework_of

_STATE_NAMES = ("acc", "row_max", "row_sum")
_OTHER_NAMES = ("sinks", "out", "lse", "row_max", "row_sum")


class State:
    """Attention over some of the keys, before the division by the softmax's sum.

    With scores x and m = max(x): `row_max` is m, `row_sum` is sum(exp(x - m)) and `acc` is
    sum(exp(x - m) * v). A row that saw no key has 0, -inf and 0. `out` and `lse` are computed from
    these each time that they are read.
    """

    __slots__ = ("_row_sum", "acc", "row_max")

    def __init__(self, acc: Array, row_max: Array, row_sum: Array) -> None:
        self.acc = acc
        self.row_max = row_max
        self._row_sum = row_sum  # None in a state from `from_output`

    @classmethod
    def from_output(cls, out: Array, lse: Array) -> "State":
        """Wraps a normalised output and its natural-log LSE, without a copy."""
        return cls(out, lse, None)

    @property
    def row_sum(self) -> Array:
        return merge([self]).row_sum if self._row_sum is None else self._row_sum

    @property
    def out(self) -> Array:
        """acc / row_sum, in acc's type."""
        framework = framework_of("acc", self.acc)
        out = framework.empty(self.acc, self.acc.shape, None)
        merge_into([self], out=out)
        return framework.result(self.acc, out)

    @property
    def lse(self) -> Array:
        """row_max + ln(row_sum), in fp32."""
        framework = framework_of("acc", self.acc)
        lse = framework.empty_per_row(self.acc)
        merge_into([self], lse=lse)
        return framework.result(self.acc, lse)

    def __repr__(self) -> str:
        return f"State(shape={tuple(self.acc.shape)}, dtype={self.acc.dtype})"


def merge(states: Iterable[State], *, sinks: Array | None = None) -> State:
    """Joins states of the same queries over disjoint sets of keys, into one with an fp32 `acc`.

    `sinks` holds a logit for each head. Give it only to the last merge, so that it counts once.
    """
    if not isinstance(states, Iterable):
        raise TypeError(f"states must be a sequence of State, got {type(states).__name__}")
    parts = list(states)
    if not parts:
        raise ValueError("states must hold at least one State, got none")
    for index, part in enumerate(parts):
        if not isinstance(part, State):
            raise TypeError(
                f"states[{index}] must be a State, got {type(part).__name__}. "
                "State.from_output(out, lse) wraps a normalised result."
            )
    like = parts[0].acc
    framework = framework_of("acc", like)
    acc = framework.empty(like, like.shape, "float32")
    row_max = framework.empty_per_row(like)
    row_sum = framework.empty_per_row(like)
    merge_into(parts, sinks=sinks, out=acc, row_max=row_max, row_sum=row_sum)
    return State(*(framework.result(like, buffer) for buffer in (acc, row_max, row_sum)))


def merge_into(
    states: Sequence[State],
    *,
    sinks: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    row_max: Array | None = None,
    row_sum: Array | None = None,
) -> None:
    """The C++ `merge`: writes each buffer given. With row statistics, `out` is not normalised.

    A state with one more leading axis than the results is a stack of states.
    """
    like = states[0].acc
    framework = framework_of("acc", like)
    arrays = [array for state in states for array in (state.acc, state.row_max, state._row_sum)]
    lent = framework.lend(
        _STATE_NAMES * len(states) + _OTHER_NAMES, [*arrays, sinks, out, lse, row_max, row_sum], 4
    )
    _library.current.merge(len(states), *lent, *framework.context(like))
