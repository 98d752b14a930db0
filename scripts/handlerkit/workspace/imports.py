"""The import tracer: what a file imports, found without running it, and so what a bundle vendors of `common/`."""

import ast
import os
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from .selection import walk

IMPORTERS = ("import_module", "__import__")
PACKAGE = "common"


@dataclass(frozen=True)
class Import:
    file: str
    line: int = 0
    module: str = ""
    names: tuple[str, ...] = ()  # After `from module import`.
    level: int = 0  # The number of leading dots.
    optional: bool = False  # The code goes on if it fails.
    eager: bool = True  # It runs while handler.py is imported, and so in the server's process.

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]

    @property
    def path(self) -> str:
        """Where the module would lie in the bundle, without a suffix."""
        path = self.module.replace(".", "/")
        if not self.level:
            return path
        package = self.file.split("/")[: -self.level]
        return posixpath.join(*package, path).rstrip("/")


def modules_loaded(path: str, names: Iterable[str]) -> list[str]:
    """What `from path import names` may load: each package on the way, the module, and a submodule for each name."""
    parts = path.split("/")
    on_the_way = ["/".join(parts[: end + 1]) for end in range(len(parts))]
    return on_the_way + [posixpath.join(path, name) for name in names]


def source_of(path: str, exists: Callable[[str], bool]) -> str | None:
    """The file that Python would run for a module. A package goes before a module of the same name."""
    for name in (f"{path}/__init__.py", f"{path}.py"):
        if exists(name):
            return name
    return None


def imports_of(node: ast.AST, context: Import) -> Iterator[Import]:
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                yield replace(context, line=node.lineno, module=alias.name)
        case ast.ImportFrom(module, aliases):
            names = tuple(alias.name for alias in aliases)
            yield replace(context, line=node.lineno, module=module or "", names=names, level=node.level)
        case ast.Call(ast.Name(function) | ast.Attribute(attr=function), [ast.Constant(str(module)), *_]):
            if function in IMPORTERS and module and not module.startswith("."):
                yield replace(context, line=node.lineno, module=module)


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


def _exists(root: Path, name: str) -> bool:
    """Case-sensitive, as on the endpoint. Otherwise macOS would take the class `Engine` for `engine.py`."""
    folder = root
    for part in name.split("/"):
        if not os.path.isdir(folder) or part not in os.listdir(folder):
            return False
        folder /= part
    return True


def _data_files(package: Path) -> Iterator[str]:
    """All but Python files. A subfolder that holds Python is a package, and is vendored only if imported."""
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
            imports = list(_all_imports(source, name))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()  # `check` reports it, with its line.
    modules = set()
    for each in imports:
        if each.path.split("/")[0] == PACKAGE:
            modules.update(modules_loaded(each.path, each.names))
    return frozenset(modules)


def _all_imports(source: bytes, file: str) -> Iterator[Import]:
    """A file's imports in every branch. Every push runs this, so for speed it ignores when each runs."""
    context = Import(file)
    imports_by_call = any(function.encode() in source for function in IMPORTERS)
    pending: list[ast.AST] = [ast.parse(source)]
    while pending:
        node = pending.pop()
        if imports_by_call or not isinstance(node, ast.expr):
            yield from imports_of(node, context)
            pending += ast.iter_child_nodes(node)
