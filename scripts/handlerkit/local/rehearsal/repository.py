"""The folder that the endpoint gets: the bundle over its Hub repo's files, read-only, at /repository."""

import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ... import output
from ...common import runtime
from ...common.files import read_text
from ...container import CONTAINER
from ...container.replica import GPU_ONLY, TORCH
from ...container.resolver import PIN, parse_pins
from ...workspace.bundle import Bundle

ENTER = Path(__file__).with_name("enter.sh")


def write_repository(bundle: Bundle, repo_files: Mapping[str, Path], folder: Path) -> None:
    files = {**repo_files, **bundle.files}
    skipped = CONTAINER.not_downloaded(files)
    if skipped:
        output.note(f"Left out, as by the server's download: {', '.join(sorted(skipped))}")
    kept = {name: path for name, path in files.items() if name not in skipped}
    Bundle(bundle.handler, kept).write(folder, link_large_files=True)


def take_torch_from_lock(folder: Path) -> dict[str, str]:
    """Remove a lock's own torch, which is a CUDA build, and CUDA's libraries. Returns torch's versions."""
    lock = folder / runtime.LOCK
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
