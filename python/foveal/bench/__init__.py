"""The benchmark: `python -m foveal bench [pattern] [--sweep FAMILY] [--json]`. It needs PyTorch.

An operation has three modules: its problem (shape, inputs, cost and fp64 answer), its contenders,
and its named cases. `sweeps` draws further shapes for the same problems.
"""

import importlib.util
import sys


def main(argv: list[str]) -> int:
    """Runs the cases that `argv` selects and returns the exit status."""
    if importlib.util.find_spec("torch") is None:
        print("The benchmark needs PyTorch: pip install torch", file=sys.stderr)
        return 2
    from foveal.bench import cli

    return cli.main(argv)
