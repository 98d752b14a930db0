"""The format that a request asks its reply to have, from any of the forms that clients send."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..chat_request import ReplyRequest
from ..errors import Refusal
from ..fields import Spec, show
from .token_rules import end_ids

if TYPE_CHECKING:
    from .grammar import Constraint

FIELDS = ("json_schema", "grammar", "response_format")
TYPES = ("json", "json_schema", "json_object", "regex", "text")
SHAPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True)
class ReplyFormat:
    label: str  # The field that asked for it.
    rule: dict[str, Any] | str  # A JSON Schema, or a regular expression.


class Formats:
    """A model's constraints. Nothing is built until one is asked for, so free replies never depend on llguidance."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._rows = len(model.get_input_embeddings().weight)
        self._ends = end_ids(model, tokenizer)

    def constraint(self, request: ReplyRequest) -> "Constraint | None":
        wanted = read_format(request)
        if wanted is None:
            return None
        return _grammar().Constraint(self._token_table, wanted.rule, wanted.label)

    @cached_property
    def _token_table(self) -> Any:
        token_table = _grammar().token_table
        try:
            return token_table(self._tokenizer, self._rows, self._ends)
        except ValueError as error:
            problem = f"llguidance cannot read this model's tokenizer ({str(error)[:200]})."
            raise Refusal(problem, "Ask for no format.", kind="bad-format") from None


def _grammar() -> Any:
    if find_spec("llguidance"):
        from . import grammar

        return grammar
    fix = "Ask for none, or add llguidance to runtime.packages in endpoint.toml."
    raise Refusal("This handler cannot hold a reply to a format.", fix, kind="bad-format")


def read_format(request: ReplyRequest) -> ReplyFormat | None:
    sent = [name for name in FIELDS if getattr(request, name, None) is not None]
    if not sent:
        return None
    if len(sent) > 1:
        raise Refusal(f"{' and '.join(sent)} each set the reply's format.", "Send one of them.", kind="bad-format")
    label = sent[0]
    rule = getattr(request, label)
    if label != "json_schema":
        rule = _typed_rule(rule, label)
    if rule is None:
        return None
    if isinstance(rule, dict):
        rule = _unwrapped(rule)
        if rule and not SHAPING_KEYWORDS & rule.keys():
            problem = f'The schema in {label} has no "type", so it would allow any kind of JSON.'
            raise Refusal(problem, 'Send one like {"type": "object", "properties": {...}}.', kind="bad-format")
    return ReplyFormat(label, rule)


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
