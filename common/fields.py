"""Dataclass fields with a type, a default, bounds and help: the one source for parsing, schemas and docs."""

import dataclasses
import difflib
import functools
import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from .errors import Refusal

__all__ = ["Spec", "field", "parse_table", "show"]

REQUIRED: Any = dataclasses.MISSING
BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
NEEDED = {str: "text", int: "a whole number", float: "a number, such as 0.7", bool: "true or false"}
_MAX_SPELLED_CHARS = 2_000_000  # Of JSON inside a string. Its parse holds the GIL, and no limit on a body sees into it.
_NEAR = 0.75  # By difflib's ratio: one wrong letter in four.

Check = Callable[[], None]  # Called between the steps of long work, which it ends by raising.


def no_deadline() -> None:
    """The `Check` of work that has no deadline."""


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

    def parse(self, value: Any, label: str, *, check: Check = no_deadline) -> Any:
        """Convert and bound `value`, or raise a Refusal about `label`."""
        try:
            parsed = _convert(value, self.type, label, check)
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

    def _refusal(self, value: Any, label: str, needed: str) -> Refusal:
        found = "invalid" if self.secret else show(value)
        return Refusal(f"{label} is {found}, but must be {needed}.", "Change that value.", kind="bad-value")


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
    hints = get_type_hints(cls)
    found = []
    for own in dataclasses.fields(cls):
        if not own.init:
            continue
        default = own.default
        if own.default_factory is not dataclasses.MISSING:
            default = own.default_factory()
        declared = _declared(cls, own.name)
        found.append(dataclasses.replace(declared, name=own.name, type=hints[own.name], default=default))
    return tuple(found)


def _declared(cls: type, name: str) -> Spec:
    """What the nearest class that declared the field with `field` said about it."""
    for base in cls.__mro__:
        declaration = getattr(base, "__dataclass_fields__", {}).get(name)
        if declaration and "spec" in declaration.metadata:
            return declaration.metadata["spec"]
    return Spec()


def parse_table(cls: type, table: Mapping[str, Any], prefix: str = "", *, check: Check = no_deadline) -> Any:
    """Build a dataclass from a mapping that may hold no other keys. A null counts as absent."""
    table = {key: value for key, value in table.items() if value is not None}
    known = {spec.name: spec for spec in specs(cls)}
    for key in table:
        if key not in known:
            fix = f"The keys are {', '.join(known)}."
            closest = misspelt(key, known)
            if closest:
                fix = f"The nearest is {closest!r}."
            raise Refusal(f"{prefix}{key} is not a known key.", fix, kind="unknown-key")
    for name, spec in known.items():
        if spec.default is REQUIRED and name not in table:
            raise Refusal(f"{prefix}{name} is missing.", f"Add it: {spec.help}", kind="missing")
    return cls(**{key: known[key].parse(value, prefix + key, check=check) for key, value in table.items()})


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


def nearest(name: object, known: Iterable[str], *, cutoff: float = 0) -> str:
    matches = difflib.get_close_matches(str(name)[:80].lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else ""


def misspelt(name: object, known: Iterable[str]) -> str:
    """The known name that was probably meant, or "" if none is near."""
    closest = nearest(name, known, cutoff=_NEAR)
    if closest[-2:-1] == "_" and str(name)[:-1] == closest[:-1]:
        return ""  # `top_k` is another option than `top_p`, not a slip.
    return closest


def show(value: Any) -> str:
    """A value short enough for an error message, however large it is."""
    if isinstance(value, bytes | bytearray):
        return f"{len(value):,} raw bytes"
    text = repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)
    if len(text) > 70:
        return text[:67] + "..."
    return text


class _Mismatch(Exception):
    """The value is not of the type."""


def _members(kind: Any) -> list[Any]:
    """The types that a union allows, other than None."""
    if get_origin(kind) in (Union, UnionType):
        return [member for member in get_args(kind) if member is not NoneType]
    return [kind]


def _origin(kind: Any) -> Any:
    """`list` for both `list` and `list[str]`."""
    return get_origin(kind) or kind


def _convert(value: Any, kind: Any, label: str, check: Check) -> Any:
    """Query strings and variables arrive as text, so text is read as what it spells."""
    for member in _members(kind):
        origin = _origin(member)
        try:
            if origin is Any:
                return value
            if origin is Literal:
                return _choice(value, get_args(member))
            if origin is str:
                return _text(value, label)
            if origin is bool:
                return BOOLEANS[_choice(value, BOOLEANS)]
            if origin in (int, float):
                return _number(value, origin)
            return _container(value, member, label, check)
        except _Mismatch:
            continue
    raise _Mismatch


def _choice(value: Any, choices: Iterable[Any]) -> Any:
    if isinstance(value, str | int):
        spelled = str(value).strip().lower()
        for choice in choices:
            if spelled == str(choice).lower():
                return choice
    raise _Mismatch


def _text(value: Any, label: str) -> str:
    if not isinstance(value, str):
        raise _Mismatch
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        problem = f"{label} has half a surrogate pair at {error.start}."
        raise Refusal(problem, "Send valid Unicode.", kind="bad-value") from None
    return value


def _number(value: Any, kind: type) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _Mismatch
    try:
        is_whole = str(value).strip().lstrip("+-").isdigit()
        number = int(value) if is_whole else float(value)  # A float would round a 64-bit seed.
        if math.isfinite(number) and (kind is float or number == int(number)):
            return kind(number)
    except (ValueError, OverflowError):
        pass
    raise _Mismatch


def _container(value: Any, kind: Any, label: str, check: Check) -> Any:
    origin, arguments = _origin(kind), get_args(kind)
    entry = Spec(type=arguments[-1] if arguments else Any)
    if isinstance(value, str):
        value = _spelled_container(value, origin, entry)
    if origin is list and isinstance(value, list | tuple):
        return _list(value, entry, label, check)
    if origin is dict and isinstance(value, dict):
        return _dict(value, entry, label, check)
    if isinstance(origin, type) and dataclasses.is_dataclass(origin) and isinstance(value, dict):
        return parse_table(origin, value, f"{label}.", check=check)
    raise _Mismatch


def _spelled_container(text: str, origin: Any, entry: Spec) -> Any:
    if len(text) > _MAX_SPELLED_CHARS:
        raise _Mismatch
    if origin is list and get_origin(entry.type) is Literal and "[" not in text:
        return text.split(",")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise _Mismatch from None


def _list(values: Iterable[Any], entry: Spec, label: str, check: Check) -> list[Any]:
    if entry.type is Any:
        return list(values)
    parsed = []
    for index, value in enumerate(values):
        check()
        if entry.type is str and isinstance(value, str) and value.isascii():
            parsed.append(value)  # The usual long list, at a tenth of the cost.
        else:
            parsed.append(entry.parse(value, f"{label}[{index}]", check=check))
    return parsed


def _dict(values: dict[Any, Any], entry: Spec, label: str, check: Check) -> dict[Any, Any]:
    if entry.type is Any:
        return dict(values)
    parsed = {}
    for key, value in values.items():
        check()
        parsed[key] = entry.parse(value, f"{label}.{str(key)[:40]}", check=check)
    return parsed


def _needed(kind: Any) -> str:
    options = []
    for member in _members(kind):
        if _origin(member) is Literal:
            options.append("one of " + ", ".join(map(repr, get_args(member))))
        elif _origin(member) is list:
            options.append("a list")
        else:
            options.append(NEEDED.get(member, "an object"))
    return " or ".join(options)


def _type_schema(kind: Any) -> dict[str, Any]:
    members = _members(kind)
    if len(members) > 1:
        return {"anyOf": [_type_schema(member) for member in members]}
    origin, arguments = _origin(members[0]), get_args(members[0])
    if origin is Any:
        return {}
    if origin is Literal:
        return {"type": JSON_TYPES[type(arguments[0])], "enum": list(arguments)}
    if arguments:
        inner = "items" if origin is list else "additionalProperties"
        return {"type": JSON_TYPES[origin], inner: _type_schema(arguments[-1])}
    return {"type": JSON_TYPES.get(origin, "object")}
