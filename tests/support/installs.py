"""The tool as a user gets it: built from the working tree, and installed somewhere else."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import ROOT, downloaded

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def copy_source(folder):
    """The working tree, with its uncommitted changes, so that a build leaves nothing in the checkout."""
    for name in ("common", "docs", "handlers", "scripts"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "CHANGELOG.md", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(folder):
    """By way of the source distribution, so that it is tested too."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", copy_source(folder / "source"))
    return next(folder.glob("dist/*.whl"))


def commit_all(folder):
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--quiet", "--message", "Test", cwd=folder)


def lend_packages(folder):
    """A PYTHONPATH with this environment's packages, but not the tool, so that no test downloads torch."""
    folder.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.partition("-")[0] not in ("handlerkit", "pip", "uv") and path.suffix != ".pth":
            (folder / path.name).symlink_to(path)
    return str(folder)


def outside_environ():
    """A user's shell, in which this checkout's `handlerkit` cannot be found."""
    own = Path(sys.executable).parent
    path = os.pathsep.join(each for each in os.environ["PATH"].split(os.pathsep) if Path(each) != own)
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    return kept | {"PATH": path}


def seed_starter_model(hub):
    folder = Path(downloaded(STARTER_MODEL))
    files = [path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".safetensors")]
    hub.seed(STARTER_MODEL, {path.name: path.read_bytes() for path in files})
