"""A causal language model that answers many conversations at once, each with its own adapter and format."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from .chat_request import ChatRequest, ChatSettings, CompletionRequest, TextRequest
from .endpoint import Operation
from .engines.choice import start_decoder
from .engines.meter import NO_ADAPTER
from .engines.responder import Brief, Responder
from .engines.token_operations import token_operations
from .errors import Fault, Refusal
from .fields import show
from .generate import Completion, Job, fit_context
from .generation.chat_template import ChatTemplate
from .generation.detokenizer import INCOMPLETE
from .generation.messages import Messages
from .literal import LiteralText, clip
from .piece import Piece
from .request import GenerationRequest
from .stack import Stack

__all__ = ["Task", "TextChat"]

CONTEXTS_TO_COUNT = 4  # Clients tokenise a text that is too long, to learn how much to cut.


@dataclass
class Task:
    """One reply to write."""

    request: TextRequest
    question: str
    adapter: str
    job: Job


class TextChat:
    """Several threads may use it at once. It does not keep `stack`, so that a converted model's torch copy is freed."""

    def __init__(self, stack: Stack, settings: ChatSettings) -> None:
        self.tokenizer = tokenizer = stack.tokenizer
        self._literal = LiteralText(tokenizer, template=tokenizer.chat_template)
        self._settings = settings

        # An adapter that is attached only because the base is quantised stays on, as it would if merged.
        self._attached = stack.attached
        self._optional = [adapter.name for adapter in stack.plan.adapters if adapter.merge is False]
        self.adapters = [*self._optional, NO_ADAPTER]
        self.choices = self.adapters if self._optional else []
        self._default_adapter = settings.default_adapter
        if not self._default_adapter and len(self._optional) < 2:  # A guess could use another tenant's weights.
            self._default_adapter = self.adapters[0]
        if self._default_adapter and self._default_adapter not in self.adapters:
            problem = f"DEFAULT_ADAPTER is {show(self._default_adapter)}, but must be one of {self.adapters}."
            raise Fault(problem, "Change it, or set merge = false on that adapter.", kind="unknown-adapter")

        scheduler = start_decoder(stack, settings)
        self._template = None
        if tokenizer.chat_template:
            self._template = ChatTemplate(tokenizer, self._literal, scheduler.ends, parts=False)
        self._core = Responder(stack, scheduler, self._template, keep_special=settings.keep_special_tokens)
        self.context = self._core.context

    def warm_up(self) -> None:
        """Run the model once, so that a broken one stops the start, and no request pays for loading kernels."""
        adapters = self._switched_on(self._default_adapter or self.adapters[0])
        job = Job(
            GenerationRequest(max_new_tokens=2), self._start_ids() + self._literal.encode("Hello"), adapters=adapters
        )
        self._core.scheduler.generate([job])

    def prepare(self, request: ChatRequest, messages: Messages) -> Task:
        """`messages` are as `request.conversation` gives them."""
        adapter, brief = self._adapter(request), self._core.read(request)
        if request.decoder_input_details and not request.wrote(messages, self._settings):
            request.decoder_input_details = False
            request.warnings.append("Ignored decoder_input_details, since the prompt holds the handler's own text.")

        *earlier, last = messages
        question = last["content"] or ""
        last = {**last, "content": self._truncated(question, request)}
        prompt = self._prompt(brief, [*earlier, last])
        self._core.require_short(prompt)
        brief.job.prompt_ids = self._encode(prompt)
        return self._task(request, question, adapter, brief, prompt)

    def prepare_completion(self, request: CompletionRequest) -> Task:
        """A raw prompt, with no template. Its control tokens count."""
        adapter, brief = self._adapter(request), self._core.read(request)
        brief.continues = True
        brief.job.prompt_ids = self._raw_ids(request, self.context) or self._start_ids()
        if not brief.job.prompt_ids:
            raise Refusal("prompt is empty, and this model has no BOS token to start from.", "Send some text.")
        echo = request.prompt
        if not isinstance(echo, str):
            echo = self.detokenize(echo) if request.return_full_text else ""
        return self._task(request, echo, adapter, brief)

    def operations(self) -> dict[str, Operation]:
        """For a handler's `api_operations`: the routes that go round its own `prepare`."""
        completions = Operation(CompletionRequest, self.prepare_completion, self.answer, self.stream)
        return {"/v1/completions": completions, **token_operations(self)}

    def tokenize(
        self,
        request: ChatRequest | CompletionRequest,
        messages: Messages | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """The ids of the request's prompt, which need not fit in the context."""
        most = CONTEXTS_TO_COUNT * self.context
        if isinstance(request, CompletionRequest):
            return self._raw_ids(request, most)
        messages = messages or request.conversation(self._settings)
        prompt = self._prompt(self._core.read(request), messages, add_generation_prompt=add_generation_prompt)
        self._core.require_short(prompt, most)
        return self._encode(prompt)

    def detokenize(self, ids: list[int]) -> str:
        self._require_ids(ids, CONTEXTS_TO_COUNT * self.context)
        return self._core.speller.spell(ids)

    def answer(self, tasks: list[Task]) -> list[dict[str, Any]]:
        """The replies, in order."""
        completions = self._core.scheduler.generate([task.job for task in tasks])
        return [self._reply(task, completion) for task, completion in zip(tasks, completions, strict=True)]

    def stream(self, task: Task) -> Generator[Piece, None, dict[str, Any]]:
        """The pieces as they are written. It returns what `answer` would."""
        if task.request.return_full_text:
            yield Piece(task.question)
        completion = yield from self._core.stream(task.job)
        return self._reply(task, completion)

    def _task(self, request: TextRequest, question: str, adapter: str, brief: Brief, prompt: str = "") -> Task:
        request.settle_sampling()
        prompt_tokens = len(brief.job.prompt_ids)
        if request.max_new_tokens is None:
            request.max_new_tokens = min(self._settings.max_new_tokens_limit, self.context - prompt_tokens)
        fit_context(request, prompt_tokens, self.context, "prompt")

        job = self._core.job(brief, prompt)
        job.min_p, job.no_repeat_ngram_size = request.min_p, request.no_repeat_ngram_size
        job.adapters = self._switched_on(adapter)
        if request.decoder_input_details and request.details:
            job.prompt_logprobs = request.top_n_tokens
        elif request.decoder_input_details:
            request.warnings.append("Ignored decoder_input_details, which needs details.")
        return Task(request, question, adapter, job)

    def _adapter(self, request: TextRequest) -> str:
        adapter = request.adapter or self._default_adapter
        if adapter is None:
            problem = f"The request names no adapter, and this endpoint has {self.adapters}."
            fix = "Send one as `adapter`, or as `model` in the OpenAI API; or set DEFAULT_ADAPTER."
            raise Refusal(problem, fix, kind="no-adapter")
        if adapter not in self.adapters:
            problem = f"adapter is {show(adapter)}, but must be one of {self.adapters}."
            fix = "Only an adapter with merge = false in endpoint.toml can be chosen."
            raise Refusal(problem, fix, kind="unknown-adapter")
        return adapter

    def _switched_on(self, adapter: str) -> tuple[str, ...] | None:
        if not self._attached:
            return None
        return tuple(name for name in self._attached if name == adapter or name not in self._optional)

    def _truncated(self, question: str, request: ChatRequest) -> str:
        """The text is cut, and not the whole prompt, which would lose the template's opening."""
        if request.truncate is None:
            return question
        tail = clip(self.tokenizer, question, min(request.truncate, self.context), from_end=True)
        ids = self._literal.encode(tail)
        if len(ids) <= request.truncate:
            return question
        count = f"{len(ids):,}" if tail == question else f"more than {len(ids):,}"
        request.warnings.append(f"Kept the last {request.truncate:,} of the message's {count} tokens (truncate).")
        return self._core.speller.spell(ids[-request.truncate :]).lstrip(INCOMPLETE) or INCOMPLETE

    def _prompt(self, brief: Brief, messages: Messages, **options: Any) -> str:
        """With the users' text escaped."""
        if self._template:
            options |= self._core.template_options(brief, messages)
            return str(self._template.apply(messages, brief.job.request.warnings, tokenize=False, **options))
        if any(message["role"] in ("assistant", "tool") for message in messages):
            problem = "messages has an assistant's turn, but this model has no chat template to mark turns with."
            raise Refusal(problem, "Send the text to continue as prompt.", kind="template")
        brief.continues = True
        return self._literal.escape("\n\n".join(message["content"] for message in messages))

    def _encode(self, prompt: str) -> list[int]:
        """A template writes its own BOS."""
        start = [] if self._template else self._start_ids()
        return start + self._literal.encode_prompt(prompt)

    def _raw_ids(self, request: CompletionRequest, most: int) -> list[int]:
        if not isinstance(request.prompt, str):
            self._require_ids(request.prompt, most)
            return request.prompt
        self._core.require_short(request.prompt, most)
        ids, start = self._literal.encode_prompt(request.prompt), self._start_ids()
        if request.add_special_tokens and ids[:1] != start:
            return start + ids
        return ids

    def _require_ids(self, ids: list[int], most: int) -> None:
        if len(ids) > most:
            raise Refusal(f"There are {len(ids):,} token ids; the limit is {most:,}.", "Send fewer.", kind="too-long")
        for token in ids:
            if not 0 <= token < self._core.vocab_size:
                problem = f"There is no token {show(token)}: the ids are 0 to {self._core.vocab_size - 1:,}."
                raise Refusal(problem, "Send ids of this model's tokenizer.", kind="bad-value")

    def _start_ids(self) -> list[int]:
        return [token for token in self.tokenizer.encode("") if token == self.tokenizer.bos_token_id][:1]

    def _reply(self, task: Task, completion: Completion) -> dict[str, Any]:
        request = task.request
        reply = self._core.reply(task.job, completion)
        if request.return_full_text:
            reply["generated_text"] = task.question + reply["generated_text"]
        if self._optional:
            reply["adapter"] = task.adapter
        return reply
