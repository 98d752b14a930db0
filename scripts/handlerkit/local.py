"""A handler's bundle, running on this machine under the platform's rules."""

import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from . import gateway
from .bundle import build_bundle
from .common.child import Child
from .environment import announce_demo, handler_environ, require_packages
from .errors import Failure
from .workspace import Handler


class RequestFailed(Failure):
    """The platform would answer 400, with this message as the `error`."""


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
        return self.post(json.dumps(body).encode(), gateway.JSON, query)

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        try:
            return self.child(gateway.admit(body, content_type, query))
        except (ValueError, RuntimeError) as error:
            raise RequestFailed(str(error)) from error

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
