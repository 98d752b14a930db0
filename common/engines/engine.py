"""What a scheduler asks of an engine, which knows caches and tensors, and nothing of requests or sampling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..errors import Fault

__all__ = ["Engine", "Prompt", "Unsupported"]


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
        """One decode step: append a token to every admitted prompt, and return each one's next scores."""

    def release(self, prompt: Prompt) -> None:
        """Free a prompt's KV cache. It must work after a step that failed, too."""


class Unsupported(Fault):
    """A faster engine cannot run this model, so plain torch must."""

    kind = "unsupported"
