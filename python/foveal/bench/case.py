"""What a family of cases gives the harness, and what the harness gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

OURS = "foveal"
OURS_DETERMINISTIC = "foveal deterministic"

Call = Callable[..., Any]  # needs no argument, and gives a tensor or a tuple of them


def is_peer(contender: str) -> bool:
    return not contender.startswith(OURS)


class Problem(Protocol):
    """Inputs, with their fp64 answer and the least work that any implementation must do."""

    device: str
    tolerance: float  # the largest error that counts as right

    @property
    def flops(self) -> int: ...
    @property
    def bytes_moved(self) -> int: ...
    @property
    def error_of(self) -> Callable[..., float]:
        """Takes a call's results, and gives their relative L2 error."""


# Prepares a problem's arguments, outside the timing, and returns the call to time. Either step
# raises if it cannot serve the problem.
Contender = Callable[[Any], Call]


@dataclass(frozen=True)
class Workload:
    problem: Problem
    contenders: Mapping[str, Contender]  # ours is first
    # For a contender that cannot take the problem as it is, the nearest one that it can.
    variants: Mapping[str, Problem] = field(default_factory=dict)


@dataclass
class Measurement:
    contender: str
    status: Literal["ok", "wrong", "cannot run"] = "ok"
    note: str | None = None
    seconds: float | None = None
    spread: float | None = None  # the interquartile range over the median
    error: float | None = None
    scratch_bytes: int | None = None  # on a GPU only
    route: str | None = None  # ours only


@dataclass
class Result:
    measurements: list[Measurement] = field(default_factory=list)
    # Absent where the time is a latency, which has no rate.
    flops: int | None = None
    bytes_moved: int | None = None
    # Our speed over our speed on the case's baseline, timed in the same rounds.
    share_of_baseline: float | None = None

    @property
    def ours(self) -> Measurement:
        return next(each for each in self.measurements if each.contender == OURS)

    @property
    def best_peer(self) -> Measurement | None:
        """The fastest peer whose result was right."""
        peers = [m for m in self.measurements if is_peer(m.contender) and m.status == "ok"]
        return min(peers, key=lambda peer: peer.seconds or 0.0, default=None)

    @property
    def speedup(self) -> float | None:
        ours, peer = self.ours, self.best_peer
        if ours.status != "ok" or peer is None or not ours.seconds or not peer.seconds:
            return None
        return peer.seconds / ours.seconds


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    run: Callable[[str, int], Result]  # takes the device and the number of rounds
    device: str = "cuda"
    baseline: str | None = None  # what `Result.share_of_baseline` refers to
    fp8: bool = False  # which tensor cores set the limit
    most_rounds: int | None = None  # where a round is long
