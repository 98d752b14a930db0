"""The server's side of the private runtime: whether a handler needs it, starting it, and passing requests on."""

import logging
import os
from pathlib import Path
from typing import Any

from .. import env
from ..fields import specs
from ..manifest import Manifest
from . import runtime
from .child import Child, Picture

log = logging.getLogger("handlerkit")


class Forwarder:
    """Goes before a handler's class in the server's process, so that its `__init__` and `__call__` do not run there."""

    _child: Child

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, data: Any) -> Any:
        reply = self._child(data)
        if isinstance(reply, Picture):
            return reply.image()  # The server encodes it as the Accept header asks.
        return reply


def read_settings(cls: type[env.Settings]) -> env.Settings:
    """Only the settings that every handler has, with the defaults that `cls` gives them."""
    basic = {spec.name for spec in specs(env.Settings)}
    return env.Settings(**{spec.name: env.read_setting(spec) for spec in specs(cls) if spec.name in basic})


def is_needed(manifest: Manifest, settings: env.Settings) -> bool:
    unmet = ", ".join(runtime.unmet(manifest.runtime.packages))
    if settings.handler_runtime == "host":
        if unmet:
            log.warning("HANDLER_RUNTIME is host, but the host does not satisfy %s", unmet)
        return False
    if unmet:
        log.info("Using the private runtime: the host does not satisfy %s", unmet)
        return True
    if settings.handler_runtime == "private":
        log.info("Using the private runtime")
        return True
    return False


def start(folder: Path, model_path: Path, cache: str | None) -> Child:
    packages = runtime.install(folder, cache)
    around_common = Path(__file__).parents[2]  # In a workspace, `common` lies outside the handler's folder.
    search = [str(packages), str(around_common)]
    if os.environ.get("PYTHONPATH"):
        search.append(os.environ["PYTHONPATH"])
    environ = {**os.environ, "HANDLER_RUNTIME": "host", "PYTHONPATH": os.pathsep.join(search)}
    return Child(folder, model_path, environ)
