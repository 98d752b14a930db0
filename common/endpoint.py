"""The base class of every `EndpointHandler`."""

import inspect
import logging
import os
import platform
import re
import time
import traceback
from importlib import metadata
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast, get_args

from . import env, machine, runtime
from .child import Child
from .errors import Refusal
from .fields import REQUIRED, schema, specs
from .manifest import load_manifest
from .request import Parser, Request, blame

__all__ = ["GENERATION_REPLY", "Endpoint", "Refusal", "Reply"]

log = logging.getLogger("handlerkit")

if TYPE_CHECKING:  # Python 3.11's own TypeVar takes no default.
    import typing_extensions

    SettingsT = typing_extensions.TypeVar("SettingsT", bound=env.Settings, default=Any)
    RequestT = typing_extensions.TypeVar("RequestT", bound=Request, default=Any)
    ItemT = typing_extensions.TypeVar("ItemT", default=RequestT)
else:
    SettingsT, RequestT, ItemT = TypeVar("SettingsT"), TypeVar("RequestT"), TypeVar("ItemT")

# Generation stops itself at the time limit and replies with what it has. Code that cannot is stopped this much later.
GRACE_SECONDS = 5

Reply = dict[str, Any]
GENERATION_REPLY = {
    "finish_reason": "`stop`, `length` (it reached `max_new_tokens` or the context's end) or `time_limit`.",
    "usage": "`prompt_tokens` and `completion_tokens`.",
}


class Endpoint(Generic[SettingsT, RequestT, ItemT]):
    """Subclass `Endpoint[Settings, Request]`, and write `load` and `predict`.

    A third type names what `prepare` returns, where that is not the request.
    """

    settings_type: ClassVar[type[env.Settings]] = env.Settings
    request_type: ClassVar[type[Request]] = Request
    reply_keys: ClassVar[dict[str, str]] = {}  # Each key of the reply and its help, for the docs.
    always_list: ClassVar[bool] = False  # Reply with a list even to a single item.
    logs_tracebacks: ClassVar[bool] = True  # Read by `worker.py`, which logs them for hand-written handlers.

    def load(self, settings: SettingsT) -> None:
        """Load the model. Import it here, since this may run in the private runtime and `handler.py` does not."""
        raise NotImplementedError

    def prepare(self, request: RequestT) -> ItemT:
        """Optional: decode or tokenise one item for `predict`. Runs on every item before any is predicted."""
        return cast(ItemT, request)

    def predict(self, request: ItemT) -> Reply:
        """Answer one item."""
        raise NotImplementedError

    def predict_batch(self, requests: list[ItemT]) -> list[Reply]:
        """Optional, in place of `predict`: answer all the items of a request at once, in order."""
        return [self.predict(request) for request in requests]

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)  # `Generic` would insist on all three.

    def __init_subclass__(cls, **options: Any) -> None:
        """The types in the brackets are the ones to parse into, unless the class names others."""
        super().__init_subclass__(**options)
        named = [each for base in vars(cls).get("__orig_bases__", ()) for each in get_args(base)]
        for attribute, root in (("settings_type", env.Settings), ("request_type", Request)):
            fitting = [each for each in named if isinstance(each, type) and issubclass(each, root)]
            if fitting and attribute not in vars(cls):
                setattr(cls, attribute, fitting[0])

    def __init__(self, path: str | os.PathLike[str] = "") -> None:
        _enable_logging()
        # Found through a method, since hf-serve does not register the class's module.
        self.folder = Path(inspect.getfile(type(self).load)).absolute().parent
        self.path = Path(path).absolute() if path else self.folder
        self.manifest = load_manifest(self.folder)
        self._settings = settings = env.load_settings(self.settings_type)
        self._parser = Parser(self.request_type, settings)
        self._child = self._private_runtime()
        if self._child is None:
            log.info("Versions: %s", _versions(["torch", *self.manifest.runtime.packages]))
            log.info("Settings: %s", self._effective_settings())
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log, every redraw is a line.
            started = time.monotonic()
            self.load(cast(SettingsT, settings))
            machine.release_memory()
            machine.fit_torch_threads()
            log.info("Ready in %.1f s. Devices: %s", time.monotonic() - started, machine.describe_devices())

    def __call__(self, data: Any) -> Any:
        if self._child:
            return self._child(data)
        predicting = False
        try:
            deadline = time.monotonic() + self._settings.request_time_limit
            requests, batch = self._parser.parse(data)
            prepared = []
            for index, request in enumerate(requests):
                request.deadline = deadline
                if time.monotonic() > deadline + GRACE_SECONDS / 2:
                    raise ValueError(f"Reading {index} items took all of REQUEST_TIME_LIMIT. Split the batch.")
                with blame(index if batch else None):
                    prepared.append(self.prepare(cast(RequestT, request)))
            predicting = True
            replies = [
                {**reply, "warnings": [*request.warnings, *reply.get("warnings", [])]}
                for request, reply in zip(requests, self.predict_batch(prepared), strict=True)
            ]
        except ValueError as error:
            if predicting:  # Without the message, which may quote the request.
                log.error("ValueError in predict\nTraceback:\n%s", "".join(traceback.format_tb(error.__traceback__)))
            raise
        except Exception:
            log.exception("The request failed")  # The server logs no traceback.
            raise
        return replies if batch or self.always_list else replies[0]

    @classmethod
    def describe(cls) -> dict[str, Any]:
        """The interface as JSON, from which the tool makes ENDPOINT.md, OpenAPI and the playground."""
        fields = specs(cls.request_type)
        return {
            "request": {
                "type": "object",
                "properties": {spec.name: schema(spec) for spec in fields},
                "required": [spec.name for spec in fields if spec.default is REQUIRED and not spec.env],
            },
            "settings": {spec.name.upper(): schema(spec) for spec in specs(cls.settings_type)},
            "reply": cls.reply_keys | {"warnings": "Whatever was ignored, dropped or cut."},
            "always_list": cls.always_list,
        }

    def _private_runtime(self) -> Child | None:
        settings = self._settings
        unmet = runtime.unmet(self.manifest.runtime.packages)
        if settings.handler_runtime == "host" or (settings.handler_runtime == "auto" and not unmet):
            if unmet:
                log.warning("HANDLER_RUNTIME is host, but the host does not satisfy %s", ", ".join(unmet))
            return None
        log.info("Using the private runtime%s", f": the host does not satisfy {', '.join(unmet)}" if unmet else "")
        packages = runtime.install(self.folder, settings.handler_cache)
        # In a workspace, `common` lies outside the handler's folder.
        search = [str(packages), str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
        environ = {**os.environ, "HANDLER_RUNTIME": "host", "PYTHONPATH": os.pathsep.join(filter(None, search))}
        timeout = settings.request_time_limit + max(GRACE_SECONDS, settings.request_time_limit / 10)
        return Child(self.folder, self.path, environ, timeout=timeout)

    def _effective_settings(self) -> str:
        values = [(spec.name.upper(), spec, getattr(self._settings, spec.name)) for spec in specs(self.settings_type)]
        for spec in specs(self.request_type):
            if spec.env:
                values.append((spec.env, spec, self._parser.defaults.get(spec.name, spec.default)))
        return ", ".join(f"{name}={'***' if spec.secret else repr(value)}" for name, spec, value in values)


def _enable_logging() -> None:
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)


def _versions(requirements: list[str]) -> str:
    found = [f"Python {platform.python_version()}"]
    for name in dict.fromkeys(re.split(r"[^\w.-]", text.strip())[0] for text in requirements):
        found += [f"{name} {each.version}" for each in metadata.distributions(name=name)][:1]
    return ", ".join(found)
