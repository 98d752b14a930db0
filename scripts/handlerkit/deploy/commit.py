"""Reading a pushed commit: its examples, its weights and what its code declares. None of its code is run."""

import ast
import contextlib
import posixpath
import tomllib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from ..common import manifest
from ..common.endpoint import Endpoint
from ..common.files import decode_text
from ..common.source import MODELS_LOCK, parse_pins
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot, differing
from ..push.state import Push
from ..workspace import Handler
from ..workspace.expected import Example, examples_in
from ..workspace.imports import ENTRY, Import, ImportGraph, children, source_of
from ..workspace.protected import CARD, HIDDEN, protection


def pushed_commit(hub: Hub, repo: str, revision: str | None) -> Snapshot:
    snapshot = hub.snapshot(repo, revision)
    if snapshot is None:
        raise Failure(f"The Hub has no {repo} that this token can see.", "Push first, with `handlerkit push --create`.")
    if "handler.py" not in snapshot.files:
        raise Failure(f"{repo} has no handler.py at {revision or 'main'}.", "Push first, with `handlerkit push`.")
    return snapshot


def unpushed_files(hub: Hub, handler: Handler, snapshot: Snapshot) -> list[str]:
    push = Push(hub, handler.at_stage(None))
    push.look_at(snapshot)
    return sorted([*push.plan.touched, *push.plan.left_behind, *(conflict.path for conflict in push.plan.conflicts)])


def examples_at(hub: Hub, snapshot: Snapshot, *, first_only: bool = False) -> list[Example]:
    read = partial(hub.read, snapshot)
    if not first_only:
        return examples_in(snapshot.files, read)
    for path in sorted(snapshot.files):  # One by one, since a later file may be broken.
        examples = examples_in([path], read)
        if examples:
            return examples[:1]
    return []


def model_differences(hub: Hub, one: Snapshot, other: Snapshot) -> Iterator[str]:
    """What makes the other commit load different weights. Of a source that it does not pin, nothing is known."""
    for path in differing(one.files, other.files):
        in_lfs = any(path in each.files and each.files[path].lfs_sha256 for each in (one, other))
        if in_lfs or protection(path) not in (None, CARD, HIDDEN):
            yield path
    manifests = [read_table(hub, each, manifest.FILENAME) for each in (one, other)]
    if manifests[0].get("model") != manifests[1].get("model"):
        yield f"[model] in {manifest.FILENAME}"
    pins = read_table(hub, one, MODELS_LOCK, parse_pins)
    for name, commit in read_table(hub, other, MODELS_LOCK, parse_pins).items():
        if pins.get(name) != commit:
            yield f"{name} in {MODELS_LOCK}"


def read_table(hub: Hub, snapshot: Snapshot, path: str, parse: Callable[[str], Any] = tomllib.loads) -> dict[str, Any]:
    """Empty if the file is missing or broken. A broken one is a reason to roll back, and must not prevent that."""
    if path not in snapshot.files:
        return {}
    try:
        return parse(decode_text(hub.read(snapshot, path), path))
    except ValueError:
        return {}


class Code:
    """A commit's Python files. They are only parsed, since anyone may have opened the commit as a pull request."""

    def __init__(self, hub: Hub, handler: Handler, snapshot: Snapshot) -> None:
        self.hub, self.handler, self.snapshot = hub, handler, snapshot
        self._modules: dict[str, dict[str, Any]] = {}

    def read(self, path: str) -> bytes:
        """From this machine, where it has the same bytes."""
        for local in (self.handler.folder / path, self.handler.common.parent / path):
            with contextlib.suppress(OSError):
                data = local.read_bytes()
                if self.snapshot.entry(data).oid == self.snapshot.files[path].oid:
                    return data
        return self.hub.read(self.snapshot, path)

    @cached_property
    def reached(self) -> dict[str, ast.Module]:
        """handler.py and the files that it leads to."""
        trees = {path: self._parse(path) for path in self.snapshot.files if path.endswith(".py")}
        graph = ImportGraph(trees, list(self.snapshot.files))
        return {path: tree for path, tree in trees.items() if path in graph.reached}

    def handler_class(self) -> type:
        """A stand-in for `EndpointHandler`, with its bases, its constants and an empty method for each of its own."""
        found = self._look_up(ENTRY.removesuffix(".py"), "EndpointHandler")
        if isinstance(found, type):
            return found
        return object

    def _parse(self, path: str) -> ast.Module:
        try:
            return ast.parse(self.read(path))
        except (SyntaxError, ValueError):
            return ast.Module([], type_ignores=[])

    def _look_up(self, module: str, name: str) -> Any:
        """A class, a constant, or else the `Import` of the submodule that the name would be."""
        if (module, name) == ("common/endpoint", "Endpoint"):
            return Endpoint
        if module not in self._modules:
            names = self._modules.setdefault(module, {})  # Before it is filled, as in a circular import.
            path = source_of(module, self.snapshot.files.__contains__)
            if path:
                self._bind(path, self._parse(path), names, names)
        return self._modules[module].get(name, Import("", module=posixpath.join(module, name)))

    def _bind(self, path: str, block: ast.AST, names: dict[str, Any], outer: dict[str, Any]) -> None:
        """Add to `names` what the statements of a module or a class define."""
        for node in _statements(block):
            visible = outer | names
            match node:
                case ast.Import(aliases):
                    for alias in aliases:
                        module = alias.name if alias.asname else alias.name.partition(".")[0]
                        names[alias.asname or module] = Import(path, module=module)
                case ast.ImportFrom(source, aliases, level):
                    module = Import(path, module=source or "", level=level or 0).path
                    for alias in aliases:
                        names[alias.asname or alias.name] = self._look_up(module, alias.name)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                    names[name] = self._value(value, visible)
                case ast.FunctionDef(name):
                    names[name] = lambda *_: None
                case ast.ClassDef(name):
                    names[name] = self._stand_in(path, node, visible)

    def _stand_in(self, path: str, node: ast.ClassDef, outer: dict[str, Any]) -> type:
        members: dict[str, Any] = {}
        self._bind(path, node, members, outer)
        bases = [self._value(base, outer) for base in node.bases]
        try:
            return type(node.name, tuple(base for base in bases if isinstance(base, type)), members)
        except (TypeError, ValueError):
            return object

    def _value(self, node: ast.expr, names: dict[str, Any]) -> Any:
        """None for what only running the code would tell."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return names.get(name)
            case ast.Subscript(generic):
                return self._value(generic, names)
            case ast.Attribute(owner, name):
                module = self._value(owner, names)
                if isinstance(module, Import):
                    return self._look_up(module.path, name)
        return None


def _statements(block: ast.AST) -> list[ast.AST]:
    """Those in a branch or a `try` too."""
    found: list[ast.AST] = []
    for node in children(block):
        if isinstance(node, ast.If | ast.Try):
            found += _statements(node)
        else:
            found.append(node)
    return found
