"""From an exception on the replica to the author's file and line, and a fix."""

import re
from pathlib import Path
from typing import Any

from ...common.errors import Explained
from ...container import CONTAINER
from ...container.replica import NOT_INSTALLABLE
from ...errors import Failure
from ..staging import MOUNT_POINT, authors_lines, path_advice, relative_path_advice

VERSIONS = "The container has " + ", ".join(
    f"{name} {CONTAINER.packages[name]}" for name in ("torch", "transformers", "diffusers", "peft")
)
# Other libraries' errors have no kinds, so these go by their type and wording.
KNOWN = [
    ("FileNotFoundError", r"", "Put the file in the handler's folder. If it is in the Hub repo, add --repo."),
    ("TypeError", r"for /: 'str'", "The server passes the path as a str. Write `Path(path) / ...`."),
    ("TypeError", r'not "dict"', 'The server passes the whole body, a dict. Read `data["inputs"]`.'),
    ("TypeError", r"keyword argument 'dtype'", "Write `torch_dtype=`: `dtype=` came with transformers 4.56."),
    ("TypeError", r"unexpected keyword argument", f"{VERSIONS}. Use the arguments of those versions."),
    ("ImportError|PackageNotFoundError", r"bitsandbytes", "Add bitsandbytes to requirements.txt."),
    (".*", r"torch ?>= ?2\.\d", "It needs a newer torch. `handlerkit check` gives the line for endpoint.toml."),
    ("ImportError", r"relative import", "Import it by its own name, since the repo is not loaded as a package."),
    (
        "ImportError|AttributeError",
        r"cannot import name|^module ",
        f"{VERSIONS}. See `handlerkit check`.",
    ),
    ("OSError|PermissionError", r"Read-only|Permission denied", "The repo is read-only. Write to a temporary folder."),
    (
        ".*",
        r"NVIDIA driver|with CUDA enabled",
        "The replica has no GPU. Use `cuda` only if `torch.cuda.is_available()`.",
    ),
]


class Broke(Failure):
    """The start or a request failed at `place`: a file of the repo, with `:line` where one is known."""

    def __init__(self, place: str, problem: str, fix: str, *, kind: str | None = None) -> None:
        super().__init__(problem, fix, kind=kind)
        self.place = place


def diagnose(error: Exception, path: Path, files: Path) -> Broke:
    """`path` is where the handler saw its repo, and `files` where this process does."""
    crash: dict[str, Any] | None = getattr(error, "crash", None)
    if crash is None:  # The server refused the request by itself, or the process died.
        return Broke("", getattr(error, "problem", str(error)), getattr(error, "fix", ""))
    if crash["type"] == "ServerDied":
        return Broke(
            "requirements.txt",
            f"With these packages the server dies before it reads the handler: {error}",
            "Leave the server's packages as they are. `handlerkit check` names the line that moves them.",
            kind="server-died",
        )
    places = [f"{name}:{line}" for name, line in authors_lines(crash, path) if name != "server.py"]
    place = places[0] if places else "handler.py"
    if isinstance(error, Explained):
        return Broke(place, error.problem, error.fix, kind=error.kind)
    advise = relative_path_advice if path == MOUNT_POINT else path_advice
    fix = advise(error, files) or _fix(str(error), crash)
    return Broke(place, f"{crash['type']}: {error}", fix, kind=crash["type"])


def diagnose_log(log: str, path: Path, files: Path) -> Broke | None:
    """From the last traceback in the log of a server, which has no other way to say where it failed."""
    _, found, last = log.rpartition("Traceback (most recent call last):\n")
    ending = re.search(r"^(?:\w+\.)*(\w+)(?:: (.*))?$", last, re.MULTILINE)
    if not (found and ending):
        return None
    kind, message = ending[1], ending[2] or ""
    frames = re.findall(r'^  File "(.+)", line (\d+)', last[: ending.start()], re.MULTILINE)
    quoted = re.search(r"'(.+?)'", message)  # The module or the file that is missing.
    error = RuntimeError(message)
    vars(error)["crash"] = {"type": kind, "frames": frames, "about": quoted and quoted[1]}
    return diagnose(error, path, files)


def _fix(message: str, crash: dict[str, Any]) -> str:
    if crash["type"] == "ModuleNotFoundError" and crash["about"]:
        return _missing_module(crash["about"])
    for types, wording, fix in KNOWN:
        if re.fullmatch(types, crash["type"]) and re.search(wording, message):
            return fix
    return "Correct that line. The log above has the rest."


def _missing_module(module: str) -> str:
    package, dot, _ = module.partition(".")
    if dot:  # Python names the first part that is missing, so the package itself is there.
        fix = "Use a version of the importing package that does without it, or declare the package that adds it."
        return f"This version of {package} has no {module}. {fix}"
    if module in (*NOT_INSTALLABLE, "triton"):
        return f"The container has {module} and the replica does not, so this says nothing about the endpoint."
    return f"Declare the package that has {module}; `handlerkit check` says how. If it is in the Hub repo, add --repo."
