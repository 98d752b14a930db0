"""Stands in for the container's server. It runs on the replica, so it imports nothing of the tool's."""

import contextlib
import importlib
import os
import platform
import resource
import sys
from pathlib import Path
from typing import Any


class ServerDied(Exception):
    """The server failed before it read the handler."""


def start(modules: list[str], names: dict[str, list[str]], for_children: dict[str, str]) -> None:
    """Import what the real server imports. `for_children` are variables for the processes that the handler starts."""
    sys.dont_write_bytecode = False  # The server does try.
    try:
        for module in modules:
            importlib.import_module(module)
        for module, wanted in names.items():
            for name in wanted:
                getattr(importlib.import_module(module), name)
        sys.modules["starlette.applications"].Starlette(on_startup=[])  # The argument that starlette 1 lacks.
    except Exception as error:
        raise ServerDied(f"{type(error).__name__}: {error}") from error
    os.environ.update(for_children)


def report() -> dict[str, Any]:
    versions = {name: sys.modules[name].__version__ for name in ("torch", "transformers")}
    return {"peak_bytes": _peak_bytes(), "versions": {"Python": platform.python_version(), **versions}}


def _peak_bytes() -> int:
    """This process's peak, plus that of each child, such as the private runtime."""
    import psutil

    if sys.platform == "darwin":  # It keeps no peak for another process.
        children = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + children
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(OSError, IndexError):  # It has ended meanwhile.
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += int(status.split("VmHWM:")[1].split()[0]) * 1024
    return total
