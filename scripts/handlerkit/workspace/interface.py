"""What a handler declares about its requests, replies and settings."""

import json
from typing import Any

from .bundle import build_bundle
from .environment import run_python
from .handlers import Handler

DESCRIBE = """
import inspect, json, pathlib, sys, handler
interface = handler.EndpointHandler.describe() | {"doc": inspect.cleandoc(handler.__doc__ or "")}
pathlib.Path(sys.argv[1]).write_text(json.dumps(interface))
"""


def describe(handler: Handler) -> dict[str, Any] | None:
    """`Endpoint.describe()`, plus the docstring of `handler.py` as `doc`. None for a hand-written handler."""
    bundle = build_bundle(handler)
    if not bundle.handler_uses("common/endpoint.py"):
        return None
    with bundle.staged(quiet=True) as folder:
        run_python(DESCRIBE, folder / ".interface", search=[folder], what=f"Importing {handler.name}/handler.py")
        interface: dict[str, Any] = json.loads((folder / ".interface").read_text())
    return interface
