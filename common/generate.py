"""Batched generation in which every item keeps its own parameters, seed and end."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

from .request import GenerationRequest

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


@dataclass
class Completion:
    ids: list[int]  # The new tokens, without the end-of-text token.
    finish_reason: FinishReason
    prompt_tokens: int

    def report(self) -> dict[str, Any]:
        """The keys of `GENERATION_REPLY`."""
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.ids)}
        return {"finish_reason": self.finish_reason, "usage": usage}


def fit_context(request: GenerationRequest, prompt_tokens: int, context: int, label: str = "inputs") -> None:
    """Refuse a prompt that fills a decoder's context, and shorten a reply that would overflow it."""
    room = context - prompt_tokens
    if room < 1:
        raise ValueError(f"{label} takes {prompt_tokens:,} tokens, but the model's context is {context:,}. Send less.")
    if request.max_new_tokens > room:
        request.warnings.append(f"Cut max_new_tokens to {room:,}, which is what the model's context has left.")
        request.max_new_tokens = room


def end_ids(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}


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

    `inputs` go to `model.generate`. Tensors among them, such as `pixel_values`, suit a single job only.
    """
    ends = end_ids(model, tokenizer)
    pad = min(ends) if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    seq2seq = model.config.is_encoder_decoder
    start = [model.generation_config.decoder_start_token_id] if seq2seq else None
    rows = [Row(job, ends, start or job.prompt_ids) for job in jobs]
    for group in batches([len(job.prompt_ids) + job.request.max_new_tokens for job in jobs], max_batch_tokens):
        if live := [rows[index] for index in group if not rows[index].out_of_time()]:
            _run(model, live, pad, seq2seq, inputs)
    return [row.completion() for row in rows]


class Row:
    """Chooses one job's tokens. transformers' own processors would count a batch's padding as text."""

    def __init__(self, job: Job, ends: Collection[int], history: list[int]) -> None:
        self.job, self.ends, self.history = job, ends, list(history)
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.generator: torch.Generator | None = None

    def advance(self, scores: torch.Tensor) -> int:
        """Pick the next token from its scores, which are changed in place."""
        token = self._choose(scores)
        if token not in self.ends:
            self.ids.append(token)
            self.history.append(token)
        if token in self.ends or (self.job.stop and self.job.stop(self.ids)):
            self.finish_reason = "stop"
        elif len(self.ids) >= self.job.request.max_new_tokens:
            self.finish_reason = "length"
        else:
            self.out_of_time()
        return token

    def out_of_time(self) -> bool:
        if late := time.monotonic() > self.job.request.deadline:
            self.finish_reason = "time_limit"
            self.job.request.warnings.append("Generation was cut at the time limit (REQUEST_TIME_LIMIT).")
        return late

    def completion(self) -> Completion:
        return Completion(self.ids, self.finish_reason or "length", len(self.job.prompt_ids))

    def _choose(self, scores: torch.Tensor) -> int:
        job, request = self.job, self.job.request
        if request.repetition_penalty != 1:
            seen = torch.tensor([each for each in set(self.history) if each < len(scores)], device=scores.device)
            old = scores[seen]
            scores[seen] = torch.where(old < 0, old * request.repetition_penalty, old / request.repetition_penalty)
        if size := job.no_repeat_ngram_size:
            grams = (self.history[at : at + size] for at in range(len(self.history) - size + 1))
            tail = self.history[len(self.history) - size + 1 :]
            scores[[gram[-1] for gram in grams if gram[:-1] == tail]] = -torch.inf
        if job.constrain:
            job.constrain(self.ids, scores)
        return int(scores.argmax()) if request.temperature < 1e-5 else self._sample(scores)

    def _sample(self, scores: torch.Tensor) -> int:
        request = self.job.request
        if self.generator is None:
            self.generator = torch.Generator(scores.device)
            self.generator.seed() if request.seed is None else self.generator.manual_seed(request.seed)
        chances = torch.softmax(scores / request.temperature, dim=-1)
        if request.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[ranked.cumsum(0) - ranked >= request.top_p]] = 0
        if self.job.min_p:
            chances[chances < self.job.min_p * chances.max()] = 0
        return int(torch.multinomial(chances, 1, generator=self.generator))


def _run(model: Any, rows: list[Row], pad: int, seq2seq: bool, inputs: dict[str, Any]) -> None:
    width = max(len(row.job.prompt_ids) for row in rows)

    def padded(values: list[int], filler: int) -> list[int]:
        padding = [filler] * (width - len(values))
        return values + padding if seq2seq else padding + values

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = [pad if row.finish_reason else row.advance(each) for row, each in zip(rows, scores, strict=True)]
        chosen = torch.tensor(tokens, device=scores.device)[:, None]
        return scores.fill_(-torch.inf).scatter_(1, chosen, 0)

    def finished(ids: torch.Tensor, _: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([row.finish_reason is not None for row in rows], device=ids.device)

    # The request decides how to decode, so whatever the checkpoint's generation_config.json says is overruled.
    plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
    plain |= {"no_repeat_ngram_size": 0, "min_length": 0, "use_cache": True, "pad_token_id": pad}
    with torch.inference_mode():
        model.generate(
            input_ids=torch.tensor([padded(row.job.prompt_ids, pad) for row in rows], device=model.device),
            attention_mask=torch.tensor(
                [padded([1] * len(row.job.prompt_ids), 0) for row in rows], device=model.device
            ),
            max_new_tokens=max(row.job.request.max_new_tokens for row in rows),
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([finished]),
            **plain | inputs,
        )
