"""Dataclass fields with a type, a default, bounds and help: the one source for parsing, schemas and docs."""

import dataclasses
import difflib
import functools
import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

REQUIRED: Any = dataclasses.MISSING
BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
NEEDED = {str: "text", int: "a whole number", float: "a number, such as 0.7", bool: "true or false"}


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything declared about one field."""

    name: str = ""
    type: Any = Any
    default: Any = None
    help: str = ""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    aliases: tuple[str, ...] = ()
    env: str | None = None  # The variable that replaces a request field's default.
    limit: str | None = None  # The setting that caps a request field.
    media: Literal["image", "audio", "embedded"] | None = None  # Holds or embeds media, so no text limit applies.
    bare: bool = False  # Receives `inputs` when that is not an object.
    secret: bool = False  # Masked in logs and errors.

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def parse(self, value: Any, label: str) -> Any:
        """Convert and bound `value`, or raise a ValueError about `label`."""
        try:
            parsed = _convert(value, self.type, label)
        except _Mismatch:
            raise self._refusal(value, label, _needed(self.type)) from None
        if isinstance(parsed, int | float):
            if self.ge is not None and parsed < self.ge:
                raise self._refusal(value, label, f"at least {self.ge}")
            if self.gt is not None and parsed <= self.gt:
                raise self._refusal(value, label, f"more than {self.gt}")
            if self.le is not None and parsed > self.le:
                raise self._refusal(value, label, f"at most {self.le}")
        return parsed

    def _refusal(self, value: Any, label: str, needed: str) -> ValueError:
        return ValueError(f"{label} is {'invalid' if self.secret else show(value)}, but must be {needed}.")


def field(default: Any = REQUIRED, help: str = "", **options: Any) -> Any:
    """Declare a field. `options` are the attributes of `Spec`."""
    metadata = {"spec": Spec(help=help, **options)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def specs(cls: type) -> tuple[Spec, ...]:
    """The fields of a dataclass. One that a subclass gives a plain new default keeps its help and bounds."""
    return _specs(cls)


@functools.cache
def _specs(cls: type) -> tuple[Spec, ...]:
    hints, found = get_type_hints(cls), []
    for own in dataclasses.fields(cls):
        declarations = (getattr(base, "__dataclass_fields__", {}).get(own.name) for base in cls.__mro__)
        spec = next((each.metadata["spec"] for each in declarations if each and each.metadata), Spec())
        default = own.default if own.default_factory is dataclasses.MISSING else own.default_factory()
        if own.init:
            found.append(dataclasses.replace(spec, name=own.name, type=hints[own.name], default=default))
    return tuple(found)


def parse_table(cls: type, table: Mapping[str, Any], prefix: str = "") -> Any:
    """Build a dataclass from a mapping that may hold no other keys."""
    known = {spec.name: spec for spec in specs(cls)}
    for key in table:
        if key not in known:
            raise ValueError(f"{prefix}{key} is not a known key. The nearest is {nearest(key, known)!r}.")
    for name, spec in known.items():
        if spec.default is REQUIRED and name not in table:
            raise ValueError(f"{prefix}{name} is missing. Add it: {spec.help}")
    return cls(**{key: known[key].parse(value, prefix + key) for key, value in table.items()})


def schema(spec: Spec) -> dict[str, Any]:
    """The field as JSON Schema, with what that cannot say under `x-` keys."""
    facts = {
        "description": spec.help,
        "default": None if spec.default is REQUIRED or spec.secret else spec.default,
        "minimum": spec.ge,
        "exclusiveMinimum": spec.gt,
        "maximum": spec.le,
        "x-aliases": list(spec.aliases) or None,
        "x-env": spec.env,
        "x-limit": spec.limit and spec.limit.upper(),
        "x-media": spec.media,
        "x-bare": spec.bare or None,
    }
    return _type_schema(spec.type) | {key: fact for key, fact in facts.items() if fact is not None}


def nearest(name: object, known: Iterable[str]) -> str:
    return next(iter(difflib.get_close_matches(str(name)[:80].lower(), list(known), n=1, cutoff=0)), "")


def show(value: Any) -> str:
    """A value short enough for an error message, however large it is."""
    if isinstance(value, bytes | bytearray):
        return f"{len(value):,} raw bytes"
    text = repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 70 else text[:67] + "..."


class _Mismatch(Exception):
    """The value is not of the type."""


def _members(kind: Any) -> list[Any]:
    union = get_origin(kind) in (Union, UnionType)
    return [member for member in get_args(kind) if member is not NoneType] if union else [kind]


def _convert(value: Any, kind: Any, label: str) -> Any:
    for member in _members(kind):
        origin = get_origin(member) or member
        try:
            if origin is Any:
                return value
            if origin is Literal:
                return _choice(value, get_args(member))
            if origin in NEEDED:
                return _scalar(value, origin, label)
            return _container(value, member, label)
        except _Mismatch:
            continue
    raise _Mismatch


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if isinstance(value, str | int) and str(value).strip().lower() == str(choice).lower():
            return choice
    raise _Mismatch


def _scalar(value: Any, kind: type, label: str) -> Any:
    """Query strings and variables arrive as text, so text is read as what it spells."""
    if kind is str and isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{label} has half a surrogate pair at {error.start}. Send valid Unicode.") from None
        return value
    if kind is bool and isinstance(value, str | int) and str(value).strip().lower() in BOOLEANS:
        return BOOLEANS[str(value).strip().lower()]
    if kind in (int, float) and isinstance(value, str | int | float) and not isinstance(value, bool):
        try:
            number = int(value) if str(value).strip().lstrip("+-").isdigit() else float(value)
            if math.isfinite(number) and (kind is float or number == int(number)):
                return kind(number)
        except (ValueError, OverflowError):
            pass
    raise _Mismatch


def _container(value: Any, kind: Any, label: str) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    item = Spec(type=arguments[-1] if arguments else Any)
    if isinstance(value, str) and origin is list and get_origin(item.type) is Literal and "[" not in value:
        value = value.split(",")
    elif isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise _Mismatch from None
    if origin is list and isinstance(value, list | tuple):
        return [item.parse(each, f"{label}[{index}]") for index, each in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: item.parse(each, f"{label}.{str(key)[:40]}") for key, each in value.items()}
    if isinstance(origin, type) and dataclasses.is_dataclass(origin) and isinstance(value, dict):
        return parse_table(origin, value, f"{label}.")
    raise _Mismatch


def _needed(kind: Any) -> str:
    def one(member: Any) -> str:
        if get_origin(member) is Literal:
            return "one of " + ", ".join(map(repr, get_args(member)))
        return NEEDED.get(member) or ("a list" if (get_origin(member) or member) is list else "an object")

    return " or ".join(map(one, _members(kind)))


def _type_schema(kind: Any) -> dict[str, Any]:
    if len(members := _members(kind)) > 1:
        return {"anyOf": [_type_schema(member) for member in members]}
    origin, arguments = get_origin(members[0]) or members[0], get_args(members[0])
    if origin is Literal:
        return {"type": JSON_TYPES[type(arguments[0])], "enum": list(arguments)}
    if arguments:
        inner = "items" if origin is list else "additionalProperties"
        return {"type": JSON_TYPES[origin], inner: _type_schema(arguments[-1])}
    return {} if origin is Any else {"type": JSON_TYPES.get(origin, "object")}
