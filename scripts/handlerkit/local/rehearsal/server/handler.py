"""Stands in for the container's server. It runs on the replica, so it imports nothing of the tool's."""

import contextlib
import importlib
import importlib.util
import json
import os
import platform
import resource
import sys
from pathlib import Path
from typing import Any


class ServerDied(Exception):
    """The server failed before it read the handler."""


class EndpointHandler:
    """Imports what the server imports, then loads the repo at `path` as it does. `None` asks for a report."""

    def __init__(self, path: str) -> None:
        order = json.loads(os.environ.pop("HANDLERKIT_REHEARSAL"))
        sys.path.remove(os.path.dirname(__file__))
        sys.dont_write_bytecode = False  # The server does try.
        try:
            _start_server(order["imports"], order["names"])
        except Exception as error:
            raise ServerDied(f"{type(error).__name__}: {error}") from error
        os.environ.update(order["for_children"])

        sys.path.insert(0, path)
        spec = importlib.util.spec_from_file_location("handler.EndpointHandler", os.path.join(path, "handler.py"))
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.handler = module.EndpointHandler(path)
        self.logs_tracebacks = getattr(self.handler, "logs_tracebacks", False)

    def __call__(self, data: Any) -> Any:
        if data is not None:
            return self.handler(data)
        versions = {name: sys.modules[name].__version__ for name in ("torch", "transformers")}
        return {"peak_bytes": _peak_bytes(), "versions": {"Python": platform.python_version(), **versions}}


def _start_server(modules: list[str], names: dict[str, list[str]]) -> None:
    for module in modules:
        importlib.import_module(module)
    for module, wanted in names.items():
        for name in wanted:
            getattr(importlib.import_module(module), name)
    sys.modules["starlette.applications"].Starlette(on_startup=[])  # The argument that starlette 1 lacks.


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
