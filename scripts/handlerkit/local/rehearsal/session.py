"""The start of an endpoint under each server, step by step, and requests to it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from ... import output
from ...common import env
from ...common.hosting import runtime
from ...common.hosting.child import Child, pack
from ...common.server import rules
from ...container import CONTAINER
from ...container.replica import (
    BARE,
    Environment,
    create_bare_host,
    create_layer,
    install_requirements,
    layer_environ,
    replica,
    without_this_python,
)
from ...container.resolver import parse_pins
from ...errors import Failure
from ...workspace import Handler, own_server
from ...workspace.bundle import build_bundle
from ...workspace.environment import announce_demo, handler_environ
from ..endpoint import Running
from ..staging import HandlerLog, working_folder
from .diagnosis import Broke, diagnose, diagnose_log
from .repository import mount, read_only, stand_in_for_torch, write_repository

SCRIPT = Path(__file__).with_name("container_server.py")
POLL_SECONDS = 0.1
HEALTH_SECONDS = 5
STOP_SECONDS = 10
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Report:
    seconds_to_ready: float  # From the install's start. The replica's build and the repo's download are not counted.
    peak_bytes: int
    versions: dict[str, str]  # Of Python and the server's main packages.


class Rehearsal(Running):
    """The platform's start: the repo, pip, the server's imports, the handler. A failure raises `Broke`.

    `repo_files` are those of the Hub repo, by their paths in it.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        demo: bool = False,
        variables: Mapping[str, str] | None = None,
        repo_files: Mapping[str, Path] | None = None,
    ) -> None:
        bundle = build_bundle(handler)
        environ = _endpoint_environ(handler, demo) | dict(variables or {})
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="handlerkit-rehearsal-")))
            self.folder = scratch / "repository"
            write_repository(bundle, repo_files or {}, self.folder)
            for_children = stand_in_for_torch(self.folder / runtime.LOCK)
            cleanup.enter_context(read_only(self.folder))
            self.layer = create_layer(replica(), scratch / "layer")
            python, path = mount(self.layer.python, self.folder, scratch)
            self._path = path
            environ = layer_environ(self.layer, environ) | {"HF_MODEL_DIR": str(path)}
            cwd = cleanup.enter_context(working_folder(handler, environ))
            log = cleanup.enter_context(closing(HandlerLog(path, bundle.files)))

            started = time.monotonic()
            _install(self.layer, self.folder)
            output.note(f"Starting {handler.name}")
            setup = (str(SCRIPT), "start", CONTAINER.server_imports, CONTAINER.server_names, for_children)
            with self._diagnosing():
                self._child = Child(path, path, environ, setup=setup, python=str(python), log=log.descriptor, cwd=cwd)
            self._seconds_to_ready = time.monotonic() - started
            cleanup.callback(self._child.close)
            self._cleanup = cleanup.pop_all()

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        with self._diagnosing():
            return self._child(rules.admit(body, content_type, query))

    def report(self) -> Report:
        with self._diagnosing():  # A handler that died is started again, which may fail.
            return Report(self._seconds_to_ready, **self._child.ask(pack(SCRIPT, "report")))

    @contextmanager
    def _diagnosing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            raise diagnose(error, self._path, self.folder) from error


class ServedRehearsal(Running):
    """The start under our own server: `python server.py` on a bare host. Requests go over HTTP.

    `lock` is the text of a server.lock, for a handler that has none.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        demo: bool = False,
        repo_files: Mapping[str, Path] | None = None,
        lock: str | None = None,
    ) -> None:
        bundle = build_bundle(handler, with_server=True)
        environ = _endpoint_environ(handler, demo)
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="handlerkit-rehearsal-")))
            self.folder = scratch / "repository"
            write_repository(bundle, repo_files or {}, self.folder, whole=True)
            if lock:
                (self.folder / runtime.SERVER_LOCK).write_text(lock)
            self._versions = _main_versions(self.folder)
            python = _bare_replica(self.folder, scratch / "host")
            environ = without_this_python(environ, python) | stand_in_for_torch(self.folder / runtime.SERVER_LOCK)
            cleanup.enter_context(read_only(self.folder))
            python, self._path = mount(python, self.folder, scratch)
            cwd = cleanup.enter_context(working_folder(handler, environ))
            self._log = HandlerLog(self._path, bundle.files)
            port = _free_port()
            self._client = cleanup.enter_context(_client(port, env.read("API_KEY", environ)))

            output.note(f"Starting {handler.name} with `python {own_server.ENTRY}`")
            started = time.monotonic()
            command = [str(python), str(self._path / own_server.ENTRY), "--port", str(port)]
            log = self._log.descriptor
            self._server = subprocess.Popen(
                command, env=environ, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            self._reaper = threading.Thread(target=self._reap, daemon=True)
            self._reaper.start()
            cleanup.callback(self._stop)
            self._await_health()
            self._seconds_to_ready = time.monotonic() - started
            self._cleanup = cleanup.pop_all()

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        try:
            response = self._client.post("/", content=body, headers={"Content-Type": content_type or ""}, params=query)
        except httpx2.TransportError:
            raise self._death() from None
        if response.status_code != httpx2.codes.OK:
            problem = f"Status {response.status_code}: {response.json()['error']}"
            raise Broke("", problem, "", kind="status")
        return response.json()

    def report(self) -> Report:
        """It stops the server, whose peak is known only then."""
        self._stop()
        return Report(self._seconds_to_ready, self._peak_bytes, self._versions)

    def _await_health(self) -> None:
        while self._reaper.is_alive():
            with suppress(httpx2.TransportError):  # The port is not open yet.
                if self._client.get("/health", timeout=HEALTH_SECONDS).is_success:
                    return
            time.sleep(POLL_SECONDS)
        raise self._death()

    def _reap(self) -> None:
        """`Popen.wait` would throw away the system's record of the server's memory."""
        _, status, usage = os.wait4(self._server.pid, 0)
        self._server.returncode = os.waitstatus_to_exitcode(status)
        self._peak_bytes = usage.ru_maxrss * RSS_UNIT
        self._log.close()

    def _stop(self) -> None:
        """As the platform does, with SIGTERM and then SIGKILL."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._server.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(self._server.pid, number)
            self._reaper.join(STOP_SECONDS)

    def _death(self) -> Broke:
        self._stop()
        problem = f"The server ended with exit code {self._server.returncode}."
        unexplained = Broke(own_server.ENTRY, problem, "The log above has the reason.", kind="died")
        return diagnose_log("\n".join(self._log.last_lines), self._path, self.folder) or unexplained


def _endpoint_environ(handler: Handler, demo: bool) -> dict[str, str]:
    environ = handler_environ(handler, demo=demo)
    # A value in this shell chooses among this machine's packages, and the endpoint would not have it.
    environ["HANDLER_RUNTIME"] = handler.manifest.deploy.variables.get("HANDLER_RUNTIME", "")
    if demo:
        announce_demo(handler)
    return environ


def _install(layer: Environment, repository: Path) -> None:
    requirements = repository / "requirements.txt"
    if not requirements.is_file():
        return
    output.note("Installing requirements.txt")
    try:
        install_requirements(layer, requirements)
    except Failure as error:
        raise Broke(requirements.name, error.problem, error.fix, kind=error.kind) from None


def _main_versions(repository: Path) -> dict[str, str]:
    pins = parse_pins(runtime.read_lock(repository, runtime.SERVER_LOCK)[1])
    locked = {name: pin.version for name, pin in pins.items() if name in ("torch", "transformers")}
    return {"Python": CONTAINER.python, "torch": CONTAINER.packages["torch"], **locked}


def _bare_replica(repository: Path, folder: Path) -> Path:
    header, _ = runtime.read_lock(repository, runtime.SERVER_LOCK)
    also = [name for name in header.get("host", "").split() if name not in BARE]
    if also:
        output.note(f"The host must have {' and '.join(also)} too, which only a build for its own torch can provide.")
    base = replica()
    return create_bare_host(base.python, base.packages, folder, also)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


def _client(port: int, key: str | None) -> httpx2.Client:
    headers = {}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    return httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=None, trust_env=False)
