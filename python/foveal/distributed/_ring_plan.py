"""The calls that one step of the ring makes: which local rows see which of the visiting keys."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from foveal.distributed._shards import Shards


class Call(NamedTuple):
    rows: slice
    keys: slice
    options: dict[str, Any]  # `window` and `q_offset`; none if every row sees every key


@dataclass(frozen=True)
class RingPlan:
    queries: Shards
    keys: Shards
    left: int | None  # the window's sides, or None where it is open
    right: int | None
    needs_positions: bool = False  # as ALiBi does: then every call has its `q_offset`

    def source(self, step: int) -> int:
        """The rank whose keys are here at this step."""
        return (self.queries.rank - step) % self.queries.ranks

    def calls(self, step: int) -> list[Call]:
        rank, source = self.queries.rank, self.source(step)
        same_tokens = source == rank and self.queries.spans == self.keys.spans
        if same_tokens and (self.left, self.right) == (None, 0) and not self.needs_positions:
            local = slice(0, self.queries.lengths[rank])  # a rank's positions rise, gaps or not
            return [Call(local, local, {"causal": True})]

        pairs = itertools.product(self.queries.local_spans(rank), self.keys.local_spans(source))
        calls = [
            Call(rows, keys, options)
            for (rows, row_span), (keys, key_span) in pairs
            if (options := self._visibility(row_span, key_span)) is not None
        ]
        return _joined(calls)

    def _visibility(self, rows: range, keys: range) -> dict[str, Any] | None:
        """None if no row sees any key."""
        first_row = rows.start + self.keys.length - self.queries.length - keys.start
        # The extremes of a key's position less a row's.
        lowest, highest = -(first_row + len(rows) - 1), len(keys) - 1 - first_row
        least = lowest if self.left is None else max(lowest, -self.left)
        most = highest if self.right is None else min(highest, self.right)
        if least > most:
            return None
        if (least, most) == (lowest, highest):
            return {"q_offset": first_row} if self.needs_positions else {}
        return {"window": (self.left, self.right), "q_offset": first_row}


def _joined(calls: list[Call]) -> list[Call]:
    """One call in place of unmasked ones that fill a rectangle, as in a causal zigzag's steps."""
    if not calls or any(call.options for call in calls):
        return calls
    whole = Call(
        slice(calls[0].rows.start, calls[-1].rows.stop),
        slice(min(call.keys.start for call in calls), max(call.keys.stop for call in calls)),
        {},
    )
    return [whole] if _scores(whole) == sum(map(_scores, calls)) else calls


def _scores(call: Call) -> int:
    count: int = (call.rows.stop - call.rows.start) * (call.keys.stop - call.keys.start)
    return count
