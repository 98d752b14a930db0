"""From JSON Schemas, regular expressions and tools to llguidance's grammars, within limits on what they cost."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import llguidance

from ..errors import Refusal
from ..fields import show
from . import trial
from .markers import TAG, CallForm
from .tools import Offer, Tool

JSON_STYLE: Any = {
    "whitespace_flexible": False,  # Else a small model may write nothing but white space until its tokens run out.
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,  # Else the `\u00fc` that many models write would be forced to `\u0000`.
}
# llguidance recurses through a schema, `$ref` included. Near 1,000 levels, or 40,000 required names, its stack
# overflows and the process dies. Counting the objects that hold another or a `$ref` bounds the depth.
MAX_BRANCHES = 500
MAX_VALUES = 5000
MAX_PATTERN_PROPERTIES = 64  # Each is compared with every other: 200 take two seconds.
PARSER_LIMITS: dict[str, Any] = {
    "verbose_errors": False,  # A verbose error quotes the whole grammar.
    "max_items_in_row": 10 * MAX_VALUES,  # Each optional property takes four, so the default ends near 500 of them.
    "step_max_items": 200 * MAX_VALUES,
}
# Short schemas without these compile in milliseconds, and need no trial.
_SLOW_KEYWORDS = re.compile(r'"(pattern|patternProperties|allOf|oneOf|whitespace_pattern|lark_grammar)"')
_SHORT_CHARS = 20_000
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def format_grammar(rule: dict[str, Any] | str, label: str) -> str:
    """`rule` is a schema or a regular expression, sent in the field `label`."""
    _require_small(rule, label)
    try:
        grammar = _regex_or_schema(rule)
    except (ValueError, RecursionError) as error:
        raise unenforceable(label, str(error)) from None
    _require_quick((grammar,), label)
    return grammar


def calls_grammar(offer: Offer, form: CallForm, special: Mapping[str, int], warnings: list[str]) -> str:
    """One or more calls, as `form` writes them. `special` has the ids of its tags that no text can spell."""
    for tool in offer.allowed:
        _require_small(tool.parameters, tool.label)
    candidates = [_argument_schemas(tool) for tool in offer.allowed]
    _require_quick(tuple(_alone(schema) for schemas in candidates for schema in schemas), "tools")

    spell = functools.partial(literal, special=special)
    calls = []
    for tool, schemas in zip(offer.allowed, candidates, strict=True):
        calls.append(f"{spell(tool.name + form.middle)} %json {_first_enforceable(tool, schemas, warnings)}")
    further = f"({spell(form.between)} call)*" if offer.parallel and form.between else ""
    rules = [f"start: {spell(form.before)} call {further} {spell(form.after)}", "call: " + "\n  | ".join(calls)]
    return llguidance.LLMatcher.grammar_from_lark("\n".join(rules))


def literal(text: str, special: Mapping[str, int]) -> str:
    """The text in Lark."""
    return " ".join(map(_lark_item, split_at_special(text, special)))


def split_at_special(text: str, special: Mapping[str, int]) -> Iterator[str | int]:
    start = 0
    for tag in TAG.finditer(text):
        if tag[0] in special:
            yield from (text[start : tag.start()], special[tag[0]])
            start = tag.end()
    yield text[start:]


def unenforceable(label: str, cause: str) -> Refusal:
    cause = " ".join(cause.split())[:300].rstrip(".")
    problem = f"{label} is invalid, or asks for what llguidance cannot enforce: {cause}."
    return Refusal(problem, "Correct that part, or leave it out.", kind="bad-format")


def _lark_item(item: str | int) -> str:
    if isinstance(item, int):
        return f"<[{item}]>"
    return json.dumps(item, ensure_ascii=False) if item else ""


def _regex_or_schema(rule: dict[str, Any] | str) -> str:
    if isinstance(rule, str):
        return llguidance.LLMatcher.grammar_from_regex(rule)
    # A schema can ask llguidance to skip the keywords that it lacks, and the reply would then not match.
    strict: Any = {"lenient": False}
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(rule), defaults=JSON_STYLE, overrides=strict)


def _argument_schemas(tool: Tool) -> list[str]:
    """The tool's own, and a looser one to fall back on if there is one."""
    schema = tool.parameters | {"type": "object", "x-guidance": JSON_STYLE | {"lenient": not tool.strict}}
    if _lists_all_arguments(schema):
        schema["additionalProperties"] = False  # A function fails on an argument that it did not declare.
    try:
        exact = json.dumps(schema)
        # `lenient` does not cover a look-around, which zod's formats have.
        looser = json.dumps(json.loads(exact, object_hook=_without_bad_patterns))
    except RecursionError as error:
        raise unenforceable(tool.label, str(error)) from None
    return [exact] if tool.strict or looser == exact else [exact, looser]


def _lists_all_arguments(schema: dict[str, Any]) -> bool:
    properties = schema.get("properties")
    if not isinstance(properties, dict) or _MAY_ADD_PROPERTIES & schema.keys():
        return False
    return all(str(name) in properties for name in _children(schema.get("required")))


def _without_bad_patterns(schema: dict[str, Any]) -> dict[str, Any]:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and re.search(r"\(\?<?[=!]|\\[1-9bB]", pattern):
        del schema["pattern"]
    return schema


def _first_enforceable(tool: Tool, schemas: list[str], warnings: list[str]) -> str:
    limits = llguidance.LLParserLimits(**PARSER_LIMITS)
    for schema in schemas:
        cause = llguidance.LLMatcher.validate_grammar(_alone(schema), limits=limits)
        if not cause:
            return schema
    refusal = unenforceable(f"The schema of {show(tool.name)} in {tool.label}", cause)
    if tool.strict:
        raise refusal
    warnings.append(f"{refusal.problem} Its arguments may be any object.")
    return json.dumps({"type": "object", "x-guidance": JSON_STYLE})


def _alone(schema: str) -> str:
    """The schema as a grammar of its own."""
    return f'{{"grammars": [{{"json_schema": {schema}}}]}}'


def _require_quick(grammars: tuple[str, ...], label: str) -> None:
    is_plain = sum(map(len, grammars)) <= _SHORT_CHARS and not any(map(_SLOW_KEYWORDS.search, grammars))
    if not is_plain and not _compiles_in_time(grammars):
        problem = (
            f"{label} is too complex: compiling it takes over {trial.MAX_SECONDS} s or {trial.MAX_MEGABYTES:,} MB, "
            "which are the limits."
        )
        raise Refusal(problem, "Send fewer or simpler patterns.", kind="too-large")


@functools.lru_cache(maxsize=32)  # An agent sends the same tools on every turn.
def _compiles_in_time(grammars: tuple[str, ...]) -> bool:
    return trial.compiles_in_time(list(grammars), PARSER_LIMITS)


def _require_small(schema: Any, label: str) -> None:
    values, branches, patterns = 0, 0, 0
    pending = [schema]
    while pending:
        value = pending.pop()
        children = _children(value)
        pending += children
        values += len(children)
        if isinstance(value, dict):
            branches += "$ref" in value or any(map(_holds_object, children))
            patterns += len(_children(value.get("patternProperties")))
        if values > MAX_VALUES or branches > MAX_BRANCHES or patterns > MAX_PATTERN_PROPERTIES:
            problem = (
                f"The schema in {label} is too large: the limits are {MAX_VALUES:,} values, "
                f"{MAX_BRANCHES} objects that hold another or a $ref, and {MAX_PATTERN_PROPERTIES} patternProperties."
            )
            raise Refusal(problem, "Send a smaller schema.", kind="too-large")


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list):
        return value
    return []


def _holds_object(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(entry, dict) for entry in value)
    return isinstance(value, dict)
