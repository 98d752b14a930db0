"""From a request body to validated dataclasses, one an item."""

import copy
import dataclasses
import hashlib
import itertools
import math
import os
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .. import env
from ..errors import Busy, Refusal
from ..fields import REQUIRED, Check, Spec, misspelt, no_deadline, show, specs
from ..request import GenerationRequest, Request

MAX_ERROR_CHARS = 499
MAX_UNKNOWN_WARNINGS = 10
_COPIED_ENTRIES_A_CHAR = 10  # Times MAX_TEXT_CHARS: the entries that a batch's copies of shared lists may hold.
# Clients of the serverless API send these by themselves, mostly inside `options`. None can change a reply.
CLIENT_OPTIONS = frozenset({"wait_for_model", "use_cache", "use_gpu"})
TENANT_FIELDS = ("user", "prompt_cache_key", "cache_salt")  # They say which requests may share the prefix cache.


class Parser:
    """Reads fields from `parameters`, then an `inputs` object, then the top level, then the environment.

    An unknown field draws a warning, or with `strict` a refusal.
    """

    def __init__(
        self,
        cls: type[Request],
        settings: env.Settings,
        environ: Mapping[str, str] = os.environ,
        *,
        strict: bool = False,
    ) -> None:
        self.cls, self.settings, self.strict = cls, settings, strict
        self.known = [name for spec in specs(cls) for name in spec.names]
        if cls.refuses_stream:
            self.known.insert(0, "stream")
        self.accepted = {*self.known, *cls.ignored, *CLIENT_OPTIONS}
        if issubclass(cls, GenerationRequest):
            self.accepted.update(TENANT_FIELDS)
        self.defaults: dict[str, Any] = {}
        for spec in specs(cls):
            text = spec.env and env.read(spec.env, environ)
            if text:
                self.defaults[spec.name] = self._variable(spec, text)
            elif spec.limit and isinstance(spec.default, int | float):
                self.defaults[spec.name] = min(spec.default, getattr(settings, spec.limit))

    def parse(self, body: Any, *, deadline: float = math.inf) -> tuple[list[Request], bool]:
        """The items, and whether they came as a batch."""
        if not isinstance(body, Mapping):
            raise Refusal(f"The body is {show(body)}, but must be an object.", 'Send {"inputs": ...}.')
        top = dict(body)
        inputs = top.pop("inputs", None)
        parameters = top.pop("parameters", None)
        if not isinstance(parameters, Mapping | None):
            raise Refusal(f"parameters is {show(parameters)}, but must be an object.", 'Send {"name": value, ...}.')
        batch = isinstance(inputs, list)
        items = inputs if batch else [inputs]
        if not items:
            raise Refusal("inputs is an empty list.", "Send at least one item.")
        most = self.settings.max_batch_items
        if len(items) > most:
            problem = f"inputs has {len(items):,} items; the limit is {most:,} (MAX_BATCH_ITEMS)."
            raise Refusal(problem, "Split the batch.", kind="too-large")
        reading = _Reading(self, parameters or {}, top, deadline)
        requests = []
        for index, item in enumerate(items):
            with blame(index if batch else None):
                requests.append(reading.item(item))
        return requests, batch

    def _value(self, spec: Spec, value: Any, label: str, check: Check = no_deadline) -> Any:
        parsed = spec.parse(value, label, check=check)
        if spec.limit:
            most = getattr(self.settings, spec.limit)
            if parsed > most:
                problem = f"{label} is {show(parsed)}, but must be at most {most} ({spec.limit.upper()})."
                raise Refusal(problem, "Lower it.", kind="too-large")
        return parsed

    def _variable(self, spec: Spec, text: str) -> Any:
        try:
            return self._value(spec, text, f"The variable {spec.env}")
        except Refusal as error:
            raise env.bad_variable(spec, spec.env or "", error) from None


class _Reading:
    """One body being parsed. What stands outside `inputs` is read once, however many items share it."""

    def __init__(self, parser: Parser, parameters: Mapping[str, Any], top: Mapping[str, Any], deadline: float) -> None:
        self.parser, self.parameters, self.top, self.deadline = parser, parameters, top, deadline
        self.beside = {**top, **parameters}
        self.unknown_parameters = self._unknown(parameters)
        self.unknown_top = self._unknown(top, self.unknown_parameters)
        self.shared: dict[str, tuple[Any, int]] = {}  # By field: the parsed value, and its characters.
        self.copied_entries = 0

    def item(self, inputs: Any) -> Request:
        self._check_time()
        bare = None
        if not isinstance(inputs, Mapping | None):
            bare = self.parser.cls.bare_field(inputs, self.beside)
            if not bare:
                raise Refusal(f"inputs is {show(inputs)}, but must be an object.", "Put the request's fields in it.")
            inputs = {bare: inputs}
        inputs = inputs or {}
        layers = (self.parameters, inputs, self.top)
        if self.parser.cls.refuses_stream and asks_to_stream(layer.get("stream") for layer in layers):
            problem = "stream is true, but the platform's server and `run` send each reply whole and cannot stream."
            fix = 'Leave stream out, or serve or deploy it with server = "handlerkit" under [deploy] in endpoint.toml.'
            raise Refusal(problem, fix, kind="no-stream")
        defaults = {name: copy.copy(value) for name, value in self.parser.defaults.items()}
        sent = self._sent_values(inputs, bare)
        request = self.parser.cls(**defaults | sent)
        request.warnings += self._warnings(inputs)
        request.sent_fields = frozenset(sent)
        if isinstance(request, GenerationRequest):
            request.cache_scope = self._tenant(layers)
        return request

    def _tenant(self, layers: tuple[Mapping[str, Any], ...]) -> str | None:
        """A digest of the request's tenant fields. None if it has none."""
        found = {}
        for name in TENANT_FIELDS:
            sent = [layer[name] for layer in layers if layer.get(name) not in (None, "")]
            if not sent:
                continue
            if isinstance(sent[0], str | int):
                found[name] = str(sent[0])
                self._check_text(name, len(found[name]))
            elif name not in self.parser.known:  # A handler may have a field of its own by that name.
                raise Refusal(f"{name} is {show(sent[0])}, but must be text.", "Change that value.", kind="bad-value")
        if not found:
            return None
        return hashlib.sha256(ascii(found).encode()).hexdigest()

    def _sent_values(self, inputs: Mapping[str, Any], bare: str | None) -> dict[str, Any]:
        values = {}
        characters = 0
        for spec in specs(self.parser.cls):
            in_parameters = _name_in(self.parameters, spec)
            in_inputs = _name_in(inputs, spec)
            in_top = _name_in(self.top, spec)
            if in_parameters:
                sent = _undo_query(spec, self.parameters[in_parameters])
                value, length = self._read_shared(spec, sent, in_parameters, characters)
            elif in_inputs:
                label = f"inputs (the {bare})" if in_inputs == bare else in_inputs
                value, length = self._read(spec, inputs[in_inputs], label, characters)
            elif in_top:
                value, length = self._read_shared(spec, self.top[in_top], in_top, characters)
            elif spec.default is REQUIRED and spec.name not in self.parser.defaults:
                raise Refusal(f"{spec.name} is missing.", f"Send it in inputs: {spec.help}", kind="missing")
            else:
                continue
            values[spec.name] = value
            characters += length
        return values

    def _read(self, spec: Spec, sent: Any, label: str, characters: int) -> tuple[Any, int]:
        """The parsed value and its characters, which come on top of the item's `characters` so far."""
        length = 0 if spec.media else self._text_length(sent)
        self._check_text(label, characters + length)
        return self.parser._value(spec, sent, label, self._check_time), length

    def _read_shared(self, spec: Spec, sent: Any, label: str, characters: int) -> tuple[Any, int]:
        if spec.name not in self.shared:
            self.shared[spec.name] = self._read(spec, sent, label, characters)
        value, length = self.shared[spec.name]
        self._check_text(label, characters + length)
        if isinstance(value, list | dict):
            self._count_copy(label, len(value))
        if isinstance(value, list | dict) or dataclasses.is_dataclass(value):
            value = copy.copy(value)  # A handler may change one item's.
        return value, length

    def _text_length(self, value: Any) -> int:
        """The characters of text anywhere in a JSON value. Not recursive, since clients choose the depth."""
        total, pending = 0, [value]
        while pending:
            self._check_time()
            value = pending.pop()
            if isinstance(value, str):
                total += len(value)
            elif isinstance(value, dict):
                pending += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                pending += value
        return total

    def _count_copy(self, label: str, entries: int) -> None:
        most = _COPIED_ENTRIES_A_CHAR * self.parser.settings.max_text_chars
        if self.copied_entries > most:
            problem = (
                f"{label} has {entries:,} entries and applies to every item, which makes over {most:,} "
                f"({_COPIED_ENTRIES_A_CHAR} times MAX_TEXT_CHARS)."
            )
            raise Refusal(problem, "Split the batch.", kind="too-large")
        self.copied_entries += entries

    def _check_text(self, label: str, characters: int) -> None:
        most = self.parser.settings.max_text_chars
        if characters > most:
            problem = f"{label} brings the text to {characters:,} characters; the limit is {most:,} (MAX_TEXT_CHARS)."
            raise Refusal(problem, "Send less text.", kind="too-large")

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise Refusal("Reading the request took longer than REQUEST_TIME_LIMIT.", "Send less.", kind="time-limit")

    def _unknown(self, layer: Mapping[str, Any], *counted: Container[str]) -> dict[str, None]:
        """The unknown names that are not yet counted, as an ordered set."""
        unknown: dict[str, None] = {}
        for name, value in layer.items():
            self._check_time()
            is_new = not any(name in names for names in (self.parser.accepted, *counted))
            if is_new and value is not None and not _asks_nothing(name, value):
                unknown[name] = None
        return unknown

    def _warnings(self, inputs: Mapping[str, Any]) -> list[str]:
        own = self._unknown(inputs, self.unknown_parameters, self.unknown_top)
        unknown = (self.unknown_parameters, own, self.unknown_top)
        warnings = []
        for name in itertools.islice(itertools.chain(*unknown), MAX_UNKNOWN_WARNINGS):
            closest = misspelt(name, self.parser.known)
            if self.parser.strict:
                fix = f"The nearest is {closest!r}." if closest else f"The fields are {', '.join(self.parser.known)}."
                raise Refusal(f"{show(name)} is not a known field.", fix, kind="unknown-field")
            hint = f"; the nearest known name is {closest!r}" if closest else ""
            warnings.append(f"Ignored the unknown field {show(name)}{hint}.")
        more = sum(map(len, unknown)) - len(warnings)
        if more:
            warnings.append(f"Ignored {more:,} more unknown fields.")
        return warnings


def asks_to_stream(flags: Iterable[Any]) -> bool:
    """`flags` are the values of `stream` in a body's layers. The first that is set decides."""
    for flag in flags:
        if flag is not None:
            return bool(Spec(type=bool).parse(flag, "stream"))
    return False


def _asks_nothing(name: str, value: Any) -> bool:
    if name == "options":
        return isinstance(value, Mapping) and value.keys() <= CLIENT_OPTIONS
    return name == "stream" and value is False


def _name_in(layer: Mapping[str, Any], spec: Spec) -> str | None:
    for name in spec.names:
        if layer.get(name) is not None:
            return name
    return None


def _undo_query(spec: Spec, value: Any) -> Any:
    """The server turns `?text=42` and `?text=true` into 42 and True."""
    if isinstance(value, int) and spec.type in (str, str | None):
        return str(value).lower()
    return value


@contextmanager
def blame(index: int | None) -> Iterator[None]:
    """Keep a refusal short, and name the batch item that it is about."""
    prefix = "" if index is None else f"inputs[{index}]: "
    try:
        yield
    except Busy:
        raise  # No item is at fault, and clients know it by its opening.
    except Refusal as error:
        problem, fix = prefix + error.problem, error.fix
        if len(f"{problem} {fix}") > MAX_ERROR_CHARS:
            fix = _shorten(fix, MAX_ERROR_CHARS // 2)
            problem = _shorten(problem, MAX_ERROR_CHARS - len(f" {fix}"))
        raise Refusal(problem, fix, kind=error.kind) from None
    except ValueError as error:
        raise ValueError(_shorten(f"{prefix}{error}", MAX_ERROR_CHARS)) from None


def _shorten(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    tail = most // 3
    head = most - tail - len(" ... ")
    return f"{text[:head]} ... {text[-tail:]}"
