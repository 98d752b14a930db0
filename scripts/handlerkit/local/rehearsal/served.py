"""The start of an endpoint that has our own server: `python server.py` on a bare host, and requests over HTTP."""

import socket
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import httpx2

from ... import output
from ...common import env
from ...common.hosting import runtime
from ...container import CONTAINER
from ...container.layer import BARE, create_bare_host, without_this_python
from ...container.replica import replica
from ...container.resolver import parse_pins
from ...workspace import Handler, own_server
from ...workspace.bundle import build_bundle
from ..working_folder import working_folder
from .diagnosis import Broke, diagnose_log
from .process import POLL_SECONDS, KeptLog, ServerProcess
from .repository import mount, read_only, stand_in_for_torch, write_repository
from .session import Report, endpoint_environ

HEALTH_SECONDS = 5


class ServedRehearsal:
    """Like `Rehearsal`. `lock` is the text of a server.lock, for a handler that has none."""

    def __init__(
        self,
        handler: Handler,
        *,
        demo: bool = False,
        repo_files: Mapping[str, Path] | None = None,
        lock: str | None = None,
    ) -> None:
        bundle = build_bundle(handler, with_server=True)
        environ = endpoint_environ(handler, demo)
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
            port = _free_port()
            self.client = cleanup.enter_context(_client(port, env.read("API_KEY", environ)))

            output.note(f"Starting {handler.name} with `python {own_server.ENTRY}`")
            started = time.monotonic()
            command = [str(python), str(self._path / own_server.ENTRY), "--port", str(port)]
            self._server = ServerProcess(command, environ, cwd, KeptLog(self._path, bundle.files))
            cleanup.callback(self._server.stop)
            self._await_health()
            self._seconds_to_ready = time.monotonic() - started
            self._cleanup = cleanup.pop_all()

    def __call__(self, body: Any) -> Any:
        try:
            response = self.client.post("/", json=body)
        except httpx2.TransportError:
            raise self._death() from None
        if response.status_code != httpx2.codes.OK:
            problem = f"Status {response.status_code}: {response.json()['error']}"
            raise Broke("", problem, "", kind="status")
        return response.json()

    def report(self) -> Report:
        """It stops the server, whose peak is known only then."""
        self._server.stop()
        return Report(self._seconds_to_ready, self._server.peak_bytes, self._versions)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await_health(self) -> None:
        while self._server.exit_code is None:
            with suppress(httpx2.TransportError):  # The port is not open yet.
                if self.client.get("/health", timeout=HEALTH_SECONDS).is_success:
                    return
            time.sleep(POLL_SECONDS)
        raise self._death()

    def _death(self) -> Broke:
        log = self._server.stop()
        problem = f"The server ended with exit code {self._server.exit_code}."
        unexplained = Broke(own_server.ENTRY, problem, "The log above has the reason.", kind="died")
        return diagnose_log(log, self._path, self.folder) or unexplained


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
