"""The format that a request asks its reply to have, from any of the forms that clients send."""

from dataclasses import dataclass
from typing import Any

from ..chat_request import ChatRequest
from ..errors import Refusal
from ..fields import Spec, show

FIELDS = ("json_schema", "grammar", "response_format")
TYPES = ("json", "json_schema", "json_object", "regex", "text")
SHAPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True)
class ReplyFormat:
    label: str  # The field that asked for it.
    rule: dict[str, Any] | str  # A JSON Schema, or a regular expression.


def read_format(request: ChatRequest) -> ReplyFormat | None:
    sent = [name for name in FIELDS if getattr(request, name) is not None]
    if not sent:
        return None
    if len(sent) > 1:
        raise Refusal(f"{' and '.join(sent)} each set the reply's format.", "Send one of them.", kind="bad-format")
    label = sent[0]
    rule: dict[str, Any] | str | None = request.json_schema
    if rule is None:
        rule = _typed_rule(getattr(request, label), label)
    if rule is None:
        return None
    if isinstance(rule, dict):
        rule = _unwrapped(rule)
        if rule and not SHAPING_KEYWORDS & rule.keys():
            request.warnings.append(f'The schema in {label} has no "type", so the reply may be any kind of JSON.')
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
