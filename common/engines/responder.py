"""The core of `TextChat` and `Chat`: from a request and its prompt's ids to the reply, whole or streamed."""

import functools
from collections.abc import Generator
from typing import Any

from ..chat_request import ReplyRequest
from ..generation.detokenizer import Detokenizer, Speller
from ..generation.reply_format import FIELDS, Formats
from ..piece import Piece
from ..request import GenerationRequest
from ..stack import Stack
from .job import Completion, Job
from .scheduler import Scheduler


class Responder:
    """It does not keep `stack`, so that a converted model's torch copy can be freed."""

    def __init__(self, stack: Stack, scheduler: Scheduler, *, keep_special: bool = False) -> None:
        model, tokenizer = stack.model, stack.tokenizer
        self.speller = Speller(tokenizer, keep_special=keep_special)
        stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.context: int = stated or tokenizer.model_max_length
        self._formats = Formats(tokenizer, len(model.get_input_embeddings().weight), scheduler.ends)
        self.scheduler = scheduler

    def job(self, request: GenerationRequest, *, keep_space: bool = False, strip: bool = False) -> Job:
        """The job has no prompt yet, so that a bad format is refused before any media is decoded."""
        job, stops = Job(request, []), []
        if isinstance(request, ReplyRequest):
            job.top_k, stops = request.top_k, request.stop_strings()
            job.format = self._formats.constraint({name: getattr(request, name) for name in FIELDS})
        keep_space = keep_space or job.format is not None
        job.detokenizer = functools.partial(Detokenizer, self.speller, stops, keep_space=keep_space, strip=strip)
        return job

    def stream(self, job: Job) -> Generator[Piece, None, Completion]:
        """Closing the generator cancels the job."""
        sequence = self.scheduler.submit(job)
        sent = 0
        try:
            for written in sequence:
                sent += len(written.text)
                yield Piece(written.text, written.token, written.logprob, self.speller.hides(written.token))
        finally:
            sequence.cancel()
        completion = sequence.result()
        held_back = completion.text[sent:]
        if held_back:
            yield Piece(held_back)
        return completion

    def reply(self, job: Job, completion: Completion) -> dict[str, Any]:
        """`generated_text`, and the keys of `GENERATION_REPLY`."""
        if job.format and completion.at_stop_string:
            job.format.require_match(completion.text)
        elif job.format:
            job.request.warnings += job.format.warnings(completion.ids, completion.finish_reason)
        return {"generated_text": completion.text, **completion.report()}

    def details(self, job: Job, completion: Completion) -> dict[str, Any]:
        """Every token that was chosen, in text-generation-inference's form, which clients parse."""
        assert job.detokenizer
        texts = job.detokenizer().each([choice.token for choice in completion.choices])
        tokens, top_tokens = [], []
        for choice, text in zip(completion.choices, texts, strict=True):
            tokens.append(self._entry(choice.token, choice.logprob) | {"text": text})
            top_tokens.append([self._entry(token, logprob) for token, logprob in choice.likeliest.items()])

        reason = "length"  # That form has no name for the time limit.
        if completion.at_stop_string:
            reason = "stop_sequence"
        elif completion.finish_reason == "stop":
            reason = "eos_token"
        details = {
            "finish_reason": reason,
            "generated_tokens": len(tokens),
            "seed": job.request.seed if job.request.temperature else None,
            "prefill": [],
            "tokens": tokens,
        }
        if any(top_tokens):
            details["top_tokens"] = top_tokens
        return details

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        special = token in self.speller.special
        return {"id": token, "text": self.speller.alone(token), "logprob": logprob, "special": special}
