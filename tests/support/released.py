"""The files of the released commit, such as the `common/` that users' workspaces still hold."""

import io
import subprocess
import tarfile

import pytest

from . import ROOT

RELEASE = "d2681c5"


def write_released(root, *folders):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, *folders], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which a shallow clone lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(root, filter="data")
