"""From the tokens that a model writes to its reply: the text, where a stop string ends it, and each token's details."""

from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

from ..engines.scheduler import Scheduler
from ..piece import Piece
from .job import Completion, Job

INCOMPLETE = "\ufffd"  # What a tokenizer gives for the first bytes of a character.
MOST_WAITING = 16  # Tokens held back for a character to end. Bytes that never make one must not pile up.


class Speller:
    """A tokenizer's way from ids to text. It serves every request."""

    def __init__(self, tokenizer: Any, *, keep_special: bool = False) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = frozenset(added | set(tokenizer.all_special_ids))
        # Many tokenizers drop the space that opens a text, but not one that follows these ids.
        self.lead: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def hides(self, token: int) -> bool:
        return token in self.special and not self._keep_special

    def spell(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that these ids add to those that they come after."""
        return self._decode([*after, *ids])[len(self._decode(after)) :]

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
        """What is left at the end, of a character that never got its last byte."""
        return self._speller.spell(self._waiting, self._after)


class SettledText:
    """The text that no later token can take back: none that may open a stop string, and none after one."""

    def __init__(self, speller: Speller, lead: Sequence[int], stops: Sequence[str], *, strip: bool) -> None:
        self._speller, self._stops, self._strip = speller, stops, strip
        self._stream = TextStream(speller, lead)
        self._held = ""  # It may yet become a stop string.
        self._spaces: list[str] = []  # With `strip`, they are shown only if something follows them.
        self._has_begun = False
        self.stopped = False

    def add(self, token: int) -> str:
        if self.stopped:
            return ""
        if self._speller.hides(token):
            if self._speller.spell([token]) in self._stops:
                self.stopped = True
            return ""
        text = self._before_any_stop(self._held + self._stream.add(token))
        settled = len(text) if self.stopped else self._start_of_partial_stop(text)
        self._held = text[settled:]
        return self._stripped(text[:settled])

    def rest(self) -> str:
        return self._stripped(self._before_any_stop(self._held + self._stream.rest()))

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
        if not self._strip:
            return text
        if not self._has_begun:
            text = text.lstrip()
        words = text.rstrip()
        if not words:
            self._spaces.append(text)
            return ""
        shown = "".join(self._spaces) + words
        self._spaces, self._has_begun = [text[len(words) :]], True
        return shown


class ReplyText:
    """One reply. It is put together a token at a time, streamed or not, so that both ways give the same text.

    `keep_space` keeps the space that it opens with, as the continuation of a text must. `strip` drops all around it.
    """

    def __init__(
        self, speller: Speller, stops: Sequence[str] = (), *, keep_space: bool = False, strip: bool = False
    ) -> None:
        self._speller = speller
        self._lead = speller.lead if keep_space else []
        self._settled = SettledText(speller, self._lead, stops, strip=strip)
        self._texts: list[str] = []  # One for each token.

    @property
    def stopped(self) -> bool:
        """By a stop string."""
        return self._settled.stopped

    def has_stopped(self, ids: list[int]) -> bool:
        """A job's `stop`, which is called once for each new token."""
        self._texts.append(self._settled.add(ids[-1]))
        return self.stopped

    def stream(self, scheduler: Scheduler, job: Job) -> Generator[Piece, None, Completion]:
        """Write a job whose `stop` is `has_stopped`. Closing the generator cancels it."""
        writing = scheduler.submit(job)
        try:
            for index, written in enumerate(writing):
                text = "" if written.is_end else self._texts[index]
                yield Piece(text, written.token, written.logprob, self._speller.hides(written.token))
        finally:
            writing.cancel()
        if self._rest:
            yield Piece(self._rest)
        return writing.result()

    def reply(self, completion: Completion) -> dict[str, Any]:
        """`generated_text`, up to the first stop string, and the keys of `GENERATION_REPLY`."""
        for token in completion.ids[len(self._texts) :]:  # Where the job has a `stop` of its own.
            self._texts.append(self._settled.add(token))
        reply = {"generated_text": "".join(self._texts) + self._rest, **completion.report()}
        if self.stopped:
            reply["finish_reason"] = "stop"
        return reply

    @cached_property
    def _rest(self) -> str:
        return self._settled.rest()

    def details(self, completion: Completion, seed: int | None) -> dict[str, Any]:
        """After `reply`: every token that was chosen, in text-generation-inference's form, which clients parse."""
        stream = TextStream(self._speller, self._lead)
        tokens, top_tokens = [], []
        for choice in completion.choices:
            entry = self._entry(choice.token, choice.logprob)
            if not self._speller.hides(choice.token):
                entry["text"] = stream.add(choice.token)
            tokens.append(entry)
            top_tokens.append([self._entry(token, logprob) for token, logprob in choice.likeliest.items()])

        reason = "length"  # That form has no name for the time limit.
        if self.stopped:
            reason = "stop_sequence"
        elif completion.finish_reason == "stop":
            reason = "eos_token"
        details = {
            "finish_reason": reason,
            "generated_tokens": len(tokens),
            "seed": seed,
            "prefill": [],
            "tokens": tokens,
        }
        if any(top_tokens):
            details["top_tokens"] = top_tokens
        return details

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._speller.spell([token], self._speller.lead)
        return {"id": token, "text": text, "logprob": logprob, "special": token in self._speller.special}
