"""Code that starts, but hurts later: installing packages, and returning errors as replies."""

import ast
import re
from collections.abc import Iterator

from ..finding import Finding
from ..subject import Subject
from .import_graph import running
from .reading import Call, Module, own_modules

RUNS_A_COMMAND = {"system", "run", "call", "check_call", "check_output", "Popen", "popen", "getoutput", "main"}
PIP_INSTALL = re.compile(r"\bpip3?\b\W+(?:\S+\W+){0,4}?install\b")


def check_habits(subject: Subject) -> Iterator[Finding]:
    for module in own_modules(subject):
        for call in module.calls():
            if _installs(module, call):
                problem = "It runs `pip install`, which changes the server's packages after they were imported."
                fix = "List the packages in requirements.txt, or under runtime.packages in endpoint.toml."
                yield Finding("warning", "pip-install", call.place, problem, fix)
        for node in running(module.tree):
            if isinstance(node, ast.Return) and _is_error(node.value):
                problem = 'It returns {"error": ...}, which the server sends with status 200.'
                fix = "Raise ValueError with the message, and the client gets a 400."
                yield Finding("warning", "returned-error", f"{module.name}:{node.lineno}", problem, fix)


def _installs(module: Module, call: Call) -> bool:
    if call.function.rpartition(".")[2] not in RUNS_A_COMMAND:
        return False
    arguments = [ast.unparse(module.value(each)) for each in call.node.args]
    return bool(PIP_INSTALL.search(" ".join([call.function, *arguments])))


def _is_error(value: ast.expr | None) -> bool:
    if isinstance(value, ast.List | ast.Tuple):
        return any(map(_is_error, value.elts))
    if isinstance(value, ast.Call) and getattr(value.func, "id", "") == "dict":
        return any(keyword.arg == "error" for keyword in value.keywords)
    if not isinstance(value, ast.Dict):
        return False
    entries = {getattr(key, "value", None): item for key, item in zip(value.keys, value.values, strict=True)}
    return "error" in entries and getattr(entries["error"], "value", True) not in (None, False, "")
