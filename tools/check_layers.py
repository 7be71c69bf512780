"""Checks that each C++ folder includes only the layers below it, CUDA only in src/arch,
src/arch/sm90 only outside the portable kernels, and another family only by its launch headers."""

import re
import sys
from collections.abc import Callable, Iterator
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

# The folders of src/kernels that every family may use. They use no family.
SHARED = ("plan", "common", "masks")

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


def may_use(name: str, header: str) -> bool:
    """Both are paths under src/kernels."""
    own, other = name.partition("/")[0], header.partition("/")[0]
    if other in SHARED or other == own or own == "dispatch":
        return True
    return own not in SHARED and header.endswith("/launch.h")


def path_to_hopper(name: str, read: Callable[[str], str]) -> list[str]:
    """A shortest chain of includes from a file under src to arch/sm90, or nothing."""
    chains = [[name]]
    seen = {name}
    for chain in chains:
        if chain[-1].startswith("arch/sm90/"):
            return chain
        for include in filter(None, map(INCLUDE.match, read(chain[-1]).splitlines())):
            bracket, header = include.groups()
            if bracket == '"' and not header.startswith("foveal/") and header not in seen:
                seen.add(header)
                chains.append([*chain, header])
    return []


def portable_kernels() -> list[str]:
    names = (path.relative_to(ROOT / "src") for path in ROOT.glob("src/kernels/**/*.c*"))
    return [str(name) for name in names if "sm90" not in name.parts]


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
        if layer == "src/kernels":
            own = str(name.relative_to(layer))
            headers = re.findall(r'#include "kernels/([^"]+)', path.read_text())
            problems += [f"{name} may not include {h}" for h in headers if not may_use(own, h)]
    for kernel in portable_kernels():
        if chain := path_to_hopper(kernel, lambda name: (ROOT / "src" / name).read_text()):
            problems.append(f"src/{kernel} is portable, but includes {' -> '.join(chain[1:])}")
    print("\n".join(problems) or "The layers are in order.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
