"""A handler's bundle, running on this machine under the platform's rules."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ..common.hosting.child import Child, Recording, pack
from ..common.hosting.worker import to_json
from ..common.server import rules
from ..errors import RequestFailed
from ..workspace import Handler
from .staging import stage


class Crashed(RequestFailed):
    """The handler's own code raised something other than a refusal."""

    def __init__(self, problem: str, fix: str, place: dict[str, Any]) -> None:
        super().__init__(problem, fix)
        self.place = place


class Running:
    """A bundle that has started. Call it with a request body, and close it."""

    _cleanup: ExitStack

    def __call__(self, body: Any, query: Mapping[str, str] | None = None) -> Any:
        return self.post(json.dumps(body).encode(), rules.JSON, query)

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalEndpoint(Running):
    """Stages the bundle and loads it in a child process. Call it with a request body, or `post` raw bytes.

    `repo` is a folder whose files stand beside the bundle's, as the weights in its Hub repo would. A reply may hold
    sound, as base64, if the manifest deploys with the handlerkit server and it is not `as_platform`.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        demo: bool = False,
        variables: Mapping[str, str] | None = None,
        repo: str | Path | None = None,
        python: str = sys.executable,
        as_platform: bool = False,
    ) -> None:
        self.handler = handler
        with ExitStack() as cleanup:
            own_packages = python != sys.executable
            staged = cleanup.enter_context(stage(handler, demo=demo, variables=variables, own_packages=own_packages))
            self._staged = staged
            self.folder = staged.folder
            if repo:
                _link_beside(Path(repo), self.folder)
            python = os.path.abspath(shutil.which(python) or python)
            options: dict[str, Any] = {"python": python, "log": staged.log.descriptor, "cwd": staged.cwd}
            carries_sound = not as_platform and handler.manifest.deploy.server == "handlerkit"
            try:
                self.child = Child(self.folder, self.folder, staged.environ, carries_sound=carries_sound, **options)
            except (ValueError, RuntimeError) as error:
                raise staged.start_failure(error) from error
            cleanup.callback(self.child.close)
            self._cleanup = cleanup.pop_all()

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        try:
            message = pack(None, "answer", rules.admit(body, content_type, query))
            return to_json(self.child.ask(message), Recording.of)
        except (ValueError, RuntimeError) as error:
            problem, fix = self._staged.explain(error)
            place = self._staged.place_of(error)
            if place:
                raise Crashed(problem, fix, place) from error
            raise RequestFailed(problem, fix) from error


def _link_beside(repo: Path, staged: Path) -> None:
    for entry in repo.resolve().iterdir():
        if not (staged / entry.name).exists():
            (staged / entry.name).symlink_to(entry)
