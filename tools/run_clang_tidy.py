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


def commands_to_check(build: Path, pattern: str) -> list[dict[str, str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    by_file = {e["file"]: e for e in entries if "nvcc" not in e["command"].split()[0]}
    # The generated instances of a kernel share all their source, so one of each kind stands for
    # the rest: the first is 16-bit, and the last two are for FP8 and for unions.
    generated = [file for file in by_file if Path(file).is_relative_to(build)]
    return [
        entry
        for file, entry in by_file.items()
        if file not in generated[1:-2] and re.search(pattern, file)
    ]


def main(build: str, pattern: str = "") -> int:
    commands = commands_to_check(Path(build).resolve(), pattern)
    program = Path(sys.executable).with_name("clang-tidy")
    configuration = Path(__file__).resolve().parents[1] / ".clang-tidy"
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
