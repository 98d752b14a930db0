"""From the tokens that a model writes to the text of its reply, up to the first stop string."""

from collections.abc import Sequence
from typing import Any

INCOMPLETE = "\ufffd"  # What a tokenizer gives for the first bytes of a character.
MOST_WAITING = 16  # Tokens held back for a character to end. Bytes that never make one must not pile up.


class Speller:
    """Decodes ids to text. All requests share one."""

    def __init__(self, tokenizer: Any, *, keep_special: bool = False) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = frozenset(added | set(tokenizer.all_special_ids))
        # Many tokenizers drop the space that opens a text, but not one that follows these ids.
        self.lead: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def hides(self, token: int) -> bool:
        return token in self.special and not self._keep_special

    def spell(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add when they follow `after`."""
        return self._decode([*after, *ids])[len(self._decode(after)) :]

    def alone(self, token: int) -> str:
        return self.spell([token], self.lead)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))


class TextStream:
    """The text that each token adds, at a fixed cost a token.

    tokenizers' own `DecodeStream` decodes a run of broken bytes again for each new one, and needs a Rust tokenizer.
    """

    def __init__(self, speller: Speller, after: Sequence[int]) -> None:
        self._speller, self._after = speller, after
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """Empty while a character is incomplete. The token that ends it gets all of it."""
        self._waiting.append(token)
        text = self._speller.spell(self._waiting, self._after)
        if text.endswith(INCOMPLETE) and len(self._waiting) < MOST_WAITING:
            return ""
        self._after, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """The text of any tokens that still wait for a character's last byte."""
        return self._speller.spell(self._waiting, self._after)


class Detokenizer:
    """One reply's text. It is put together a token at a time, streamed or not, so that both ways give the same.

    `keep_space` keeps a leading space, which a continuation needs. `strip` drops white space at both ends.
    """

    def __init__(
        self, speller: Speller, stops: Sequence[str] = (), *, keep_space: bool = False, strip: bool = False
    ) -> None:
        self._speller, self._stops, self._strip = speller, stops, strip
        self._stream = TextStream(speller, speller.lead if keep_space else [])
        self._shown: list[str] = []
        self._held = ""  # It may yet become a stop string.
        self._spaces: list[str] = []  # With `strip`, they are shown only if something follows them.
        self.stopped = False

    def add(self, token: int) -> str:
        """The new text that no later token can take back."""
        if self._speller.hides(token):
            self.stopped = self._speller.spell([token]) in self._stops
            return ""
        text = self._before_any_stop(self._held + self._stream.add(token))
        settled = len(text) if self.stopped else self._start_of_partial_stop(text)
        self._held = text[settled:]
        return self._show(text[:settled])

    def finish(self) -> str:
        """The whole text, with what was held back."""
        self._show(self._before_any_stop(self._held + self._stream.rest()))
        return "".join(self._shown)

    def each(self, ids: Sequence[int]) -> list[str]:
        """In place of `add`: the text of every token, hidden ones and those of a stop string too."""
        texts = []
        for token in ids:
            if self._speller.hides(token):
                texts.append(self._speller.alone(token))
            else:
                texts.append(self._stream.add(token))
        return texts

    def _show(self, text: str) -> str:
        if self._strip:
            text = self._stripped(text)
        if text:
            self._shown.append(text)
        return text

    def _before_any_stop(self, text: str) -> str:
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.stopped = True
        return text[: min(starts, default=None)]

    def _start_of_partial_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _stripped(self, text: str) -> str:
        if not self._shown:
            text = text.lstrip()
        words = text.rstrip()
        if not words:
            self._spaces.append(text)
            return ""
        shown = "".join(self._spaces) + words
        self._spaces = [text[len(words) :]]
        return shown
