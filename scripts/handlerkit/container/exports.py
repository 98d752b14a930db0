"""The names in the container's versions of the libraries that handlers import most, read from `exports.toml`."""

import functools
import tomllib
from pathlib import Path

EXPORTS_FILE = Path(__file__).with_name("exports.toml")


@functools.cache
def exports() -> dict[str, frozenset[str]]:
    """Each module's public names and submodules."""
    lists = tomllib.loads(EXPORTS_FILE.read_text(encoding="utf-8"))
    return {module: frozenset(names.split()) for module, names in lists.items()}
