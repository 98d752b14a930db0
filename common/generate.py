"""Batched generation in which every item keeps its own parameters, seed and end."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from .errors import Refusal
from .generation import sampling
from .generation.token_rules import TokenRules, tokens_only
from .request import GenerationRequest
from .vocab import id_list

__all__ = ["Completion", "Job", "fit_context", "generate"]

MAX_BATCH_TOKENS = 8192

FinishReason = Literal["stop", "length", "time_limit"]


@dataclass
class Job:
    """One sequence to write. `constrain` and `stop` are given the ids written so far."""

    request: GenerationRequest
    prompt_ids: list[int]
    min_p: float = 0.0
    no_repeat_ngram_size: int = 0
    constrain: Callable[[list[int], torch.Tensor], None] | None = None  # Masks the next token's scores in place.
    stop: Callable[[list[int]], bool] | None = None
    top_k: int = 0
    logprobs: int | None = None  # Record each choice, with this many of the likeliest tokens.

    @property
    def most_tokens(self) -> int:
        return len(self.prompt_ids) + self.request.max_new_tokens


@dataclass
class Completion:
    ids: list[int]  # The new tokens, without the end-of-text token.
    finish_reason: FinishReason
    prompt_tokens: int
    choices: list[sampling.Choice] = field(default_factory=list)  # With `Job.logprobs`. The end-of-text token too.

    def report(self) -> dict[str, Any]:
        """The keys of `GENERATION_REPLY`."""
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.ids)}
        return {"finish_reason": self.finish_reason, "usage": usage}


def fit_context(request: GenerationRequest, prompt_tokens: int, context: int, label: str = "inputs") -> None:
    """Refuse a prompt that fills a decoder's context, and shorten a reply that would overflow it."""
    room = context - prompt_tokens
    if room < 1:
        problem = f"{label} takes {prompt_tokens:,} tokens, but the model's context is {context:,}."
        raise Refusal(problem, "Send less.", kind="too-long")
    if request.max_new_tokens > room:
        request.warnings.append(f"Cut max_new_tokens to {room:,}, which is what the model's context has left.")
        request.max_new_tokens = room


def end_ids(model: Any, tokenizer: Any) -> set[int]:
    return {*id_list(model.generation_config.eos_token_id), *id_list(tokenizer.eos_token_id)}


def batches(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices grouped by similar length, so that little is padding and no group exceeds `max_tokens` when padded."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and (len(group) + 1) * lengths[index] > max_tokens:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def generate(
    model: Any, tokenizer: Any, jobs: Sequence[Job], *, max_batch_tokens: int = MAX_BATCH_TOKENS, **inputs: Any
) -> list[Completion]:
    """Write every job, and return the completions in order.

    `inputs` go to `model.generate`. Tensors among them, such as `pixel_values`, suit a single job only. A model whose
    encoder reads no text, such as Whisper, takes a job with no `prompt_ids`.
    """
    ends = end_ids(model, tokenizer)
    rules = TokenRules.of(model)
    pad = tokenizer.pad_token_id
    if pad is None:
        pad = min(ends, default=0)
    rows = [Row(job, ends, list(rules.start) or job.prompt_ids, rules) for job in jobs]
    for group in batches([job.most_tokens for job in jobs], max_batch_tokens):
        live = [rows[index] for index in group if not rows[index].out_of_time()]
        if live:
            _run(model, live, pad, inputs)
    return [row.completion() for row in rows]


class Row:
    """Chooses one job's tokens. transformers' own processors would count a batch's padding as text."""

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
            self._warn("Generation ended early, since every token was ruled out.")
            self.finish_reason = "stop"
            return min(self.ends, default=0)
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
        self._warn("Generation was cut at the time limit (REQUEST_TIME_LIMIT).")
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
        self.rules.apply(scores, len(self.ids))
        if job.constrain:
            job.constrain(self.ids, scores)
        if self.generator is None:
            self.generator = _generator(scores.device, request.seed)
        return sampling.pick(scores, request, self.generator, job.min_p, job.top_k)

    def _warn(self, warning: str) -> None:
        if warning not in self.job.request.warnings:  # Several jobs may share a request.
            self.job.request.warnings.append(warning)


def _generator(device: torch.device, seed: int | None) -> torch.Generator:
    generator = torch.Generator(device)
    if seed is None:
        generator.seed()
    else:
        generator.manual_seed(seed)
    return generator


def _run(model: Any, rows: list[Row], pad: int, inputs: dict[str, Any]) -> None:
    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Leave transformers' greedy search one token a row."""
        tokens = [pad] * len(rows)
        for index, row in enumerate(rows):
            if not row.finish_reason:
                tokens[index] = row.advance(scores[index])
        chosen = torch.tensor(tokens, device=scores.device)[:, None]
        return scores.fill_(-torch.inf).scatter_(1, chosen, 0)

    def finished(ids: torch.Tensor, _: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([row.finish_reason is not None for row in rows], device=ids.device)

    prompts = [row.job.prompt_ids for row in rows]
    options: dict[str, Any] = {"pad_token_id": pad}
    if any(prompts):
        options["input_ids"] = _padded(model, prompts, pad)
        options["attention_mask"] = _padded(model, [[1] * len(ids) for ids in prompts], 0)
    with torch.inference_mode(), tokens_only(model), _until_the_deadline(model, rows):
        model.generate(
            max_new_tokens=max(row.job.request.max_new_tokens for row in rows),
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([finished]),
            **options | inputs,
        )


def _padded(model: Any, sequences: list[list[int]], filler: int) -> torch.Tensor:
    """A decoder goes on from a sequence's end, so its padding comes first."""
    width = max(map(len, sequences))
    padded = []
    for sequence in sequences:
        padding = [filler] * (width - len(sequence))
        if model.config.is_encoder_decoder:
            padded.append(sequence + padding)
        else:
            padded.append(padding + sequence)
    return torch.tensor(padded, device=model.device)


class _OutOfTime(Exception):
    """Leaves a forward pass that no row can wait for."""


@contextmanager
def _until_the_deadline(model: Any, rows: list[Row]) -> Iterator[None]:
    """Reading long prompts or many images is one step of many seconds, so the time is checked before each layer."""

    def check(*_: Any) -> None:
        if all(row.finish_reason or row.out_of_time() for row in rows):
            raise _OutOfTime

    with ExitStack() as hooks, suppress(_OutOfTime):
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):  # The base class of transformers' layers.
                hooks.enter_context(module.register_forward_pre_hook(check))
        yield
