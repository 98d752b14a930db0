"""The settings and request fields of the handlers that chat. `handler.py` imports this, so it needs no package."""

import copy
import secrets
from dataclasses import dataclass
from typing import Any, ClassVar

from .env import DecoderSettings
from .errors import Refusal
from .fields import field, show, specs
from .generation.messages import Message, Messages, read_messages, require_question
from .request import GenerationRequest

__all__ = ["CHAT_REPLY", "REPLY_PARTS", "ChatRequest", "ChatSettings", "CompletionRequest", "ReplyRequest"]

MAX_STOPS = 64
MAX_STOP_CHARS = 1000

REPLY_PARTS = {
    "reasoning_content": "With `separate_reasoning`: what the model thought before its answer, if anything.",
    "tool_calls": "The calls that the model made, if any, in OpenAI's form. `finish_reason` is then `tool_calls`.",
    "details": "If asked for: `tokens`, each with `id`, `text`, `logprob` and `special`, and the `seed` of a sample.",
}
CHAT_REPLY = {"adapter": "Where adapters are attached: the one that answered, or `none`.", **REPLY_PARTS}


@dataclass(kw_only=True)
class ChatSettings(DecoderSettings):
    """Settings of a handler that answers with `TextChat`."""

    default_adapter: str | None = field(
        None,
        "The attached adapter for a request that names no `adapter`, or `none`. "
        "Unset: the only one; with several, a request must name one.",
    )
    keep_special_tokens: bool = field(False, "Leave the special tokens that the model writes in the reply's text.")
    max_message_parts: int = field(10_000, "Most messages and parts of messages, together, in one item.", ge=2)


@dataclass(kw_only=True)
class DecodingRequest(GenerationRequest):
    """How the tokens are chosen and reported, whatever the prompt is made from."""

    top_k: int = field(0, "Sample from this many of the likeliest tokens. 0 is all.", ge=0, env="TOP_K")
    stop: str | list[str] | None = field(
        None, "The reply ends before the first of these strings.", aliases=("stop_sequences",)
    )
    json_schema: dict[str, Any] | None = field(None, "A JSON Schema that the reply must match.")
    grammar: dict[str, Any] | None = field(None, "`{type, value}`: a `json` schema or a `regex` for the reply.")
    response_format: dict[str, Any] | None = field(None, "OpenAI's form: `json_schema`, `json_object` or `text`.")
    frequency_penalty: float = field(0.0, "Taken from a token's score for each time it was written.", ge=-2, le=2)
    presence_penalty: float = field(0.0, "Taken from a token's score once it has been written.", ge=-2, le=2)
    logit_bias: dict[str, float] | None = field(None, "By token id, -100 to 100 to add to its score. -100 bans it.")
    min_tokens: int = field(0, "The model may not end its reply before this many tokens.", ge=0)
    ignore_eos: bool = field(False, "Write on past the end-of-sequence token, as benchmarks do.")
    details: bool = field(False, "Add each token and its log-probability to the reply.")
    top_n_tokens: int = field(0, "With `details`, list this many of the likeliest tokens at each step.", ge=0, le=20)

    def stop_strings(self) -> list[str]:
        stops = self.stop or []
        if isinstance(stops, str):
            stops = [stops]
        if len(stops) > MAX_STOPS:
            raise Refusal(
                f"stop has {len(stops):,} strings; the limit is {MAX_STOPS}.", "Send fewer.", kind="too-large"
            )
        for stop in stops:
            if not 0 < len(stop) <= MAX_STOP_CHARS:
                problem = f"stop holds {show(stop)}, but each string must have 1 to {MAX_STOP_CHARS:,} characters."
                raise Refusal(problem, "Change it or leave it out.", kind="bad-value")
        return stops


@dataclass(kw_only=True)
class ReplyRequest(DecodingRequest):
    """What both `Chat` and `TextChat` honour in a conversation."""

    tools: list[Any] | None = field(None, "The functions that the model may call, in OpenAI's chat form.")
    tool_choice: str | dict[str, Any] = field("auto", "`auto`, `none`, `required`, or one function in OpenAI's form.")
    parallel_tool_calls: bool = field(True, "Allow several calls in one reply.")
    chat_template_kwargs: dict[str, Any] | None = field(None, "The template's variables, such as `enable_thinking`.")
    continue_final_message: bool | None = field(
        None, "Continue a last message of the assistant's. Unset: true, unless a format or a call is required."
    )
    separate_reasoning: bool = field(False, "Move `<think>` text from `generated_text` to `reasoning_content`.")


@dataclass(kw_only=True)
class TextRequest(DecodingRequest):
    """What `TextChat` honours for a conversation and for a raw prompt."""

    refuses_stream: ClassVar[bool] = True

    # None until `TextChat` knows how much room the prompt leaves.
    max_new_tokens: int = field(
        None,
        "Most tokens to write. Unset: until the model stops, within its context and `MAX_NEW_TOKENS_LIMIT`.",
        ge=1,
        env="MAX_NEW_TOKENS",
        limit="max_new_tokens_limit",
    )
    adapter: str | None = field(
        None, "The attached adapter that answers, or `none`. Unset: `DEFAULT_ADAPTER`.", aliases=("adapter_id",)
    )
    # None until `settle_sampling`, since `do_sample` must tell a 0 that was sent from the default.
    temperature: float = field(
        None, "0 is greedy; higher is more random. Unset: 0, or 1 with `do_sample`.", ge=0, le=100, env="TEMPERATURE"
    )
    do_sample: bool | None = field(None, "True samples, and false is greedy. Unset: `temperature` decides.")
    min_p: float = field(0.0, "Sample from tokens at least this likely, relative to the best.", ge=0, le=1, env="MIN_P")
    no_repeat_ngram_size: int = field(
        0, "No run of this many tokens is written twice. 0 is off.", ge=0, le=100, env="NO_REPEAT_NGRAM_SIZE"
    )
    return_full_text: bool = field(False, "Put the last message in front of the reply.")
    decoder_input_details: bool = field(False, "With `details`, list the prompt's tokens too, as `prefill`.")

    def settle_sampling(self) -> None:
        """Decide between greedy and sampled. A sample gets a seed, so that `details` can say how to repeat it."""
        if self.temperature is None:
            self.temperature = 1.0 if self.do_sample else 0.0
        if self.do_sample is False and self.temperature:
            if self._is_changed("temperature"):
                self.warnings.append("Ignored temperature, since do_sample is false.")
            self.temperature = 0.0
        if self.temperature and self.seed is None:
            self.seed = secrets.randbits(32)
        if not self.temperature and self._asks_to_sample():
            self.warnings.append("The reply is greedy: do_sample, top_k, top_p and min_p need a temperature above 0.")

    def _asks_to_sample(self) -> bool:
        in_use = {"do_sample": self.do_sample, "top_k": self.top_k > 1, "top_p": self.top_p < 1, "min_p": self.min_p}
        return any(used and self._is_changed(name) for name, used in in_use.items())

    def _is_changed(self, name: str) -> bool:
        """The handler's own defaults draw no warning when a request turns sampling off."""
        defaults = {spec.name: spec.default for spec in specs(type(self))}
        return bool(getattr(self, name) != defaults[name])


@dataclass(kw_only=True)
class CompletionRequest(TextRequest):
    """A raw prompt, whose control tokens count. No template is applied, so no native body may be read as this."""

    prompt: str | list[int] = field(help="The text to continue, or its token ids.", bare=True)
    add_special_tokens: bool = field(True, "Open a text with the tokenizer's BOS token, if it uses one.")
    max_new_tokens: int = field(
        None,
        "Most tokens to write. 0 only scores the prompt.",
        ge=0,
        env="MAX_NEW_TOKENS",
        limit="max_new_tokens_limit",
    )


@dataclass(kw_only=True)
class ChatRequest(TextRequest, ReplyRequest):
    """What `TextChat` honours. The names are those that `InferenceClient.text_generation` sends."""

    prompt: str | None = field(None, "What to ask the model. Beside `messages`, it follows them.", bare=True)
    messages: list[Any] | None = field(None, "A conversation in the OpenAI chat form.")
    system_prompt: str | None = field(None, "Instructions that come before the prompt.", env="SYSTEM_PROMPT")
    truncate: int | None = field(None, "Keep only this many tokens, from the end, of the last message.", ge=1)
    separate_reasoning: bool = True

    def conversation(self, settings: ChatSettings) -> Messages:
        """`system_prompt`, `messages` and `prompt` as one list of `{role, content}`, each content a string."""
        messages = read_messages(self.messages or [], settings.max_message_parts, self.warnings)
        self._add_prompt(messages)
        require_question(messages)
        if self.system_prompt and messages[0].role == "system":
            self.warnings.append("Ignored system_prompt, since messages opens with its own.")
        elif self.system_prompt:
            messages.insert(0, Message("system", [self.system_prompt]))
        return [{"role": message.role, "content": message.text(), **message.extras} for message in messages]

    def wrote(self, messages: Messages, settings: ChatSettings) -> bool:
        """Whether the caller sent all of these, and the handler added nothing, such as its own system prompt."""
        own = copy.copy(self)
        own.warnings = []
        if "system_prompt" not in self.sent_fields:
            own.system_prompt = None
        return bool(own.prompt or own.messages) and messages == own.conversation(settings)

    def _add_prompt(self, messages: list[Message]) -> None:
        if self.prompt and self.prompt.strip():
            if messages and messages[-1].role == "user":  # Many templates refuse two user turns in a row.
                messages[-1].parts += ["\n\n", self.prompt]
            else:
                messages.append(Message("user", [self.prompt]))
        if messages:
            return
        if self.prompt is None:
            fix = 'Send {"inputs": TEXT}, or a conversation as {"inputs": {"messages": [...]}}.'
            raise Refusal("prompt is missing.", fix, kind="missing")
        raise Refusal("prompt is blank.", "Send some text in inputs.")
