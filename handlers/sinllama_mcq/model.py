"""Writes questions in batches: freely, then under the grammar where the request asks for it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.endpoint import Reply
from common.engines.choice import start_decoder
from common.errors import Fault, Refusal
from common.generate import Completion, Job, fit_context
from common.literal import clip
from common.manifest import Manifest
from common.request import GenerationRequest
from common.stack import load_stack
from interface import Request, Settings
from mcq.guide import Guide, Vocabulary
from mcq.labels import Invalid
from mcq.prompt import Prompt
from mcq.text import answer_line_ended, parse


@dataclass
class Task:
    request: Request
    prompt_ids: list[int]


class QuestionWriter:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        if manifest.model is None:
            raise Fault("endpoint.toml has no [model] table.", "Add one that lists the adapters.")
        stack = load_stack(manifest.model, repo, settings=settings)
        self.config, self.tokenizer = stack.model.config, stack.tokenizer
        self.prompt = Prompt(settings.prompt_template, self.tokenizer)
        self.scheduler = start_decoder(stack, settings)
        self._warm_up(on_gpu=stack.model.device.type == "cuda")

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """On a CPU it is built on first use, since a good adapter seldom needs the grammar."""
        return Vocabulary(self.tokenizer, self.config.vocab_size, self.scheduler.ends)

    def prepare(self, request: Request) -> Task:
        context = self.config.max_position_embeddings
        escaped = self.prompt.literal.escape(request.passage)
        if clip(self.tokenizer, escaped, context) != escaped:
            problem = f"inputs (the passage) takes over {context:,} tokens, which is the model's context."
            raise Refusal(problem, "Send less.", kind="too-long")
        ids = self.prompt.encode(request.passage)
        fit_context(request, len(ids), context, "inputs (the passage)")
        if request.constrain == "always":
            no_room = self._no_room_for_grammar(request)
            if no_room:
                raise Refusal(no_room, "Raise it, shorten the passage, or set constrain to never.")
        return Task(request, ids)

    def write(self, tasks: list[Task]) -> list[Reply]:
        replies = self._attempt(tasks, is_retry=False)
        again = [index for index, task in enumerate(tasks) if self._should_retry(task.request, replies[index])]
        retried = self._attempt([tasks[index] for index in again], is_retry=True)
        for index, reply in zip(again, retried, strict=True):
            if reply["finish_reason"] != "time_limit" or reply["valid"]:  # Else the first attempt is the fuller one.
                replies[index] = reply
        return replies

    def _warm_up(self, *, on_gpu: bool) -> None:
        """A model that loads but cannot answer should stop start-up, not the first request."""
        guide = None
        if on_gpu:  # So that no request pays for the grammar's kernels or its vocabulary.
            guide = Guide(self.vocabulary, self.vocabulary.fewest_tokens)
        self.scheduler.generate([Job(GenerationRequest(max_new_tokens=2), self.prompt.encode("."), constrain=guide)])

    def _attempt(self, tasks: list[Task], *, is_retry: bool) -> list[Reply]:
        guides: list[Guide | None] = []
        jobs = []
        for task in tasks:
            guide = None
            if is_retry or task.request.constrain == "always":
                guide = Guide(self.vocabulary, task.request.max_new_tokens)
            guides.append(guide)
            jobs.append(Job(task.request, task.prompt_ids, constrain=guide, stop=self._answered))
        completions = self.scheduler.generate(jobs)
        return [self._reply(completion, guide) for completion, guide in zip(completions, guides, strict=True)]

    def _should_retry(self, request: Request, reply: Reply) -> bool:
        if reply["valid"] or request.constrain != "retry" or reply["finish_reason"] == "time_limit":
            return False
        problem = self._no_room_for_grammar(request)
        if problem:
            request.warnings.append(f"Did not retry: {problem}")
        return not problem

    def _no_room_for_grammar(self, request: Request) -> str | None:
        fewest = self.vocabulary.fewest_tokens
        if request.max_new_tokens >= fewest:
            return None
        return f"max_new_tokens is {request.max_new_tokens}, but the grammar needs at least {fewest}."

    def _answered(self, ids: list[int]) -> bool:
        return "\n" in self._decode(ids[-1:]) and answer_line_ended(self._decode(ids))

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _reply(self, completion: Completion, guide: Guide | None) -> Reply:
        text = self._decode(completion.ids)
        reply: dict[str, Any]
        try:
            found = parse(text, cut_short=completion.finish_reason != "stop")
            reply = {"generated_text": str(found), "mcq": str(found), "valid": True, **vars(found)}
        except Invalid as problem:
            reply = {"generated_text": text.strip(), "mcq": None, "valid": False}
            reply |= {"question": None, "options": None, "answer": None, "reason": str(problem)}
        if guide and guide.cut:
            reply["warnings"] = [f"The grammar cut {', '.join(guide.cut)} short, to fit in max_new_tokens."]
        return reply | {"constrained": guide is not None, **completion.report()}
