"""From a request body to validated dataclasses, one an item."""

import dataclasses
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from . import env
from .errors import Refusal
from .fields import REQUIRED, Spec, field, nearest, show, specs

MAX_ERROR_CHARS = 499
MAX_UNKNOWN_WARNINGS = 10


@dataclass(kw_only=True)
class Request:
    """One item of a request. Subclasses declare its fields, and check them together in `__post_init__`."""

    ignored: ClassVar[tuple[str, ...]] = ()  # Fields that clients send and that draw no warning.

    warnings: list[str] = dataclasses.field(default_factory=list, init=False)  # Copied into the reply.
    deadline: float = dataclasses.field(default=math.inf, init=False)  # On the clock of `time.monotonic`.

    @classmethod
    def bare_field(cls, value: Any, others: Mapping[str, Any]) -> str | None:
        """The field that `inputs` stands for when it is not an object. `others` are the fields sent beside it."""
        return next((spec.name for spec in specs(cls) if spec.bare), None)

    def require_time(self, work: str, fix: str = "Send less.") -> None:
        """Call this between the steps of any long `work`, such as "Decoding the images"."""
        if time.monotonic() > self.deadline:
            raise Refusal(f"{work} took longer than REQUEST_TIME_LIMIT.", fix, kind="time-limit")


@dataclass(kw_only=True)
class GenerationRequest(Request):
    """The fields of every handler that generates text. Subclasses may give them other defaults."""

    max_new_tokens: int = field(256, "Most tokens to write.", ge=1, env="MAX_NEW_TOKENS", limit="max_new_tokens_limit")
    temperature: float = field(0.0, "0 is greedy; higher is more random.", ge=0, le=100, env="TEMPERATURE")
    top_p: float = field(1.0, "Sample from the likeliest tokens that add up to this.", gt=0, le=1, env="TOP_P")
    repetition_penalty: float = field(
        1.0, "Above 1, discourages tokens already present.", ge=0.01, le=100, env="REPETITION_PENALTY"
    )
    seed: int | None = field(None, "Makes sampling repeatable.", ge=-(2**63), le=2**64 - 1, env="SEED")


class Parser:
    """Reads fields from `parameters`, then an `inputs` object, then the top level, then the environment."""

    def __init__(self, cls: type[Request], settings: env.Settings, environ: Mapping[str, str] = os.environ) -> None:
        self.cls, self.settings = cls, settings
        self.known = [name for spec in specs(cls) for name in spec.names]
        self.defaults = {
            spec.name: self._value(spec, value, f"The variable {spec.env}")
            for spec in specs(cls)
            if spec.env and (value := env.read(spec.env, environ))
        }
        for spec in specs(cls):
            if spec.limit and isinstance(spec.default, int | float):
                self.defaults.setdefault(spec.name, min(spec.default, getattr(settings, spec.limit)))

    def parse(self, body: Any) -> tuple[list[Request], bool]:
        """The items, and whether they came as a batch."""
        if not isinstance(body, Mapping):
            raise ValueError(f'The body is {show(body)}, but must be an object such as {{"inputs": ...}}.')
        top = dict(body)
        inputs, parameters = top.pop("inputs", None), top.pop("parameters", None)
        if not isinstance(parameters, Mapping | None):
            raise ValueError(f"parameters is {show(parameters)}, but must be an object.")
        batch = isinstance(inputs, list)
        items = inputs if batch else [inputs]
        if not items:
            raise ValueError("inputs is an empty list. Send at least one item.")
        if len(items) > (most := self.settings.max_batch_items):
            raise ValueError(
                f"inputs has {len(items):,} items; the limit is {most:,} (MAX_BATCH_ITEMS). Split the batch."
            )
        requests = []
        for index, item in enumerate(items):
            with blame(index if batch else None):
                requests.append(self._item(parameters or {}, item, top))
        return requests, batch

    def _item(self, parameters: Mapping[str, Any], inputs: Any, top: Mapping[str, Any]) -> Request:
        bare = None
        if not isinstance(inputs, Mapping | None):
            if not (bare := self.cls.bare_field(inputs, {**top, **parameters})):
                raise ValueError(f"inputs is {show(inputs)}, but must be an object with the request's fields.")
            inputs = {bare: inputs}
        layers = [parameters, inputs or {}, top]
        values, characters = dict(self.defaults), 0
        for spec in specs(self.cls):
            given = [(layer, name) for layer in layers for name in spec.names if layer.get(name) is not None]
            if given:
                layer, name = given[0]
                value = layer[name]
                if layer is parameters and isinstance(value, int) and spec.type in (str, str | None):
                    value = str(value).lower()  # The server turns `?text=42` and `?text=true` into 42 and True.
                label = f"inputs (the {name})" if layer is inputs and name == bare else name
                characters += 0 if spec.media else text_length(value)
                if characters > (most := self.settings.max_text_chars):
                    raise ValueError(
                        f"{label} brings the text to {characters:,} characters; the limit is {most:,} "
                        "(MAX_TEXT_CHARS). Send less text."
                    )
                values[spec.name] = self._value(spec, value, label)
            elif spec.default is REQUIRED and spec.name not in values:
                raise ValueError(f"{spec.name} is missing. Send it in inputs: {spec.help}")
        request = self.cls(**values)
        request.warnings += self._unknown(layers)
        return request

    def _value(self, spec: Spec, value: Any, label: str) -> Any:
        parsed = spec.parse(value, label)
        if spec.limit and parsed > (most := getattr(self.settings, spec.limit)):
            raise ValueError(f"{label} is {show(parsed)}, but must be at most {most} ({spec.limit.upper()}).")
        return parsed

    def _unknown(self, layers: list[Mapping[str, Any]]) -> list[str]:
        sent = dict.fromkeys(name for layer in layers for name, value in layer.items() if value is not None)
        unknown = [name for name in sent if name not in self.known and name not in self.cls.ignored]
        warnings = [
            f"Ignored the unknown field {show(name)}; the nearest known name is {nearest(name, self.known)!r}."
            for name in unknown[:MAX_UNKNOWN_WARNINGS]
        ]
        more = len(unknown) - len(warnings)
        return warnings + ([f"Ignored {more:,} more unknown fields."] if more else [])


def text_length(value: Any) -> int:
    """The characters of text anywhere in a JSON value. Not recursive, since clients choose the depth."""
    total, pending = 0, [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
    return total


@contextmanager
def blame(index: int | None) -> Iterator[None]:
    """Keep a refusal short, and name the batch item that it is about."""
    try:
        yield
    except ValueError as error:
        message = str(error) if index is None else f"inputs[{index}]: {error}"
        if len(message) > MAX_ERROR_CHARS:
            message = f"{message[:300]} ... {message[-190:]}"
        raise ValueError(message) from None
