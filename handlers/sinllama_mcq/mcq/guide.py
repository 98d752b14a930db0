"""Holds a generation to the grammar, and ends each part in time for the rest to fit in `max_new_tokens`."""

from collections.abc import Collection
from typing import Any

import llguidance
import torch

from common.errors import Fault
from common.generation.grammar import allowed_tokens, keep_only, token_table

from .grammar import Progress, grammar
from .labels import LETTERS

PARTS = ("the question", *(f"option {letter}" for letter in LETTERS))
LABEL_TOKENS = len("\n(A) ")
SPARE_TOKENS = 6  # To finish a character that spans tokens, and to get past being the same as another option.
ANSWER_TOKENS = len(" (A)\n\n") + 1
LIMITS = llguidance.LLParserLimits(step_lexer_fuel=20_000_000, initial_lexer_fuel=20_000_000)  # Exclusions are costly.


class Vocabulary:
    """The tokenizer as llguidance sees it. Takes a second to build, and serves every request."""

    def __init__(self, tokenizer: Any, rows: int, ends: Collection[int]) -> None:
        self.tokens = token_table(tokenizer, rows, ends)
        small = [bytes([byte]) for byte in range(0xC0) if byte >= 0x80 or chr(byte).isalnum()]
        self.small_steps = [self.tokens.tokenize_bytes(each)[0] for each in small]
        ending = Progress(part=len(LETTERS)).endings()[0].encode()
        last = max(len(self.tokens.tokenize_bytes(ending[start:])) for start in range(len(ending))) + 1
        # What it takes to end each part, at most.
        self.costs = [SPARE_TOKENS + LABEL_TOKENS] * len(LETTERS) + [SPARE_TOKENS + last + ANSWER_TOKENS]
        self.fewest_tokens = sum(self.costs) + len(PARTS)


class Guide:
    """One generation's state. Call it with the ids so far, and it masks the next token's scores."""

    def __init__(self, vocabulary: Vocabulary, max_new_tokens: int) -> None:
        self.vocabulary = vocabulary
        self.tokens = vocabulary.tokens
        self.max_new_tokens = max_new_tokens
        # Each option is guaranteed this many tokens. The question, and options that need more, may take the rest.
        self.share = 1 + (max_new_tokens - vocabulary.fewest_tokens) // 8
        self.progress = Progress()
        self.matcher = self._matcher([])
        self.forced: list[int] = []
        self.cut: list[str] = []  # The parts that the model had not finished when they were ended.

    def __call__(self, ids: list[int], scores: torch.Tensor) -> None:
        written = self.tokens.decode_bytes(ids)
        self._advance(ids, written)
        late = self.max_new_tokens - len(ids) <= self._reserve()
        if late and not self.forced:
            self.forced = self._ending(written)
        if self.forced:
            scores.fill_(-torch.inf)
            scores[self.forced.pop(0)] = 0
            return
        allowed = allowed_tokens(self.matcher)
        if self.matcher.is_error():
            # Its own message quotes the text.
            raise Fault("llguidance could not follow the grammar.", "Try another seed, or set constrain to never.")
        if late:  # The part cannot end here, so take the shortest way on.
            small = torch.zeros_like(allowed)
            small[self.vocabulary.small_steps] = True
            if (small & allowed).any():
                allowed &= small
        keep_only(scores, allowed)

    def _advance(self, ids: list[int], written: bytes) -> None:
        text = written.decode(errors="ignore")  # The last character may be incomplete.
        progress = Progress.of(text)
        if progress.part == self.progress.part:
            self.matcher.consume_tokens(ids[-1:])
            return
        room = self.max_new_tokens - len(ids) - ANSWER_TOKENS
        self.progress = progress
        self.matcher = self._matcher([option for option in progress.options if len(option.encode()) <= room])
        part_start = len(text[: progress.start].encode())
        self.matcher.consume_tokens(self.tokens.tokenize_bytes(written[part_start:]))

    def _matcher(self, answers: list[str]) -> Any:
        return llguidance.LLMatcher(self.tokens, grammar(self.progress, answers), log_level=0, limits=LIMITS)

    def _reserve(self) -> int:
        """The tokens to keep for ending this part and writing the later ones."""
        costs = self.vocabulary.costs[self.progress.part :]
        return sum(costs) + self.share * max(0, len(costs) - 1)

    def _ending(self, written: bytes) -> list[int]:
        """The tokens that end this part now, going on with any ending that the model began. Empty if it cannot."""
        splits = []  # How many bytes of an ending are written already, and that ending.
        for ending in map(str.encode, self.progress.endings()):
            splits += [(at, ending) for at in range(len(ending)) if written.endswith(ending[:at])]
        for at, ending in sorted(splits, key=lambda split: -split[0]):
            tokens: list[int] = self.tokens.tokenize_bytes(ending[at:])
            if self.matcher.validate_tokens(tokens) == len(tokens):
                if at < 2 and not written.endswith(b"\n"):
                    self.cut.append(PARTS[self.progress.part])
                return tokens
        return []
