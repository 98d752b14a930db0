"""Generation in which every item keeps its own parameters, seed and end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .engines.eager.engine import TorchEngine
from .engines.scheduler import Scheduler
from .errors import Refusal
from .generation.job import Completion, Job
from .generation.job import FinishReason as FinishReason
from .generation.row import Row as Row
from .generation.token_rules import TokenRules
from .generation.token_rules import end_ids as end_ids
from .request import GenerationRequest

__all__ = ["Completion", "Job", "fit_context", "generate"]

MAX_BATCH_TOKENS = 8192


def fit_context(request: GenerationRequest, prompt_tokens: int, context: int, label: str = "inputs") -> None:
    """Refuse a prompt that fills a decoder's context, and shorten a reply that would overflow it."""
    room = context - prompt_tokens
    if room < 1:
        problem = f"{label} takes {prompt_tokens:,} tokens, but the model's context is {context:,}."
        raise Refusal(problem, "Send less.", kind="too-long")
    if request.max_new_tokens > room:
        request.warnings.append(f"Cut max_new_tokens to {room:,}, which is what the model's context has left.")
        request.max_new_tokens = room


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
    """Write every job with torch, on this thread, and return the completions in order.

    `inputs` go to the model. Tensors among them, such as `pixel_values`, suit a single job only. A model whose
    encoder reads no text, such as Whisper, takes a job with no `prompt_ids`.
    """
    if inputs:
        jobs = [replace(job, media=inputs.copy) for job in jobs]
    scheduler = Scheduler(TorchEngine(model), end_ids(model, tokenizer), TokenRules.of(model), max_batch_tokens)
    return scheduler.drain(jobs)
