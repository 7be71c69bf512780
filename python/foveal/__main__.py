"""python -m foveal info | check [pattern] | bench [arguments]"""

import argparse
import importlib.metadata
import platform
import sys

import foveal


def print_info() -> None:
    info = foveal.info()
    no_gpu = "none found" if info.cuda else "none: this build has the CPU back end alone"
    lines = [
        ("foveal", info.version),
        ("library", str(info.library)),
        ("python", f"{platform.python_version()} on {platform.platform()}"),
        *((name, _version_of(name)) for name in ("apache-tvm-ffi", "numpy", "torch")),
        ("cpu", f"{info.cpu_instruction_set}, {info.cpu_threads} threads"),
        *(("gpu", device) for device in info.devices or [no_gpu]),
        *(("kernel", kernel) for kernel in info.kernels),
    ]
    for label, value in lines:
        print(f"{label:<16}{value}")


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main(argv: list[str]) -> int:
    if argv[:1] == ["bench"]:
        from foveal import bench

        return bench.main(argv[1:])

    parser = argparse.ArgumentParser(prog="python -m foveal")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the build, the devices and the kernels")
    check = commands.add_parser("check", help="check every operation against the fp64 reference")
    check.add_argument(
        "pattern", nargs="?", default="", help="a regular expression to find in the cases' names"
    )
    check.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    commands.add_parser("bench", help="time foveal against its peers (see bench --help)")
    arguments = parser.parse_args(argv)

    if arguments.command == "info":
        print_info()
        return 0

    from foveal.check import run_cases

    return run_cases(arguments.pattern, arguments.device)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
