"""/v1/chat/completions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation, WithJsonSchema
from starlette.requests import Request
from starlette.responses import Response

from ..service import Service
from . import models
from .choices import Choices, ChoicesForm
from .forms import Api, BadParameter, unsupported
from .generation import MAX_TOP_LOGPROBS, Translation
from .parts import Part, Reader

_HANDLER_MAY_TAKE = {"n", "logprobs", "top_logprobs", "add_generation_prompt"}  # By declaring a field of that name.
_ROLE = {"enum": ["system", "developer", "user", "assistant", "tool"]}
# The handler checks a message, as it does on the native route.
Message = Annotated[Any, WithJsonSchema({"type": "object", "properties": {"role": _ROLE}, "required": ["role"]})]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS, description=f"a number from 0 to {MAX_TOP_LOGPROBS}")]


class ChatForm(ChoicesForm):
    messages: list[Message] = Field(min_length=1, description="a list of at least one message")
    max_completion_tokens: SkipValidation[int | None] = None
    logprobs: bool = Field(False, description="true or false")
    top_logprobs: TopLogprobs = 0
    reasoning_effort: str | None = Field(None, description="none, low, medium or high")
    add_generation_prompt: bool | None = Field(None, description="true or false")


async def complete(service: Service, request: Request, form: ChatForm) -> Response:
    translation = Translation(service, request, form)
    for name in form.model_fields_set & translation.declared & _HANDLER_MAY_TAKE:
        translation.set(name, getattr(form, name), name)
        setattr(form, name, ChatForm.model_fields[name].default)
    translation.limit_tokens(form.max_tokens, "max_tokens")
    translation.limit_tokens(form.max_completion_tokens, "max_completion_tokens")
    ask_reasoning(translation, form.reasoning_effort, "reasoning_effort")
    if form.logprobs:
        translation.ask_logprobs(form.top_logprobs, "logprobs")
    elif form.top_logprobs:
        raise BadParameter("top_logprobs", "top_logprobs needs logprobs.", "Send logprobs=true too.")
    _choose_turn(translation, form.add_generation_prompt)
    require_honoured(translation, form.messages)

    reply = _ChatChoices(translation.model, form, Reader(form.logprobs))
    calls = await translation.submit([{"messages": form.messages}], form.n, streamed=form.stream)
    if form.stream:
        return await reply.stream(calls)
    return await reply.whole([await call.result() for call in calls])


API = Api(
    path="/v1/chat/completions",
    method=models.METHOD,
    form=ChatForm,
    answer=complete,
    summary="Answer a conversation",
    reply_keys=("id", "model", "choices"),
    other_replies=("text/event-stream",),
)


def ask_reasoning(translation: Translation, effort: str | None, parameter: str) -> None:
    """An effort goes to the chat template, under the two names that templates read, unless the handler takes it."""
    translation.prefer("separate_reasoning", True)
    if effort is None:
        return
    if "reasoning_effort" in translation.declared:
        translation.set("reasoning_effort", effort, parameter)
    elif effort != "none" or "chat_template_kwargs" in translation.declared:
        sent = translation.fields.pop("chat_template_kwargs", {})
        if isinstance(sent, dict):  # The handler refuses anything else.
            sent = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | sent
        translation.set("chat_template_kwargs", sent, parameter)


def _choose_turn(translation: Translation, opens_turn: bool | None) -> None:
    """vLLM's `add_generation_prompt`. A handler that cannot continue a turn always opens one."""
    if opens_turn is None or (opens_turn and "continue_final_message" not in translation.declared):
        return
    translation.set("continue_final_message", not opens_turn, "add_generation_prompt")


def require_honoured(translation: Translation, messages: list[Any]) -> None:
    """The handler would pass over these, though they change what OpenAI answers."""
    unread = ["function_call", "audio"]
    if "tools" not in translation.declared:
        unread.append("tool_calls")
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        for key in unread:
            if message.get(key):
                raise unsupported(f"messages[{index}].{key}", f"messages[{index}] has {key}, which")
        content = message.get("content")
        if isinstance(content, list) and any(_is_low_detail(part) for part in content):
            raise unsupported(f"messages[{index}].content", f"messages[{index}] asks for an image in low detail, which")


def _is_low_detail(part: Any) -> bool:
    match part:
        case {"image_url": {"detail": "low"}}:
            return True
    return False


class _ChatChoices(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def choice(self, index: int, part: Part) -> dict[str, Any]:
        content = None if part.calls else ""
        message = {"role": "assistant", "content": content, "refusal": None} | _said(part, part.calls)
        return {"message": message, "logprobs": self._logprobs(part)}

    def delta(self, index: int, part: Part) -> dict[str, Any]:
        calls = [{"index": number} | call for number, call in enumerate(part.calls)]
        return {"delta": _said(part, calls), "logprobs": self._logprobs(part)}

    def _logprobs(self, part: Part) -> dict[str, Any] | None:
        if not self.reader.logprobs:
            return None
        return {"content": [token.entry() for token in part.tokens], "refusal": None}


def _said(part: Part, calls: list[dict[str, Any]]) -> dict[str, Any]:
    said = {"reasoning_content": part.reasoning, "content": part.text, "tool_calls": calls}
    return {key: value for key, value in said.items() if value}
