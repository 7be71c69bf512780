"""The build, the machine and the CPU back end's threads."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from foveal import _library


@dataclass(frozen=True)
class Info:
    version: str
    library: Path
    cuda: bool  # whether the build has the GPU back end
    cpu_instruction_set: str
    cpu_threads: int
    devices: tuple[str, ...]  # a line for each GPU
    kernels: tuple[str, ...]  # the compiled GPU kernels


def info() -> Info:
    """This build and this machine, for bug reports."""
    values = defaultdict(list)
    for line in _library.current.info().splitlines():
        field, _, value = line.partition("=")
        values[field].append(value)
    return Info(
        version=values["version"][0],
        library=_library.current.path,
        cuda=values["cuda"] == ["1"],
        cpu_instruction_set=values["cpu_instruction_set"][0],
        cpu_threads=int(values["cpu_threads"][0]),
        devices=tuple(values["devices"]),
        kernels=tuple(values["kernels"]),
    )


def set_cpu_threads(count: int) -> None:
    """Sets the most threads that one call on the CPU uses. Results do not depend on it."""
    _library.current.set_cpu_threads(count)
