"""A model that is prompted through a processor's chat template, with images or sound among the text."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import transformers

from . import env, machine, manifest
from .chat_request import ReplyRequest
from .engines.start import start_scheduler
from .errors import Refusal
from .generate import Completion, Job, fit_context
from .generation.chat_template import ChatTemplate
from .generation.messages import Messages as Messages
from .generation.reply_format import Formats
from .generation.reply_text import ReplyText, Speller
from .literal import MARK as MARK
from .literal import ZERO_WIDTH_SPACE as ZERO_WIDTH_SPACE
from .literal import LiteralText
from .loading.processor import load_processor as _load_any_processor
from .media import Decoded
from .piece import Piece
from .request import GenerationRequest
from .sources import PROCESSOR_FILES as PROCESSOR_FILES
from .sources import Plan
from .stack import load_plan, load_tokenizer

if TYPE_CHECKING:
    from .generation.grammar import Constraint

__all__ = ["Chat", "Messages", "Turn"]


@dataclass
class Turn:
    """One reply to write."""

    job: Job
    tensors: Decoded[Any]
    text: ReplyText | None = None
    constraint: "Constraint | None" = None


class Chat:
    """Several threads may use it at once. Set a turn's `job.adapters` to choose among the attached ones."""

    def __init__(self, model: manifest.Model, plan: Plan, settings: env.EngineSettings | None = None) -> None:
        settings = settings or env.load_settings(env.EngineSettings)
        self.processor = load_processor(plan)  # First, since the weights take minutes to download.
        self.escape = Escaper(self.processor)
        self._template = ChatTemplate(self.processor, self.escape, parts=True)
        self._speller = Speller(self.processor.tokenizer)
        self.stack = load_plan(model, plan)
        self.context = getattr(self.stack.model.config.get_text_config(), "max_position_embeddings", None)
        self._scheduler = start_scheduler(self.stack, settings)
        self._formats = Formats(self.stack.model, self.stack.tokenizer)

    def prepare(self, request: GenerationRequest, decode: Callable[[list[str]], Messages], min_p: float = 0) -> Turn:
        """`decode` makes the messages from the request's media, and adds its warnings to the list that it is given."""
        request.require_time("Decoding the batch", "Split the batch.")
        job = Job(request, [], min_p=min_p)
        text, constraint = None, None
        if isinstance(request, ReplyRequest):
            text = ReplyText(self._speller, request.stop_strings(), strip=True)
            job.top_k, job.stop = request.top_k, text.has_stopped
            job.constrain = constraint = self._formats.constraint(request)
        messages = decode(request.warnings)
        request.require_time("Decoding the media")
        job.prompt_ids, tensors = self.encode(messages, request.warnings)
        if self.context:
            fit_context(request, len(job.prompt_ids), self.context, "The prompt, with its media,")
        size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())
        return Turn(job, Decoded(tensors, size, lambda: self.encode(decode([]))[1]), text, constraint)

    def answer(self, turn: Turn) -> dict[str, Any]:
        job, text = self._job_and_text(turn)
        (completion,) = self._scheduler.generate([job])
        return _reply(turn, text, completion)

    def stream(self, turn: Turn) -> Generator[Piece, None, dict[str, Any]]:
        """The pieces as they are written. It returns what `answer` would."""
        job, text = self._job_and_text(turn)
        completion = yield from text.stream(self._scheduler, job)
        return _reply(turn, text, completion)

    def encode(self, messages: Messages, warnings: list[str] | None = None) -> tuple[list[int], Any]:
        """The prompt's ids, and the model's other inputs."""
        # The template must tokenise too: it alone knows whether it has written a BOS already.
        tensors = self._template.apply(messages, warnings, tokenize=True, return_dict=True, return_tensors="pt")
        machine.dismiss_torch_threads()  # The processor has used them, and the scheduler's thread is next.
        tensors.pop("attention_mask", None)
        return torch.as_tensor(tensors.pop("input_ids"))[0].tolist(), tensors

    def _job_and_text(self, turn: Turn) -> tuple[Job, ReplyText]:
        text = turn.text or ReplyText(self._speller, strip=True)
        job = replace(turn.job, media=lambda: self._tensors(turn), stop=turn.job.stop or text.has_stopped)
        return job, text

    def _tensors(self, turn: Turn) -> Any:
        """There are none once the time is up, which the scheduler then reports."""
        try:
            tensors = turn.tensors.get()  # This may decode the media again.
        except Refusal as refusal:
            if refusal.kind == "time-limit":
                return {}
            raise
        return tensors.to(device=self.stack.model.device, dtype=self.stack.model.dtype)


def _reply(turn: Turn, text: ReplyText, completion: Completion) -> dict[str, Any]:
    reply = text.reply(completion)
    if turn.constraint:
        turn.job.request.warnings += turn.constraint.warnings(completion, reply["generated_text"], stopped=text.stopped)
    return reply


class Escaper(LiteralText):
    """`LiteralText` for a processor, whose tokens for images and sound are control tokens too."""

    def __init__(self, processor: Any) -> None:
        media_tokens = processor.all_special_multimodal_tokens
        super().__init__(processor.tokenizer, template=processor.chat_template, also=media_tokens)

    def __call__(self, text: str) -> str:
        return self.escape(text)


def load_processor(plan: Plan) -> Any:
    """The stack's processor, which must take text too and have a chat template. No weights are downloaded."""
    source = plan.base
    loaded = _load_any_processor(plan, load_tokenizer(plan.tokenizer))
    if not isinstance(loaded, transformers.ProcessorMixin):
        problem = "has no processor that joins text with images or sound."
        raise source.error(problem, f"Set {source.fix} to a model that has one.", kind="no-processor")
    if not loaded.chat_template:
        raise source.error("has no chat template.", f"Add chat_template.jinja, or set {source.fix} to a chat model.")
    return loaded
