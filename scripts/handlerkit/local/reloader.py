"""The handler behind `handlerkit serve`: loaded once, or again after every edit."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

from .. import output
from ..common import env
from ..common.manifest import Server
from ..errors import Failure, RequestFailed
from ..workspace import Handler
from ..workspace.request_file import read_requests
from ..workspace.shipped import describe
from .endpoint import LocalEndpoint, StartFailed
from .watch import Watcher


class Served:
    """What the playground is told, under either server."""

    loading = False

    def __init__(self, handler: Handler, *, demo: bool, server: Server) -> None:
        self.handler, self.demo, self.server = handler, demo, server
        self.interface: dict[str, Any] | None = None
        self.examples: dict[str, Any] = {}
        self.error: str | None = None
        self.version = 0  # Counts loads, so that the playground can follow them.
        self.key = env.read("API_KEY")

    def read_again(self) -> Handler:
        """A new `Handler`, since each keeps the manifest that it first read. A broken one leaves the key as it was."""
        handler = Handler(self.handler.folder)
        with contextlib.suppress(ValueError):
            self.key = env.read("API_KEY", {**handler.manifest.deploy.variables, **os.environ})
        return handler

    def describe(self, handler: Handler) -> None:
        self.handler, self.examples = handler, _examples(handler)
        try:
            self.interface = describe(handler)
        except Failure as error:
            self.interface = None
            output.note(f"warning: {error} The playground will have no form.")


class Host(Served):
    """Requests wait while it reloads. After an edit that breaks the handler they get the error, until the next edit.

    The old model is dropped before the new one loads: two may not fit, and replies from stale code would mislead.
    """

    def __init__(self, handler: Handler, *, demo: bool = False, reload: bool = False) -> None:
        super().__init__(handler, demo=demo, server="platform")
        self._endpoint: LocalEndpoint | None = None
        self._loading, self._closed = threading.Lock(), threading.Event()
        self._watching = threading.Lock()
        if reload:
            watcher = Watcher(handler)  # First, so that an edit made while the model loads is seen.
            self._try_to_load()
            threading.Thread(target=self._follow, args=(watcher,), daemon=True).start()
        else:
            self._load()

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        while True:
            with self._loading:
                endpoint = self._endpoint
                if endpoint is None:
                    raise StartFailed(self.error or "The server is stopping.")
            started, outcome = time.monotonic(), "Refused"
            try:
                reply = endpoint.post(body, content_type, query)
                outcome = "Answered"
                return reply
            except RequestFailed:
                if endpoint is self._endpoint:
                    raise
                outcome = "Interrupted"  # By a reload, so the new code gets the request.
            finally:
                output.note(f"{outcome} a request in {time.monotonic() - started:.2f} s")

    def trouble(self) -> str | None:
        """What keeps the handler from answering, if anything."""
        endpoint = self._endpoint
        if self.loading:
            return "The handler is reloading."
        if endpoint is None:
            return self.error or "The server is stopping."
        return endpoint.child.trouble()

    def abandon(self) -> None:
        """Nobody waits for the request under way."""
        endpoint = self._endpoint
        if endpoint:
            endpoint.child.abandon()

    def close(self) -> None:
        self._closed.set()
        with self._watching:  # Python aborts if it exits while a thread is inside watchfiles.
            self._unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, watcher: Watcher) -> None:
        while True:
            with self._watching:
                if not watcher.wait_for_edit(self._closed):
                    return
            output.note(f"Reloading {self.handler.name}")
            self._try_to_load()

    def _try_to_load(self) -> None:
        with self._loading:
            self.loading = True
            self._unload()
            try:
                self._load()
                self.error = None
            except (Failure, ValueError, OSError) as error:
                self.error = str(error)
                output.note(f"error: {error}\nWaiting for the next edit.")
            finally:
                self.version += 1
                self.loading = False

    def _load(self) -> None:
        handler = self.read_again()
        self._endpoint = LocalEndpoint(handler, demo=self.demo)
        self.describe(handler)

    def _unload(self) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            endpoint.close()


def _examples(handler: Handler) -> dict[str, Any]:
    examples: dict[str, Any] = {}
    for path in handler.examples:
        try:
            lines = read_requests(path)
        except (Failure, ValueError) as error:
            output.note(f"warning: left out an example. {error}")
            continue
        if len(lines) == 1:
            examples[path.stem] = lines[0].body
        else:
            examples |= {f"{path.stem} {line.number}": line.body for line in lines}
    return examples
