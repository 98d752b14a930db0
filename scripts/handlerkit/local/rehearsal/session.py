"""The steps of the platform's start: the repo, pip, the server's imports, the handler."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ... import output
from ...common.hosting import runtime
from ...common.hosting.child import Child
from ...container import CONTAINER, request_rules
from ...container.layer import create_layer, install_requirements, layer_environ
from ...container.replica import Environment, replica
from ...errors import Failure
from ...workspace import Handler
from ...workspace.bundle import build_bundle
from ...workspace.environment import announce_demo, handler_environ
from ..log import HandlerLog
from ..working_folder import working_folder
from .diagnosis import Broke, diagnose
from .repository import mount, read_only, stand_in_for_torch, write_repository

SERVER = Path(__file__).with_name("server")


@dataclass(frozen=True)
class Report:
    seconds_to_ready: float  # From the install's start. The replica's build and the repo's download are not counted.
    peak_bytes: int
    versions: dict[str, str]  # Of Python and the server's main packages.


class Rehearsal:
    """Call it with a request body. A start or a request that fails raises `Broke`.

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
        environ = endpoint_environ(handler, demo) | dict(variables or {})
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="handlerkit-rehearsal-")))
            self.folder = scratch / "repository"
            write_repository(bundle, repo_files or {}, self.folder)
            order = _order_for_server(stand_in_for_torch(self.folder / runtime.LOCK))
            cleanup.enter_context(read_only(self.folder))
            self.layer = create_layer(replica(), scratch / "layer")
            python, self._path = mount(self.layer.python, self.folder, scratch)
            environ = layer_environ(self.layer, environ) | {"HANDLERKIT_REHEARSAL": order}
            environ["HF_MODEL_DIR"] = str(self._path)
            cwd = cleanup.enter_context(working_folder(handler, environ))

            started = time.monotonic()
            _install(self.layer, self.folder)
            log = HandlerLog(self._path, bundle.files)
            cleanup.callback(log.close)
            output.note(f"Starting {handler.name}")
            with self._diagnosing():
                self._child = Child(SERVER, self._path, environ, python=str(python), log=log.descriptor, cwd=cwd)
            self._seconds_to_ready = time.monotonic() - started
            cleanup.callback(self._child.close)
            self._cleanup = cleanup.pop_all()

    def __call__(self, body: Any, query: Mapping[str, str] | None = None) -> Any:
        return self.post(json.dumps(body).encode(), request_rules.JSON, query)

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        with self._diagnosing():
            return self._child(request_rules.admit(body, content_type, query))

    def report(self) -> Report:
        with self._diagnosing():  # A handler that died is started again, which may fail.
            return Report(self._seconds_to_ready, **self._child(None))

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _diagnosing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            raise diagnose(error, self._path, self.folder) from error


def endpoint_environ(handler: Handler, demo: bool) -> dict[str, str]:
    environ = handler_environ(handler, demo=demo)
    # A value in this shell chooses among this machine's packages, and the endpoint would not have it.
    environ["HANDLER_RUNTIME"] = handler.manifest.deploy.variables.get("HANDLER_RUNTIME", "")
    if demo:
        announce_demo(handler)
    return environ


def _order_for_server(for_children: dict[str, str]) -> str:
    order = {"imports": CONTAINER.server_imports, "names": CONTAINER.server_names, "for_children": for_children}
    return json.dumps(order)


def _install(layer: Environment, repository: Path) -> None:
    requirements = repository / "requirements.txt"
    if not requirements.is_file():
        return
    output.note("Installing requirements.txt")
    try:
        install_requirements(layer, requirements)
    except Failure as error:
        raise Broke(requirements.name, error.problem, error.fix, kind=error.kind) from None
