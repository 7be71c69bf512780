"""The benchmark: `python -m foveal bench [pattern] [--json]`. It needs PyTorch.

To add a family of operations, write a module that builds a `Workload` for each of its cases, as
`dense` does, and list its `CASES` in `cli`.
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
