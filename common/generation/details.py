"""Tokens with their log-probabilities, as a reply's `details` lists them."""

from collections.abc import Sequence
from typing import Any

from .detokenizer import Detokenizer, Speller, TextStream
from .sampling import Choice

Entry = dict[str, Any]


class Details:
    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._spellings: dict[int, tuple[str, bytes]] = {}  # A long prompt's likeliest tokens are mostly the same few.

    def written(self, choices: Sequence[Choice], detokenizer: Detokenizer) -> dict[str, Any]:
        """`tokens`, and `top_tokens` if they were recorded."""
        texts = detokenizer.each([choice.token for choice in choices])
        listed: dict[str, Any] = {"tokens": self._chosen(choices, texts)}
        if any(choice.likeliest for choice in choices):
            listed["top_tokens"] = [self.likeliest(choice) for choice in choices]
        return listed

    def prefill(self, first: int, choices: Sequence[Choice]) -> dict[str, Any]:
        """The same for a prompt, whose `first` token has no score. The texts join to the prompt."""
        stream = TextStream(self._speller, [])
        opening = self._entry(first, None) | {"text": stream.add(first)}
        entries = [opening, *self._chosen(choices, [stream.add(choice.token) for choice in choices])]
        entries[-1]["text"] += stream.rest()
        listed: dict[str, Any] = {"prefill": entries}
        if any(choice.likeliest for choice in choices):
            listed["prefill_top_tokens"] = [[], *map(self.likeliest, choices)]
        return listed

    def likeliest(self, choice: Choice) -> list[Entry]:
        return [self._entry(token, logprob) for token, logprob in choice.likeliest.items()]

    def _chosen(self, choices: Sequence[Choice], texts: list[str]) -> list[Entry]:
        pairs = zip(choices, texts, strict=True)
        return [self._entry(choice.token, choice.logprob) | {"text": text} for choice, text in pairs]

    def _entry(self, token: int, logprob: float | None) -> Entry:
        if token not in self._spellings:
            self._spellings[token] = self._speller.alone(token), self._speller.utf8(token)
        text, utf8 = self._spellings[token]
        special = token in self._speller.special
        return {"id": token, "text": text, "logprob": logprob, "special": special, "bytes": list(utf8)}
