"""Loads the model, turns a request into prompts, and turns the answers into a reply."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common import vocab
from common.allowance import Allowance
from common.endpoint import Reply
from common.engines.choice import start_decoder
from common.errors import Fault, Refusal
from common.fields import show
from common.generate import Completion, FinishReason, Job
from common.manifest import Manifest
from common.request import GenerationRequest
from common.stack import Stack, load_stack
from interface import HOW_TO_REFUSE, SYSTEM_PROMPT, Request, Settings
from t5.answers import is_refusal, loops
from t5.extraction import Field, parse_fields
from t5.passages import merge
from t5.prompting import Context, Prompt, Prompter

RETRY_NGRAM_SIZE = 3
CHARS_AT_ONCE = 1_000_000  # Of long text, over all threads. The tokenizer takes some hundreds of bytes for each.
SHORT_CHARS = 30_000


@dataclass
class Task:
    """One item of a request: a single prompt, or one for each field."""

    request: Request
    prompts: list[Prompt]
    fields: list[Field]
    sources: list[dict[str, Any]]


class Teapot:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        if manifest.model is None:
            raise Fault("endpoint.toml has no [model] table.", "Add one that names the base.")
        stack = load_stack(manifest.model, repo, settings=settings)
        vocab.require_none(_tokenizer_faults(stack))
        self.settings, self.tokenizer = settings, stack.tokenizer
        self.reading = Allowance(CHARS_AT_ONCE)
        self.prompter = Prompter(stack.tokenizer, settings.max_input_tokens)
        self.generate = start_decoder(stack, settings).generate
        # The first run allocates buffers and reads any weights that are only mapped, which no client should wait for.
        self.generate([Job(GenerationRequest(max_new_tokens=2), self.prompter.encode("Warm up. " * 4))])

    def prepare(self, request: Request) -> Task:
        with self.reading.take(self._long_text_in(request), lambda: request.require_time("Reading the text")):
            task = self._task(request)
        unknown = max(prompt.ids.count(self.tokenizer.unk_token_id) for prompt in task.prompts)
        if unknown:
            request.warnings.append(
                f"In {unknown} place(s), the model cannot see characters that its vocabulary lacks."
            )
        return task

    def answer(self, tasks: Sequence[Task]) -> list[Reply]:
        jobs = []
        for task in tasks:
            size = task.request.no_repeat_ngram_size
            jobs += [Job(task.request, prompt.ids, no_repeat_ngram_size=size) for prompt in task.prompts]
        completions = iter(self._generate_without_loops(jobs))
        return [self._reply(task, list(itertools.islice(completions, len(task.prompts)))) for task in tasks]

    def _long_text_in(self, request: Request) -> int:
        """Its characters, or 0 if they are so few that the request need not wait for others."""
        texts = [request.prompt, request.question, request.system_prompt, *_documents(request)]
        if request.fields:
            texts.append(str(request.fields))
        characters = sum(len(text) for text in texts if text)
        return characters if characters > SHORT_CHARS else 0

    def _task(self, request: Request) -> Task:
        if request.prompt is not None:
            return self._prompt_task(request, request.prompt)
        if request.fields is not None:
            return self._fields_task(request, request.fields)
        return self._question_task(request)

    def _prompt_task(self, request: Request, prompt: str) -> Task:
        if not prompt.strip():
            raise Refusal(f"inputs is {show(prompt)}, which is blank.", "Send a prompt, or {context, question}.")
        unused = [name for name in ("context", "question", "fields") if getattr(request, name)]
        if unused:
            request.warnings.append(f"Ignored {' and '.join(unused)}: a string in inputs is the whole prompt.")
        return Task(request, [self.prompter.keep_end(prompt, request)], [], [])

    def _question_task(self, request: Request) -> Task:
        if not request.question or not request.question.strip():
            fix = 'Send {"context": ..., "question": ...}, or a prompt, in inputs.'
            raise Refusal("question is missing or blank.", fix)
        context = self._context(request, request.system_prompt)
        prompts = [context.ask(request.question, "question")]
        return Task(request, prompts, [], _sources(context, prompts))

    def _fields_task(self, request: Request, declared: dict[str, Any] | list[Any]) -> Task:
        fields = parse_fields(declared, self.settings.max_batch_items)
        system_prompt = request.system_prompt
        if system_prompt == SYSTEM_PROMPT:
            system_prompt = HOW_TO_REFUSE
        context = self._context(request, system_prompt)
        if not context.documents.joined.strip():
            raise Refusal("context is missing or blank.", "Send the text to extract the fields from.")
        if request.question:
            request.warnings.append("Ignored question: fields are extracted in its place.")
        prompts = []
        for field in fields:
            request.require_time("Reading the fields", "Send fewer, or less text.")
            prompts.append(context.ask(field.question, f"The field {show(field.name)}"))
        return Task(request, prompts, fields, _sources(context, prompts))

    def _context(self, request: Request, system_prompt: str) -> Context:
        return Context(self.prompter, _documents(request), system_prompt, request)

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
            if completion.finish_reason == "time_limit":  # The first answer is the fuller one.
                completions[index].finish_reason = "time_limit"
                continue
            completions[index] = completion
            jobs[index].request.warnings.append(
                f"The answer looped, so it was decoded again with no_repeat_ngram_size {RETRY_NGRAM_SIZE}."
            )
        return completions

    def _reply(self, task: Task, completions: list[Completion]) -> Reply:
        texts = [self.tokenizer.decode(each.ids, skip_special_tokens=True).strip() for each in completions]
        reply: Reply = {"generated_text": texts[0], "refused": all(map(is_refusal, texts))}
        if task.fields:
            values = {}
            for field, text, completion in zip(task.fields, texts, completions, strict=True):
                values[field.name] = _value(field, text, completion.finish_reason, task.request)
            reply |= {"generated_text": json.dumps(values, ensure_ascii=False), "values": values}
        if task.sources:
            reply["sources"] = task.sources
        return reply | _total(completions).report()


def _documents(request: Request) -> list[str]:
    if isinstance(request.context, str):
        return [request.context]
    return request.context


def _sources(context: Context, prompts: list[Prompt]) -> list[dict[str, Any]]:
    """The parts of the context that any prompt kept, each once."""
    kept = set()
    for prompt in prompts:
        kept.update(prompt.kept)
    if kept:
        context.request.warnings.append(
            f"The context does not fit in {context.prompter.limit} tokens, so it was cut to the parts in sources."
        )
    return [
        {"document": chunk.document, "start": chunk.start, "end": chunk.end, "text": context.documents.text(chunk)}
        for chunk in merge(kept, context.documents.texts)
    ]


def _total(completions: list[Completion]) -> Completion:
    total = Completion([], "stop", 0)
    for completion in completions:
        total.ids += completion.ids
        total.prompt_tokens += completion.prompt_tokens
        if completion.finish_reason != "stop" and total.finish_reason != "time_limit":
            total.finish_reason = completion.finish_reason
    return total


def _value(field: Field, text: str, finish_reason: FinishReason, request: Request) -> Any:
    if finish_reason != "stop":  # The start of 1889 would read as 18.
        limit = "max_new_tokens" if finish_reason == "length" else "the time limit"
        request.warnings.append(f"{show(field.name)} is null: its answer was cut at {limit}.")
        return None
    value = None
    if not is_refusal(text):
        value = field.read(text)
    if value is None:
        request.warnings.append(f"{show(field.name)} is null: the answer {show(text)} holds no {field.type}.")
    return value


def _tokenizer_faults(stack: Stack) -> list[Fault]:
    tokenizer, config, source = stack.tokenizer, stack.model.config, stack.plan.tokenizer
    tokens = tokenizer.get_vocab()
    special = {"eos": tokenizer.eos_token, "pad": tokenizer.pad_token, "unk": tokenizer.unk_token}
    faults = vocab.row_faults(tokens, stack.model.get_input_embeddings().num_embeddings, config.vocab_size)
    faults += vocab.special_token_faults(tokens, special, config.to_dict())
    if {"spiece.model", "tokenizer.json"} <= set(source.files):
        from sentencepiece import SentencePieceProcessor

        try:
            pieces = SentencePieceProcessor(model_file=str(source.file("spiece.model")))
        except (RuntimeError, OSError):
            faults.append(Fault(f"spiece.model in {source} is not a SentencePiece model.", "Replace it, or delete it."))
        else:
            faults += vocab.sentencepiece_faults(pieces.id_to_piece(list(range(len(pieces)))), tokens)
    return faults
