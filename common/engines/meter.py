"""What this process's schedulers are doing, for a server's metrics and health. It needs no package."""

import weakref
from dataclasses import dataclass


@dataclass(eq=False)
class Meter:
    """One scheduler writes it, and any thread may read it."""

    waiting: int = 0  # Jobs that do not fit yet.
    running: int = 0  # Jobs that are decoded together.
    prompt_tokens: int = 0  # This and the next are totals since start-up.
    written_tokens: int = 0
    busy_since: float | None = None  # When the call into the model that is under way began, by `time.monotonic`.
    failure: str | None = None  # Why the model can never answer again.


METERS: weakref.WeakSet[Meter] = weakref.WeakSet()
