"""Runs clang-tidy once on each C++ file of a build: run_clang_tidy.py BUILD [PATTERN]

Kernels are reached through the emulator's compile commands, which are plain C++.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KERNELS = ROOT / "src/kernels/forward/sm90"


def is_repeated_instance(file: Path, build: Path) -> bool:
    """A kernel's instances share their source, so the first with some flags stands for the rest."""
    if not file.is_relative_to(build):
        return False
    kernel, number = file.stem.split("_")
    instances = (KERNELS / kernel / "instances.h").read_text()
    configs = re.findall(r"^ *Config{(.*?)}", instances, re.M | re.S)
    flags = [set(re.findall(r"(\w+) = true", config)) for config in configs]
    index = int(number)
    return flags[index] in flags[:index]


def commands_to_check(build: Path, pattern: str) -> list[dict[str, str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    by_file = {e["file"]: e for e in entries if "nvcc" not in e["command"].split()[0]}
    return [
        entry
        for file, entry in by_file.items()
        if not is_repeated_instance(Path(file), build) and re.search(pattern, file)
    ]


def main(build: str, pattern: str = "") -> int:
    commands = commands_to_check(Path(build).resolve(), pattern)
    program = Path(sys.executable).with_name("clang-tidy")
    configuration = ROOT / ".clang-tidy"
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(commands))

        def passes(entry: dict[str, str]) -> bool:
            options = ["--quiet", f"--config-file={configuration}", "-p", database]
            run = subprocess.run([program, *options, entry["file"]], capture_output=True, text=True)
            if run.returncode != 0:
                print(run.stdout or run.stderr, flush=True)
            return run.returncode == 0

        passed = sum(pool.map(passes, commands))
    print(f"clang-tidy: {passed} of {len(commands)} files pass")
    return 0 if commands and passed == len(commands) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
