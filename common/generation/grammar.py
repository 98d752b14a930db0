"""Holds a generation to a format or to valid calls, with llguidance."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import llguidance
import llguidance.hf
import torch

from ..errors import Refusal
from .schemas import PARSER_LIMITS, split_at_special, unenforceable

__all__ = ["allowed_tokens", "keep_only", "token_table"]

LIMITS = llguidance.LLParserLimits(**PARSER_LIMITS)
# Masks are made between the steps that all requests share, so a reply has this much CPU time for them.
SECONDS_A_REPLY = 1.0
SECONDS_A_TOKEN = 0.05


def token_table(tokenizer: Any, rows: int, ends: Collection[int]) -> llguidance.LLTokenizer:
    """The tokenizer as llguidance sees it. Takes a second to build, and serves every request."""
    return llguidance.hf.from_tokenizer(tokenizer, n_vocab=max(rows, len(tokenizer)), eos_token=sorted(ends))


def allowed_tokens(matcher: llguidance.LLMatcher) -> torch.Tensor:
    """Whether each token may come next."""
    return torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8).bool()


def keep_only(scores: torch.Tensor, allowed: torch.Tensor) -> None:
    scores.masked_fill_(~allowed[: len(scores)].to(scores.device), -torch.inf)


class Constraint:
    """One sequence's grammar state, used as `Job.format`. The reply's parser switches it on and off.

    `grammars` may have a "format", "calls" and "think", which opens the reasoning. They are alternatives, each with its
    own matcher, since in one grammar the greedy lexer would drop a branch that begins as another does.
    """

    def __init__(
        self, tokens: llguidance.LLTokenizer, grammars: Mapping[str, str], special: Mapping[str, int], label: str
    ) -> None:
        self._tokens, self._special, self._label = tokens, special, label
        self._matchers = {name: self._compile(grammar) for name, grammar in grammars.items()}
        self._line_breaks = [tokens.tokenize_str(text)[0] for text in ("\n", "\n\n")]
        self._live: list[llguidance.LLMatcher] = []  # Those that the reply still matches. None while it is free.
        self._read = 0
        self._skippable = 0  # Line breaks that may yet come before the grammar's first token.
        self._may_end = True
        self._seconds = 0.0

    def begin(self, read: int, *, may_think: bool = False, may_skip_lines: bool = False) -> None:
        """Hold what follows the reply's first `read` tokens."""
        self._read, self._skippable = read, 2 if may_skip_lines else 0
        self._live = [matcher for name, matcher in self._matchers.items() if may_think or name != "think"]
        for matcher in self._live:
            matcher.reset()

    def take(self, text: str) -> bool:
        """Count the text as written, if the grammar allows it."""
        ids: list[int] = []
        for item in split_at_special(text, self._special):
            ids += [item] if isinstance(item, int) else self._tokens.tokenize_str(item)
        return not ids or self._advance(ids)

    def pause(self, *, may_end: bool) -> None:
        self._live, self._may_end = [], may_end

    def __call__(self, ids: list[int], scores: torch.Tensor) -> None:
        if not self._live:
            if not self._may_end:
                scores[[end for end in self._tokens.eos_tokens if end < len(scores)]] = -torch.inf
            return
        self._require_time(len(ids))
        with self._timed():
            self._catch_up(ids)
            allowed, *others = map(allowed_tokens, self._live)
        self._require_no_error()  # Else it would allow only the end of the text.
        for other in others:
            allowed |= other
        if self._skippable:
            allowed[self._line_breaks] = True
        keep_only(scores, allowed)

    def forced(self, ids: list[int]) -> list[int]:
        """The tokens that spell what must follow `ids`, as far as the grammar leaves no choice."""
        self._catch_up(ids)
        if len(self._live) != 1 or self._skippable:
            return []
        with self._timed():
            return self._live[0].compute_ff_tokens()

    def may_be_call(self, ids: list[int]) -> bool:
        self._catch_up(ids)
        return self._matchers["calls"] in self._live

    def warnings(self, ids: list[int], finish_reason: str) -> list[str]:
        """Warn if a limit cut the reply before it matched its format."""
        self._catch_up(ids)
        self._require_no_error()
        matcher = self._matchers.get("format")
        if matcher is None or finish_reason == "stop" or (matcher in self._live and matcher.is_stopped()):
            return []
        cause = "max_new_tokens" if finish_reason == "length" else "the time limit"
        return [f"The reply was cut short by {cause}, so it may not match {self._label}."]

    def require_match(self, text: str) -> None:
        """Refuse a reply that a stop string ended too early, since its `finish_reason` would say it is complete."""
        matcher = self._matchers.get("format")
        if matcher is None:
            return
        matcher.reset()
        matcher.consume_tokens(self._tokens.tokenize_str(text))
        if not matcher.is_accepting():
            problem = f"A stop string ended the reply before it matched {self._label}."
            raise Refusal(problem, "Leave stop out: the format ends the reply by itself.", kind="bad-format")

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # Some rules compile, and then allow no first token.
        if matcher.is_error():
            raise unenforceable(self._label, matcher.get_error())
        return matcher

    def _catch_up(self, ids: list[int]) -> None:
        if not self._live:
            return
        for token in ids[self._read :]:
            if self._skippable and token in self._line_breaks:
                self._skippable -= 1
            elif not self._advance([token]):
                self._require_no_error()
                raise unenforceable(self._label, f"it does not allow the token {token}")
        self._read = len(ids)

    def _advance(self, ids: list[int]) -> bool:
        matching = [matcher for matcher in self._live if matcher.validate_tokens(ids) == len(ids)]
        for matcher in matching:
            matcher.consume_tokens(ids)
        if matching:
            self._live, self._skippable = matching, 0
        return bool(matching)

    def _require_no_error(self) -> None:
        for matcher in self._live:
            if matcher.is_error():
                raise unenforceable(self._label, matcher.get_error())

    def _require_time(self, written: int) -> None:
        if self._seconds > SECONDS_A_REPLY + SECONDS_A_TOKEN * written:
            problem = (
                f"{self._label} is too complex: following it takes over {SECONDS_A_REPLY:g} s "
                f"and {SECONDS_A_TOKEN:g} s a token, which is the limit."
            )
            raise Refusal(problem, "Send fewer or simpler patterns.", kind="too-large")

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._seconds += time.thread_time() - started
