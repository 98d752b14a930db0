"""Prompts that fit the model's input, whatever the length of the context.

However many fields or batch items share a long text, it is tokenised once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from common.errors import Refusal
from common.literal import LiteralText
from common.media import Decoded
from common.request import Request

from .passages import Chunk, Documents, merge

# Prose has about four. A longer text that still fits is mostly blanks, or characters that the vocabulary lacks.
MAX_CHARACTERS_A_TOKEN = 16
KEPT_BYTES_A_CHARACTER = 100  # For a context's offsets and index, at most.


@dataclass
class Part:
    """The ids of one text in a long prompt. A class, since a list cannot be weakly referenced."""

    ids: list[int]  # Only the last, if it is over the model's limit.
    tokens: int


@dataclass
class Prompt:
    ids: list[int]  # The last ids, if the whole prompt is over the model's limit.
    tokens: int  # The length before that cut.
    kept: list[Chunk] = field(default_factory=list)  # Empty when the whole context fits.
    shared: list[object] = field(default_factory=list)  # Keeps the weak caches' entries alive.


class Prompter:
    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer = tokenizer
        self.limit = limit
        self.long_text = limit * MAX_CHARACTERS_A_TOKEN
        self._literal = LiteralText(tokenizer)
        # Weak, so that an entry lasts only as long as the prompts of the request that sent it.
        self._parts: WeakValueDictionary[str, Part] = WeakValueDictionary()
        self._documents: WeakValueDictionary[tuple[str, ...], Documents] = WeakValueDictionary()

    def encode(self, text: str) -> list[int]:
        return [*self._literal.encode(text), self.tokenizer.eos_token_id]

    def join(self, texts: Sequence[str], request: Request) -> Prompt:
        """The texts as one prompt. Only a long one is tokenised in parts, since a tokenizer may join their edges."""
        if sum(map(len, texts)) <= self.long_text:
            ids = self.encode("".join(texts))
            return Prompt(ids[-self.limit :], len(ids))
        parts = [self._part(text, request) for text in texts]
        ids = []
        for part in parts:
            ids += part.ids
        ids.append(self.tokenizer.eos_token_id)
        tokens = sum(part.tokens for part in parts) + 1
        return Prompt(ids[-self.limit :], tokens, shared=list(parts))

    def keep_end(self, text: str, request: Request) -> Prompt:
        prompt = self.join([text], request)
        if prompt.tokens > self.limit:
            request.warnings.append(
                f"The prompt has {prompt.tokens:,} tokens, so it was cut to its last {self.limit}. "
                "Send {context, question} to keep the parts that matter."
            )
        return prompt

    def documents(self, texts: Sequence[str]) -> Documents:
        key = tuple(texts)
        documents = self._documents.get(key)
        if documents is None:
            documents = self._documents[key] = Documents(self.tokenizer, key)
        return documents

    def _part(self, text: str, request: Request) -> Part:
        part = self._parts.get(text)
        if part is None:
            request.require_time("Reading the text")
            ids = self._literal.encode(text)
            part = self._parts[text] = Part(ids[-self.limit :], len(ids))
        return part


class Context:
    """One item's documents and system prompt, of which any number of questions may be asked."""

    def __init__(self, prompter: Prompter, documents: Sequence[str], system_prompt: str, request: Request) -> None:
        self.prompter = prompter
        self.documents = prompter.documents(documents)
        # For the batch's later items, while there is room: the contexts of one batch could take gigabytes.
        size = KEPT_BYTES_A_CHARACTER * len(self.documents.joined)
        self._kept: Decoded[object] = Decoded(self.documents, size, lambda: None)
        self.request = request
        self._system_line = f"\n{system_prompt}"
        self._too_long = False

    def ask(self, question: str, label: str) -> Prompt:
        ending = [self._system_line, f"\n{question}\n"]
        prompt = self._with_everything(ending) or self._with_the_best(ending, question, label)
        prompt.shared.append(self._kept)
        return prompt

    def _with_everything(self, ending: list[str]) -> Prompt | None:
        limit, whole = self.prompter.limit, self.documents.joined
        if len(whole) > self.prompter.long_text and self.documents.count_tokens(self.request) > limit:
            self._too_long = True
        if self._too_long:
            return None
        prompt = self.prompter.join([whole, *ending], self.request)
        if prompt.tokens > limit:
            self._too_long = True
            return None
        return prompt

    def _with_the_best(self, ending: list[str], question: str, label: str) -> Prompt:
        limit = self.prompter.limit
        fixed = self.prompter.join(ending, self.request)
        budget = limit - fixed.tokens
        kept = []
        if budget > 0:
            kept = self.documents.index(budget, self.request).best(question, budget)
        while kept:  # A chunk may take a token more in its new surroundings.
            self.request.require_time("Reading the context")
            merged = merge(kept, self.documents.texts)
            prompt = self.prompter.join([*self._lines(kept, merged), *ending], self.request)
            if prompt.tokens <= limit:
                prompt.kept = merged
                return prompt
            kept.pop()
        raise Refusal(
            f"{label} and system_prompt take {fixed.tokens:,} of the model's {limit} tokens, which leaves no room for "
            "the context.",
            "They are never cut, so shorten them.",
            kind="too-long",
        )

    def _lines(self, kept: list[Chunk], merged: list[Chunk]) -> list[str]:
        chunks = merged
        if sum(chunk.end - chunk.start for chunk in merged) > self.prompter.long_text:
            chunks = sorted(kept)  # Other questions keep other neighbours, and can share only the single chunks.
        first, *later = map(self.documents.text, chunks)
        return [first, *(f"\n{text}" for text in later)]
