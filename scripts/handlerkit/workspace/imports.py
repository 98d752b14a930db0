"""The import tracer, which runs no code: what a bundle vendors of `common/`, and what runs on the endpoint."""

import ast
import os
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

from .selection import walk

IMPORTERS = ("import_module", "__import__")
PACKAGE = "common"
ENTRY = "handler.py"
NEVER_ON_THE_ENDPOINT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "t.TYPE_CHECKING", "__name__ == '__main__'", "False")
CATCH_ALL = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
PROBES = ("find_spec", "available", "version_info", "sys.platform", "platform.system", "os.name", "HAS_", "has_")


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


class ImportGraph:
    """The imports that would run on the endpoint, followed from handler.py."""

    def __init__(self, trees: Mapping[str, ast.Module], files: list[str]) -> None:
        self.trees = dict(trees)
        if ENTRY in trees:
            self.trees[ENTRY] = _without_script_functions(trees[ENTRY])
        self.files = set(files)
        self.folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
        self.roots = [""]
        if any(map(_uses_sys_path, trees.values())):
            # Which folder a change to sys.path adds cannot be read off the source, so any might be.
            self.roots += sorted(folder for folder in self.folders if folder.split("/")[0] != "common")
        self.reached: set[str] = set()
        self.imports = list(self._follow())

    def locate(self, each: Import) -> str | None:
        """The module's path in the bundle, without a suffix. None if it is no module of the bundle's."""
        if each.level:
            return each.path
        for root in self.roots:
            if root and f"{root}/__init__.py" in self.files:
                continue  # A package's own `json.py` is not what its `import json` means.
            if self.exists(posixpath.join(root, each.top)):
                return posixpath.join(root, each.path)
        return None

    def exists(self, path: str) -> bool:
        prefix = f"{path}/" if path in self.folders else f"{path}."
        return any(name.startswith(prefix) and name.endswith((".py", ".so")) for name in self.files)

    def source(self, path: str) -> str | None:
        return source_of(path, lambda name: name in self.files)

    def _follow(self) -> Iterator[Import]:
        pending = [Import(ENTRY)]
        seen = set()
        while pending:
            context = pending.pop()
            if context in seen:
                continue
            seen.add(context)
            self.reached.add(context.file)
            if context.file not in self.trees:
                continue
            for each in _find_imports(self.trees[context.file], context):
                yield each
                path = self.locate(each)
                if path is not None:
                    files = map(self.source, modules_loaded(path, each.names))
                    pending += [Import(file, optional=each.optional, eager=each.eager) for file in files if file]


def children(node: ast.AST) -> list[ast.AST]:
    """Like `ast.iter_child_nodes`, without a branch that never runs on the endpoint."""
    if isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_ON_THE_ENDPOINT:
        return list(node.orelse)
    return list(ast.iter_child_nodes(node))


def running(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the branches that never run on the endpoint."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(children(current))


def _find_imports(tree: ast.AST, context: Import) -> Iterator[Import]:
    """A file's imports in order, and when each runs. `context` names the file, and says how it was itself imported."""
    pending = [(tree, context)]
    while pending:
        node, context = pending.pop()
        yield from imports_of(node, context)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            context = replace(context, eager=False)
        guarded = _guarded(node)
        for child in reversed(children(node)):
            pending.append((child, replace(context, optional=True) if child in guarded else context))


def _guarded(node: ast.AST) -> set[ast.AST]:
    """The statements directly below `node` whose imports may fail, or are tried only if they would work."""
    if isinstance(node, ast.Try) and any(map(_survives_import_error, node.handlers)):
        # A fallback import is needed only where the first choice is missing, which `check` cannot always tell.
        return {*node.body, *node.handlers, *node.orelse}
    if isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items):
        return set(node.body)
    if isinstance(node, ast.If):
        condition = ast.unparse(node.test)
        if any(probe in condition for probe in PROBES):
            return {*node.body, *node.orelse}
    return set()


def _survives_import_error(handler: ast.ExceptHandler) -> bool:
    if isinstance(handler.body[-1], ast.Raise):
        return False
    if handler.type is None:
        return True
    caught = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
    return bool(caught & CATCH_ALL)


def _without_script_functions(tree: ast.Module) -> ast.Module:
    """Drop the functions that are used only under a test such as `if __name__ == "__main__"`."""
    named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    while True:
        unused = named - {node.id for node in running(tree) if isinstance(node, ast.Name)}
        body = [node for node in tree.body if not (isinstance(node, ast.FunctionDef) and node.name in unused)]
        if len(body) == len(tree.body):
            return tree
        tree = ast.Module(body, type_ignores=[])


def _uses_sys_path(tree: ast.Module) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
                return True
    return False
