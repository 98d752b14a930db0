"""A model that is prompted through a processor's chat template, with images or sound among the text."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from . import env, machine, manifest
from .engines.responder import Responder
from .engines.start import start_scheduler
from .errors import Refusal
from .generate import Job, fit_context
from .generation.chat_template import ChatTemplate
from .generation.messages import Messages
from .literal import LiteralText
from .loading.processor import load_processor
from .media import Decoded
from .piece import Piece
from .request import GenerationRequest
from .sources import Plan
from .stack import load_plan, load_tokenizer

__all__ = ["Chat", "Messages", "Turn"]


@dataclass
class Turn:
    """One reply to write."""

    job: Job
    tensors: Decoded[Any]
    has_media: bool = True


class Chat:
    """Several threads may use it at once. Set a turn's `job.adapters` to choose among the attached ones."""

    def __init__(self, model: manifest.Model, plan: Plan, settings: env.EngineSettings | None = None) -> None:
        settings = settings or env.load_settings(env.EngineSettings)
        self.processor = _chat_processor(plan)  # First, since the weights take minutes to download.
        self.stack = load_plan(model, plan)
        scheduler = start_scheduler(self.stack, settings)
        self._template = ChatTemplate(self.processor, literal_text(self.processor), scheduler.ends, parts=True)
        self._core = Responder(self.stack, scheduler, self._template)

    def prepare(self, request: GenerationRequest, decode: Callable[[list[str]], Messages], min_p: float = 0) -> Turn:
        """`decode` makes the messages from the request's media, and adds its warnings to the list that it is given."""
        request.require_time("Decoding the batch", "Split the batch.")
        brief = self._core.read(request)
        messages = decode(request.warnings)
        request.require_time("Decoding the media")
        options = self._core.template_options(brief, messages)
        prompt = self._template.apply(messages, request.warnings, tokenize=False, **options)
        self._core.require_short(prompt)

        job = self._core.job(brief, prompt, strip=True)
        job.min_p = min_p
        job.prompt_ids, tensors = self.encode(messages, **options)
        fit_context(request, len(job.prompt_ids), self._core.context, "The prompt, with its media,")
        size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())
        return Turn(job, Decoded(tensors, size, lambda: self.encode(decode([]), **options)[1]), _has_media(messages))

    def answer(self, turn: Turn) -> dict[str, Any]:
        (completion,) = self._core.scheduler.generate([self._with_media(turn)])
        return self._core.reply(turn.job, completion)

    def stream(self, turn: Turn) -> Generator[Piece, None, dict[str, Any]]:
        """The pieces as they are written. It returns what `answer` would."""
        completion = yield from self._core.stream(self._with_media(turn))
        return self._core.reply(turn.job, completion)

    def encode(self, messages: Messages, warnings: list[str] | None = None, **options: Any) -> tuple[list[int], Any]:
        """The prompt's ids, and the model's other inputs."""
        # The template must tokenise too: it alone knows whether it has written a BOS already.
        options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        tensors = self._template.apply(messages, warnings, **options)
        machine.dismiss_torch_threads()  # The processor has used them, and the scheduler's thread is next.
        tensors.pop("attention_mask", None)
        return torch.as_tensor(tensors.pop("input_ids"))[0].tolist(), tensors

    def _with_media(self, turn: Turn) -> Job:
        """A copy, since a reference cycle between turn and job would keep the tensors until a garbage collection."""
        if not turn.has_media:  # Text alone gets chunked prefill, the prefix cache and drafts.
            return turn.job
        return replace(turn.job, media=lambda: self._tensors(turn))

    def _tensors(self, turn: Turn) -> Any:
        """Empty once the request has timed out, which the scheduler then reports."""
        try:
            tensors = turn.tensors.get()  # This may decode the media again.
        except Refusal as refusal:
            if refusal.kind == "time-limit":
                return {}
            raise
        return tensors.to(device=self.stack.model.device, dtype=self.stack.model.dtype)


def _has_media(messages: Messages) -> bool:
    lists = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return any("text" not in part for parts in lists for part in parts)


def literal_text(processor: Any) -> LiteralText:
    """A processor's tokens for images and sound are control tokens too."""
    media_tokens = processor.all_special_multimodal_tokens
    return LiteralText(processor.tokenizer, template=processor.chat_template, also=media_tokens)


def _chat_processor(plan: Plan) -> Any:
    """The stack's processor, which must take text too and have a chat template. No weights are downloaded."""
    source = plan.base
    loaded = load_processor(plan, load_tokenizer(plan.tokenizer))
    if not isinstance(loaded, transformers.ProcessorMixin):
        problem = "has no processor that joins text with images or sound."
        raise source.error(problem, f"Set {source.fix} to a model that has one.", kind="no-processor")
    if not loaded.chat_template:
        raise source.error("has no chat template.", f"Add chat_template.jinja, or set {source.fix} to a chat model.")
    return loaded
