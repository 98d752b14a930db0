"""Code that starts, but hurts later: installing packages, and returning errors as replies."""

import ast
import re
from collections.abc import Iterator

from ..finding import Finding
from ..subject import Subject
from .import_graph import running

RUNS_A_COMMAND = {"system", "run", "call", "check_call", "check_output", "Popen", "popen", "getoutput", "main"}
PIP_INSTALL = re.compile(r"\bpip3?\b\W+(?:\S+\W+){0,4}?install\b")


def check_habits(subject: Subject) -> Iterator[Finding]:
    for name, tree in subject.reached.items():
        if subject.bundle.files[name].parent == subject.bundle.handler.common:
            continue  # It installs the lock, and into a folder of its own.
        nodes = list(running(tree))
        values = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
        for node in nodes:
            if isinstance(node, ast.Call) and _installs(node, values):
                problem = "It runs `pip install`, which changes the server's packages after they were imported."
                fix = "List the packages in requirements.txt, or under runtime.packages in endpoint.toml."
                yield Finding("warning", "pip-install", f"{name}:{node.lineno}", problem, fix)
            elif isinstance(node, ast.Return) and _is_error(node.value):
                problem = 'It returns {"error": ...}, which the server sends with status 200.'
                fix = "Raise ValueError with the message, and the client gets a 400."
                yield Finding("warning", "returned-error", f"{name}:{node.lineno}", problem, fix)


def _installs(call: ast.Call, values: dict[str, ast.expr]) -> bool:
    if (getattr(call.func, "attr", None) or getattr(call.func, "id", None)) not in RUNS_A_COMMAND:
        return False
    arguments = [values.get(each.id, each) if isinstance(each, ast.Name) else each for each in call.args]
    return bool(PIP_INSTALL.search(" ".join(map(ast.unparse, [call.func, *arguments]))))


def _is_error(value: ast.expr | None) -> bool:
    if isinstance(value, ast.List | ast.Tuple):
        return any(map(_is_error, value.elts))
    if isinstance(value, ast.Call) and getattr(value.func, "id", "") == "dict":
        return any(keyword.arg == "error" for keyword in value.keywords)
    if not isinstance(value, ast.Dict):
        return False
    entries = {getattr(key, "value", None): item for key, item in zip(value.keys, value.values, strict=True)}
    return "error" in entries and getattr(entries["error"], "value", True) not in (None, False, "")
