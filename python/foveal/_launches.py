"""Which GPU kernels a call launches. Their names and plans may change with any release."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from foveal import _library


class Launch(NamedTuple):
    route: str  # such as "forward/sm90/dense"
    kernel: str
    plan: dict[str, int]
    blocks: int
    threads: int
    shared_bytes: int


@contextlib.contextmanager
def trace() -> Iterator[list[Launch]]:
    """Gives a list, which holds every thread's launches once the block has ended."""
    library = _library.current
    launches: list[Launch] = []
    mark = int(library.start_trace())
    try:
        yield launches
    finally:
        for line in library.stop_trace(mark).splitlines():
            route, kernel, plan, *shape = line.split("\t")
            choices = (choice.split("=") for choice in plan.split())
            plan = {name: int(value) for name, value in choices}
            launches.append(Launch(route, kernel, plan, *map(int, shape)))


def compiled_kernels() -> list[str]:
    """Every kernel of this build, as a launch names it."""
    return list(_library.current.compiled_kernels().splitlines())
