"""From the tokens that a model writes to its reply: the text, where a stop string ends it, and each token's details."""

from collections.abc import Sequence
from typing import Any

from ..generate import Completion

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


class ReplyText:
    """One reply. `keep_space` keeps the space that it opens with, as the continuation of a text must."""

    def __init__(self, speller: Speller, stops: Sequence[str] = (), *, keep_space: bool = False) -> None:
        self._speller, self._stops = speller, stops
        self._lead = speller.lead if keep_space else []
        self._stream = TextStream(speller, self._lead)
        self._longest = max(map(len, stops), default=0)
        self._tail = ""  # The end of the text so far, in which a stop string may have begun.
        self.stopped = False  # By a stop string.

    def has_stopped(self, ids: list[int]) -> bool:
        """A job's `stop`, which is called once for each new token."""
        if not self._stops:
            return False
        token = ids[-1]
        if self._speller.hides(token):
            self.stopped = self._speller.spell([token]) in self._stops
        else:
            self._tail = self._tail[-self._longest :] + self._stream.add(token)
            self.stopped = any(stop in self._tail for stop in self._stops)
        return self.stopped

    def reply(self, completion: Completion) -> dict[str, Any]:
        """`generated_text`, up to the first stop string, and the keys of `GENERATION_REPLY`."""
        shown = [token for token in completion.ids if not self._speller.hides(token)]
        text = self._speller.spell(shown, self._lead)
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if not starts:
            return {"generated_text": text, **completion.report()}
        self.stopped = True  # The stream may still have been holding it back.
        return {"generated_text": text[: min(starts)], **completion.report(), "finish_reason": "stop"}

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
