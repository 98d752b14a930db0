"""The files of the released commits, such as the `common/` that users' workspaces still hold."""

import io
import subprocess
import tarfile

import pytest

from . import ROOT

FIRST, SECOND = "d2681c5", "56e4428"


def write_released(root, *folders, commit=FIRST):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *folders], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs the commit {commit}, which a shallow clone lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(root, filter="data")
