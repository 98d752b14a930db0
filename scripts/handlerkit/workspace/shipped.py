"""What a handler's own `common/` makes of it. That copy may be edited, so it is asked, in a child process."""

import base64
import io
import os
import pickle
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import Fault
from ..common.hosting.child import Process, Stopped
from .bundle import Bundle, build_bundle
from .environment import run_python
from .handlers import Handler

JOB = Path(__file__).with_name("shipped_job.py")
IMPORT_SECONDS = 60
NO_ANSWER = "no-answer"  # The kind of error that says nothing about the endpoint, only about this machine.


def describe(handler: Handler) -> dict[str, Any] | None:
    """`Endpoint.describe()`, plus the docstring of `handler.py` as `doc`. None for a hand-written handler."""
    bundle = build_bundle(handler)
    if not bundle.handler_uses("common/endpoint.py"):
        return None
    with bundle.staged(quiet=True) as folder:
        return run_python(JOB, "describe", search=[folder], what=f"Importing {handler.name}/handler.py")


def stack_variables(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str]:
    """What the handler's settings make of the variables that select its stack. They go on top of `environ`."""
    if not bundle.handler_uses("common/endpoint.py"):
        return {}  # A hand-written handler has no settings, and may load its model on import.
    with bundle.staged() as folder:
        return ask(bundle.handler.common, "stack_variables", folder, dict(environ), timeout=IMPORT_SECONDS)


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
