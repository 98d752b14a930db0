"""Keeps a user's text literal: a control token in it, such as `</s>` or `<image>`, is read as its characters."""

import re
from collections.abc import Iterable
from typing import Any, cast

__all__ = ["LiteralText", "clip"]

MARK = "\ufdd0"  # A noncharacter: Unicode keeps it for a program's own use.
ZERO_WIDTH_SPACE = "\u200b"
TOOL_TAG = re.compile(r"</?tool_\w+>")
SLICE_CHARS = 16_384
TOKENS_A_CUT = 32  # Well over what cutting a text in two adds to its tokens.


class LiteralText:
    """A mark goes inside whatever could be a control token, so that no template, processor or tokenizer finds one.

    The tokenizer's normalizer drops the marks after control tokens are matched, so the model reads exactly what the
    user wrote, and a prompt is tokenised in one piece, as in training. A stubborn token is matched after normalising,
    or is an ordinary piece too. It gets a space that stays instead, of zero width if that is enough.

    The control tokens are the special ones, those that the chat `template` writes, and `also`.
    """

    def __init__(self, tokenizer: Any, *, template: object = "", also: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._normalizer = _teach_to_drop_marks(tokenizer)
        self._usual_mark = MARK if self._normalizer else ""

        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        controls = _control_tokens(tokenizer, str(template), also)
        # A tag that is plain text to the tokenizer, as `</tool_response>` is to Qwen2.5's, is as stubborn as any.
        plain_tags = set(TOOL_TAG.findall(str(template))) - controls.keys()
        openers = {token[0] for token in (*controls, *plain_tags)}
        self._opener = re.compile("|".join(map(re.escape, sorted(openers))) or "(?!)")

        marks = {token: self._mark_that_hides(token, index) for token, index in controls.items()}
        self._stubborn = {token: mark for token, mark in marks.items() if mark != self._usual_mark}
        # An added token that is only a word, such as `<b>`, must still be found.
        words = [token for token in added if token[:1] in openers and not _overlaps(token, controls)]
        self._other_marks = dict.fromkeys(words, "") | dict.fromkeys(plain_tags, ZERO_WIDTH_SPACE) | self._stubborn
        self._lengths = sorted({len(token) for token in self._other_marks}, reverse=True)

    def escape(self, text: str) -> str:
        """The text, safe to put into a prompt for this tokenizer."""
        escaped = self._opener.sub(self._marked, text.replace(MARK, ""))
        if self._stubborn and self._normalizer:
            # Normalising can make a control token of other characters, such as full-width ones.
            normalized = self._normalizer.normalize_str(escaped)
            if any(token in normalized for token in self._stubborn):
                return self._opener.sub(self._marked, normalized)
        return escaped

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, with none added."""
        return self.encode_prompt(self.escape(text))

    def encode_prompt(self, prompt: str) -> list[int]:
        """The ids of a prompt whose own control tokens count, and in which each user's text is escaped."""
        return list(self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False))

    def _marked(self, opener: re.Match[str]) -> str:
        for length in self._lengths:
            token = opener.string[opener.start() : opener.start() + length]
            if token in self._other_marks:
                return opener[0] + self._other_marks[token]
        return opener[0] + self._usual_mark

    def _mark_that_hides(self, token: str, index: int) -> str:
        for mark in (self._usual_mark, ZERO_WIDTH_SPACE, " "):
            if index not in self.encode_prompt(token[0] + mark + token[1:]):
                return mark
        return self._usual_mark  # It is a single character, or stands for those that the vocabulary lacks.


def clip(tokenizer: Any, text: str, most_tokens: int, *, from_end: bool = False) -> str:
    """The text, or else a start of it that already has over `most_tokens`. Call it before tokenising a user's text.

    A tokenizer takes some hundreds of bytes for each character, even when it truncates, so this counts in slices.
    """
    counted = 0
    for done in range(SLICE_CHARS, len(text), SLICE_CHARS):
        start = len(text) - done if from_end else done - SLICE_CHARS
        ids = tokenizer.encode(text[start : start + SLICE_CHARS], add_special_tokens=False, verbose=False)
        counted += max(0, len(ids) - TOKENS_A_CUT)
        if counted > most_tokens:
            return text[-done:] if from_end else text[:done]
    return text


def control_token_ids(tokenizer: Any) -> frozenset[int]:
    """The special tokens, less the unknown token, which ordinary text may give."""
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return frozenset((added | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id})


def _control_tokens(tokenizer: Any, template: str, also: Iterable[str]) -> dict[str, int]:
    ids = {*control_token_ids(tokenizer), tokenizer.unk_token_id, *tokenizer.convert_tokens_to_ids(list(also))}
    for index, token in tokenizer.added_tokens_decoder.items():
        if token.content.startswith(("<", "[")) and token.content in template:
            ids.add(index)
    return {tokenizer.convert_ids_to_tokens(index): index for index in ids - {None}}


def _overlaps(token: str, controls: Iterable[str]) -> bool:
    return any(control.startswith(token) or token.startswith(control) for control in controls)


def _teach_to_drop_marks(tokenizer: Any) -> Any:
    """The tokenizer's new normalizer, or None for a tokenizer written in Python, which has none."""
    from tokenizers import normalizers  # Here, since the platform's server and the tool import this module too.

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return None
    steps: list[Any] = [normalizers.Replace(MARK, "")]
    if isinstance(backend.normalizer, normalizers.Sequence):
        # Not nested, since llguidance reads the steps. The stubs do not know that a Sequence can be iterated.
        steps.extend(cast(Iterable[Any], backend.normalizer))
    elif backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    return backend.normalizer
