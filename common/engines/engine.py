"""What a scheduler asks of an engine, which knows caches and tensors, and nothing of requests or sampling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..errors import Fault

__all__ = ["Engine", "Prompt", "Unsupported"]


@dataclass(eq=False)
class Prompt:
    """One sequence as an engine sees it. The object itself is the key to its cache."""

    ids: list[int]
    most_tokens: int  # With all that may be written after it.
    media: Callable[[], Mapping[str, Any]] | None = None
    adapters: tuple[str, ...] | None = None
    cache_scope: str | None = None  # It may share its keys and values with prompts of the same scope. None: with none.

    def check(self) -> None:
        """Raises once nobody waits for it. Call it between the parts of long work."""


class Engine(Protocol):
    """Only the scheduler's thread calls it. Scores are float32, and the scheduler may change them."""

    def has_room(self) -> bool:
        """Whether another prompt may join those that it holds. The scheduler keeps the token budget."""

    def admit(self, prompt: Prompt) -> torch.Tensor | None:
        """Read a prompt, and return its first token's scores, or None if those take a step. If it raises, it holds
        nothing of the prompt."""

    def step(self, tokens: Mapping[Prompt, int]) -> Mapping[Prompt, torch.Tensor]:
        """Append a token to each prompt that it holds, and return the scores of the next."""

    def release(self, prompt: Prompt) -> None:
        """Free a prompt's cache. It must work after a step that failed, too."""


class Unsupported(Fault):
    """A faster engine cannot run this model, so plain torch must."""

    kind = "unsupported"
