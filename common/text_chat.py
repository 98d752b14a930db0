"""A causal language model that answers many conversations at once, each with its own adapter and format."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from .chat_request import ChatRequest, ChatSettings
from .engines.choice import start_decoder
from .engines.responder import Responder
from .errors import Fault, Refusal
from .fields import show
from .generate import Completion, Job, fit_context
from .generation.chat_template import ChatTemplate
from .generation.detokenizer import INCOMPLETE
from .generation.messages import Messages
from .literal import LiteralText
from .piece import Piece
from .request import GenerationRequest
from .stack import Stack

__all__ = ["Task", "TextChat"]

NO_ADAPTER = "none"


@dataclass
class Task:
    """One reply to write."""

    request: ChatRequest
    question: str
    adapter: str
    job: Job


class TextChat:
    """Several threads may use it at once. It does not keep `stack`, so that a converted model's torch copy is freed."""

    def __init__(self, stack: Stack, settings: ChatSettings) -> None:
        self.tokenizer = tokenizer = stack.tokenizer
        self._literal = LiteralText(tokenizer, template=tokenizer.chat_template)
        self._most_new_tokens = settings.max_new_tokens_limit
        self._template = None
        if tokenizer.chat_template:
            self._template = ChatTemplate(tokenizer, self._literal, parts=False)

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
        self._core = Responder(stack, start_decoder(stack, settings), keep_special=settings.keep_special_tokens)

    def warm_up(self) -> None:
        """Run the model once, so that a broken one stops the start, and no request pays for loading kernels."""
        adapters = self._switched_on(self._default_adapter or self.adapters[0])
        job = Job(GenerationRequest(max_new_tokens=2), self._plain_ids("Hello"), adapters=adapters)
        self._core.scheduler.generate([job])

    def prepare(self, request: ChatRequest, messages: Messages) -> Task:
        """`messages` are as `request.conversation` gives them."""
        request.settle_sampling()
        adapter = self._adapter(request)
        job = self._core.job(request, keep_space=self._template is None)

        *earlier, last = messages
        question = last["content"]
        last = {**last, "content": self._truncated(question, request)}
        job.prompt_ids = self._encode([*earlier, last], request.warnings)
        if request.max_new_tokens is None:
            request.max_new_tokens = max(1, min(self._most_new_tokens, self._core.context - len(job.prompt_ids)))
        fit_context(request, len(job.prompt_ids), self._core.context, "prompt")

        job.min_p, job.no_repeat_ngram_size = request.min_p, request.no_repeat_ngram_size
        job.adapters = self._switched_on(adapter)
        if request.details:
            job.logprobs = request.top_n_tokens
        elif request.top_n_tokens:
            request.warnings.append("Ignored top_n_tokens, which needs details.")
        return Task(request, question, adapter, job)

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

    def _adapter(self, request: ChatRequest) -> str:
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
        ids = self._literal.encode(question)
        if len(ids) <= request.truncate:
            return question
        request.warnings.append(f"Kept the last {request.truncate:,} of the message's {len(ids):,} tokens (truncate).")
        return self._core.speller.spell(ids[-request.truncate :]).lstrip(INCOMPLETE) or INCOMPLETE

    def _encode(self, messages: Messages, warnings: list[str]) -> list[int]:
        if self._template:
            return self._literal.encode_prompt(self._template.apply(messages, warnings, tokenize=False))
        if any(message["role"] == "assistant" for message in messages):
            problem = "messages has an assistant's turn, but this model has no chat template to mark turns with."
            raise Refusal(problem, "Send the text to continue as prompt.", kind="template")
        return self._plain_ids("\n\n".join(message["content"] for message in messages))

    def _plain_ids(self, text: str) -> list[int]:
        start = [token for token in self.tokenizer.encode("") if token == self.tokenizer.bos_token_id]
        return start + self._literal.encode(text)

    def _reply(self, task: Task, completion: Completion) -> dict[str, Any]:
        request = task.request
        reply = self._core.reply(task.job, completion)
        if request.return_full_text:
            reply["generated_text"] = task.question + reply["generated_text"]
        if self._optional:
            reply["adapter"] = task.adapter
        if request.details:
            reply["details"] = self._core.details(task.job, completion)
        return reply
