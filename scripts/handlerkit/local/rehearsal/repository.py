"""The folder that the endpoint gets: the bundle over its Hub repo's files, read-only, at /repository."""

import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ... import output
from ...common.files import read_text
from ...container import CONTAINER
from ...container.facts import TORCH
from ...container.replica import GPU_ONLY, cpu_torch
from ...container.resolver import PIN, parse_pins
from ...workspace.bundle import Bundle
from ..staging import MOUNT_POINT
from .diagnosis import Broke

ENTER = Path(__file__).with_name("enter.sh")


def write_repository(bundle: Bundle, repo_files: Mapping[str, Path], folder: Path, *, whole: bool = False) -> None:
    """Less what the default container's download skips, unless `whole`."""
    if "handler.py" not in bundle.files:
        raise Broke("handler.py", "There is no handler.py.", "Add one that defines EndpointHandler.")
    bundle.announce_omissions()
    files = {**repo_files, **bundle.files}
    skipped = set() if whole else CONTAINER.not_downloaded(files)
    if skipped:
        output.note(f"Left out, as by the server's download: {', '.join(sorted(skipped))}")
    kept = {name: path for name, path in files.items() if name not in skipped}
    Bundle(bundle.handler, kept).write(folder, link_large_files=True)


def stand_in_for_torch(lock: Path) -> dict[str, str]:
    """The variables that give the build for the CPU in place of a lock's own torch, if it has one."""
    versions = _take_torch_from(lock)
    if not versions:
        return {}
    output.note(f"The lock brings torch {versions['torch']} for CUDA. Its build for the CPU stands in.")
    return {"PYTHONPATH": str(cpu_torch(versions).packages)}


def _take_torch_from(lock: Path) -> dict[str, str]:
    """Remove a lock's own torch, which is a CUDA build, and CUDA's libraries. Returns torch's versions."""
    if not lock.is_file():
        return {}
    text = read_text(lock)
    versions = {name: pin.version for name, pin in parse_pins(text).items() if name in TORCH}
    if "torch" not in versions:
        return {}
    for pin in PIN.finditer(text):
        if pin[1] in TORCH or pin[1].startswith(GPU_ONLY):
            text = text.replace(pin[0], "")
    lock.write_text(text)
    return versions


@contextmanager
def read_only(folder: Path) -> Iterator[None]:
    paths = [path for path in [folder, *folder.rglob("*")] if not path.is_symlink()]  # A link leads to a user's file.
    for path in paths:
        path.chmod(0o555)
    try:
        yield
    finally:
        for path in filter(Path.exists, paths):  # Or it could not be removed.
            path.chmod(0o755)


def mount(python: Path, repository: Path, scratch: Path) -> tuple[Path, Path]:
    """The Python to start, and where it sees the repository."""
    mounted = mounted_python(python, repository, scratch)
    if mounted:
        return mounted, MOUNT_POINT
    output.note(f"{MOUNT_POINT} cannot be provided, as that needs Linux's user namespaces. The repo is elsewhere.")
    return python, repository


def mounted_python(python: Path, repository: Path, scratch: Path) -> Path | None:
    """A script that runs `python` with the repository at /repository. None where the system does not allow that."""
    unshare = shutil.which("unshare")
    if not unshare:
        return None
    root = scratch / "root"
    root.mkdir()
    enter = [unshare, "--map-root-user", "--mount", "sh", str(ENTER), str(root), str(repository)]
    if subprocess.run([*enter, "true"], cwd=scratch, capture_output=True, check=False).returncode:
        return None
    script = scratch / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([*enter, str(python)])} "$@"\n')
    script.chmod(0o755)
    return script
