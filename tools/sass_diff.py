"""Lists the kernels whose machine code differs between two builds: sass_diff.py OLD NEW

Each is a library, an object file or a build folder. Names are ignored, so a kernel that was only
moved or renamed counts as the same. The builds must be for one architecture, since the code for
several is compressed. The exit status is 1 if anything differs.
"""

import hashlib
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

CUBIN = re.compile(rb"\x7fELF\x02.{13}\xbe\x00", re.DOTALL)  # 64 bits, for machine 190


def sections(image: memoryview) -> Iterator[tuple[str, memoryview]]:
    table, size, count, names_index = struct.unpack_from("<40xQ10x3H", image)
    headers = [struct.unpack_from("<I20x2Q", image, table + size * i) for i in range(count)]
    _, start, length = headers[names_index]
    names = bytes(image[start : start + length])
    for name, start, length in headers:
        yield names[name : names.index(0, name)].decode(), image[start : start + length]


def kernels(build: Path) -> dict[str, str]:
    """The hash of each kernel's code, by its mangled name."""
    found = {}
    for file in build.rglob("*.cu.o") if build.is_dir() else [build]:
        data = file.read_bytes()
        for cubin in CUBIN.finditer(data):
            for name, code in sections(memoryview(data)[cubin.start() :]):
                if name.startswith(".text."):
                    found[name.removeprefix(".text.")] = hashlib.sha256(code).hexdigest()
    if not found:
        sys.exit(f"{build} has no uncompressed machine code for a GPU")
    return found


def main(old_build: str, new_build: str) -> int:
    old, new = kernels(Path(old_build)), kernels(Path(new_build))
    lines = [
        f"{sign} {name}"
        for sign, own, other in (("-", old, set(new.values())), ("+", new, set(old.values())))
        for name, code in sorted(own.items())
        if code not in other
    ]
    subprocess.run(["c++filt", "--no-params"], input="\n".join([*lines, ""]), text=True, check=True)
    print(
        f"{sum(code in old.values() for code in new.values())} of {len(new)} kernels are the same"
    )
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
