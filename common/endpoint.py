"""The base class of every `EndpointHandler`."""

import logging
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast, get_args

from . import env, machine
from .errors import Refusal
from .fields import REQUIRED, schema, specs
from .hosting import examples, home, logs, private
from .hosting.call import Forwarded, Operation, Runner, current_call, stop_after
from .live import Call, Conversation, Outgoing, Transcription
from .manifest import load_manifest
from .piece import Piece
from .request import Request

__all__ = ["GENERATION_REPLY", "Endpoint", "Operation", "Pieces", "Refusal", "Reply"]

log = logging.getLogger("handlerkit")

if TYPE_CHECKING:  # Python 3.11's own TypeVar takes no default.
    import typing_extensions

    SettingsT = typing_extensions.TypeVar("SettingsT", bound=env.Settings, default=Any)
    RequestT = typing_extensions.TypeVar("RequestT", bound=Request, default=Any)
    ItemT = typing_extensions.TypeVar("ItemT", default=RequestT)
else:
    SettingsT, RequestT, ItemT = TypeVar("SettingsT"), TypeVar("RequestT"), TypeVar("ItemT")

Reply = dict[str, Any]
Pieces = Generator[Piece | str | dict[str, Any], None, Any]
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
    adds_warnings: ClassVar[bool] = True  # To a reply that is a dict. With any other, a warning refuses the request.
    concurrent: ClassVar[bool] = False  # Several threads may be in `prepare`, `predict` and `stream` at once.
    # Whether requests share a `predict_batch`. None: only those of one item, with the same fields outside `inputs`.
    gathers: ClassVar[bool | None] = None
    warms_up: ClassVar[bool] = False  # Answer one of examples/ after `load`, so that broken code stops the start.
    session_type: ClassVar[type[Conversation | Transcription]] = Conversation  # The settings of a call to `live`.
    max_calls: int | None = None  # How many calls the model can hold at once, if fewer than MAX_CALLS.

    _homes: ClassVar[list[Path]] = []  # Where the class and then each of its bases was defined.
    __handlerkit__: Runner  # A server's one way in.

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
        """Optional, in place of `predict`: answer many items at once, in order. See also `gathers`."""
        replies = []
        for request in requests:
            current_call().require_client()
            replies.append(self.predict(request))
        return replies

    def stream(self, item: ItemT) -> Pieces:
        """Optional: yield one item's text piece by piece, or dicts as events, and return what `predict` would."""
        raise NotImplementedError

    def live(self, call: Call) -> Iterator[Outgoing]:
        """Optional: turn on /v1/realtime. Read the caller's events from `call`, and yield the model's."""
        raise NotImplementedError

    def shape_body(self, replies: list[Any], batch: bool) -> Any:
        """Optional: the whole body, from one reply an item. `batch` says that `inputs` was a list."""
        if batch or self.always_list:
            return replies
        return replies[0]

    def api_operations(self) -> dict[str, Operation]:
        """Optional: turn on routes, by path, that go round the methods above, such as /v1/completions."""
        return {}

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
        logs.enable_logging()
        folder = home.find_folder(cls._homes, path)
        manifest = load_manifest(folder)
        logs.mark_secrets(manifest, cls.settings_type)
        settings = private.read_settings(cls.settings_type)
        if not private.is_needed(manifest, settings):
            return super().__new__(cls)
        forwarding: Any = type(cls.__name__, (private.Forwarder, cls), {})
        self = super().__new__(forwarding)
        self.__locate(path)
        self._child = private.start(self.folder, self.path, settings.handler_cache)
        settings.request_time_limit = self._child.time_limit or settings.request_time_limit
        self._child.timeout = stop_after(settings.request_time_limit)
        self.__handlerkit__ = Forwarded(settings, self._child)
        return cast(Self, self)

    def __init__(self, path: str | os.PathLike[str] = "") -> None:
        self.__locate(path)
        settings = env.load_settings(self.settings_type)
        self.__handlerkit__ = runner = Runner(self, settings)
        log.info("Versions: %s", logs.versions(["torch", *self.manifest.runtime.packages]))
        log.info("Settings: %s", logs.effective_settings(settings, self.request_type, runner.parser.defaults))
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log, every redraw is a line.
        started = time.monotonic()
        with logs.hiding_secrets(), machine.collecting_rarely():
            self.load(cast(SettingsT, settings))
            if self.warms_up:
                examples.warm_up(self, self.folder)
        machine.release_memory()
        machine.fit_torch_threads()
        log.info("Ready in %.1f s. Devices: %s", time.monotonic() - started, machine.describe_devices())

    def __call__(self, data: Any) -> Any:
        return self.__handlerkit__.answer(data)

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
            "live": cls.__describe_live(),
        }

    @classmethod
    def __describe_live(cls) -> dict[str, Any] | None:
        if cls.live is Endpoint.live:
            return None
        intent = "transcription" if issubclass(cls.session_type, Transcription) else "conversation"
        return {"intent": intent, "session": {spec.name: schema(spec) for spec in specs(cls.session_type)}}

    def __locate(self, path: Any) -> None:
        self.folder = home.find_folder(self._homes, path)
        self.path = Path(path).absolute() if path else self.folder
        self.manifest = load_manifest(self.folder)


def _named_type(cls: type, root: type) -> Any:
    """The subclass of `root` that stands in the brackets of the class's bases."""
    for base in vars(cls).get("__orig_bases__", ()):
        for named in get_args(base):
            if isinstance(named, type) and issubclass(named, root):
                return named
    return None
