"""What a handler asks a model to generate, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch

from ..generation import sampling
from ..generation.reply_parser import Parts
from ..request import GenerationRequest

if TYPE_CHECKING:
    from ..generation.detokenizer import Detokenizer
    from ..generation.grammar import Constraint

FinishReason = Literal["stop", "length", "time_limit"]


@dataclass
class Job:
    """One sequence to generate. `constrain` and `stop` are given the ids generated so far."""

    request: GenerationRequest
    prompt_ids: list[int]
    min_p: float = 0.0
    no_repeat_ngram_size: int = 0
    constrain: Callable[[list[int], torch.Tensor], None] | None = None  # Masks the next token's scores in place.
    stop: Callable[[list[int]], bool] | None = None
    top_k: int = 0
    logprobs: int | None = None  # Record each choice, with this many of the likeliest tokens.
    media: Callable[[], Mapping[str, Any]] | None = None  # The model's other inputs. Called at prefill.
    adapters: tuple[str, ...] | None = None  # The attached adapters to use. None: those already on.
    frequency_penalty: float = 0.0  # This and the next are OpenAI's, and count only the tokens that were written.
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # No end-of-text token comes before this many.
    ignore_eos: bool = False  # An end-of-text token is written like any other, unless it completes `format`.
    prompt_logprobs: int | None = None  # Like `logprobs`, for the prompt's tokens.
    forced_first: int | None = None  # The first token to write, such as a language's, in place of the checkpoint's.
    # A `Responder` sets these two.
    format: "Constraint | None" = None
    detokenizer: "Callable[[], Detokenizer] | None" = None

    @property
    def most_tokens(self) -> int:
        return len(self.prompt_ids) + self.request.max_new_tokens

    def note_time_limit(self) -> None:
        request = self.request
        if not request.progress.timed_out:  # Several jobs may share a request.
            request.warnings.append("Generation was cut at the time limit (REQUEST_TIME_LIMIT).")
        request.progress.timed_out = True


@dataclass
class Completion:
    ids: list[int]  # The new tokens, without the end-of-text token.
    finish_reason: FinishReason
    prompt_tokens: int
    choices: list[sampling.Choice] = field(default_factory=list)  # With `Job.logprobs`. The end-of-text token too.
    text: str = ""  # With `Job.detokenizer`.
    at_stop_string: bool = False
    parts: Parts = field(default_factory=Parts)  # Its reasoning and calls, which `text` then leaves out.
    # With `Job.prompt_logprobs`: one for each of the prompt's tokens but the first.
    prompt_choices: list[sampling.Choice] = field(default_factory=list)

    def report(self) -> dict[str, Any]:
        """The keys of `GENERATION_REPLY`."""
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.ids)}
        return {"finish_reason": self.finish_reason, "usage": usage}
