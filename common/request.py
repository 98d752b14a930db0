"""The base classes of a handler's request."""

import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from .errors import Refusal
from .fields import field, specs

__all__ = ["GenerationRequest", "Request"]


@dataclass(kw_only=True)
class Request:
    """One item of a request. Subclasses declare its fields, and check them together in `__post_init__`."""

    ignored: ClassVar[tuple[str, ...]] = ()  # Fields that clients send and that draw no warning.
    refuses_stream: ClassVar[bool] = False  # Under the platform's server. Else `stream: true` only draws a warning.

    warnings: list[str] = dataclasses.field(default_factory=list, init=False)  # Copied into the reply.
    deadline: float = dataclasses.field(default=math.inf, init=False)  # On the clock of `time.monotonic`.
    sent_fields: frozenset[str] = dataclasses.field(default=frozenset(), init=False)  # Not from a variable or default.

    @classmethod
    def bare_field(cls, value: Any, others: Mapping[str, Any]) -> str | None:
        """The field that `inputs` stands for when it is not an object. `others` are the fields sent beside it."""
        for spec in specs(cls):
            if spec.bare:
                return spec.name
        return None

    def require_time(self, work: str, fix: str = "Send less.") -> None:
        """Call this between the steps of any long `work`, such as "Decoding the images"."""
        if time.monotonic() > self.deadline:
            raise Refusal(f"{work} took longer than REQUEST_TIME_LIMIT.", fix, kind="time-limit")


@dataclass
class Progress:
    """How far the scheduler got with a request's jobs."""

    has_begun: bool = False  # A token was chosen for one of them.
    timed_out: bool = False
    queued_seconds: float = 0.0  # The longest that one waited for its turn.
    adapters: set[str] = dataclasses.field(default_factory=set)  # What they ran with, as the metrics label it.


@dataclass(kw_only=True)
class GenerationRequest(Request):
    """The fields of every handler that generates text. Subclasses may give them other defaults."""

    max_new_tokens: int = field(256, "Most tokens to write.", ge=1, env="MAX_NEW_TOKENS", limit="max_new_tokens_limit")
    temperature: float = field(0.0, "0 is greedy; higher is more random.", ge=0, le=100, env="TEMPERATURE")
    top_p: float = field(1.0, "Sample from the likeliest tokens that add up to this.", gt=0, le=1, env="TOP_P")
    repetition_penalty: float = field(
        1.0, "Above 1, discourages tokens already present.", ge=0.01, le=100, env="REPETITION_PENALTY"
    )
    seed: int | None = field(None, "Makes sampling repeatable.", ge=-(2**63), le=2**64 - 1, env="SEED")

    # Requests with the same scope share the prefix cache, and one with None shares nothing. `Endpoint` sets it.
    cache_scope: str | None = dataclasses.field(default=None, init=False)
    progress: Progress = dataclasses.field(default_factory=Progress, init=False)
