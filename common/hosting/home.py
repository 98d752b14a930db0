"""Finding a handler's folder from its class, whose methods may all be inherited from somewhere else."""

import inspect
from pathlib import Path
from typing import Any

from ..manifest import FILENAME


def defining_folders(cls: type) -> list[Path]:
    """The folder of the class statement being run, and those above it as far as its package goes."""
    frame = inspect.currentframe()  # The module cannot be looked up, since hf-serve does not register it.
    while frame and frame.f_globals.get("__name__") != cls.__module__:
        frame = frame.f_back
    if frame is None:
        return []
    file = Path(frame.f_code.co_filename).absolute()
    package = frame.f_globals.get("__package__") or ""
    if not package or file.name == "handler.py":
        return [file.parent]
    return list(file.parents[: len(package.split(".")) + 1])


def find_folder(homes: list[Path], path: Any) -> Path:
    """The handler's folder. A class that `handler.py` only imports from a workspace's `common/` has just `path`."""
    for marker in (FILENAME, "handler.py"):
        for folder in homes:
            if (folder / marker).is_file():
                return folder
    if not homes or (path and Path(path, "handler.py").is_file()):
        return Path(path).absolute()
    return homes[0]
