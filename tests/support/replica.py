"""A CPU replica of the default container's Python environment. Run this file to build it and print its Python."""

import fcntl
import hashlib
import shutil
import subprocess
import sys

from uv import find_uv_bin

from handlerkit.common.machine import cache_folder
from handlerkit.container import CONTAINER, DATA_FILE

# PyPI's torch 2.5.1 is the CUDA build, of several GB. conda-forge has one for the CPU.
FROM_CONDA = {"torch": "pytorch={}=cpu_generic*", "torchvision": "torchvision={}=cpu*", "numpy": "numpy={}"}
# For the GPU alone, compiled at install, or not on PyPI. Neither the server's imports nor a handler here needs them.
LEFT_OUT = ("nvidia-", "triton", "torchaudio", "kenlm", "ffmpeg", "huggingface-inference-toolkit")
PACKAGES = {name: version for name, version in CONTAINER.packages.items() if not name.startswith(LEFT_OUT)}


def replica_python():
    """Build the environment, once for each content of container.toml."""
    root = cache_folder("container")
    prefix = root / hashlib.sha256(DATA_FILE.read_bytes()).hexdigest()[:16]
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():  # A conda prefix cannot be renamed into place.
            shutil.rmtree(prefix, ignore_errors=True)
            _build(prefix)
            (prefix / ".complete").touch()
    return prefix / "bin/python"


def _build(prefix):
    if not (micromamba := shutil.which("micromamba")):
        raise RuntimeError("The container tests take torch from conda-forge. Install micromamba and put it on PATH.")
    print(f"Building the container's environment in {prefix}", file=sys.stderr)
    specs = [f"python={CONTAINER.python}", *(spec.format(PACKAGES[name]) for name, spec in FROM_CONDA.items())]
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([micromamba, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *specs], check=True)
    pins = [f"{name}=={version}" for name, version in PACKAGES.items() if name not in FROM_CONDA]
    install = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--python", prefix / "bin/python"]
    subprocess.run([*install, *pins], check=True)


if __name__ == "__main__":
    print(replica_python())
