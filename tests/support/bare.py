"""A host for `python server.py` that costs nothing to make: this environment's torch and numpy, and nothing else."""

import sys
from importlib import metadata
from pathlib import Path

from handlerkit.container.replica import create_bare_host


def bare_python(folder):
    packages = Path(metadata.distribution("torch").locate_file(""))
    return create_bare_host(Path(sys.executable), packages, folder)
