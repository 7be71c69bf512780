"""Runs a program in a real serving engine, which only that program's process can import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENGINES = Path(os.environ.get("FOVEAL_ENGINES", ROOT / ".venv/engines"))


def declare_entry_points(folder, package, groups):
    """Makes `folder` look as if a package with these entry points were installed in it."""
    info = folder / f"{package}-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 0\n")
    lines = []
    for group, points in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def run_in_engine(engine, folder, program, *arguments, entry_points=None, environment=None):
    """Returns the JSON that `program` writes to the path in its first argument.

    The engine finds the entry points of foveal's wheel, and any that the test adds. `folder` is for
    temporary files.
    """
    if not (ENGINES / engine / engine).is_dir():
        pytest.skip(f"{engine} is not in {ENGINES}, where `make test` installs it")
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declare_entry_points(folder, "foveal", project["entry-points"])
    declare_entry_points(folder, "foveal_tests", entry_points or {})
    path = [folder, ROOT / "python", ROOT / "tests/python", ENGINES / engine]
    result = folder / "result.json"
    finished = subprocess.run(
        [sys.executable, program, result, *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    assert finished.returncode == 0, finished.stdout[-10_000:]
    return json.loads(result.read_text())
