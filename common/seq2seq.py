"""An encoder-decoder that summarises, translates or rewrites text, with its checkpoint's prefix and beams."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from .engines.beams import BeamSearch
from .engines.choice import start_decoder
from .engines.job import Completion, Job
from .errors import Fault, Refusal
from .fields import show
from .generation.cues import Cue, Cues
from .generation.detokenizer import Detokenizer, Speller
from .literal import LiteralText, clip
from .one_pass import UNSTATED, position_limit, require_fit
from .piece import Piece
from .seq2seq_request import OPTIONS, TEXT_KEYS, Seq2SeqRequest, Seq2SeqSettings
from .stack import Stack

__all__ = ["Seq2Seq", "Task"]

USUAL_INPUT_TOKENS = 1024  # For a model that states no limit, as mT5, which was trained on so many.
# What a checkpoint may ask for and the scheduler does not apply, each with the value that asks nothing.
UNSCHEDULED = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
}


@dataclass
class Task:
    """One text to write."""

    request: Seq2SeqRequest
    key: str  # Of the text in the reply.
    job: Job
    search: dict[str, Any]  # The options of its beam search. Empty where the scheduler writes it.


class Seq2Seq:
    """Several threads may use it at once. `task` is for a request that names none."""

    def __init__(self, stack: Stack, settings: Seq2SeqSettings, task: str | None = None) -> None:
        model, tokenizer = stack.model, stack.tokenizer
        self._task = task or "text2text-generation"
        if self._task not in TEXT_KEYS:
            problem = f"model.task is {show(task)}, but must be one of {', '.join(TEXT_KEYS)}."
            raise Fault(problem, "Change it in endpoint.toml.", kind="unknown-task")
        if not model.config.is_encoder_decoder:
            problem = f"{type(model).__name__} is not an encoder-decoder."
            raise Fault(problem, "For a causal language model, use the chat starter.", kind="unsupported")

        positions = position_limit(model)
        most_read = min(settings.max_input_tokens or tokenizer.model_max_length, positions)
        self._most_read = most_read if most_read < UNSTATED else USUAL_INPUT_TOKENS
        decoder_positions = getattr(model.config, "max_decoder_position_embeddings", positions)
        self._most_written = min(settings.max_new_tokens_limit, decoder_positions - 1)

        generation = model.generation_config
        self._tokenizer, self._literal, self._speller = tokenizer, LiteralText(tokenizer), Speller(tokenizer)
        self._cues = Cues(tokenizer, stack.plan.base.read_json("config.json"), generation)
        self._forced_end = generation.forced_eos_token_id
        generation.forced_eos_token_id = None  # `prepare` applies it, so the scheduler need not log it as unread.
        self._saved = [_take_options(generation)]
        self._saved += [adapter.source.optional_json("generation_config.json") for adapter in stack.plan.adapters]
        self._always_searches = any(getattr(generation, key) not in (None, off) for key, off in UNSCHEDULED.items())
        self._beams = BeamSearch(model)
        self._scheduler = start_decoder(stack, settings)

    def prepare(self, request: Seq2SeqRequest) -> Task:
        task = self._task_of(request)
        if task == "translation":
            cue = self._cues.for_translation(request.src_lang, request.tgt_lang)
        else:
            cue = self._cues.for_task(task)
        request.settle(*self._saved, cue.options)
        request.max_new_tokens = min(request.max_new_tokens, self._most_written)

        job = Job(request, self._read(request, cue), top_k=request.top_k, min_tokens=request.min_new_tokens)
        job.no_repeat_ngram_size = request.no_repeat_ngram_size
        job.forced_first = cue.options.get("forced_bos_token_id") if cue.target is None else cue.target
        job.detokenizer = lambda: Detokenizer(self._speller)

        search: dict[str, Any] = {}
        forced_end = cue.options.get("forced_eos_token_id", self._forced_end)
        if request.num_beams > 1 or (self._always_searches and not request.temperature):
            search = {name: getattr(request, name) for name in ("num_beams", "length_penalty", "early_stopping")}
            search["forced_eos_token_id"] = forced_end
        elif forced_end is not None:
            request.max_new_tokens -= 1  # The same text as if the last token were forced, and it is seen to be cut.
        return Task(request, TEXT_KEYS[task], job, search)

    def answer(self, tasks: list[Task]) -> list[dict[str, Any]]:
        """The replies, in order."""
        scheduled = iter(self._scheduler.generate([task.job for task in tasks if not task.search]))
        return [self._reply(task, self._search(task) if task.search else next(scheduled)) for task in tasks]

    def stream(self, task: Task) -> Generator[Piece, None, dict[str, Any]]:
        """The pieces as they are written. It returns what `answer` would."""
        if task.search or task.request.clean_up_tokenization_spaces:  # No part of the text is final before the end.
            [reply] = self.answer([task])
            yield Piece(reply[task.key])
            return reply
        sequence, sent = self._scheduler.submit(task.job), 0
        try:
            for written in sequence:
                sent += len(written.text)
                yield Piece(written.text, written.token, special=self._speller.hides(written.token))
        finally:
            sequence.cancel()
        completion = sequence.result()
        if completion.text[sent:]:
            yield Piece(completion.text[sent:])
        return self._reply(task, completion)

    def _task_of(self, request: Seq2SeqRequest) -> str:
        """SRC_LANG and TGT_LANG only fill in a translation's languages, so they turn no summary into one."""
        if request.sent_fields.isdisjoint(("src_lang", "tgt_lang")):
            return request.task or self._task
        if request.task not in (None, "translation"):
            problem = f"src_lang or tgt_lang is set, but task is {show(request.task)}."
            raise Refusal(problem, "Leave out the languages, or the task.", kind="bad-language")
        return "translation"

    def _read(self, request: Seq2SeqRequest, cue: Cue) -> list[int]:
        text = clip(self._tokenizer, request.text, self._most_read)
        label = "the text" if len(text) == len(request.text) else f"the text, up to character {len(text):,},"
        ids = self._literal.encode_prompt(cue.prefix + self._literal.escape(text))
        added = len(cue.before) + len(cue.after)
        may_cut = request.truncation not in (False, "do_not_truncate")
        require_fit(request, label, len(ids) + added, self._most_read, truncate=may_cut)
        ids = ids[: self._most_read - added]
        unknown = ids.count(self._tokenizer.unk_token_id)
        if unknown:
            request.warnings.append(f"In {unknown} place(s), the model's vocabulary lacks the text's characters.")
        return [*cue.before, *ids, *cue.after]

    def _search(self, task: Task) -> Completion:
        completion = self._beams.run(task.job, **task.search)
        completion.text = self._speller.spell([token for token in completion.ids if not self._speller.hides(token)])
        return completion

    def _reply(self, task: Task, completion: Completion) -> dict[str, Any]:
        text = completion.text
        if task.request.clean_up_tokenization_spaces:
            text = self._tokenizer.clean_up_tokenization(text)
        if completion.finish_reason == "length":
            task.request.warnings.append(f"The reply was cut after {len(completion.ids):,} tokens (max_new_tokens).")
        return {task.key: text, **completion.report()}


def _take_options(generation: Any) -> dict[str, Any]:
    """They leave the model's config, or `generate` would set its `max_length` against each `max_new_tokens`."""
    taken = {name: getattr(generation, name) for name in OPTIONS if hasattr(generation, name)}
    for name in taken:
        setattr(generation, name, None)
    return taken
