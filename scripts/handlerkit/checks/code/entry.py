"""Whether the server can load handler.py, construct `EndpointHandler(path)` and call it."""

import ast
from collections.abc import Iterator

from ...container import CONTAINER
from ...workspace.imports import ENTRY, Import, children
from ..finding import Finding, Severity
from ..subject import Subject
from .reading import Function

CLASS = "EndpointHandler"
BASE = "common/endpoint.py"
METHODS = {"__init__": 'def __init__(self, path: str = "")', "__call__": "def __call__(self, data)"}
PASSED = {"__init__": "the model's path", "__call__": "the request"}


def check_syntax(subject: Subject) -> Iterator[Finding]:
    for name, error in subject.parsed.items():
        if not isinstance(error, SyntaxError):
            continue
        severity: Severity = "error" if name in subject.graph.reached else "warning"
        place, fix = name, "Correct that line."
        if error.lineno:
            place += f":{error.lineno}"
        if not _is_utf8(subject.bundle.files[name].read_bytes()):
            fix = "Save it as UTF-8."
        yield Finding(severity, "syntax", place, f"Python {CONTAINER.python} finds a syntax error: {error.msg}.", fix)


def check_entry(subject: Subject) -> Iterator[Finding]:
    if ENTRY not in subject.bundle.files:
        fix = f"Add one that defines {CLASS}."
        misplaced = [name for name in subject.parsed if name.lower().endswith(ENTRY)]
        if misplaced:
            fix = f"Move {misplaced[0]} to {ENTRY}, at the top of the folder."
        yield Finding("error", "entry", ENTRY, f"There is no {ENTRY}.", fix)
    if ENTRY not in subject.trees:
        return
    tree = subject.trees[ENTRY]
    if _binding(tree, CLASS) is None:
        classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
        fix = "Add that class, at the top level."
        if classes:
            fix = f"Rename the class {classes[-1]} to {CLASS}."
        yield Finding("error", "entry", ENTRY, f"It defines no {CLASS}, which is the name that the server loads.", fix)
        return
    lineage = list(_lineage(subject, ENTRY, CLASS, set()))
    for method in METHODS:
        yield from _check_method(lineage, method)
    imported = {name for each in subject.graph.imports if each.file == ENTRY for name in (each.module, *each.names)}
    if {"__future__", "annotations", "dataclasses"} <= imported:
        problem = "A dataclass under `from __future__ import annotations` crashes hf-serve, the server's successor."
        yield Finding("warning", "entry", ENTRY, problem, "Remove that import from handler.py.")


def check_live(subject: Subject) -> Iterator[Finding]:
    """No warning, since a starter that has the method may well be deployed for its requests alone."""
    if "handlerkit" in subject.manifest.servers or not subject.bundle.handler_uses(BASE):
        return
    for file, cls in filter(None, _lineage(subject, ENTRY, CLASS, set())):
        method = _binding(cls, "live")
        if isinstance(method, Function) and file != BASE:
            problem = f"It holds live calls, but the server {subject.manifest.deploy.server!r} has no /v1/realtime."
            fix = 'To deploy those, set server = "handlerkit" under [deploy], and run `handlerkit lock`.'
            yield Finding("info", "live", f"{file}:{method.lineno}", problem, fix)
            return


def _is_utf8(source: bytes) -> bool:
    try:
        return "\0" not in source.decode()
    except UnicodeDecodeError:
        return False


def _check_method(lineage: list[tuple[str, ast.ClassDef] | None], method: str) -> Iterator[Finding]:
    fix = f"Write `{METHODS[method]}`."
    for ancestor in lineage:
        if ancestor is None:
            return
        file, cls = ancestor
        node = _binding(cls, method)
        if isinstance(node, Function) and not node.decorator_list:
            place = f"{file}:{node.lineno}"
            if isinstance(node, ast.AsyncFunctionDef):
                yield Finding("error", "entry", place, f"{method} is async, but the server does not await it.", fix)
            elif not _takes_one_argument(node.args):
                problem = f"{method}({ast.unparse(node.args)}) cannot be called with {PASSED[method]} alone."
                yield Finding("error", "entry", place, problem, f"{fix} Give any other argument a default.")
        if node or cls.decorator_list:
            return
    assert lineage[0]
    file, cls = lineage[0]
    yield Finding("error", "entry", f"{file}:{cls.lineno}", f"{CLASS} has no {method} to take {PASSED[method]}.", fix)


def _takes_one_argument(arguments: ast.arguments) -> bool:
    positional = len(arguments.posonlyargs) + len(arguments.args)  # With `self`.
    enough = positional >= 2 or arguments.vararg is not None
    return enough and positional - len(arguments.defaults) <= 2 and None not in arguments.kw_defaults


def _lineage(
    subject: Subject, file: str, name: str, seen: set[tuple[str, str]]
) -> Iterator[tuple[str, ast.ClassDef] | None]:
    """A class and its bases, each with its file. None stands for one whose source is not in the bundle."""
    node = None
    if file in subject.trees and (file, name) not in seen:
        node = _binding(subject.trees[file], name)
    seen.add((file, name))
    if isinstance(node, ast.ClassDef):
        yield file, node
        for written in node.bases:
            base = ast.unparse(written).partition("[")[0]  # Without its type arguments.
            if base not in ("object", "ABC", "abc.ABC"):
                yield from _lineage(subject, file, base, seen)
    elif isinstance(node, ast.ImportFrom):
        path = subject.graph.locate(Import(file, module=node.module or "", level=node.level))
        source = subject.graph.source(path or "") or ""
        originals = {alias.asname: alias.name for alias in node.names}
        yield from _lineage(subject, source, originals.get(name, name), seen)
    else:
        yield None


def _binding(scope: ast.Module | ast.ClassDef, name: str) -> ast.AST | None:
    """The last node that gives a name its value in a module or class; failing that, an `import *`."""
    found: ast.AST | None = None
    star: ast.AST | None = None
    for node in _in_scope(scope):
        names = _names_bound_by(node)
        if name in names:
            found = node
        elif "*" in names:
            star = node
    return found or star


def _names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.ImportFrom():
            return [alias.asname or alias.name for alias in node.names]
        case ast.Name(ctx=ast.Store()):
            return [node.id]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
    return []


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in children(node):
        yield child
        if not isinstance(child, Function | ast.ClassDef):
            yield from _in_scope(child)
