"""The core of `TextChat` and `Chat`: from a request and its messages to a job, and from that to the reply."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..chat_request import DecodingRequest, ReplyRequest
from ..errors import Refusal
from ..fields import show
from ..generation.chat_template import ChatTemplate
from ..generation.details import Details
from ..generation.detokenizer import Detokenizer, Speller
from ..generation.markers import BARE, CallForm, Markers
from ..generation.messages import Messages
from ..generation.reply_format import FIELDS, Format, Grammars, read_format
from ..generation.reply_parser import Layout, Phase, ReplyParser
from ..generation.tools import Offer, read_offer
from ..literal import clip
from ..piece import Piece
from ..request import GenerationRequest
from ..stack import Stack
from .job import Completion, Job
from .scheduler import Scheduler
from .sequence import Written

MAX_BIAS = 100


@dataclass
class Brief:
    """What a request asks of its reply. It is read first, so that a bad one is refused before any media is decoded."""

    job: Job  # It has no prompt yet.
    stops: list[str] = field(default_factory=list)
    format: Format | None = None
    offer: Offer = field(default_factory=Offer)
    continues: bool = False  # The reply goes on from the prompt's text, and opens no turn of its own.


class Responder:
    """It does not keep `stack`, so that a converted model's torch copy can be freed."""

    def __init__(
        self, stack: Stack, scheduler: Scheduler, template: ChatTemplate | None, *, keep_special: bool = False
    ) -> None:
        model, tokenizer = stack.model, stack.tokenizer
        config = model.config.get_text_config()
        rows = len(model.get_input_embeddings().weight)
        self.scheduler = scheduler
        self.speller = Speller(tokenizer, keep_special=keep_special)
        self.context: int = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        self.vocab_size: int = min(rows, getattr(config, "vocab_size", rows))  # An image's token may have no score.
        self._tokenizer, self._template = tokenizer, template
        self._markers = template.markers if template else Markers()
        self._grammars = Grammars(tokenizer, rows, scheduler.ends)
        self._details = Details(self.speller)

    def read(self, request: GenerationRequest) -> Brief:
        brief = Brief(Job(request, []))
        if isinstance(request, DecodingRequest):
            brief.job, brief.stops = self._job(request), request.stop_strings()
            brief.format = read_format({name: getattr(request, name) for name in FIELDS})
        if isinstance(request, ReplyRequest):
            brief.offer = read_offer(request.tools, request.tool_choice, parallel=request.parallel_tool_calls)
        return brief

    def template_options(self, brief: Brief, messages: Messages) -> dict[str, Any]:
        """For `ChatTemplate.apply`. It also settles whether the reply continues the last message."""
        request = brief.job.request
        if not isinstance(request, ReplyRequest) or self._template is None:
            return {}
        options = self._template.options(brief.offer, request.chat_template_kwargs or {}, request.warnings)
        brief.continues = _continues(request, brief, messages[-1])
        if brief.continues:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        return options

    def require_short(self, prompt: str, most: int | None = None) -> None:
        """Refuse a prompt that is far too long before it is tokenised whole. By default the limit is the context."""
        if len(clip(self._tokenizer, prompt, most or self.context)) < len(prompt):
            problem = f"The prompt takes over {most or self.context:,} tokens; the model's context is {self.context:,}."
            raise Refusal(problem, "Send less.", kind="too-long")

    def job(self, brief: Brief, prompt: str = "", *, strip: bool = False) -> Job:
        """The brief's job, with its grammar and its parser. `prompt` is the text that the template wrote."""
        job, speller, stops = brief.job, self.speller, brief.stops
        form = self._call_form(brief.offer, job.request.warnings)
        layout = Layout(self._first_phase(brief, prompt), self._markers.think, brief.offer, form, bool(brief.format))
        job.format = constraint = self._grammars.constraint(layout, brief.format, job.request.warnings)
        if brief.offer.withheld and not brief.format and self._markers.form and self._markers.form.tag:
            stops = [*stops, self._markers.form.tag]  # The model may imitate the calls of earlier turns.
            job.logit_bias = {**job.logit_bias, **self._ban(self._markers.form.tag)}

        keep_space = brief.continues or layout.is_bound
        strip = strip and not brief.continues
        job.detokenizer = lambda: Detokenizer(
            speller, stops, keep_space=keep_space, strip=strip, parser=ReplyParser(layout, constraint)
        )
        return job

    def stream(self, job: Job) -> Generator[Piece, None, Completion]:
        """Closing the generator cancels the job."""
        sequence = self.scheduler.submit(job)
        sent, thought = 0, 0
        try:
            for written in sequence:
                sent += len(written.text)
                thought += len(written.reasoning)
                yield self._piece(job, written)
        finally:
            sequence.cancel()
        completion = sequence.result()
        held_back = Piece(completion.text[sent:], reasoning=completion.parts.reasoning[thought:])
        if held_back.text or held_back.reasoning:
            yield held_back
        return completion

    def reply(self, job: Job, completion: Completion) -> dict[str, Any]:
        """`generated_text`, and the keys of `GENERATION_REPLY` and `REPLY_PARTS`."""
        parts, warnings = completion.parts, job.request.warnings
        if parts.has_cut_call:
            cause = "the time limit" if completion.finish_reason == "time_limit" else "max_new_tokens"
            warnings.append(f"A call was cut short by {cause}, and is left out.")
        elif job.format and completion.at_stop_string:
            job.format.require_match(completion.text)
        elif job.format and not parts.calls:
            warnings += job.format.warnings(completion.ids, completion.finish_reason)

        reply = {"generated_text": completion.text, **completion.report()}
        if parts.reasoning:
            reply["reasoning_content"] = parts.reasoning
        if parts.calls:
            reply["tool_calls"] = parts.calls
        if parts.calls and completion.finish_reason == "stop":
            reply["finish_reason"] = "tool_calls"
        if isinstance(job.request, DecodingRequest) and job.request.details:
            reply["details"] = self._reported(job, completion)
        return reply

    def _job(self, request: DecodingRequest) -> Job:
        job = Job(request, [], top_k=request.top_k, min_tokens=request.min_tokens, ignore_eos=request.ignore_eos)
        job.frequency_penalty, job.presence_penalty = request.frequency_penalty, request.presence_penalty
        job.logit_bias = self._logit_bias(request.logit_bias or {})
        if request.details:
            job.logprobs = request.top_n_tokens
        elif request.top_n_tokens:
            request.warnings.append("Ignored top_n_tokens, which needs details.")
        return job

    def _logit_bias(self, sent: Mapping[str, float]) -> dict[int, float]:
        for key, bias in sent.items():
            token = str(key)
            if not (token.isdecimal() and len(token) < 10 and int(token) < self.vocab_size):
                problem = f"logit_bias has the key {show(key)}, but the ids are 0 to {self.vocab_size - 1:,}."
                raise Refusal(problem, "Send ids of this model's tokenizer.", kind="bad-value")
            if abs(bias) > MAX_BIAS:
                problem = f"logit_bias.{key} is {bias:g}, but must be from -{MAX_BIAS} to {MAX_BIAS}."
                raise Refusal(problem, "Change that value.", kind="bad-value")
        return {int(key): bias for key, bias in sent.items()}

    def _ban(self, tag: str) -> dict[int, float]:
        token = self._tokenizer.get_added_vocab().get(tag)
        return {} if token is None else {token: -math.inf}

    def _call_form(self, offer: Offer, warnings: list[str]) -> CallForm | None:
        """None where the reply is to hold no call."""
        if not offer.allowed:
            return None
        if self._markers.form or offer.required:
            return self._markers.form or BARE
        if self._markers.shows_tools:
            problem = "This model's template writes calls in a form that cannot be told from an answer."
            raise Refusal(problem, "Set tool_choice to `required`, a function or `none`.", kind="bad-tools")
        warnings.append("Ignored tools, which the model's template does not show. tool_choice can require a call.")
        return None

    def _first_phase(self, brief: Brief, prompt: str) -> Phase:
        request = brief.job.request
        if not isinstance(request, ReplyRequest) or not request.separate_reasoning or brief.continues:
            return Phase.CONTENT
        opener, closer = self._markers.think
        if prompt.rstrip().endswith(opener.rstrip()):
            return Phase.REASONING
        if prompt.rstrip().endswith(closer.rstrip()):
            return Phase.CONTENT
        # Under a grammar, a model that does not think might take the tag as the least unlikely of a few tokens.
        is_bound = brief.format or brief.offer.required
        return Phase.CONTENT if is_bound and not self._markers.thinks else Phase.OPENING

    def _piece(self, job: Job, written: Written) -> Piece:
        token, choice = written.token, written.choice
        return Piece(
            written.text,
            token,
            written.logprob,
            self.speller.hides(token),
            reasoning=written.reasoning,
            token_bytes=self.speller.utf8(token) if choice else b"",
            top_tokens=tuple(self._details.likeliest(choice)) if choice else (),
            prompt_tokens=len(job.prompt_ids),
        )

    def _reported(self, job: Job, completion: Completion) -> dict[str, Any]:
        """The reply's `details`, in text-generation-inference's form, which clients parse."""
        reason = "length"  # That form has no name for the time limit.
        if completion.at_stop_string:
            reason = "stop_sequence"
        elif completion.finish_reason == "stop":
            reason = "eos_token"
        details = {
            "finish_reason": reason,
            "generated_tokens": len(completion.choices),
            "seed": job.request.seed if job.request.temperature else None,
            "prefill": [],
        }
        assert job.detokenizer
        details |= self._details.written(completion.choices, job.detokenizer())
        if job.prompt_logprobs is not None:
            details |= self._details.prefill(job.prompt_ids[0], completion.prompt_choices)
        return details


def _continues(request: ReplyRequest, brief: Brief, last: dict[str, Any]) -> bool:
    wanted = request.continue_final_message
    if wanted is False:
        return False
    if last["role"] != "assistant":
        if wanted:
            problem = f"continue_final_message is true, but messages ends with the role {last['role']!r}."
            raise Refusal(problem, "End with the assistant's text to continue.", kind="bad-value")
        return False
    if last.get("tool_calls"):
        problem = "messages ends with the assistant's calls, which have no results."
        raise Refusal(problem, "Add a message with the role 'tool' for each.", kind="bad-value")
    # A format or a call cannot go on from text that it did not hold.
    return bool(wanted) or not (brief.format or brief.offer.required)
