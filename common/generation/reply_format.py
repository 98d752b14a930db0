"""The format that a request asks its reply to have, from any of the forms that clients send."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..errors import Refusal
from ..fields import Spec, show
from .reply_parser import Layout, Phase

if TYPE_CHECKING:
    from .grammar import Constraint

FIELDS = ("json_schema", "grammar", "response_format")
TYPES = ("json", "json_schema", "json_object", "regex", "text")
SHAPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True)
class Format:
    rule: dict[str, Any] | str  # A JSON Schema or a regular expression.
    label: str  # The field that it came in.


class Grammars:
    """A model's constraints. Nothing is built until one is asked for, so free replies never depend on llguidance."""

    def __init__(self, tokenizer: Any, rows: int, ends: Collection[int]) -> None:
        self._tokenizer, self._rows, self._ends = tokenizer, rows, ends

    def constraint(self, layout: Layout, wanted: Format | None, warnings: list[str]) -> "Constraint | None":
        if wanted is None and layout.form is None:
            return None
        if not find_spec("llguidance"):
            fix = "Ask for neither, or add llguidance to runtime.packages in endpoint.toml."
            raise Refusal("This handler cannot hold a reply to a format or to tools.", fix, kind="bad-format")
        from . import grammar, schemas

        grammars = {}
        if wanted:
            grammars["format"] = schemas.format_grammar(wanted.rule, wanted.label)
        if layout.form:
            grammars["calls"] = schemas.calls_grammar(layout.offer, layout.form, self._special, warnings)
        if layout.is_bound and layout.first is Phase.OPENING:
            grammars["think"] = f"start: {schemas.literal(layout.think[0], self._special)} /\\n/?"
        return grammar.Constraint(self._token_table, grammars, self._special, wanted.label if wanted else "tools")

    @cached_property
    def _token_table(self) -> Any:
        from .grammar import token_table

        try:
            return token_table(self._tokenizer, self._rows, self._ends)
        except ValueError as error:
            problem = f"llguidance cannot read this model's tokenizer ({str(error)[:200]})."
            raise Refusal(problem, "Ask for no format and no tools.", kind="bad-format") from None

    @cached_property
    def _special(self) -> dict[str, int]:
        """The added tokens that a grammar must name by id."""
        added = self._tokenizer.added_tokens_decoder
        return {token.content: index for index, token in added.items() if self._token_table.is_special_token(index)}


def read_format(fields: Mapping[str, Any]) -> Format | None:
    """`fields` has a request's value for each of `FIELDS`."""
    sent = [name for name, value in fields.items() if value is not None]
    if not sent:
        return None
    if len(sent) > 1:
        raise Refusal(f"{' and '.join(sent)} each set the reply's format.", "Send one of them.", kind="bad-format")
    rule = _read_rule(fields[sent[0]], sent[0])
    return None if rule is None else Format(rule, sent[0])


def _read_rule(sent: dict[str, Any], label: str) -> dict[str, Any] | str | None:
    """A JSON Schema, a regular expression, or None for free text."""
    rule = sent if label == "json_schema" else _typed_rule(sent, label)
    if not isinstance(rule, dict):
        return rule
    schema = _unwrapped(rule)
    if schema and not SHAPING_KEYWORDS & schema.keys():
        problem = f'The schema in {label} has no "type", so it would allow any kind of JSON.'
        raise Refusal(problem, 'Send one like {"type": "object", "properties": {...}}.', kind="bad-format")
    return schema


def _typed_rule(form: dict[str, Any], label: str) -> dict[str, Any] | str | None:
    """OpenAI, text-generation-inference and `InferenceClient` each put the schema under a key of their own."""
    kind = form.get("type")
    if kind not in TYPES:
        problem = f"{label}.type is {show(kind)}, but must be one of {', '.join(TYPES)}."
        raise Refusal(problem, 'Send {"type": "json", "value": SCHEMA}.', kind="bad-format")
    if kind == "text":
        return None
    if kind == "regex":
        return str(Spec(type=str).parse(form.get("value"), f"{label}.value"))
    for key in ("value", "json_schema", "schema"):
        if form.get(key) is not None:
            return dict(Spec(type=dict).parse(form[key], f"{label}.{key}"))
    if kind == "json_object":
        return {"type": "object"}
    raise Refusal(f"{label} has the type {kind!r}, but no schema.", 'Add "value": SCHEMA.', kind="bad-format")


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """OpenAI wraps a schema as `{name, schema, strict}`. Taken for a schema itself, that would allow any JSON."""
    if "schema" in schema and not SHAPING_KEYWORDS & schema.keys():
        return dict(Spec(type=dict).parse(schema["schema"], "schema"))
    return schema
