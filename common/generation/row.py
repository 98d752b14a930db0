"""One job's sampler, which is the same on every engine."""

import time
from collections.abc import Collection

import torch

from ..errors import Refusal
from . import sampling
from .job import Completion, FinishReason, Job
from .token_rules import TokenRules


class Row:
    """Chooses one job's tokens, by its own parameters and seed, and knows when it has ended."""

    def __init__(self, job: Job, ends: Collection[int], history: list[int], rules: TokenRules | None = None) -> None:
        self.job = job
        self.ends = ends
        self.history = list(history)
        self.rules = rules or TokenRules()
        self.ids: list[int] = []
        self.choices: list[sampling.Choice] = []
        self.finish_reason: FinishReason | None = None
        self.generator: torch.Generator | None = None

    def advance(self, scores: torch.Tensor) -> int:
        """Pick the next token from its scores, which are changed in place."""
        token = self._choose_and_record(scores)
        if token is None:
            problem = "The reply cannot go on, since its format and the bans on repeats rule out every token."
            raise Refusal(problem, "Loosen the format, or no_repeat_ngram_size.", kind="no-token")
        self.job.request.progress.has_begun = True
        if token in self.ends:
            self.finish_reason = "stop"
            return token

        self.ids.append(token)
        self.history.append(token)
        if self.job.stop and self.job.stop(self.ids):
            self.finish_reason = "stop"
        elif len(self.ids) >= self.job.request.max_new_tokens:
            self.finish_reason = "length"
        else:
            self.out_of_time()
        return token

    def out_of_time(self) -> bool:
        """Whether the deadline has passed, which finishes the row."""
        if time.monotonic() <= self.job.request.deadline:
            return False
        self.finish_reason = "time_limit"
        request = self.job.request
        if not request.progress.timed_out:  # Several jobs may share a request.
            request.warnings.append("Generation was cut at the time limit (REQUEST_TIME_LIMIT).")
        request.progress.timed_out = True
        return True

    def completion(self) -> Completion:
        return Completion(self.ids, self.finish_reason or "length", len(self.job.prompt_ids), self.choices)

    def _choose_and_record(self, scores: torch.Tensor) -> int | None:
        if self.job.logprobs is None:
            return self._choose(scores)
        logprobs = scores.float().log_softmax(-1)  # First, since choosing changes the scores.
        token = self._choose(scores)
        if token is not None:
            self.choices.append(sampling.Choice.of(token, logprobs, self.job.logprobs))
        return token

    def _choose(self, scores: torch.Tensor) -> int | None:
        job, request = self.job, self.job.request
        sampling.penalize(scores, self.history, request.repetition_penalty)
        if job.no_repeat_ngram_size:
            sampling.ban(scores, sampling.repeating_tokens(self.history, job.no_repeat_ngram_size))
        self.rules.apply(scores, self.history, len(self.ids))
        if job.constrain:
            job.constrain(self.ids, scores)
        if self.generator is None:
            self.generator = _generator(scores.device, request.seed)
        return sampling.pick(scores, request, self.generator, job.min_p, job.top_k)


def _generator(device: torch.device, seed: int | None) -> torch.Generator:
    generator = torch.Generator(device)
    if seed is None:
        generator.seed()
    else:
        generator.manual_seed(seed)
    return generator
