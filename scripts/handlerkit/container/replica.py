"""The replica: the container's Python and packages on this machine, with torch for the CPU.

It is built once and never changed. A rehearsal adds `requirements.txt` in a layer over it, or links a bare host to it.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from .. import output
from ..common.files import read_text
from ..common.machine import cache_folder
from ..errors import Failure
from .facts import CONTAINER, TORCH

GPU_ONLY = ("nvidia-", "cuda-", "triton")
# Compiled at install, or not on an index. The server's imports need none of them.
NOT_INSTALLABLE = ("kenlm", "ffmpeg", "huggingface-inference-toolkit")
# PyPI's torch for Linux is the CUDA build, of several GB. These name conda-forge's builds for the CPU.
FROM_CONDA = {"torch": "pytorch={}=cpu_generic*", "torchvision": "torchvision={}=cpu*", "numpy": "numpy={}"}
CONDA_TORCHAUDIO = "torchaudio={}=cpu*"
INCLUDE = re.compile(r"^(?:-r|--requirement|-c|--constraint)[= ]*", re.MULTILINE)
PIP = """#!/bin/sh
exec "$(dirname "$0")/python" -m pip "$@"
"""
BARE = ("torch", "numpy", "pip")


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


def create_layer(base: Environment, folder: Path) -> Environment:
    subprocess.run([base.python, "-I", "-m", "venv", "--without-pip", folder], check=True)
    layer = Environment(folder)
    # --system-site-packages would pass over a base that is a virtual environment itself.
    (layer.packages / "replica.pth").write_text(f"import site; site.addsitedir({str(base.packages)!a})\n")
    for name in ("pip", "pip3"):  # A handler that runs pip must not reach the user's own.
        (folder / "bin" / name).write_text(PIP)
        (folder / "bin" / name).chmod(0o755)
    # Any other torch that pip could find would be a CUDA build.
    installed = metadata.distributions(path=[str(base.packages)])
    pins = [f"{each.name}==={each.version}\n" for each in installed if each.name in TORCH]
    (folder / "torch.txt").write_text("".join(pins))
    return layer


def without_this_python(environ: dict[str, str], python: Path) -> dict[str, str]:
    """`environ` for that `python`, without the variables that point to this machine's."""
    kept = {name: value for name, value in environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV", "CONDA_"))}
    return kept | {"PATH": os.pathsep.join([str(python.parent), environ.get("PATH", os.defpath)])}


def layer_environ(layer: Environment, environ: dict[str, str]) -> dict[str, str]:
    constraints = (layer.prefix / "torch.txt").as_uri()  # pip would split a path at its spaces.
    return without_this_python(environ, layer.python) | {"PIP_CONSTRAINT": constraints}


def install_requirements(layer: Environment, requirements: Path) -> None:
    """With pip, as the platform does: uv would also move packages that pip leaves alone."""
    requirements = _for_cpu_torch(requirements, layer.prefix)
    command = [str(layer.python), "-m", "pip", "install", "--disable-pip-version-check", "-r", str(requirements)]
    done = subprocess.run(
        command,
        cwd=layer.prefix,
        env=layer_environ(layer, dict(os.environ)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        reason = "\n".join(f"{done.stdout[-1000:]}\n{done.stderr}".strip().splitlines()[-15:])
        raise Failure(
            f"pip could not install it, and the server would start without its packages:\n{reason}",
            "Correct the line that pip names. The replica keeps its torch, so list another one under "
            "runtime.packages in endpoint.toml.",
            kind="requirements",
        )


def _for_cpu_torch(requirements: Path, scratch: Path) -> Path:
    """A copy in which the replica's torch stands in for the container's build, if the file names that build."""
    text = read_text(requirements)
    plain = CONTAINER.without_build(text)
    if plain == text:
        return requirements
    folder = requirements.parent.resolve().as_uri()
    copy = scratch / requirements.name
    copy.write_text(INCLUDE.sub(lambda option: f"{option[0]}{folder}/", plain), encoding="utf-8")
    return copy


def create_bare_host(python: Path, packages: Path, folder: Path, also: Iterable[str] = ()) -> Path:
    """A Python with torch and numpy alone, as our own server may assume, linked from one that has more.

    `packages` is the site-packages of `python`, and `also` names more of them to keep.
    """
    subprocess.run([python, "-I", "-m", "venv", "--without-pip", folder], check=True)
    (target,) = folder.glob("lib/python*/site-packages")
    for name in _entries(packages, [*BARE, *also]):
        (target / name).symlink_to(packages / name)
    return folder / "bin/python"


def _entries(packages: Path, roots: list[str]) -> set[str]:
    """The files and folders in `packages` of the roots, and of all that they require."""
    records = {}
    for path in packages.glob("*-info"):
        records[canonicalize_name(path.stem.partition("-")[0])] = path
    entries = set()
    pending = list(roots)
    while pending:
        record = records.pop(canonicalize_name(pending.pop()), None)
        if record is None:
            continue
        distribution = metadata.PathDistribution(record)
        entries.add(record.name)
        entries.update(file.parts[0] for file in distribution.files or ())
        entries.update((distribution.read_text("top_level.txt") or "").split())
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    present = {path.name for path in packages.iterdir()}
    return (entries & present) - {"__pycache__"}
