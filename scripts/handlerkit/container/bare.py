"""A host with torch and numpy alone, as our own server may assume. It is links into a Python that has more."""

import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

BARE = ("torch", "numpy", "pip")


def create_bare_host(python: Path, packages: Path, folder: Path, also: Iterable[str] = ()) -> Path:
    """`packages` is the site-packages of `python`, and `also` names more of them to keep. Returns the new Python."""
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
