"""A handler's bundle, running on this machine under the platform's rules."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ..common.child import pack
from ..common.errors import Explained
from ..container import request_rules
from ..errors import Failure, RequestFailed
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from ..workspace.environment import announce_demo, handler_environ, require_packages
from .log import HandlerLog
from .supervised import SupervisedChild
from .working_folder import path_advice, working_folder


class StartFailed(Failure):
    """The endpoint would not start."""

    kind = "start-failed"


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
            raise StartFailed(f"{handler.folder} has no handler.py.", "Add one that defines EndpointHandler.")
        if python == sys.executable:
            require_packages(handler, variables)
        environ = handler_environ(handler, demo=demo, variables=variables)
        if demo:
            announce_demo(handler)
        self.handler = handler
        bundle = build_bundle(handler)
        with ExitStack() as cleanup:
            self.folder = cleanup.enter_context(bundle.staged())
            if repo:
                _link_beside(Path(repo), self.folder)
            self._log = HandlerLog(self.folder, bundle.files)
            cleanup.callback(self._log.close)
            cwd = cleanup.enter_context(working_folder(handler, environ))
            python = os.path.abspath(shutil.which(python) or python)
            try:
                self.child = SupervisedChild(self.folder, environ, python=python, log=self._log.descriptor, cwd=cwd)
            except (ValueError, RuntimeError) as error:
                problem, fix = self._explain(error)
                raise StartFailed(f"{handler.name} did not start: {problem}", fix) from error
            cleanup.callback(self.child.close)
            self._cleanup = cleanup.pop_all()

    def __call__(self, body: Any, query: Mapping[str, str] | None = None) -> Any:
        return self.post(json.dumps(body).encode(), request_rules.JSON, query)

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        try:
            message = pack(request_rules.admit(body, content_type, query))
            return self.child.ask(message)
        except (ValueError, RuntimeError) as error:
            raise RequestFailed(*self._explain(error)) from error

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _explain(self, error: Exception) -> tuple[str, str]:
        """The problem and the fix."""
        if isinstance(error, Explained):
            return self._log.name_sources(error.problem), self._log.name_sources(error.fix)
        return self._log.name_sources(str(error)), path_advice(error, self.folder)


def _link_beside(repo: Path, staged: Path) -> None:
    for entry in repo.resolve().iterdir():
        if not (staged / entry.name).exists():
            (staged / entry.name).symlink_to(entry)
