"""Prompts that fit the model's input, whatever the length of the context."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from common.vocab import control_token_ids, encode_text

from . import passages

# A model input, so the wording is exact.
HOW_TO_REFUSE = (
    "If the context does not answer the question, reply exactly: 'I am sorry but I don't have any information on that'."
)
SYSTEM_PROMPT = (
    "You are Teapot, an open-source AI assistant optimized for low-end devices, providing short, accurate responses "
    f"without hallucinating while excelling at information extraction and text summarization. {HOW_TO_REFUSE}"
)


@dataclass
class Prompt:
    ids: list[int]
    kept: list[passages.Chunk] | None = None  # None when the whole context fits.


class Prompter:
    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer, self.limit = tokenizer, limit
        self._control_ids = control_token_ids(tokenizer)

    def encode(self, text: str) -> list[int]:
        return [*encode_text(self.tokenizer, text, self._control_ids), self.tokenizer.eos_token_id]

    def keep_end(self, text: str, warnings: list[str]) -> Prompt:
        ids = self.encode(text)
        if len(ids) > self.limit:
            warnings.append(
                f"The prompt has {len(ids):,} tokens, so it was cut to its last {self.limit}. "
                "Send {context, question} to keep the parts that matter."
            )
        return Prompt(ids[-self.limit :])


class Context:
    """One request's documents. They are chunked at most once, however many questions are asked."""

    def __init__(self, prompter: Prompter, documents: Sequence[str], system_prompt: str) -> None:
        self.prompter, self.documents, self.system_prompt = prompter, documents, system_prompt
        self._too_long = False

    def ask(self, question: str, label: str) -> Prompt:
        limit = self.prompter.limit
        if not self._too_long and len(ids := self._encode(self.documents, question)) <= limit:
            return Prompt(ids)
        self._too_long = True
        fixed = len(self._encode([], question))
        kept = self._index(limit - fixed).best(question, limit - fixed) if fixed < limit else []
        while kept:  # A chunk may take a token more in its new surroundings.
            merged = passages.merge(kept, self.documents)
            if len(ids := self._encode([self.text(chunk) for chunk in merged], question)) <= limit:
                return Prompt(ids, merged)
            kept.pop()
        raise ValueError(
            f"{label} and system_prompt take {fixed:,} of the model's {limit} tokens, which leaves no room for the "
            "context. They are never cut, so shorten them."
        )

    def text(self, chunk: passages.Chunk) -> str:
        return self.documents[chunk.document][chunk.start : chunk.end]

    def _encode(self, documents: Sequence[str], question: str) -> list[int]:
        context = "\n".join(documents)
        return self.prompter.encode(f"{context}\n{self.system_prompt}\n{question}\n")

    def _index(self, budget: int) -> passages.Index:
        # A long question leaves little room, and the chunks must be small enough for it.
        return self._usual_index if budget >= 2 * passages.MAX_CHUNK_TOKENS else self._new_index(max(1, budget // 2))

    @cached_property
    def _usual_index(self) -> passages.Index:
        return self._new_index(passages.MAX_CHUNK_TOKENS)

    def _new_index(self, chunk_tokens: int) -> passages.Index:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        offsets = self.prompter.tokenizer(list(self.documents), **options)["offset_mapping"]
        chunks = [
            chunk
            for number, text in enumerate(self.documents)
            for chunk in passages.split(number, text, offsets[number], chunk_tokens)
        ]
        return passages.Index(self.documents, chunks)
