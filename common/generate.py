"""Generation in which every item keeps its own parameters, seed and end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .engines.eager.engine import TorchEngine
from .engines.job import Completion, FinishReason, Job
from .engines.scheduler import Scheduler
from .engines.token_rules import TokenRules, end_ids
from .errors import Refusal
from .request import GenerationRequest

__all__ = ["Completion", "FinishReason", "Job", "fit_context", "generate"]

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


def generate(
    model: Any, tokenizer: Any, jobs: Sequence[Job], *, max_batch_tokens: int = MAX_BATCH_TOKENS, **inputs: Any
) -> list[Completion]:
    """Run every job with torch, on this thread, and return the completions in order.

    `inputs` go to the model. Tensors among them, such as `pixel_values`, suit a single job only. A model whose
    encoder reads no text, such as Whisper, takes a job with no `prompt_ids`.
    """
    if inputs:
        jobs = [replace(job, media=inputs.copy) for job in jobs]
    scheduler = Scheduler(TorchEngine(model), end_ids(model, tokenizer), TokenRules.of(model), max_batch_tokens)
    return scheduler.drain(jobs)
