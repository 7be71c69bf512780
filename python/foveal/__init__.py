"""Attention kernels for Hopper GPUs and CPUs, over torch, NumPy, CuPy and other DLPack arrays."""

from foveal._attention import attention, attention_state
from foveal._info import Info, info, set_cpu_threads
from foveal._state import State, merge
from foveal._version import __version__

__all__ = [
    "Info",
    "State",
    "__version__",
    "attention",
    "attention_state",
    "info",
    "merge",
    "set_cpu_threads",
]
