"""Holds a generation to a JSON Schema or a regular expression, with llguidance."""

import json
from collections.abc import Collection
from typing import Any

import llguidance
import llguidance.hf
import torch

from ..errors import Refusal

__all__ = ["allowed_tokens", "keep_only", "token_table"]

# Where any white space is allowed, a small model may write nothing else until its tokens run out.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses through a schema, `$ref` included. Near 1,000 levels, or 40,000 required names, its stack
# overflows and the process dies. Counting the objects that hold another or a `$ref` bounds the depth.
MAX_BRANCHES = 500
MAX_VALUES = 5000
LIMITS = llguidance.LLParserLimits(
    verbose_errors=False,  # A verbose error quotes the whole grammar.
    max_items_in_row=10 * MAX_VALUES,  # Each optional property takes four, so the default ends near 500 of them.
    step_max_items=200 * MAX_VALUES,
)


def token_table(tokenizer: Any, rows: int, ends: Collection[int]) -> llguidance.LLTokenizer:
    """The tokenizer as llguidance sees it. Takes a second to build, and serves every request."""
    return llguidance.hf.from_tokenizer(tokenizer, n_vocab=max(rows, len(tokenizer)), eos_token=sorted(ends))


def allowed_tokens(matcher: llguidance.LLMatcher) -> torch.Tensor:
    """Whether each token may come next."""
    return torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8).bool()


def keep_only(scores: torch.Tensor, allowed: torch.Tensor) -> None:
    scores.masked_fill_(~allowed[: len(scores)].to(scores.device), -torch.inf)


class Constraint:
    """One sequence's grammar state, used as `Job.format`. `rule` is a schema or a regex, sent in the field `label`."""

    def __init__(self, tokens: llguidance.LLTokenizer, rule: dict[str, Any] | str, label: str) -> None:
        self._tokens, self._label = tokens, label
        self._read = 0
        _require_small(rule, label)
        try:
            self._matcher = llguidance.LLMatcher(tokens, _grammar(rule), log_level=0, limits=LIMITS)
        except (ValueError, RecursionError) as error:
            raise self._refusal(str(error)) from None
        self._matcher.compute_bitmask()  # Some rules compile, and then allow no first token.
        self._require_no_error()

    def __call__(self, ids: list[int], scores: torch.Tensor) -> None:
        self._catch_up(ids)
        allowed = allowed_tokens(self._matcher)
        self._require_no_error()  # Else it would allow only the end of the text.
        keep_only(scores, allowed)

    def forced(self, ids: list[int]) -> list[int]:
        """The tokens that spell what must follow `ids`, as far as the grammar leaves no choice."""
        self._catch_up(ids)
        return self._matcher.compute_ff_tokens()

    def warnings(self, ids: list[int], finish_reason: str) -> list[str]:
        """Warn if a limit cut the reply before it matched."""
        self._catch_up(ids)
        self._require_no_error()
        if finish_reason == "stop" or self._matcher.is_stopped():
            return []
        cause = "max_new_tokens" if finish_reason == "length" else "the time limit"
        return [f"The reply was cut short by {cause}, so it may not match {self._label}."]

    def require_match(self, text: str) -> None:
        """Refuse a reply that a stop string ended too early, since its `finish_reason` would say it is complete."""
        self._matcher.reset()
        self._matcher.consume_tokens(self._tokens.tokenize_str(text))
        if not self._matcher.is_accepting():
            problem = f"A stop string ended the reply before it matched {self._label}."
            raise Refusal(problem, "Leave stop out: the format ends the reply by itself.", kind="bad-format")

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            raise self._refusal(self._matcher.get_error())

    def _catch_up(self, ids: list[int]) -> None:
        if len(ids) > self._read:
            self._matcher.consume_tokens(ids[self._read :])
            self._read = len(ids)

    def _refusal(self, cause: str) -> Refusal:
        cause = " ".join(cause.split())[:300].rstrip(".")
        problem = f"{self._label} is invalid, or asks for what llguidance cannot enforce: {cause}."
        return Refusal(problem, "Correct that part, or leave it out.", kind="bad-format")


def _require_small(schema: Any, label: str) -> None:
    values, branches = 0, 0
    pending = [schema]
    while pending:
        value = pending.pop()
        children = _children(value)
        pending += children
        values += len(children)
        if isinstance(value, dict) and ("$ref" in value or any(map(_holds_object, children))):
            branches += 1
        if values > MAX_VALUES or branches > MAX_BRANCHES:
            problem = (
                f"The schema in {label} is too large: the limits are {MAX_VALUES:,} values, "
                f"and {MAX_BRANCHES} objects that hold another or a $ref."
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


def _grammar(rule: dict[str, Any] | str) -> str:
    if isinstance(rule, str):
        return llguidance.LLMatcher.grammar_from_regex(rule)
    # A schema can ask llguidance to skip the keywords that it lacks, and the reply would then not match.
    strict: Any = {"lenient": False}
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(rule), defaults=JSON_STYLE, overrides=strict)
