"""A handler's interface, settings and Hub sources. Its `common/` may be edited, so a child process runs that copy."""

import base64
import io
import os
import pickle
import subprocess
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import Fault
from ..common.hosting.child import Process, Stopped
from ..common.source import COMMIT, Pins
from .bundle import Bundle, build_bundle
from .environment import run_python
from .handlers import PACKAGED_COMMON, Handler

JOB = Path(__file__).with_name("shipped_job.py")
IMPORT_SECONDS = 60
NO_ANSWER = "no-answer"  # The kind of error that says nothing about the endpoint, only about this machine.
SURVEY_SECONDS = 120
# How this machine reaches the Hub and runs Python. No other variable of its own may choose a source.
MACHINE_VARIABLES = (
    *("HF_ENDPOINT", "HF_HOME", "HF_HUB_", "HF_TOKEN", "HF_READ_TOKEN", "HF_XET_", "HANDLER_CACHE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_"),
    *("HOME", "USERPROFILE", "SYSTEMROOT", "PATH", "TMP", "TEMP", "XDG_"),
)


def describe(handler: Handler) -> dict[str, Any] | None:
    """`Endpoint.describe()`, plus the docstring of `handler.py` as `doc`. None for a hand-written handler."""
    bundle = build_bundle(handler)
    if not bundle.handler_uses("common/endpoint.py"):
        return None
    with bundle.staged(quiet=True) as folder:
        return run_python(JOB, "describe", search=[folder], what=f"Importing {handler.name}/handler.py")


def stack_variables(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that select the stack, after the handler's settings are applied. They override `environ`."""
    if not bundle.handler_uses("common/endpoint.py"):
        return {}  # A hand-written handler has no settings, and may load its model on import.
    with bundle.staged() as folder:
        return ask(bundle.handler.common, "stack_variables", folder, dict(environ), timeout=IMPORT_SECONDS)


@dataclass(frozen=True)
class Survey:
    """The Hub sources that an endpoint would read, given its manifest, variables and settings, and not this shell."""

    names: list[str]  # As models.lock writes them.
    obstacles: list[Fault]  # Why a part of the stack was not seen.

    def unpinned(self, pins: Pins) -> list[str]:
        return [name for name in self.names if name not in pins and not COMMIT.fullmatch(name.partition("@")[2])]


def loads_through_common(files: Collection[str]) -> bool:
    """models.lock does not apply to code that calls the Hub by itself."""
    return "common/source.py" in files


def endpoint_environ(variables: Mapping[str, str], secrets: Iterable[str]) -> dict[str, str]:
    """`deploy` takes the secrets' values from this shell, and so does this."""
    machine = {name: value for name, value in os.environ.items() if name.upper().startswith(MACHINE_VARIABLES)}
    given = {name: os.environ[name] for name in secrets if name in os.environ}
    return {**variables, **machine, **given}


def survey(bundle: Bundle | None, repo: Path, environ: Mapping[str, str]) -> Survey:
    """`repo` is the folder that the endpoint would see. Without a bundle, no handler's code is run."""
    common, code = PACKAGED_COMMON, None
    with ExitStack() as cleanup:
        if bundle and loads_through_common(bundle.files):
            common = bundle.handler.common
            if bundle.handler_uses("common/endpoint.py"):  # A hand-written handler may load its model on import.
                code = cleanup.enter_context(bundle.staged(quiet=True))
        try:
            names, errors = ask(common, "survey", repo, dict(environ), code, timeout=SURVEY_SECONDS)
        except Fault as error:
            return Survey([], [error])
    distinct = {error.problem: error for error in errors}
    return Survey(names, list(distinct.values()))


def ask(common: Path, question: str, *arguments: object, timeout: float | None = None) -> Any:
    """Call a function of `shipped_job.py` on that `common/`, without torch. A ValueError there is a `Fault` here."""
    try:
        with Process({**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}, log=subprocess.DEVNULL) as process:
            pickled = process.call(JOB, "answer", common.parent, question, *arguments, timeout=timeout)
    except Stopped as error:
        raise _no_answer("its process died" if error.kind == "died" else f"it took over {timeout} s") from None
    except (ValueError, RuntimeError) as error:
        crash = vars(error)["crash"]
        if crash["type"] in ("ImportError", "ModuleNotFoundError"):
            raise _no_answer(f"it imports {crash['about'] or error}") from None
        problem = f"The handler's code, or its common/, fails with {crash['type']}: {error}."
        raise Fault(problem, "`handlerkit run` shows the traceback.", kind="crash") from None
    answer = _AsOurClasses(io.BytesIO(base64.b64decode(pickled))).load()
    if isinstance(answer, Fault):
        raise answer
    return answer


class _AsOurClasses(pickle.Unpickler):
    """The child's `common.sources.Plan` becomes the tool's `handlerkit.common.sources.Plan`."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("common."):
            module = f"handlerkit.{module}"
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            raise _no_answer(f"its answer holds a {name}, a class that the tool lacks") from None


def _no_answer(cause: str) -> Fault:
    problem = f"The handler's code, or its common/, could not be run here: {cause}."
    return Fault(problem, "Load it once with `handlerkit run`.", kind=NO_ANSWER)
