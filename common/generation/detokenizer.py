"""From the tokens that a model writes to the text of its reply, up to the first stop string."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from .reply_parser import Parts, ReplyParser, start_of_partial

INCOMPLETE = "\ufffd"  # What a tokenizer gives for the first bytes of a character.
MOST_WAITING = 16  # Tokens held back for a character to end. Bytes that never make one must not pile up.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # In a byte-level vocabulary.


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

    def utf8(self, token: int) -> bytes:
        """The token's own bytes, which may be only part of a character."""
        text = self.alone(token)
        if INCOMPLETE not in text:
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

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
        is_unsettled = text.endswith(INCOMPLETE) or not text  # Marian shows a space only once a word follows it.
        if is_unsettled and len(self._waiting) < MOST_WAITING:
            return ""
        self._after, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """The text of any tokens that still wait for a character's last byte."""
        return self._speller.spell(self._waiting, self._after)


class Detokenizer:
    """One reply's text. It is put together a token at a time, streamed or not, so that both ways give the same.

    `keep_space` keeps a leading space, which a continuation needs. `strip` drops white space at both ends. With a
    `parser`, the text is the content alone, so a stop string cannot end the reasoning or a call.
    """

    def __init__(
        self,
        speller: Speller,
        stops: Sequence[str] = (),
        *,
        keep_space: bool = False,
        strip: bool = False,
        parser: ReplyParser | None = None,
    ) -> None:
        self._speller, self._stops, self._strip, self._parser = speller, stops, strip, parser
        self._stream = TextStream(speller, speller.lead if keep_space else [])
        self._shown: list[str] = []
        self._held = ""  # It may yet become a stop string.
        self._spaces: list[str] = []  # With `strip`, they are shown only if something follows them.
        self._has_met_stop = False  # In the text. A hidden token that is listed stops the reply too.
        self.stopped = False

    @property
    def thought(self) -> str:
        """The reasoning that the latest token added."""
        return self._parser.thought if self._parser else ""

    def add(self, token: int) -> str:
        """The new text that no later token can take back."""
        text = self._text_of(token)
        if self._parser:
            text = self._parser.add(token, text)
        text = self._before_any_stop(self._held + text)
        settled = len(text) if self.stopped else start_of_partial(text, self._stops)
        self._held = text[settled:]
        return self._show(text[:settled])

    def finish(self, *, is_cut: bool = False) -> str:
        """The whole text, with what was held back. `is_cut` says that a limit ended it."""
        rest = self._stream.rest()
        if self._parser:
            rest = self._parser.finish(rest, is_cut=is_cut)
        if not self._has_met_stop:
            self._show(self._before_any_stop(self._held + rest))
        return "".join(self._shown)

    def parts(self) -> Parts:
        """Call it after `finish`."""
        if self._parser is None:
            return Parts()
        parts = self._parser.parts()
        return Parts(parts.reasoning) if self.stopped else parts

    def each(self, ids: Sequence[int]) -> list[str]:
        """In place of `add`: the text of every token, hidden ones and those of a stop string too."""
        texts = []
        for token in ids:
            if self._speller.hides(token):
                texts.append(self._speller.alone(token))
            else:
                texts.append(self._stream.add(token))
        return texts

    def _text_of(self, token: int) -> str:
        if not self._speller.hides(token):
            return self._stream.add(token)
        special = self._speller.spell([token])
        if self._parser and self._parser.needs(special):
            return self._stream.add(token)
        self.stopped = special in self._stops
        return ""

    def _show(self, text: str) -> str:
        if self._strip:
            text = self._stripped(text)
        if text:
            self._shown.append(text)
        return text

    def _before_any_stop(self, text: str) -> str:
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.stopped = self._has_met_stop = True
        return text[: min(starts, default=None)]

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
