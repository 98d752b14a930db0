"""Loads the model, turns a request into prompts, and turns the answers into a reply."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from common import vocab
from common.endpoint import Reply
from common.fields import show
from common.generate import Completion, Job, end_ids, generate
from common.manifest import Manifest
from common.request import GenerationRequest
from common.stack import Stack, load_stack
from interface import Request, Settings
from t5.answers import is_refusal, loops
from t5.extraction import Field, parse_fields
from t5.prompting import HOW_TO_REFUSE, SYSTEM_PROMPT, Context, Prompt, Prompter

log = logging.getLogger("handlerkit")

RETRY_NGRAM_SIZE = 3


@dataclass
class Task:
    """One item of a request: a single prompt, or one for each field."""

    request: Request
    prompts: list[Prompt]
    fields: list[Field]
    sources: list[dict[str, Any]]


class Teapot:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        assert manifest.model
        stack = load_stack(manifest.model, repo, settings=settings)
        vocab.require_none(_tokenizer_problems(stack))
        self.settings, self.tokenizer = settings, stack.tokenizer
        self.prompter = Prompter(stack.tokenizer, settings.max_input_tokens)
        self.generate = _fastest_generate(stack, settings)
        # The first run allocates buffers and reads any weights that are only mapped, which no client should wait for.
        self.generate([Job(GenerationRequest(max_new_tokens=2), self.prompter.encode("Warm up. " * 4))])

    def prepare(self, request: Request) -> Task:
        task = self._context_task(request) if request.prompt is None else self._prompt_task(request, request.prompt)
        if unknown := max(prompt.ids.count(self.tokenizer.unk_token_id) for prompt in task.prompts):
            request.warnings.append(
                f"In {unknown} place(s), the model cannot see characters that its vocabulary lacks."
            )
        return task

    def answer(self, tasks: Sequence[Task]) -> list[Reply]:
        jobs = [
            Job(task.request, prompt.ids, no_repeat_ngram_size=task.request.no_repeat_ngram_size)
            for task in tasks
            for prompt in task.prompts
        ]
        completions = iter(self._generate_without_loops(jobs))
        return [self._reply(task, [next(completions) for _ in task.prompts]) for task in tasks]

    def _prompt_task(self, request: Request, prompt: str) -> Task:
        if not prompt.strip():
            raise ValueError(f"inputs is {show(prompt)}, which is blank. Send a prompt, or {{context, question}}.")
        if unused := [name for name in ("context", "question", "fields") if getattr(request, name)]:
            request.warnings.append(f"Ignored {' and '.join(unused)}: a string in inputs is the whole prompt.")
        return Task(request, [self.prompter.keep_end(prompt, request.warnings)], [], [])

    def _context_task(self, request: Request) -> Task:
        documents = [request.context] if isinstance(request.context, str) else request.context
        context, fields = Context(self.prompter, documents, request.system_prompt), []
        if request.fields is not None:
            if request.system_prompt == SYSTEM_PROMPT:
                context.system_prompt = HOW_TO_REFUSE
            fields = parse_fields(request.fields, self.settings.max_batch_items)
            if not any(document.strip() for document in documents):
                raise ValueError("context is missing or blank. Send the text to extract the fields from.")
            if request.question:
                request.warnings.append("Ignored question: fields are extracted in its place.")
            prompts = [context.ask(field.question, f"The field {show(field.name)}") for field in fields]
        elif request.question and request.question.strip():
            prompts = [context.ask(request.question, "question")]
        else:
            raise ValueError(
                'question is missing or blank. Send {"context": ..., "question": ...}, or a prompt, in inputs.'
            )
        sources = [
            {"document": chunk.document, "start": chunk.start, "end": chunk.end, "text": context.text(chunk)}
            for chunk in dict.fromkeys(chunk for prompt in prompts for chunk in prompt.kept or ())
        ]
        if sources:
            request.warnings.append(
                f"The context does not fit in {self.prompter.limit} tokens, so it was cut to the parts in sources."
            )
        return Task(request, prompts, fields, sources)

    def _generate_without_loops(self, jobs: list[Job]) -> list[Completion]:
        """Banning repeats corrupts codes such as AB-1212-1212-1212, so it is kept for answers that never end."""
        completions = self.generate(jobs)
        looping = [
            index
            for index, (job, completion) in enumerate(zip(jobs, completions, strict=True))
            if completion.finish_reason == "length" and not job.no_repeat_ngram_size and loops(completion.ids)
        ]
        again = self.generate([replace(jobs[index], no_repeat_ngram_size=RETRY_NGRAM_SIZE) for index in looping])
        for index, completion in zip(looping, again, strict=True):
            completions[index] = completion
            jobs[index].request.warnings.append(
                f"The answer looped, so it was decoded again with no_repeat_ngram_size {RETRY_NGRAM_SIZE}."
            )
        return completions

    def _reply(self, task: Task, completions: list[Completion]) -> Reply:
        texts = [self.tokenizer.decode(each.ids, skip_special_tokens=True).strip() for each in completions]
        reply: Reply = {"generated_text": texts[0], "refused": all(map(is_refusal, texts))}
        if task.fields:
            values = {
                field.name: _value(field, text, task.request) for field, text in zip(task.fields, texts, strict=True)
            }
            reply |= {"generated_text": json.dumps(values, ensure_ascii=False), "values": values}
        if task.sources:
            reply["sources"] = task.sources
        whole = Completion(
            [token for each in completions for token in each.ids],
            next((each.finish_reason for each in completions if each.finish_reason != "stop"), "stop"),
            sum(each.prompt_tokens for each in completions),
        )
        return reply | whole.report()


def _value(field: Field, text: str, request: Request) -> Any:
    value = None if is_refusal(text) else field.read(text)
    if value is None:
        request.warnings.append(f"{show(field.name)} is null: the answer {show(text)} holds no {field.type}.")
    return value


def _tokenizer_problems(stack: Stack) -> list[str]:
    tokenizer, config, source = stack.tokenizer, stack.model.config, stack.plan.tokenizer
    tokens = tokenizer.get_vocab()
    special = {"eos": tokenizer.eos_token, "pad": tokenizer.pad_token, "unk": tokenizer.unk_token}
    problems = vocab.row_problems(tokens, stack.model.get_input_embeddings().num_embeddings, config.vocab_size)
    problems += vocab.special_token_problems(tokens, special, config.to_dict())
    if {"spiece.model", "tokenizer.json"} <= set(source.files):
        from sentencepiece import SentencePieceProcessor

        try:
            pieces = SentencePieceProcessor(model_file=str(source.file("spiece.model")))
        except (RuntimeError, OSError):
            return [*problems, f"spiece.model in {source} is not a SentencePiece model. Replace it, or delete it."]
        problems += vocab.sentencepiece_problems(pieces.id_to_piece(list(range(len(pieces)))), tokens)
    return problems


def _fastest_generate(stack: Stack, settings: Settings) -> Callable[[Sequence[Job]], list[Completion]]:
    reason = "ENGINE is torch"
    if settings.engine == "auto":
        try:
            from t5.engine import T5Engine

            engine = T5Engine(stack.model, end_ids(stack.model, stack.tokenizer), int8=settings.precision == "int8")
            log.info("Engine: ONNX Runtime, %s", settings.precision)
            return engine.generate
        except (ImportError, RuntimeError) as error:  # NotImplementedError is a RuntimeError.
            reason = f"ONNX Runtime cannot take this model: {error}"
    log.info("Engine: torch, because %s", reason)
    return partial(generate, stack.model, stack.tokenizer)
