"""Prompt lookup: guesses a reply's next tokens from what followed the same n-gram earlier in the sequence."""

from collections import Counter

SIZES = (4, 3, 2)  # Of the n-grams that are looked up, best first.
LONGEST_MATCH = 8  # Longer matches are trusted no further.
MOST_TOKENS = 12
# What one more token in a pass costs, in decode steps. A draft runs on while its next token is likelier than this.
TOKEN_COST = 0.3


class Drafter:
    """It scores every guess against the real text, drafted or not, so it steps aside where guesses fail."""

    def __init__(self, history: list[int], prompt_tokens: int) -> None:
        self._history = history  # The sequence's own list, which grows.
        self._prompt_tokens = prompt_tokens
        self._seen = 0
        self._ends: dict[tuple[int, ...], int] = {}  # Where each n-gram last ended.
        self._source = 0  # The position of the token that is guessed next.
        self._matched = 0  # How many tokens before `_source` equal the latest ones. 0 is no guess.
        self._guesses: Counter[int] = Counter()  # This and the next are by `_matched`.
        self._hits: Counter[int] = Counter()

    def draft(self, batch_size: int) -> list[int]:
        """A draft takes a pass of its own, so the larger the batch that it holds up, the surer it must be."""
        while self._seen < len(self._history):
            self._observe()
        if not self._matched:
            return []
        count, chance = 0, self._hit_rate(self._matched)
        while count < MOST_TOKENS and chance >= TOKEN_COST * batch_size:
            count += 1
            chance *= self._hit_rate(self._matched + count)
        return self._history[self._source : self._source + count]

    def _hit_rate(self, matched: int) -> float:
        """With few guesses behind it, it leans on a prior that rises with the match's length."""
        matched = min(matched, LONGEST_MATCH)
        prior, weight = matched / (matched + 2), 2
        return (self._hits[matched] + weight * prior) / (self._guesses[matched] + weight)

    def _observe(self) -> None:
        if self._matched:
            self._score_guess(self._history[self._seen])
        self._seen = end = self._seen + 1
        for size in SIZES:
            if size > end:
                continue
            ngram = tuple(self._history[end - size : end])
            if end >= self._prompt_tokens and not self._matched and ngram in self._ends:
                self._source, self._matched = self._ends[ngram], size
            self._ends[ngram] = end

    def _score_guess(self, token: int) -> None:
        self._guesses[self._matched] += 1
        if token != self._history[self._source]:
            self._matched = 0
            return
        self._hits[self._matched] += 1
        self._source += 1
        self._matched = min(self._matched + 1, LONGEST_MATCH)
