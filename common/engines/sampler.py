"""One job's choice of each token: its penalties, its masks and its own random generator."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import torch

from ..errors import Refusal
from ..generation import sampling
from .job import Job
from .token_rules import TokenRules


class Sampler:
    def __init__(self, job: Job, ends: Collection[int], rules: TokenRules) -> None:
        if job.forced_first is not None:
            rules = replace(rules, forced_first=job.forced_first)
        self._job, self._ends, self._rules = job, list(ends), rules
        self._counts: Counter[int] = Counter()
        self._generator: torch.Generator | None = None

    def sample(self, scores: torch.Tensor, history: list[int], output: list[int]) -> int:
        """`history` ends with `output`. The scores are changed in place."""
        job, request = self._job, self._job.request
        self._penalize(scores, history)
        self._mask(scores, history, output)
        if self._generator is None:
            self._generator = sampling.generator(scores.device, request.seed)
        token = sampling.pick(scores, request, self._generator, job.min_p, job.top_k)
        if token is None:
            problem = "The reply cannot go on, since its format and the bans on repeats rule out every token."
            raise Refusal(problem, "Loosen the format, or no_repeat_ngram_size.", kind="no-token")
        self._counts[token] += 1
        return token

    def _penalize(self, scores: torch.Tensor, history: list[int]) -> None:
        job = self._job
        sampling.shift(scores, job.logit_bias)
        sampling.penalize(scores, history, job.request.repetition_penalty)
        if job.frequency_penalty or job.presence_penalty:
            each, once = job.frequency_penalty, job.presence_penalty
            sampling.shift(scores, {token: -each * count - once for token, count in self._counts.items()})

    def _mask(self, scores: torch.Tensor, history: list[int], output: list[int]) -> None:
        job = self._job
        if job.no_repeat_ngram_size:
            sampling.ban(scores, sampling.repeating_tokens(history, job.no_repeat_ngram_size))
        self._rules.apply(scores, history, len(output))
        for mask in (job.format, job.constrain):
            if mask:
                mask(output, scores)
        if len(output) < job.min_tokens:
            self._ban_ends(scores)

    def _ban_ends(self, scores: torch.Tensor) -> None:
        """Unless a format is complete, and allows nothing else."""
        without = scores.clone()
        sampling.ban(without, self._ends)
        if without.max() > -torch.inf:
            scores.copy_(without)
