"""The container's Python and packages on this machine, with torch for the CPU. Each is built once and cached."""

import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from .. import output
from ..common.machine import cache_folder
from ..errors import Failure
from .facts import CONTAINER

TORCH = ("torch", "torchaudio", "torchvision")
GPU_ONLY = ("nvidia-", "cuda-", "triton")
# Compiled at install, or not on an index. The server's imports need none of them.
NOT_INSTALLABLE = ("kenlm", "ffmpeg", "huggingface-inference-toolkit")
# PyPI's torch for Linux is the CUDA build, of several GB. These name conda-forge's builds for the CPU.
FROM_CONDA = {"torch": "pytorch={}=cpu_generic*", "torchvision": "torchvision={}=cpu*", "numpy": "numpy={}"}
CONDA_TORCHAUDIO = "torchaudio={}=cpu*"


@dataclass(frozen=True)
class Environment:
    prefix: Path

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def packages(self) -> Path:
        return self.prefix / f"lib/python{CONTAINER.python}/site-packages"


def replica() -> Environment:
    return _cached("the container's replica", CONTAINER.packages)


def cpu_torch(versions: Mapping[str, str]) -> Environment:
    """Stands in for the CUDA build that a lock names."""
    return _cached(f"torch {versions['torch']} for the CPU", versions)


def is_left_out(package: str) -> bool:
    return package.startswith(GPU_ONLY) or package in NOT_INSTALLABLE


def _cached(title: str, versions: Mapping[str, str]) -> Environment:
    if sys.platform == "win32":
        raise Failure("The container's replica needs Linux or macOS.", "Run this under WSL.")
    digest = hashlib.sha256(json.dumps([CONTAINER.python, sorted(versions.items())]).encode()).hexdigest()[:16]
    environment = Environment(cache_folder("container") / digest)
    complete = environment.prefix / ".complete"  # Neither kind of environment can be renamed into place.
    with FileLock(environment.prefix.with_suffix(".lock")):
        if not (complete.exists() and environment.python.exists()):
            output.note(f"Building {title} in {environment.prefix}. This is done once.")
            shutil.rmtree(environment.prefix, ignore_errors=True)
            _build(environment, versions)
            complete.touch()
    return environment


def _build(environment: Environment, versions: Mapping[str, str]) -> None:
    wanted = {name: version for name, version in versions.items() if not is_left_out(name)}
    micromamba = shutil.which("micromamba")
    if micromamba:
        output.note("Installing Python and torch, with micromamba")
        wanted = _create_with_conda(micromamba, environment, wanted)
    else:
        output.note("Installing Python, with uv")
        _run(find_uv_bin(), "venv", "--no-project", "--python", CONTAINER.python, environment.prefix)
    if wanted:
        output.note(f"Installing {len(wanted)} packages, with uv")
        options = ["--no-deps", "--compile-bytecode", "--torch-backend", "cpu", "--python", str(environment.python)]
        _run(find_uv_bin(), "pip", "install", *options, *(f"{name}=={version}" for name, version in wanted.items()))
    for name in filter(is_left_out, versions):
        _pretend_installed(environment, name, versions[name])


def _create_with_conda(micromamba: str, environment: Environment, wanted: dict[str, str]) -> dict[str, str]:
    """Returns the packages that are still to be installed."""
    options = ["--yes", "--quiet", "--prefix", str(environment.prefix), "--override-channels", "-c", "conda-forge"]
    builds = [build.format(wanted[name]) for name, build in FROM_CONDA.items() if name in wanted]
    _run(micromamba, "create", *options, f"python={CONTAINER.python}", *builds)
    if "torchaudio" in wanted:  # Its CPU build asks for the CUDA toolkit, which it does not use.
        _run(micromamba, "install", *options, "--no-deps", CONDA_TORCHAUDIO.format(wanted["torchaudio"]))
    return {name: version for name, version in wanted.items() if name not in (*FROM_CONDA, "torchaudio")}


def _pretend_installed(environment: Environment, name: str, version: str) -> None:
    """So that pip, asked for it by a requirement, does nothing, as in the container."""
    record = environment.packages / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def _run(*command: str | Path) -> None:
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode:
        raise Failure(
            f"{Path(command[0]).name} could not build the environment; its reason is above.",
            "uv takes torch from PyTorch's own index. Where that cannot be reached, put micromamba on PATH, "
            "which takes it from conda-forge.",
            kind="replica",
        )
