"""Installs the peers, each once, under .tools/peers."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = (ROOT / ".tools").resolve() / "peers"

BINDINGS_VERSION = "0.3.38"
VULKAN_PACKAGES = ["llama.cpp=9222", "mesa-lavapipe=26.2.3"]


class Failure(Exception):
    """A tool is missing, or a command went wrong. The message is for the user."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def execute(*command: str | Path, **variables: str) -> str:
    """Gives the command's standard output."""
    words = list(map(str, command))
    try:
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)
    except OSError as error:
        raise Failure(f"cannot run {words[0]}: {error.strerror}") from None
    if done.returncode:
        ending = (done.stdout + done.stderr)[-3000:]
        raise Failure(f"{shlex.join(words)} ended with status {done.returncode}:\n{ending}")
    return done.stdout


def once(name: str, recipe: str, make: Callable[[Path], object]) -> Path:
    """A folder that `make` has filled; again, if it was unfinished or from another recipe."""
    folder, receipt = HOME / name, HOME / f"{name}.made"
    if not (folder.is_dir() and receipt.is_file() and receipt.read_text() == recipe):
        say(f"Making {folder}: {recipe}")
        receipt.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        HOME.mkdir(parents=True, exist_ok=True)
        make(folder)
        receipt.write_text(recipe)
    return folder


def from_conda_forge(name: str, packages: list[str]) -> Path:
    create = ["micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"]
    return once(name, " ".join(packages), lambda folder: execute(*create, "-p", folder, *packages))


def vulkan() -> tuple[Path, Path]:
    """llama-bench, and the manifest of a lavapipe that is new enough for it."""
    folder = from_conda_forge("vulkan", VULKAN_PACKAGES)
    return folder / "bin/llama-bench", next(folder.glob("share/vulkan/icd.d/lvp_icd*.json"))


def bindings_source() -> tuple[Path, Path]:
    """A virtual environment's programs, and llama-cpp-python's source, which has llama.cpp's."""

    def make(folder: Path) -> None:
        execute(sys.executable, "-m", "venv", folder / "venv")
        pip = folder / "venv/bin/pip"
        execute(pip, "install", "cmake", "diskcache", "jinja2", "numpy", "typing-extensions")
        execute(pip, "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", folder, package)
        [archive] = folder.glob("*.tar.gz")
        execute("tar", "-xzf", archive, "-C", folder)
        archive.unlink()

    package = f"llama-cpp-python=={BINDINGS_VERSION}"
    folder = once("bindings", package, make)
    return folder / "venv/bin", folder / f"llama_cpp_python-{BINDINGS_VERSION}"


def bindings(avx2_only: bool = False) -> tuple[Path, dict[str, str]]:
    """A Python, and the variables with which it imports a llama-cpp-python made for this machine.

    `pip install` compiles the same library with the same options, and as much again that is unused.
    """
    programs, source = bindings_source()
    # Unless it is made for this machine, ggml takes AVX2, FMA and F16C.
    native = f"-DGGML_NATIVE={'OFF' if avx2_only else 'ON'}"
    options = ["-DCMAKE_BUILD_TYPE=Release", native, "-DBUILD_SHARED_LIBS=ON"]

    def make(folder: Path) -> None:
        configure = [f"-S{source}/vendor/llama.cpp", f"-B{folder}", "-DLLAMA_BUILD_COMMON=OFF"]
        execute(programs / "cmake", *configure, *options)
        execute(programs / "cmake", "--build", folder, "--target", "llama", f"-j{os.cpu_count()}")

    built = once("library" + "-avx2" * avx2_only, f"{source.name} {' '.join(options)}", make)
    variables = {"PYTHONPATH": str(source), "LLAMA_CPP_LIB_PATH": str(built / "bin")}
    return programs / "python", variables
