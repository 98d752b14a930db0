"""What this process's schedulers are doing, for a server's metrics and health. It needs no package."""

import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

NO_ADAPTER = "none"


@dataclass(eq=False)
class Meter:
    """One scheduler writes it, and any thread may read it."""

    waiting: int = 0  # Jobs that do not fit yet.
    running: int = 0  # Jobs that are decoded together.
    preemptions: int = 0  # Jobs that gave up their cache, to be rebuilt later.
    adapters: tuple[str, ...] = ()  # Those that a request may choose.
    prompt_tokens: Counter[str] = field(default_factory=Counter)  # This and the next are totals, by `label`.
    written_tokens: Counter[str] = field(default_factory=Counter)
    busy_since: float | None = None  # When the call into the model that is under way began, by `time.monotonic`.
    failure: str | None = None  # Why the model can never answer again.

    def label(self, chosen: Collection[str] | None) -> str:
        """For a job's adapters. It is made of the manifest's names alone, so no client can add to the labels."""
        names = [name for name in self.adapters if chosen is None or name in chosen]
        return "+".join(names) or NO_ADAPTER

    def forget_tokens(self) -> None:
        self.prompt_tokens.clear()
        self.written_tokens.clear()


METERS: weakref.WeakSet[Meter] = weakref.WeakSet()
