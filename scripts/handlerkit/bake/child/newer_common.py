"""The modules that a workspace's `common` may be too old to have."""

import importlib
import importlib.util
from typing import Any


def newer(module: str) -> Any:
    """The module of `common.loading`, or None."""
    if importlib.util.find_spec("common.loading") is None:
        return None
    return importlib.import_module(f"common.loading.{module}")
