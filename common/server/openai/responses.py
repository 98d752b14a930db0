"""/v1/responses: its form is read as a conversation, and goes to the handler as a chat completion's does."""

import asyncio
from typing import Any, ClassVar

from pydantic import Field, SkipValidation
from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ..replies import event_response, json_response
from ..service import Service
from . import chat, models
from .forms import Api, BadParameter, Form, unsupported
from .generation import GenerationForm, Translation
from .parts import Reader
from .response_output import Output

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_NO_STATE = "this server keeps no state."


class Text(Form):
    format: dict[str, Any] = Field(default={"type": "text"}, description='an object, such as {"type": "json_object"}')

    neutral: ClassVar = {"verbosity": ["medium"]}


class Reasoning(Form):
    effort: str | None = Field(default=None, description="none, low, medium or high")

    ignored: ClassVar = ("summary", "generate_summary")  # The reasoning itself is sent.
    neutral: ClassVar = {"context": ["auto"], "mode": ["standard"]}


class ResponseForm(GenerationForm):
    input: str | list[Any] = Field(description="a text, or a list of messages, calls and their outputs")
    instructions: str | None = Field(None, description="a text")
    max_output_tokens: SkipValidation[int | None] = None  # The handler checks it.
    tools: list[Any] = Field([], description="a list of functions")
    tool_choice: str | dict[str, Any] = Field("auto", description="auto, none, required or a function")
    text: Text = Field(Text(), description="an object with a format")
    reasoning: Reasoning = Field(Reasoning(), description="an object with an effort")
    include: list[Any] = Field([], description="a list, such as ['message.output_text.logprobs']")
    top_logprobs: chat.TopLogprobs = 0

    # `max_tool_calls` counts built-in tools only. Whatever `truncation` says, too long an input is refused.
    ignored: ClassVar = (*GenerationForm.ignored, "max_tool_calls", "stream_options", "truncation")
    neutral: ClassVar = GenerationForm.neutral | {"background": [False], "context_management": [[]]}


async def respond(service: Service, request: Request, form: ResponseForm) -> Response:
    _require_no_state(form)
    translation = Translation(service, request, form)
    translation.limit_tokens(form.max_output_tokens, "max_output_tokens")
    translation.prefer("continue_final_message", False)
    translation.set("tools", [_tool(tool, "tools") for tool in form.tools] or None, "tools")
    if form.tools or form.tool_choice not in ("auto", "none"):
        translation.set("tool_choice", _tool_choice(form.tool_choice), "tool_choice")
    translation.set("response_format", _response_format(form.text), "text")
    form.reasoning.handler_fields(declared=set())
    chat.ask_reasoning(translation, form.reasoning.effort, "reasoning")
    reader = Reader(logprobs=form.top_logprobs > 0 or "message.output_text.logprobs" in form.include)
    if reader.logprobs:
        translation.ask_logprobs(form.top_logprobs, "top_logprobs")
    messages = await asyncio.to_thread(_conversation, form)  # It may be long, and other streams must go on.
    chat.require_honoured(translation, messages)

    output = Output(_echo(form) | {"model": translation.model})
    (call,) = await translation.submit([{"messages": messages}], streamed=form.stream)
    if form.stream:
        await call.begin_stream()
        return event_response(output.stream(reader.stream(call)))
    return json_response(output.whole(reader.whole(await call.result())))


API = Api(
    path="/v1/responses",
    method=models.METHOD,
    form=ResponseForm,
    answer=respond,
    summary="Answer a conversation, in the form of the Responses API",
    reply_keys=("id", "model", "status", "output"),
    other_replies=("text/event-stream",),
)


def _require_no_state(form: ResponseForm) -> None:
    for name in _STATEFUL:
        if name in (form.model_extra or {}):
            problem = f"{name} refers to something stored, but {_NO_STATE}"
            raise BadParameter(name, problem, "Send the whole conversation as input.", kind="unsupported_parameter")


def _echo(form: ResponseForm) -> dict[str, Any]:
    """A response repeats its request's settings."""
    extra = form.model_extra or {}
    echo = {name: getattr(form, name) for name in ("instructions", "max_output_tokens", "tools", "tool_choice")}
    echo["text"] = {"format": form.text.format}
    echo |= {name: extra.get(name) for name in ("temperature", "top_p", "metadata")}
    return echo | {"parallel_tool_calls": extra.get("parallel_tool_calls", True), "store": False}


def _tool(tool: Any, parameter: str) -> dict[str, Any]:
    """A function, in the form of chat completions."""
    match tool:
        case {"type": "function", "name": _}:
            keys = ("name", "description", "parameters", "strict")
            return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}
    fix = 'Send only functions, as {"type": "function", "name": NAME, ...}.'
    raise unsupported(parameter, f"{parameter} holds {show(tool)}, which", fix)


def _tool_choice(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_tool(tool, "tool_choice") for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _tool(choice, "tool_choice")


def _response_format(text: Text) -> dict[str, Any] | None:
    text.handler_fields(declared=set())  # It refuses an unknown option.
    match text.format:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": schema}
    return text.format


def _conversation(form: ResponseForm) -> list[dict[str, Any]]:
    items = [{"role": "user", "content": form.input}] if isinstance(form.input, str) else form.input
    messages = []
    if form.instructions:
        messages.append(_message("system", form.instructions, "instructions"))
    for index, item in enumerate(items):
        message = _read_item(item, f"input[{index}]")
        if messages and _continues(messages[-1], message):
            _extend(messages[-1], message)
        else:
            messages.append(message)
    if not messages:
        raise BadParameter("input", "input is empty.", "Send a text, or at least one message.")
    return [_plain(message) for message in messages]


def _read_item(item: Any, label: str) -> dict[str, Any]:
    """As a message whose content is a list of parts."""
    match item:
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "content": [], "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return _message("tool", output, f"{label}.output") | {"tool_call_id": call_id}
        case {"type": "reasoning"}:
            return {"role": "assistant", "content": [], "reasoning_content": _thought(item, label)}
        case {"role": role, "content": content} if item.get("type") in (None, "message"):
            return _message(role, content, f"{label}.content")
        case {"type": "item_reference"}:
            fix = "Send the item itself. Clients do so when they are given store=false."
            raise BadParameter(label, f"{label} refers to a stored item, but {_NO_STATE}", fix)
    fix = "Send a message with role and content, a function_call, a function_call_output or reasoning."
    raise BadParameter(label, f"{label} is {show(item)}.", fix)


def _message(role: Any, content: Any, label: str) -> dict[str, Any]:
    if isinstance(content, str):
        content = [{"type": "input_text", "text": content}]
    if not isinstance(content, list):
        raise BadParameter(label, f"{label} is {show(content)}.", "Send text or a list of parts.")
    parts = [_part(part, f"{label}[{index}]") for index, part in enumerate(content)]
    return {"role": "system" if role == "developer" else role, "content": parts}


def _part(part: Any, label: str) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail", "auto")}}
        case {"type": "input_audio"}:
            return dict(part)
    fix = "Send input_text, output_text, input_audio, or input_image with a data URL as image_url."
    raise BadParameter(label, f"{label} is {show(part)}.", fix)


def _thought(item: dict[str, Any], label: str) -> str:
    match item.get("content") or item.get("summary") or []:
        case list(parts) if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return "\n".join(part["text"] for part in parts)
    raise BadParameter(label, f"{label} is {show(item)}.", "Give its content or summary as parts with a text.")


def _continues(last: dict[str, Any], message: dict[str, Any]) -> bool:
    """One turn's reasoning, text and calls are separate items. And many templates take only one system message."""
    if last["role"] != message["role"] or "reasoning_content" in message:
        return False
    if message["role"] == "assistant":
        return "tool_calls" in message or "tool_calls" in last or not last["content"]
    return bool(message["role"] == "system")


def _extend(last: dict[str, Any], message: dict[str, Any]) -> None:
    last["content"] += message["content"]
    if "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Content that is only text is a string, as a handler most often gets it from chat completions."""
    if all(part["type"] == "text" for part in message["content"]):
        return message | {"content": "\n".join(part["text"] for part in message["content"])}
    return message
