"""A causal language model that answers conversations in batches, each item with its own adapter and format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .chat_request import ChatRequest, ChatSettings
from .errors import Fault, Refusal
from .fields import show
from .generate import Completion, Job, end_ids, fit_context, generate
from .generation.chat_template import ChatTemplate
from .generation.grammar import Constraint, token_table
from .generation.messages import Messages
from .generation.reply_format import read_format
from .generation.reply_text import INCOMPLETE, ReplyText, Speller
from .literal import LiteralText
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
    text: ReplyText
    constraint: Constraint | None


class TextChat:
    def __init__(self, stack: Stack, settings: ChatSettings) -> None:
        self.stack = stack
        tokenizer = stack.tokenizer
        self._literal = LiteralText(tokenizer, template=tokenizer.chat_template)
        self._speller = Speller(tokenizer, keep_special=settings.keep_special_tokens)
        self._template = None
        if tokenizer.chat_template:
            self._template = ChatTemplate(tokenizer, self._literal, parts=False)
        config = stack.model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length

        # An adapter that is attached only because the base is quantised stays on, as it would if merged.
        self._optional = [adapter.name for adapter in stack.plan.adapters if adapter.merge is False]
        self._adapters = [*self._optional, NO_ADAPTER]
        self._default_adapter = settings.default_adapter or self._adapters[0]
        if self._default_adapter not in self._adapters:
            problem = f"DEFAULT_ADAPTER is {show(self._default_adapter)}, but must be one of {self._adapters}."
            raise Fault(problem, "Change it, or set merge = false on that adapter.", kind="unknown-adapter")

    def warm_up(self) -> None:
        """Run the model once, so that a broken one stops the start, and no request pays for loading kernels."""
        self._generate(self._default_adapter, [Job(GenerationRequest(max_new_tokens=2), self._plain_ids("Hello"))])

    def prepare(self, request: ChatRequest, messages: Messages) -> Task:
        """`messages` are as `request.conversation` gives them."""
        request.settle_sampling()
        adapter = self._adapter(request)
        constraint = self._constraint(request)
        exact = self._template is None or constraint is not None
        text = ReplyText(self._speller, request.stop_strings(), keep_space=exact)

        *earlier, last = messages
        question = last["content"]
        ids = self._encode([*earlier, {**last, "content": self._truncated(question, request)}], request.warnings)
        fit_context(request, len(ids), self._context, "prompt")

        job = Job(request, ids, constrain=constraint, stop=text.has_stopped, top_k=request.top_k)
        if request.details:
            job.logprobs = request.top_n_tokens
        elif request.top_n_tokens:
            request.warnings.append("Ignored top_n_tokens, which needs details.")
        return Task(request, question, adapter, job, text, constraint)

    def answer(self, tasks: list[Task]) -> list[dict[str, Any]]:
        """The replies, in order. The items that share an adapter are written together."""
        completions: dict[int, Completion] = {}
        for adapter in dict.fromkeys(task.adapter for task in tasks):
            jobs = {index: task.job for index, task in enumerate(tasks) if task.adapter == adapter}
            completions.update(zip(jobs, self._generate(adapter, list(jobs.values())), strict=True))
        return [self._reply(task, completions[index]) for index, task in enumerate(tasks)]

    def _adapter(self, request: ChatRequest) -> str:
        adapter = request.adapter or self._default_adapter
        if adapter not in self._adapters:
            problem = f"adapter is {show(adapter)}, but must be one of {self._adapters}."
            fix = "Only an adapter with merge = false in endpoint.toml can be chosen."
            raise Refusal(problem, fix, kind="unknown-adapter")
        return adapter

    def _constraint(self, request: ChatRequest) -> Constraint | None:
        wanted = read_format(request)
        if wanted is None:
            return None
        return Constraint(self._token_table, wanted.rule, wanted.label)

    @cached_property
    def _token_table(self) -> Any:
        """Built on first use, so that a tokenizer that llguidance cannot read still gives free replies."""
        model, tokenizer = self.stack.model, self.stack.tokenizer
        try:
            return token_table(tokenizer, len(model.get_input_embeddings().weight), end_ids(model, tokenizer))
        except ValueError as error:
            problem = f"llguidance cannot read this model's tokenizer ({str(error)[:200]})."
            raise Refusal(problem, "Ask for no format.", kind="bad-format") from None

    def _truncated(self, question: str, request: ChatRequest) -> str:
        """The text is cut, and not the whole prompt, which would lose the template's opening."""
        if request.truncate is None:
            return question
        ids = self._literal.encode(question)
        if len(ids) <= request.truncate:
            return question
        request.warnings.append(f"Kept the last {request.truncate:,} of the message's {len(ids):,} tokens (truncate).")
        return self._speller.spell(ids[-request.truncate :]).lstrip(INCOMPLETE) or INCOMPLETE

    def _encode(self, messages: Messages, warnings: list[str]) -> list[int]:
        if self._template:
            return self._literal.encode_prompt(self._template.apply(messages, warnings, tokenize=False))
        if any(message["role"] == "assistant" for message in messages):
            problem = "messages has an assistant's turn, but this model has no chat template to mark turns with."
            raise Refusal(problem, "Send the text to continue as prompt.", kind="template")
        return self._plain_ids("\n\n".join(message["content"] for message in messages))

    def _plain_ids(self, text: str) -> list[int]:
        tokenizer = self.stack.tokenizer
        start = [token for token in tokenizer.encode("") if token == tokenizer.bos_token_id]
        return start + self._literal.encode(text)

    def _generate(self, adapter: str, jobs: list[Job]) -> list[Completion]:
        names = [name for name in self.stack.attached if name == adapter or name not in self._optional]
        with self.stack.using(*names):
            return generate(self.stack.model, self.stack.tokenizer, jobs)

    def _reply(self, task: Task, completion: Completion) -> dict[str, Any]:
        request = task.request
        reply = task.text.reply(completion)
        if request.return_full_text:
            reply["generated_text"] = task.question + reply["generated_text"]
        if self._optional:
            reply["adapter"] = task.adapter
        if request.details:
            seed = request.seed if request.temperature else None
            reply["details"] = task.text.details(completion, seed)
        if task.constraint:
            request.warnings += task.constraint.warnings(completion, stopped=task.text.stopped)
        return reply
