"""python -m foveal --version | info | check [pattern] | bench [arguments] | transformers serve"""

import argparse
import importlib.metadata
import platform
import re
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


def _add_check_arguments(check: argparse.ArgumentParser) -> None:
    check.add_argument(
        "pattern",
        nargs="?",
        default="",
        help="a regular expression for the names of all cases, or of operations with --random",
    )
    check.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    modes = check.add_mutually_exclusive_group()
    modes.add_argument("--all", action="store_true", help="run every case, and not only a sample")
    modes.add_argument(
        "--random", type=float, metavar="SECONDS", help="draw random calls for this long"
    )
    modes.add_argument(
        "--random-calls", type=_natural, metavar="COUNT", help="draw this many calls"
    )
    modes.add_argument("--replay", metavar="CALL", help="run the call that a failure named")
    check.add_argument("--seed", type=_natural, help="of the random calls; default: a fresh one")
    check.add_argument(
        "--size",
        choices=["small", "medium", "large"],
        help="of the random calls; default: these on the emulator, the CPU and a GPU in turn",
    )


def _natural(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0, got {text!r}")
    return int(text)


def _check(arguments: argparse.Namespace) -> int:
    from foveal.check import back_end_of, cases_for, run_cases, sample, soak

    try:
        wanted = re.compile(arguments.pattern)
    except re.error as error:
        message = f"pattern {arguments.pattern!r} is not a regular expression: {error}"
        raise SystemExit(message) from None
    back_end = back_end_of(arguments.device)
    limits = {"seconds": arguments.random, "count": arguments.random_calls}
    if any(limit is not None for limit in limits.values()):
        return soak.soak(back_end, wanted, **limits, seed=arguments.seed, size=arguments.size)
    if arguments.seed is not None or arguments.size:
        raise SystemExit("--seed and --size need --random or --random-calls")
    if arguments.replay is None:
        cases = [case for case in cases_for(back_end) if wanted.search(case.name)]
        if not cases:
            raise SystemExit(f"no case for the {back_end} has {wanted.pattern!r} in its name")
        return run_cases(back_end, cases if arguments.all or arguments.pattern else sample(cases))
    if arguments.pattern:
        raise SystemExit(f"--replay takes no pattern, got {arguments.pattern!r}")
    return soak.replay(arguments.replay, back_end)


def main(argv: list[str]) -> int:
    if argv[:1] == ["bench"]:
        from foveal import bench

        return bench.main(argv[1:])
    if argv[:1] == ["transformers"]:
        from foveal.integrations import _transformers_serve

        _transformers_serve.main(argv[1:])
        return 0

    parser = argparse.ArgumentParser(prog="python -m foveal")
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the build, the devices and the kernels")
    check = commands.add_parser("check", help="check every operation against the fp64 reference")
    _add_check_arguments(check)
    commands.add_parser("bench", help="time foveal against its peers (see bench --help)")
    commands.add_parser("transformers", help="run `transformers serve ...` with foveal's attention")
    arguments = parser.parse_args(argv)

    if arguments.command == "info":
        print_info()
        return 0
    return _check(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
