"""The modules that a workspace's `common` may be too old to have."""

import importlib
import importlib.util
from typing import Any


def newer(module: str) -> Any:
    """The module of `common.loading`, or None."""
    name = f"common.loading.{module}"
    if importlib.util.find_spec("common.loading") is None or importlib.util.find_spec(name) is None:
        return None
    return importlib.import_module(name)
