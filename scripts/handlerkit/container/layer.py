"""Environments made from the replica, which stays as it was built: one adds `requirements.txt`, one is bare."""

import os
import re
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..common.files import read_text
from ..errors import Failure
from .facts import CONTAINER
from .replica import TORCH, Environment

INCLUDE = re.compile(r"^(?:-r|--requirement|-c|--constraint)[= ]*", re.MULTILINE)
PIP = """#!/bin/sh
exec "$(dirname "$0")/python" -m pip "$@"
"""
BARE = ("torch", "numpy", "pip")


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
    """`environ` for that `python`, without what would bring in this machine's."""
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
