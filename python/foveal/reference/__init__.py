"""Each operation's definition, in fp64 NumPy. It shares no code with the library, and is slow.

The functions take NumPy arrays or torch tensors on any device, return fp64 NumPy arrays, and do not
validate their arguments.
"""

from foveal.reference.arrays import relative_error, to_numpy
from foveal.reference.delta import delta_rule, delta_rule_results
from foveal.reference.dense import attention, attention_state
from foveal.reference.state import State, merge

__all__ = [
    "State",
    "attention",
    "attention_state",
    "delta_rule",
    "delta_rule_results",
    "merge",
    "relative_error",
    "to_numpy",
]
