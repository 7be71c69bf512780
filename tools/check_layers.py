"""Checks that each C++ folder includes only the layers below it, and CUDA only in src/arch."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# What each layer may include besides itself and the public headers, as prefixes of include paths.
USES = {
    "include/foveal": (),
    "src/core": (),
    "src/arch": ("core/",),
    "src/tile": ("arch/", "core/"),
    "src/kernels": ("tile/", "arch/", "core/"),
    "src/cpu": ("core/",),
    "src/api": ("kernels/gpu.h", "cpu/", "core/"),
    "src/binding": (),
}

# Outside headers that one layer alone may include.
OWNERS = {"cuda": "src/arch", "tvm/": "src/binding", "dlpack/": "src/binding"}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
INLINE_PTX = re.compile(r"\basm\s*(volatile\s*)?\(")


def violations(layer: str, text: str) -> Iterator[tuple[int, str]]:
    allowed = ("foveal/", layer.partition("/")[2] + "/", *USES[layer])
    for number, line in enumerate(text.splitlines(), 1):
        if layer in ("src/tile", "src/kernels") and INLINE_PTX.search(line):
            yield number, "inline PTX belongs in src/arch"
        if not (include := INCLUDE.match(line)):
            continue
        bracket, header = include.groups()
        if bracket == '"' and (".." in header or not header.startswith(allowed)):
            yield number, f"{layer} may not include {header}"
        for prefix, owner in OWNERS.items():
            if header.startswith(prefix) and layer != owner:
                yield number, f"only {owner} may include {header}"


def main() -> int:
    problems = []
    for path in sorted([*ROOT.glob("include/*/**/*"), *ROOT.glob("src/*/**/*")]):
        if not {".h", ".cpp", ".cuh", ".cu"} & set(path.suffixes):
            continue
        name = path.relative_to(ROOT)
        layer = "/".join(name.parts[:2])
        if layer not in USES:
            problems.append(f"{name}: {layer} is not a layer; add it to {Path(__file__).name}")
            continue
        problems += [f"{name}:{line}: {why}" for line, why in violations(layer, path.read_text())]
    print("\n".join(problems) or "The layers are in order.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
