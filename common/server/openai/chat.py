"""/v1/chat/completions: from OpenAI's parameters to the handler's fields."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ...hosting.parser import TENANT_FIELDS
from ...request import GenerationRequest
from ..replies import event_response, json_response
from .completion import Completion
from .errors import BadParameter
from .models import choose
from .offer import service_offering
from .parameters import Parameters, declared_fields, read_json, unsupported

PATH = "/v1/chat/completions"
METHOD = "chat_models"

WITHOUT_EFFECT = ("metadata", "safety_identifier", "parallel_tool_calls")
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "service_tier": ["auto", "default"],
    "store": [False],
    "response_format": [{"type": "text"}],
    "stop": [[]],
}
_UNREAD_IN_MESSAGES = ("tool_calls", "function_call", "audio")


async def complete(request: Request) -> Response:
    service = service_offering(request, METHOD)
    parameters = await read_json(request)
    name, chosen = choose(service, parameters.take("model", str))
    streamed = parameters.take("stream", bool)
    with_usage = _wants_usage(parameters)
    declared = declared_fields(service.handler)
    if issubclass(service.handler.request_type, GenerationRequest):
        declared.update(TENANT_FIELDS)
    body = {"inputs": _fields(parameters, declared, name, chosen)}
    completion = Completion(name)
    if streamed:
        stream = await service.stream(request, body)
        return event_response(completion.events(stream, with_usage=with_usage))
    return json_response(completion.whole(await service.answer(request, body)))


def _wants_usage(parameters: Parameters) -> bool:
    options = Parameters(parameters.take("stream_options", dict) or {})
    wanted = options.take("include_usage", bool)
    options.allow_only({"include_obfuscation": [False]}, set())
    options.fields(set())
    return bool(wanted)


def _fields(parameters: Parameters, declared: set[str], model: str, chosen: dict[str, Any]) -> dict[str, Any]:
    messages = parameters.require("messages")
    _require_honoured(messages)
    parameters.ignore(name for name in (*WITHOUT_EFFECT, *TENANT_FIELDS) if name not in declared)
    parameters.allow_only(NEUTRAL, declared)
    parameters.rename("max_completion_tokens", "max_tokens")
    if "max_new_tokens" in declared:
        parameters.rename("max_tokens", "max_new_tokens")
    fields = parameters.fields(declared)
    for name, value in chosen.items():
        if fields.setdefault(name, value) != value:
            problem = f"{name} is {show(fields[name])}, but the model {show(model)} sets it to {show(value)}."
            raise BadParameter(name, problem, "Leave it out.")
    return fields | {"messages": messages}


def _require_honoured(messages: Any) -> None:
    """The handler checks their form. It would pass over these, though they change what OpenAI answers."""
    if not isinstance(messages, list) or not messages:
        raise BadParameter("messages", f"messages is {show(messages)}.", "Send a list of at least one message.")
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        for key in _UNREAD_IN_MESSAGES:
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
