"""What a handler's own `common/` makes of it. That copy may be edited, so it is asked, in a child process."""

import io
import json
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import Fault
from .baseline import require_current
from .bundle import Bundle, build_bundle
from .environment import run_python
from .handlers import Handler

JOB = Path(__file__).with_name("shipped_job.py")
IMPORT_SECONDS = 60
NO_ANSWER = "no-answer"  # The kind of error that says nothing about the endpoint, only about this machine.


def require_startable(bundle: Bundle) -> None:
    require_current(bundle.handler)


def stack_variables(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str]:
    """What the handler's settings make of the variables that select its stack. They go on top of `environ`."""
    if not bundle.handler_uses("common/endpoint.py"):
        return {}  # A hand-written handler has no settings, and may load its model on import.
    with bundle.staged() as folder:
        return ask(bundle.handler.common, "stack_variables", folder, dict(environ), timeout=IMPORT_SECONDS)


def ask(common: Path, question: str, *arguments: object, timeout: float | None = None) -> Any:
    """Call a function of `shipped_job.py` on that `common/`. A ValueError there is raised here, as a `Fault`."""
    command = [sys.executable, "-P", "-B", str(JOB), str(common.parent), question]
    try:  # Both ways are pipes, since variables and sources hold tokens.
        done = subprocess.run(command, input=pickle.dumps(arguments), capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise _no_answer(f"it took over {timeout} s") from None
    if not done.stdout:
        raise _no_answer(f"its process ended with exit code {done.returncode}")
    outcome, value = _AsOurClasses(io.BytesIO(done.stdout)).load()
    if outcome == "refused":
        raise value
    if outcome == "unavailable":
        raise _no_answer(f"it imports {value}")
    if outcome == "crashed":
        problem = f"The handler's code, or its common/, fails with {value}."
        raise Fault(problem, "`handlerkit run` shows the traceback.", kind="crash")
    return value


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


DESCRIBE = """
import inspect, json, pathlib, sys, handler
interface = handler.EndpointHandler.describe() | {"doc": inspect.cleandoc(handler.__doc__ or "")}
pathlib.Path(sys.argv[1]).write_text(json.dumps(interface))
"""


def describe(handler: Handler) -> dict[str, Any] | None:
    """`Endpoint.describe()`, plus the docstring of `handler.py` as `doc`. None for a hand-written handler."""
    bundle = build_bundle(handler)
    if not bundle.handler_uses("common/endpoint.py"):
        return None
    with bundle.staged(quiet=True) as folder:
        run_python(DESCRIBE, folder / ".interface", search=[folder], what=f"Importing {handler.name}/handler.py")
        interface: dict[str, Any] = json.loads((folder / ".interface").read_text())
    return interface
