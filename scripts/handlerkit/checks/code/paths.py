"""Files of the repo that are opened by a relative path. The server's working folder is not the repo."""

import ast
import posixpath
from collections.abc import Iterator

from ..finding import Finding
from ..subject import Subject
from .reading import Call, Module, own_modules

# Functions whose first argument is a file or a folder to read, by the last part of their name.
READERS = {
    *("open", "load", "load_file", "safe_open", "load_model", "loadtxt", "imread", "listdir", "read_index"),
    *("read_csv", "read_json", "read_parquet", "read_pickle", "read_excel", "truetype"),
    *("from_pretrained", "from_file", "from_json_file", "from_single_file", "load_lora_weights", "load_adapter"),
    *("SentenceTransformer", "CrossEncoder", "InferenceSession", "YOLO"),
}
PATH_METHODS = {"open", "read_text", "read_bytes", "iterdir"}
PATH_KEYWORDS = {"file", "f", "model", "model_id", "model_path", "model_file", "pretrained_model_name_or_path"}


def check_paths(subject: Subject) -> Iterator[Finding]:
    modules = own_modules(subject)
    calls = [(module, call) for module in modules for call in module.calls()]
    if any(call.function in ("os.chdir", "contextlib.chdir") for _, call in calls):
        return
    for module, call in calls:
        for argument in _path_arguments(call):
            path = module.path(argument)
            if path and _is_in_repo(subject, path, call) and not _writes(module, call):
                problem = f"{path!r} is relative, and the server's working folder is not the repo."
                fix = f"Write `os.path.join(path, {path!r})`, with the path that the constructor is given."
                yield Finding(call.severity, "relative-path", call.place, problem, fix)


def _path_arguments(call: Call) -> list[ast.expr]:
    node, name = call.node, call.function.rpartition(".")[2]
    if call.function in ("sys.path.append", "sys.path.insert"):
        return node.args[-1:]
    arguments = []
    if name in PATH_METHODS and isinstance(node.func, ast.Attribute):
        arguments.append(node.func.value)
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


def _writes(module: Module, call: Call) -> bool:
    modes = [*call.node.args[1:2], *(keyword.value for keyword in call.node.keywords if keyword.arg == "mode")]
    return call.function == "open" and any((module.path(mode) or "r")[0] in "wax" for mode in modes)
