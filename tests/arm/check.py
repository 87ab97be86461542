"""The NEON kernels, cross-compiled and run under qemu-user. Too slow for every run: use `make test-arm`.

Debian's arm64 Python builds a copy of the project and runs the kernels' own tests, so NEON meets the same references
as every other instruction set. Nothing is installed on this machine.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.missing import missing

ROOT = Path(__file__).parents[2]
PROGRAMS = ("aarch64-linux-gnu-g++", "qemu-aarch64", "apt-get", "dpkg-deb")
# Emulation is some 30 times slower, so these are the fewest tests that reach every kernel.
TESTS = {
    "tests/native/test_matmul.py": ["against_plain and 33", "any_number", "faulty_input", "every_fp16"],
    "tests/models/test_against_llama_cpp.py": [
        "quantized_weights and step35-Q4_0",
        "token_by_token and afmoe",
        "quantized_weights and qwen3next and q8_0",
    ],
    "tests/native/test_same_bits.py": ["step35 and 5-37", "nodes and 2-5 and step35", "leftovers and not bf16"],
    "tests/native/test_kv_types.py": ["stored", "ordinary", "latent and q5_0-q6_0"],
}

pytestmark = pytest.mark.timeout(1800)


def unpack_python(folder):
    """Debian's Python for arm64, with its libraries and headers. Gives the root of their tree."""
    for part in ("lists/partial", "archives/partial"):
        (folder / part).mkdir(parents=True)
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::Lists": folder / "lists",
        "Dir::State::status": os.devnull,  # as if no package were installed
        "Dir::Cache": folder,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    packages = ["python3", "libpython3-dev", "libstdc++6"]
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
    for package in folder.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
    return folder / "root"


def install_wheels(root, target):
    """Of what the tests import, all but these is pure Python, so this machine's copies will do."""
    python_version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    wheel = [f"--python-version={python_version}", "--only-binary=:all:", "--no-deps"]
    wheel += [f"--platform={tag}_aarch64" for tag in ("manylinux_2_28", "manylinux2014")]
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    packages = [f"{name}=={version(name)}" for name in ("numpy", "msgspec", "tokenizers")]
    subprocess.run([*pip, "install", *wheel, "--target", target, *packages], check=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs the emulated Python on an emulated CPU, in a built copy of the project, and gives what it printed."""
    if platform.machine() == "aarch64":
        pytest.skip("this machine runs the NEON kernels itself, in `make test`")
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        missing(f"{', '.join(absent)} not found; install Debian's g++-aarch64-linux-gnu and qemu-user")
    folder = tmp_path_factory.mktemp("arm")
    root = unpack_python(folder / "debian")
    install_wheels(root, folder / "wheels")
    project = folder / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    # Any command of setup.py runs Cython, which would take a minute under emulation.
    subprocess.run([sys.executable, "setup.py", "--version"], cwd=project, check=True)
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join([str(folder / "wheels"), sysconfig.get_path("purelib")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYLLAMA_KERNELS": "neon",
        "CPPFLAGS": f"-idirafter {root}/usr/include",
    }

    def run(*arguments, cpu="neoverse-n1"):
        command = ["qemu-aarch64", "-cpu", cpu, "-L", root, root / "usr/bin/python3", *arguments]
        result = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    # That Python names its compiler aarch64-linux-gnu-g++, which here is the cross-compiler, and runs at full speed.
    run("setup.py", "build_ext", "--inplace")
    return run


@pytest.mark.parametrize(("cpu", "kernels"), [("neoverse-n1", ["neon"]), ("cortex-a72", [])])
def test_neon_is_offered_only_with_the_dot_product_instruction(python, cpu, kernels):
    program = "from pyllama.native.runtime import supported_isas; print(*supported_isas())"
    assert python("-c", program, cpu=cpu).split() == kernels


def test_the_kernels_pass_their_tests(python):
    wanted = [f"({Path(file).name} and {words})" for file, choices in TESTS.items() for words in choices]
    printed = python("-m", "pytest", "-v", "--durations=12", *TESTS, "-k", f"neon and ({' or '.join(wanted)})")
    print(printed)
    assert "SKIPPED" not in printed
    assert set(re.findall(r"^(\S+)::.* PASSED", printed, re.MULTILINE)) == set(TESTS)
