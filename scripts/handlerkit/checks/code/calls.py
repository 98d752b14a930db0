"""Faulty calls: opening a repo's file by a relative path, installing packages, and returning errors as replies."""

import ast
import posixpath
import re
from collections.abc import Iterator

from ...workspace.imports import running
from ..finding import Finding
from ..subject import Subject
from .reading import Call

# Functions whose first argument is a file or a folder to read, by the last part of their name.
READERS = {
    *("open", "load", "load_file", "safe_open", "load_model", "loadtxt", "imread", "listdir", "read_index"),
    *("read_csv", "read_json", "read_parquet", "read_pickle", "read_excel", "truetype"),
    *("from_pretrained", "from_file", "from_json_file", "from_single_file", "load_lora_weights", "load_adapter"),
    *("SentenceTransformer", "CrossEncoder", "InferenceSession", "YOLO"),
}
PATH_METHODS = {"open", "read_text", "read_bytes", "iterdir"}
PATH_KEYWORDS = {
    *("file", "filename", "f"),
    *("model", "model_id", "model_path", "model_file", "pretrained_model_name_or_path"),
}
EXTENDS_SYS_PATH = ("sys.path.append", "sys.path.insert")
WRITE_MODE = re.compile(r"[wax][bt+]{0,2}(:\w+)?")
RUNS_A_COMMAND = {"system", "run", "call", "check_call", "check_output", "Popen", "popen", "getoutput", "main"}
PIP_INSTALL = re.compile(r"\bpip3?\b\W+(?:\S+\W+){0,4}?install\b")


def check_paths(subject: Subject) -> Iterator[Finding]:
    """The server's working folder is not the repo."""
    calls = subject.calls
    if any(call.function in ("os.chdir", "contextlib.chdir") for call in calls):
        return
    has_other_folder = any(map(_adds_a_folder_that_may_exist, calls))
    for call in calls:
        severity = call.severity
        if has_other_folder and call.function in EXTENDS_SYS_PATH:  # Python skips a missing folder.
            severity = "warning"
        for argument in _path_arguments(call):
            path = call.module.path(argument)
            if path and _is_in_repo(subject, path, call) and not _writes(call):
                problem = f"{path!r} is relative, and the server's working folder is not the repo."
                fix = f"Write `os.path.join(path, {path!r})`, with the path that the constructor is given."
                yield Finding(severity, "relative-path", call.place, problem, fix)


def _adds_a_folder_that_may_exist(call: Call) -> bool:
    if call.function not in EXTENDS_SYS_PATH or not call.node.args:
        return False
    path = call.module.path(call.node.args[-1])
    return path is None or posixpath.isabs(path)


def _path_arguments(call: Call) -> list[ast.expr]:
    node, name = call.node, call.name
    if call.function in EXTENDS_SYS_PATH:
        return node.args[-1:]
    arguments = []
    if name in PATH_METHODS and isinstance(node.func, ast.Attribute):
        arguments.append(node.func.value)
        if not call.module.is_imported(ast.unparse(node.func).partition(".")[0]):
            return arguments  # An object's `open`, such as an archive's, takes no path on the disk.
    if name in READERS or name == "pipeline":
        arguments += [keyword.value for keyword in node.keywords if keyword.arg in PATH_KEYWORDS]
    if name == "from_pretrained":  # PEFT's takes the model first.
        arguments += node.args[:2]
    elif name in READERS:
        arguments += node.args[:1]
    return arguments


def _is_in_repo(subject: Subject, path: str, call: Call) -> bool:
    name = posixpath.normpath(path)
    if name == ".":  # Harmless on sys.path, which has the repo already.
        return call.function.endswith(("from_pretrained", "pipeline", "SentenceTransformer"))
    if posixpath.isabs(name):
        return False
    return any(f"{file}/".startswith(f"{name}/") for file in [*subject.bundle.files, *subject.repo_files])


def _writes(call: Call) -> bool:
    modes = [*call.node.args[:2], *(keyword.value for keyword in call.node.keywords if keyword.arg == "mode")]
    return call.name == "open" and any(WRITE_MODE.fullmatch(call.module.path(mode) or "") for mode in modes)


def check_habits(subject: Subject) -> Iterator[Finding]:
    for call in filter(_installs, subject.calls):
        problem = "It runs `pip install`, which changes the server's packages after they were imported."
        fix = "List the packages in requirements.txt, or under runtime.packages in endpoint.toml."
        yield Finding("warning", "pip-install", call.place, problem, fix)
    for module in subject.modules:
        for node in running(module.tree):
            if isinstance(node, ast.Return) and _is_error(node.value):
                problem = 'It returns {"error": ...}, which the server sends with status 200.'
                fix = "Raise ValueError with the message, and the client gets a 400."
                yield Finding("warning", "returned-error", f"{module.name}:{node.lineno}", problem, fix)


def _installs(call: Call) -> bool:
    if call.name not in RUNS_A_COMMAND:
        return False
    arguments = [ast.unparse(call.module.value(each)) for each in call.node.args]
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
