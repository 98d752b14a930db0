"""The imports of a bundle's code, followed from handler.py without running any of it."""

import ast
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

ENTRY = "handler.py"
CATCH_ALL = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
NEVER_ON_THE_ENDPOINT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "t.TYPE_CHECKING", "__name__ == '__main__'", "False")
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


class ImportGraph:
    def __init__(self, trees: Mapping[str, ast.Module], files: list[str]) -> None:
        self.trees, self.files = trees, set(files)
        self.folders = {name[:end] for name in files for end, char in enumerate(name) if char == "/"}
        # Which folder a change to sys.path adds cannot be read off the source, so any might be.
        extends_path = any(
            isinstance(node, ast.Attribute) and node.attr == "path" and getattr(node.value, "id", "") == "sys"
            for tree in trees.values()
            for node in ast.walk(tree)
        )
        self.roots = ["", *(sorted(self.folders - {"common"}) if extends_path else ())]
        self.reached: set[str] = set()
        self.imports = list(self._follow())

    def locate(self, each: Import) -> str | None:
        """The module's path in the bundle, without a suffix. None if it is no module of the bundle's."""
        path = each.module.replace(".", "/")
        if each.level:
            return posixpath.join("/".join(each.file.split("/")[: -each.level]), path).rstrip("/")
        roots = [root for root in self.roots if self.exists(posixpath.join(root, each.top))]
        # Below the top folder, a package's own `json.py` is not what its `import json` means.
        roots = [root for root in roots if not root or f"{root}/__init__.py" not in self.files]
        return posixpath.join(roots[0], path) if roots else None

    def exists(self, path: str) -> bool:
        if path in self.folders:
            return any(name.startswith(f"{path}/") and name.endswith((".py", ".so")) for name in self.files)
        return any(name.startswith(f"{path}.") and name.endswith((".py", ".so")) for name in self.files)

    def source(self, path: str) -> str | None:
        return next((name for name in (f"{path}/__init__.py", f"{path}.py") if name in self.files), None)

    def _follow(self) -> Iterator[Import]:
        pending, seen = [Import(ENTRY)], set()
        while pending:
            if (context := pending.pop()) in seen:
                continue
            seen.add(context)
            self.reached.add(context.file)
            for each in _imports(self.trees[context.file], context) if context.file in self.trees else ():
                yield each
                if (path := self.locate(each)) is not None:
                    parts = path.split("/")
                    paths = ["/".join(parts[: end + 1]) for end in range(len(parts))]
                    paths += [posixpath.join(path, name) for name in each.names]
                    for file in filter(None, map(self.source, paths)):
                        pending.append(Import(file, optional=each.optional, eager=each.eager))


def children(node: ast.AST) -> list[ast.AST]:
    """Like `ast.iter_child_nodes`, without a branch that never runs on the endpoint."""
    if isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_ON_THE_ENDPOINT:
        return list(node.orelse)
    return list(ast.iter_child_nodes(node))


def running(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the branches that never run on the endpoint."""
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending += reversed(children(current))


def _imports(node: ast.AST, context: Import) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (replace(context, line=node.lineno, module=alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        names = tuple(alias.name for alias in node.names)
        yield replace(context, line=node.lineno, module=node.module or "", names=names, level=node.level)
    elif isinstance(node, ast.Call) and (module := _imported_by_call(node)):
        yield replace(context, line=node.lineno, module=module)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        context = replace(context, eager=False)
    guarded = _guarded(node)
    for child in children(node):
        yield from _imports(child, replace(context, optional=True) if child in guarded else context)


def _imported_by_call(call: ast.Call) -> str | None:
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    name = getattr(call.args[0], "value", None) if function in ("import_module", "__import__") and call.args else None
    return name if isinstance(name, str) and not name.startswith(".") else None


def _guarded(node: ast.AST) -> list[ast.AST]:
    """The statements directly below `node` whose imports may fail, or are tried only if they would work."""
    if isinstance(node, ast.Try) and any(map(_survives_import_error, node.handlers)):
        # A fallback import is needed only where the first choice is missing, which `check` cannot always tell.
        return [*node.body, *node.handlers, *node.orelse]
    if isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items):
        return list(node.body)
    if isinstance(node, ast.If) and any(probe in ast.unparse(node.test) for probe in PROBES):
        return [*node.body, *node.orelse]
    return []


def _survives_import_error(handler: ast.ExceptHandler) -> bool:
    caught = {getattr(node, "id", "") for node in ast.walk(handler.type)} if handler.type else CATCH_ALL
    return bool(caught & CATCH_ALL) and not isinstance(handler.body[-1], ast.Raise)
