"""What a handler's own `common/` makes of it. That copy may be edited, or older than the tool, so it is asked."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import Fault
from ..common.manifest import FILENAME
from ..errors import Failure
from .bundle import Bundle
from .handlers import PACKAGED_COMMON, Handler
from .handlers import how_to_refresh as how_to_refresh

Table = dict[str, Any]

JOB = Path(__file__).with_name("shipped_job.py")
IMPORT_SECONDS = 60
NO_ANSWER = "no-answer"  # The kind of error that says nothing about the endpoint, only about this machine.
OLD_COMMON = "old-common"


def has_own(handler: Handler, module: str) -> bool:
    """Whether the handler gets this module of `common/` from a copy, and not from the tool."""
    return handler.common.resolve() != PACKAGED_COMMON and (handler.common / f"{module}.py").is_file()


def require_readable_manifest(handler: Handler, folder: Path | None = None) -> None:
    """For a manifest that the tool accepts, in `folder` or the handler's. An older `common/` refuses newer keys."""
    if handler.plain or not has_own(handler, "manifest"):
        return
    folder = folder or handler.folder
    refusal = ask(handler, "manifest", timeout=IMPORT_SECONDS, folder=str(folder)).get("error")
    if not refusal:
        return
    cause = refusal["problem"].replace(str(folder / FILENAME), FILENAME)
    raise Fault(f"The handler's common/ cannot read its manifest: {cause}", how_to_refresh(handler), kind=OLD_COMMON)


def require_startable(bundle: Bundle) -> None:
    """For the commands that ship a bundle without `check`. What cannot be asked on this machine is let through."""
    if "common/manifest.py" not in bundle.files:
        return
    try:
        require_readable_manifest(bundle.handler)
    except Fault as error:
        if error.kind == OLD_COMMON:
            raise Failure(error.problem, error.fix, kind=error.kind) from None


def stack_variables(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str]:
    """What the handler's settings make of the variables that select its stack. They go on top of `environ`."""
    if not bundle.handler_uses("common/endpoint.py"):
        return {}  # A hand-written handler has no settings, and may load its model on import.
    with bundle.staged() as folder:
        answer = ask(bundle.handler, "settings", timeout=IMPORT_SECONDS, folder=str(folder), environ=dict(environ))
    if "error" in answer:
        raise Fault(answer["error"]["problem"], answer["error"]["fix"], kind="settings")
    variables: dict[str, str] = answer["variables"]
    return variables


def ask(handler: Handler, question: str, *, timeout: float | None = None, **details: Any) -> Table:
    return run_job(question, timeout, {"common": str(handler.common), "folder": str(handler.folder), **details})


def run_job(question: str, timeout: float | None, details: Table) -> Table:
    """Call a function of `shipped_job.py` in a child process. A ValueError there comes back under "error"."""
    job = {"question": question, **details}
    with tempfile.TemporaryDirectory(prefix="handlerkit-") as scratch:
        reply = Path(scratch, "reply.json")
        command = [sys.executable, "-P", "-B", str(JOB), str(reply)]
        try:  # The job goes through a pipe, since the variables hold tokens.
            done = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise _no_answer(f"it took over {timeout} s") from None
        if not reply.is_file():
            raise _no_answer(f"its process ended with exit code {done.returncode}")
        answer: Table = json.loads(reply.read_bytes())
    if "unavailable" in answer:
        raise _no_answer(answer["unavailable"])
    if "crash" in answer:
        problem = f"The handler's code, or its common/, fails with {answer['crash']}."
        raise Fault(problem, "`handlerkit run` shows the traceback.", kind="crash")
    return answer


def _no_answer(cause: str) -> Fault:
    problem = f"The handler's code, or its common/, could not be run here: {cause}."
    return Fault(problem, "Load it once with `handlerkit run`.", kind=NO_ANSWER)
