"""The imports of a bundle's code, followed from handler.py without running any of it."""

import ast
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from ...workspace.imports import Import, imports_of, modules_loaded, source_of

ENTRY = "handler.py"
NEVER_ON_THE_ENDPOINT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "t.TYPE_CHECKING", "__name__ == '__main__'", "False")
CATCH_ALL = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
PROBES = ("find_spec", "available", "version_info", "sys.platform", "platform.system", "os.name", "HAS_", "has_")


class ImportGraph:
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
