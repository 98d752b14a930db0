"""The part of `common/` that a handler imports: modules, sub-packages and their data files."""

import os
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path

from .imports import all_imports, modules_loaded, source_of
from .selection import walk

PACKAGE = "common"


def vendored(sources: Mapping[str, Path], root: Path) -> set[str]:
    """The paths, from `root`, of what the sources import of its `common/`, directly or not."""
    files: set[str] = set()
    seen: set[str] = set()
    pending = list(sources.items())
    while pending:
        name, path = pending.pop()
        for module in _imported_by(name, path) - seen:
            seen.add(module)
            # A name that is no module is an attribute, or a mistake that `check` reports.
            source = source_of(module, lambda each: _exists(root, each))
            if source:
                files.add(source)
                pending.append((source, root / source))
            is_package = source != f"{module}.py" and _exists(root, module) and os.path.isdir(root / module)
            if is_package and module != PACKAGE:
                files.update(f"{module}/{each}" for each in _data_files(root / module))
    return files


def lacking(sources: Mapping[str, Path], root: Path, complete: Path) -> list[str]:
    """The modules of `complete`'s `common/` that the sources import directly, and that `root`'s does not have."""
    modules: set[str] = set()
    for name, path in sources.items():
        modules |= _imported_by(name, path)
    known = [module for module in sorted(modules) if source_of(module, partial(_exists, complete))]
    return [module for module in known if not source_of(module, partial(_exists, root))]


def _exists(root: Path, name: str) -> bool:
    """In this very case, as on the endpoint. On macOS, the class `Engine` would else be taken for `engine.py`."""
    folder = root
    for part in name.split("/"):
        if not os.path.isdir(folder) or part not in os.listdir(folder):
            return False
        folder /= part
    return True


def _data_files(package: Path) -> Iterator[str]:
    """All but Python files. A folder below that holds Python is a package itself, which waits for its own import."""
    names = list(walk(package))
    packages = {name.split("/")[0] for name in names if name.endswith(".py")}
    for name in names:
        if name.split("/")[0] not in packages:
            yield name


def _imported_by(name: str, path: Path) -> frozenset[str]:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return frozenset()  # The bundler reports it.
    return _common_modules(name, path.read_bytes())


@lru_cache(maxsize=256)  # Every bundle of a push traces the same modules.
def _common_modules(name: str, source: bytes) -> frozenset[str]:
    """Every branch counts, since a module may also be run as a script."""
    try:
        with warnings.catch_warnings(action="ignore"):
            imports = list(all_imports(source, name))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()  # `check` reports it, with its line.
    modules = set()
    for each in imports:
        if each.path.split("/")[0] == PACKAGE:
            modules.update(modules_loaded(each.path, each.names))
    return frozenset(modules)
