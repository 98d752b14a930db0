"""The base class of every `EndpointHandler`."""

import contextlib
import logging
import math
import os
import platform
import re
import time
import traceback
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast, get_args

from . import env, machine
from .child import Child
from .errors import Refusal
from .fields import REQUIRED, Spec, schema, specs
from .hosting import home, private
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
_LEAST_PARSING_SECONDS = 0.5  # So that even the shortest time limit gives a reply that is cut, not a refusal.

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
    adds_warnings: ClassVar[bool] = True  # To a reply that is a dict. Those of any other reply go to the log.
    logs_tracebacks: ClassVar[bool] = True  # Read by `worker.py`, which logs them for hand-written handlers.

    _homes: ClassVar[list[Path]] = []  # Where the class and then each of its bases was defined.
    _settings: env.Settings
    _child: Child | None = None  # The private runtime, on the server's side of it.
    _under_way: Sequence[Request] = ()
    _abandoned = False

    def load(self, settings: SettingsT) -> None:
        """Load the model. Import it here, since this may run in the private runtime and `handler.py` does not."""
        raise NotImplementedError

    def prepare(self, request: RequestT) -> ItemT:
        """Optional: decode or tokenise one item for `predict`. Runs on every item before any is predicted."""
        return cast(ItemT, request)

    def predict(self, request: ItemT) -> Any:
        """Answer one item: with a `Reply`, or a list, a number, a string or a PIL image."""
        raise NotImplementedError

    def predict_batch(self, requests: list[ItemT]) -> list[Any]:
        """Optional, in place of `predict`: answer all the items of a request at once, in order."""
        replies = []
        for request in requests:
            self._require_client()
            replies.append(self.predict(request))
        return replies

    def shape_body(self, replies: list[Any], batch: bool) -> Any:
        """Optional: the whole body, from one reply an item. `batch` says that `inputs` was a list."""
        if batch or self.always_list:
            return replies
        return replies[0]

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)  # `Generic` would insist on all three.

    def __init_subclass__(cls, **options: Any) -> None:
        """The types in the brackets are the ones to parse into, unless the class names others."""
        super().__init_subclass__(**options)
        settings_type = _named_type(cls, env.Settings)
        if settings_type and "settings_type" not in vars(cls):
            cls.settings_type = settings_type
        request_type = _named_type(cls, Request)
        if request_type and "request_type" not in vars(cls):
            cls.request_type = request_type
        if not issubclass(cls, private.Forwarder):
            cls._homes = [*home.defining_folders(cls), *cls._homes]

    def __new__(cls, path: Any = "", *_: Any, **__: Any) -> Self:
        """Choose the runtime before `__init__`, so that all of a subclass's code runs once, beside the model."""
        _enable_logging()
        folder = home.find_folder(cls._homes, path)
        settings = private.read_settings(cls.settings_type)
        if not private.is_needed(load_manifest(folder), settings):
            return super().__new__(cls)
        self: Self = super().__new__(type(cls.__name__, (private.Forwarder, cls), {}))
        self.__locate(path)
        self._child = private.start(self.folder, self.path, settings.handler_cache)
        settings.request_time_limit = self._child.time_limit or settings.request_time_limit
        self._child.timeout = stop_after(settings.request_time_limit)
        self._settings = settings
        return self

    def __init__(self, path: str | os.PathLike[str] = "") -> None:
        self.__locate(path)
        self._settings = settings = env.load_settings(self.settings_type)
        self._parser = Parser(self.request_type, settings)
        log.info("Versions: %s", _versions(["torch", *self.manifest.runtime.packages]))
        log.info("Settings: %s", self._effective_settings())
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log, every redraw is a line.
        started = time.monotonic()
        self.load(cast(SettingsT, settings))
        machine.release_memory()
        machine.fit_torch_threads()
        log.info("Ready in %.1f s. Devices: %s", time.monotonic() - started, machine.describe_devices())

    def __call__(self, data: Any) -> Any:
        self._abandoned = False
        try:
            return self.__answer(data)
        except Refusal:
            raise
        except ValueError as error:
            log.error("A ValueError refused the request. If that is meant, raise Refusal.\n%s", _trace(error))
            raise
        except Exception:
            log.exception("The request failed")  # The server logs no traceback.
            raise
        finally:
            self._under_way = ()

    @classmethod
    def describe(cls) -> dict[str, Any]:
        """The interface as JSON, from which the tool makes ENDPOINT.md, OpenAPI and the playground."""
        fields = specs(cls.request_type)
        reply_keys = dict(cls.reply_keys)
        if cls.adds_warnings:
            reply_keys["warnings"] = "Whatever was ignored, dropped or cut."
        return {
            "request": {
                "type": "object",
                "properties": {spec.name: schema(spec) for spec in fields},
                "required": [spec.name for spec in fields if spec.default is REQUIRED and not spec.env],
            },
            "settings": {spec.name.upper(): schema(spec) for spec in specs(cls.settings_type)},
            "reply": reply_keys,
            "always_list": cls.always_list,
        }

    def __locate(self, path: Any) -> None:
        self.folder = home.find_folder(self._homes, path)
        self.path = Path(path).absolute() if path else self.folder
        self.manifest = load_manifest(self.folder)

    def __answer(self, data: Any) -> Any:
        started = time.monotonic()
        deadline = started + self._settings.request_time_limit
        requests, batch = self._parser.parse(data, deadline=max(deadline, started + _LEAST_PARSING_SECONDS))
        for request in requests:
            request.deadline = deadline
        self._under_way = requests
        prepared = []
        for index, request in enumerate(requests):
            self._require_client()
            if time.monotonic() > deadline + GRACE_SECONDS / 2:
                problem = f"Reading {index} items took all of REQUEST_TIME_LIMIT."
                raise Refusal(problem, "Split the batch.", kind="time-limit")
            with blame(index if batch else None):
                prepared.append(self.prepare(cast(RequestT, request)))
        replies, unsent = [], []
        for request, reply in zip(requests, self.predict_batch(prepared), strict=True):
            if self.adds_warnings and isinstance(reply, Mapping):
                replies.append({**reply, "warnings": [*request.warnings, *reply.get("warnings", [])]})
            else:
                replies.append(reply)
                unsent += request.warnings
        _log_warnings(unsent, self._parser.known)
        return self.shape_body(replies, batch)

    def _abandon(self) -> None:
        """Called by `worker.py`, on another thread, when the client has left. Whatever heeds the deadline stops."""
        if self._child:
            self._child.cancel()
        self._abandoned = True
        for request in self._under_way:
            request.deadline = -math.inf

    def _require_client(self) -> None:
        if self._abandoned:
            raise Refusal("The client has left.", "Send the request again.", kind="abandoned")

    def _effective_settings(self) -> str:
        shown = []
        for spec in specs(self.settings_type):
            shown.append(_assignment(spec.name.upper(), spec, getattr(self._settings, spec.name)))
        for spec in specs(self.request_type):
            if spec.env:
                shown.append(_assignment(spec.env, spec, self._parser.defaults.get(spec.name, spec.default)))
        return ", ".join(shown)


def stop_after(time_limit: float) -> float:
    """Seconds after which a request that has not ended by itself counts as stuck."""
    return time_limit + max(GRACE_SECONDS, time_limit / 10)


def _named_type(cls: type, root: type) -> Any:
    """The subclass of `root` that stands in the brackets of the class's bases."""
    for base in vars(cls).get("__orig_bases__", ()):
        for named in get_args(base):
            if isinstance(named, type) and issubclass(named, root):
                return named
    return None


def _log_warnings(warnings: list[str], field_names: list[str]) -> None:
    """Each up to its first quoted value, which may be the request's. Of the rest, only fields' names are kept."""
    lines = []
    for warning in warnings:
        line, *quoted = re.split(r"""(?<!\w)(?=['"])""", warning, maxsplit=1)
        if quoted:
            line += "..."
            line += "".join(f" (see {name})" for name in field_names if repr(name) in quoted[0])
        lines.append(line)
    for line in dict.fromkeys(lines):
        log.warning("%s", line)


def _trace(error: BaseException) -> str:
    """The traceback, and those that led to it, without the messages: they may quote the request."""
    chain = [error]
    while True:
        earlier = chain[-1].__cause__ or chain[-1].__context__
        if earlier is None or earlier in chain:
            break
        chain.append(earlier)
    lines = []
    for each in reversed(chain):
        lines.append("Traceback (most recent call last):\n")
        lines += traceback.format_tb(each.__traceback__)
        lines.append(f"{type(each).__name__}\n")
    return "".join(lines).rstrip()


def _assignment(variable: str, spec: Spec, value: Any) -> str:
    if spec.secret:
        return f"{variable}=***"
    return f"{variable}={value!r}"


def _enable_logging() -> None:
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)


def _versions(requirements: list[str]) -> str:
    found = [f"Python {platform.python_version()}"]
    names = [re.split(r"[^\w.-]", text.strip())[0] for text in requirements]
    for name in dict.fromkeys(names):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)
