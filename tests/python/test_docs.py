"""Every code block in the README and the docs runs, here or as one of CI's own commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import foveal

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
]
BLOCK = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.M)
CODE = {"cmake", "cpp", "diff", "python", "sh"}
PROSE = {"", "text", "math"}  # signatures, formulas and what programs print
OPTIONAL_PACKAGES = ("diffusers", "jax", "scipy", "torch", "transformers")

CI_SCRIPTS = (".ci/run", "tests/install/run.sh")
# Further arguments for the commands that would take minutes.
SHORTENED = {
    "python -m foveal check": ["^dsv4$"],
    "python -m foveal bench": ["--rounds", "1", "cpu-gdn"],
    "python examples/fp8_error.py": ["--tokens", "32"],
}


def blocks_in(text):
    return [(language, textwrap.dedent(code)) for _, language, code in BLOCK.findall(text)]


def blocks(page, language):
    return [code for each, code in blocks_in((ROOT / page).read_text()) if each == language]


def each_block(language):
    found = [(page, code) for page in PAGES for code in blocks(page, language)]
    return pytest.mark.parametrize("code", [pytest.param(code, id=page) for page, code in found])


def commands_in(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def is_run_by_ci(words):
    """CI may add arguments to a command, and gives make all its goals at once."""
    for script in CI_SCRIPTS:
        for theirs in commands_in((ROOT / script).read_text()):
            if theirs[: len(words)] == words:
                return True
            if theirs[0] == words[0] == "make" and set(words) <= set(theirs):
                return True
    return False


def skip_without_its_needs(code):
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"^ *(import|from) .*\b{package}\b", code, re.M):
            pytest.importorskip(package)
    if "from_pretrained(" in code and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("the example downloads a model")


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_of_a_kind_that_runs(page):
    text = (ROOT / page).read_text()
    assert 2 * len(blocks_in(text)) == len(re.findall(r"^ *(```|~~~)", text, re.M))
    assert {language for language, _ in blocks_in(text)} <= CODE | PROSE


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python(page, monkeypatch):
    """A page's blocks share their variables."""
    examples = blocks(page, "python")
    skip_without_its_needs("".join(examples))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert any("assert " in example for example in examples)
    names = {}
    for example in examples:
        exec(compile(example, page, "exec"), names)


@each_block("diff")
def test_the_python_that_a_diff_leaves(code):
    pytest.importorskip("torch")
    exec("\n".join(line[1:] for line in code.splitlines() if not line.startswith("-")), {})


@each_block("cpp")
def test_cpp(code, tmp_path):
    build = foveal.info().library.resolve().parent
    if not (shutil.which("c++") and (build / "libfoveal.so").is_file()):
        pytest.skip("C++ examples need a compiler and the build's libfoveal.so")
    source, program = tmp_path / "example.cpp", tmp_path / "example"
    source.write_text(code)
    options = ["-std=c++20", f"-I{ROOT}/include", f"-L{build}", f"-Wl,-rpath,{build}", "-lfoveal"]
    subprocess.run(["c++", source, "-o", program, *options], check=True)
    subprocess.run([program], check=True)


@each_block("cmake")
def test_cmake_is_from_the_example_that_ci_builds(code):
    assert code in (ROOT / "examples/cpp/CMakeLists.txt").read_text()


def commands_to_run():
    scripts = [code for page in PAGES for code in blocks(page, "sh")]
    commands = [words for script in scripts for words in commands_in(script)]
    return sorted({shlex.join(words) for words in commands if not is_run_by_ci(words)})


@pytest.mark.parametrize("command", commands_to_run())
def test_shell(command):
    command = re.sub(r"^compute-sanitizer .*? (?=python )", "", command)  # it needs a GPU
    settings, call = re.fullmatch(r"((?:\w+=\S+ )*)(.*)", command).groups()
    assert re.match(r"python (-m foveal |examples/)", call), f"add it to one of {CI_SCRIPTS}"
    _, *arguments = shlex.split(call)
    if arguments[0].startswith("examples/"):
        skip_without_its_needs((ROOT / arguments[0]).read_text())
    if "CUDA_FORCE_PTX_JIT" in settings and foveal.info().devices:
        pytest.skip("only a release build has PTX")

    environment = os.environ | dict(setting.split("=", 1) for setting in settings.split())
    environment |= {
        "FOVEAL_LIBRARY": str(foveal.info().library),
        "PYTHONPATH": os.pathsep.join([str(Path(foveal.__file__).parents[1]), *sys.path]),
    }
    if "--random" in arguments:
        arguments += ["--random", "2", "--seed", "0"]
    else:
        arguments += SHORTENED.get(call.partition(" --")[0], [])
    subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, check=True, timeout=300)


def test_other_commands_are_not_taken_for_cis():
    assert is_run_by_ci(["make", "test"])
    assert is_run_by_ci(["pip", "install", "."])
    assert not is_run_by_ci(["make", "tests"])
    assert not is_run_by_ci(["pip", "install", ".", "--user"])
