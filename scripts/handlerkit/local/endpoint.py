"""A handler's bundle, running on this machine under the platform's rules."""

import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ..common.child import Child
from ..container import request_rules
from ..errors import Failure, RequestFailed
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from ..workspace.environment import announce_demo, handler_environ, require_packages


class StartFailed(Failure):
    """The endpoint would not start."""


class LocalEndpoint:
    """Stages the bundle and loads it in a child process. Call it with a request body, or `post` raw bytes.

    `repo` is a folder whose files stand beside the bundle's, as the weights in its Hub repo would.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        demo: bool = False,
        variables: Mapping[str, str] | None = None,
        repo: str | Path | None = None,
        python: str = sys.executable,
    ) -> None:
        if not (handler.folder / "handler.py").is_file():
            raise StartFailed(f"{handler.folder} has no handler.py. Add one that defines EndpointHandler.")
        if python == sys.executable:
            require_packages(handler, variables)
        environ = handler_environ(handler, demo=demo, variables=variables)
        if demo:
            announce_demo(handler)
        self.handler = handler
        with ExitStack() as cleanup:
            self.folder = cleanup.enter_context(build_bundle(handler).staged())
            for entry in Path(repo).resolve().iterdir() if repo else ():
                if not (self.folder / entry.name).exists():
                    (self.folder / entry.name).symlink_to(entry)
            try:
                self.child = Child(self.folder, self.folder, environ, python=python)
            except (ValueError, RuntimeError) as error:
                raise StartFailed(f"{handler.name} did not start: {error}") from error
            cleanup.callback(self.child.close)
            self._cleanup = cleanup.pop_all()

    def __call__(self, body: Any, query: Mapping[str, str] | None = None) -> Any:
        return self.post(json.dumps(body).encode(), request_rules.JSON, query)

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        try:
            return self.child(request_rules.admit(body, content_type, query))
        except (ValueError, RuntimeError) as error:
            raise RequestFailed(str(error)) from error

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
