"""What a scheduler asks of an engine, which knows caches and tensors, and nothing of requests or sampling."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from ..errors import Fault

__all__ = ["AppendingEngine", "Engine", "Prompt", "Unsupported"]

MOST_SCORED = 128  # Prompt tokens that are scored in one pass, since each takes a vocabulary's worth of memory.


@dataclass(eq=False)
class Prompt:
    """One sequence as an engine sees it. The object itself is the key to its KV cache."""

    ids: list[int]
    most_tokens: int  # The prompt's length plus `max_new_tokens`.
    media: Callable[[], Mapping[str, Any]] | None = None
    adapters: tuple[str, ...] | None = None
    cache_scope: str | None = None  # Prompts of one scope share the prefix cache. None shares nothing.

    def check(self) -> None:
        """Raises once the job is cancelled or has timed out. Call it between the chunks of a long prefill."""


class Engine(Protocol):
    """Only the scheduler's thread calls it. Scores are float32, and the scheduler may change them."""

    def has_room(self) -> bool:
        """Whether another prompt may join the batch. The scheduler enforces the token budget."""

    def admit(self, prompt: Prompt) -> torch.Tensor | None:
        """Prefill a prompt, and return its first token's scores, or None if those need a decode step. If it raises,
        it must keep nothing of the prompt."""

    def step(self, tokens: Mapping[Prompt, int]) -> Mapping[Prompt, torch.Tensor]:
        """One decode step: append a token to each prompt, and return each one's next scores."""

    def release(self, prompt: Prompt) -> None:
        """Free a prompt's KV cache. It must work after a step that failed, too."""


@runtime_checkable
class AppendingEngine(Engine, Protocol):
    """Can append several tokens to one sequence, which gives chunked prefill, drafts and a prompt's logprobs.

    Its `step` gets only some of the sequences, and its caches grow as they are used, whatever `most_tokens` is.
    """

    chunk_tokens: int  # Prompt tokens to read between two steps: a multiple of 64.
    appends_exactly: bool  # Whether appended tokens lead to the same text as steps do.

    def open(self, prompt: Prompt) -> int | None:
        """Give a prompt a KV cache, and return how many of its ids the prefix cache has filled in. For a prompt that
        must be read whole, keep nothing and return None: it then goes to `admit`, and never to `append`."""

    def append(self, prompt: Prompt, ids: list[int], scored: int) -> torch.Tensor:
        """Returns the scores that follow each of the last `scored` ids, as [scored, vocabulary]. `scored` may be 0."""

    def rewind(self, prompt: Prompt, count: int) -> None:
        """Forget the last `count` tokens of the latest `append`."""

    def footprint(self, lengths: list[int]) -> int:
        """The tokens of KV cache that sequences of these lengths take together, padding included."""


@runtime_checkable
class ScoringEngine(Protocol):
    """Can score a prompt that must be read whole."""

    def score(self, prompt: Prompt, take: Callable[[Iterator[torch.Tensor]], None]) -> None:
        """Hands `take` the scores that follow each of the ids, and keeps nothing. It may raise `Unsupported`."""


class Unsupported(Fault):
    """A faster engine cannot run this model, so plain torch must."""

    kind = "unsupported"
