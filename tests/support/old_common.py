"""The `common/` of the first release, which users' workspaces still hold."""

import io
import subprocess
import tarfile

import pytest

from . import ROOT

RELEASE = "d2681c5"


def write_released_common(root):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "common"], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which this checkout lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in files:
            if member.isfile():
                (root / member.name).parent.mkdir(parents=True, exist_ok=True)
                (root / member.name).write_bytes(files.extractfile(member).read())
