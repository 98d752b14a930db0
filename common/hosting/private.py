"""The server's side of the private runtime: whether a handler needs it, starting it, and passing requests on."""

import logging
import os
from pathlib import Path
from typing import Any

from .. import env
from ..errors import Refusal
from ..fields import Spec, specs
from ..manifest import Manifest
from . import runtime
from .child import Child, Picture
from .worker import is_image

log = logging.getLogger("handlerkit")


class Forwarder:
    """Goes before a handler's class in the server's process, so that its `__init__` and `__call__` do not run there."""

    _child: Child

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, data: Any) -> Any:
        if isinstance(data, dict) and is_image(data.get("inputs")):
            _require_image_field(type(self))  # Here, since the pipe would copy the pixels several times over.
        reply = self._child(data)
        if isinstance(reply, Picture):
            return reply.image()  # The server encodes it as the Accept header asks.
        return reply


def declares_inputs(cls: Any) -> bool:
    """Whether only declared fields see `inputs`. A `__call__` or an untyped field may count on a PIL image there."""
    callers = [base for base in cls.__mro__ if "__call__" in vars(base) and base is not Forwarder]
    if [base.__name__ for base in callers] != ["Endpoint"] or not hasattr(cls, "request_type"):
        return False
    return all(spec.media or spec.type is not Any for spec in specs(cls.request_type) if spec.bare)


def _require_image_field(cls: Any) -> None:
    if declares_inputs(cls) and not any(map(_may_take_image, specs(cls.request_type))):
        raise Refusal("inputs is an image, but this handler takes none.", "Send JSON.", kind="bad-value")


def _may_take_image(spec: Spec) -> bool:
    return spec.media == "image" or (spec.bare and spec.media == "embedded")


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
    environ = runtime.hosting_environ(os.environ, packages, around_common)
    return Child(folder, model_path, environ, carries_sound=True)
