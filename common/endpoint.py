"""The base class of every `EndpointHandler`."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast, get_args

from . import env, machine
from .errors import Busy, Refusal
from .fields import REQUIRED, schema, specs
from .hosting import home, logs, private, tenants
from .hosting.call import Call, Work, current_call
from .hosting.child import Child
from .hosting.parser import Parser, blame
from .manifest import load_manifest
from .piece import Piece
from .request import GenerationRequest, Request

__all__ = ["GENERATION_REPLY", "Endpoint", "Pieces", "Refusal", "Reply"]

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
    logs_tracebacks: ClassVar[bool] = True  # Read by `worker.py`, which logs them for hand-written handlers.
    concurrent: ClassVar[bool] = False  # Several threads may be in `prepare`, `predict` and `stream` at once.
    # Whether requests share a `predict_batch`. None: only those of one item, with the same fields outside `inputs`.
    gathers: ClassVar[bool | None] = None

    _homes: ClassVar[list[Path]] = []  # Where the class and then each of its bases was defined.
    _settings: env.Settings
    _child: Child | None = None  # The private runtime, on the server's side of it.
    _calls: set[Call]  # Those under way.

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
        logs.enable_logging()
        folder = home.find_folder(cls._homes, path)
        manifest = load_manifest(folder)
        logs.mark_secrets(manifest, cls.settings_type)
        settings = private.read_settings(cls.settings_type)
        if not private.is_needed(manifest, settings):
            self: Self = super().__new__(cls)
            self._calls = set()
            return self
        forwarding = cast(type[Self], type(cls.__name__, (private.Forwarder, cls), {}))
        self = super().__new__(forwarding)
        self.__locate(path)
        self._child = private.start(self.folder, self.path, settings.handler_cache)
        settings.request_time_limit = self._child.time_limit or settings.request_time_limit
        self._child.timeout = stop_after(settings.request_time_limit)
        self._settings = settings
        return self

    def __init__(self, path: str | os.PathLike[str] = "") -> None:
        self.__locate(path)
        self._settings = settings = env.load_settings(self.settings_type)
        self._parser = Parser(self.request_type, settings, strict=not self.adds_warnings)
        self._access = tenants.least_trusting_access(self.manifest)
        log.info("Versions: %s", logs.versions(["torch", *self.manifest.runtime.packages]))
        log.info("Settings: %s", self._effective_settings())
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # In a log, every redraw is a line.
        started = time.monotonic()
        with logs.hiding_secrets():
            self.load(cast(SettingsT, settings))
        machine.release_memory()
        machine.fit_torch_threads()
        log.info("Ready in %.1f s. Devices: %s", time.monotonic() - started, machine.describe_devices())

    def __call__(self, data: Any) -> Any:
        call = current_call()
        emit = call.take_emit()
        self._calls.add(call)
        try:
            with call.entered(), logs.log_failure():
                work = self._begin(data, call)
                if emit and len(work.items) == 1:
                    return self._finish(work, [self.__stream(work, call, emit)])
                return self._finish(work, self.predict_batch(work.items))
        finally:
            self._calls.discard(call)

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

    def _begin(self, data: Any, call: Call) -> Work:
        """Parse and prepare. The server calls this and `_finish` itself, around one `predict_batch` for many."""
        deadline = time.monotonic() + self._settings.request_time_limit
        requests, batch = self._parser.parse(data, deadline=deadline)
        for request in requests:
            request.deadline = deadline
            if isinstance(request, GenerationRequest):
                request.cache_scope = tenants.cache_scope(self._access, call.credential, request.cache_scope)
        work = Work(requests, batch, deadline)
        call.add(work)
        for index, request in enumerate(requests):
            call.require_client()
            if time.monotonic() > deadline + GRACE_SECONDS / 2:
                problem = f"Reading {index} items took all of REQUEST_TIME_LIMIT."
                raise Refusal(problem, "Split the batch.", kind="time-limit")
            with blame(index if batch else None):
                work.items.append(self.prepare(cast(RequestT, request)))
        return work

    def _finish(self, work: Work, predicted: list[Any]) -> Any:
        replies = []
        for index, (request, reply) in enumerate(zip(work.requests, predicted, strict=True)):
            with blame(index if work.batch else None):
                self.__require_a_token(request)
                if self.adds_warnings and isinstance(reply, Mapping):
                    reply = {**reply, "warnings": [*request.warnings, *reply.get("warnings", [])]}
                _require_no_warning(request, reply)
            replies.append(reply)
        return self.shape_body(replies, work.batch)

    def __require_a_token(self, request: Request) -> None:
        """A reply that the time limit cut is sent, and says so. One that never began is no reply."""
        if not isinstance(request, GenerationRequest) or request.progress.has_begun or not request.progress.timed_out:
            return
        if request.progress.queued_seconds > self._settings.request_time_limit / 2:
            problem = "the request waited behind other work until REQUEST_TIME_LIMIT had passed."
            raise Busy(problem, "Try again shortly, or with fewer items.")
        problem = "Reading the prompt took all of REQUEST_TIME_LIMIT."
        raise Refusal(problem, "Send less, or raise that limit.", kind="time-limit")

    def __stream(self, work: Work, call: Call, emit: Callable[[Any], None]) -> Any:
        """The item's reply. Where `stream` returns none, it is the text that was yielded."""
        texts: list[str] = []
        with contextlib.closing(_as_generator(self.stream(work.items[0]))) as pieces:
            while True:
                call.require_client()
                if time.monotonic() > work.deadline + GRACE_SECONDS:
                    raise Refusal("The stream outlasted REQUEST_TIME_LIMIT.", "Ask for less.", kind="time-limit")
                try:
                    piece = next(pieces)
                except StopIteration as end:
                    if end.value is None:
                        return {"generated_text": "".join(texts)}
                    return end.value
                if isinstance(piece, str):
                    piece = Piece(piece)
                if isinstance(piece, Piece):
                    texts.append(piece.text)
                emit(piece)

    def _abandon(self) -> None:
        """Called by `worker.py`, on another thread, when the client has left. Whatever heeds the deadline stops."""
        if self._child:
            self._child.cancel()
            return
        for call in list(self._calls):
            call.abandon()

    def _effective_settings(self) -> str:
        shown = []
        for spec in specs(self.settings_type):
            variables = [name.upper() for name in spec.names]
            shown.append(logs.assignment(variables, spec, getattr(self._settings, spec.name)))
        for spec in specs(self.request_type):
            if spec.env:
                shown.append(logs.assignment([spec.env], spec, self._parser.defaults.get(spec.name, spec.default)))
        return ", ".join(shown)


def stop_after(time_limit: float) -> float:
    """Seconds after which a request that has not ended by itself counts as stuck."""
    return time_limit + max(GRACE_SECONDS, time_limit / 10)


def _require_no_warning(request: Request, reply: Any) -> None:
    """What was ignored or cut must not pass unseen, as it would in a reply with no place to say so."""
    handler_sends_them = isinstance(reply, Mapping) and "warnings" in reply
    if request.warnings and not handler_sends_them:
        problem = f"Refused, since this reply cannot carry the warning: {request.warnings[0]}"
        raise Refusal(problem, "Change the request so that it draws none.", kind="unsent-warning")


def _as_generator(pieces: Pieces) -> Pieces:
    """`stream` may also give a plain iterable, which cannot be closed."""
    return (yield from pieces)


def _named_type(cls: type, root: type) -> Any:
    """The subclass of `root` that stands in the brackets of the class's bases."""
    for base in vars(cls).get("__orig_bases__", ()):
        for named in get_args(base):
            if isinstance(named, type) and issubclass(named, root):
                return named
    return None
