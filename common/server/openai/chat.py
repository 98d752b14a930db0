"""/v1/chat/completions, and /v1/models, which lists what its `model` may choose."""

import re
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation, WithJsonSchema
from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ...hosting.parser import TENANT_FIELDS
from ...piece import Piece
from ...request import GenerationRequest
from ..call import HttpCall, sole_reply, text_of
from ..replies import KEEP_ALIVE, HttpError, event, event_response, json_response
from ..service import Service, service_of
from .forms import Api, BadParameter, Form, bad_reply, error_body, offers, unsupported

MODELS_PATH = "/v1/models"
STARTED = int(time.time())
DONE = "data: [DONE]\n\n"
_TRANSLATED = ("generated_text", "finish_reason", "usage")
_CUT_BY_TIME = "The reply was cut at REQUEST_TIME_LIMIT."
_UNREAD_IN_MESSAGES = ("tool_calls", "function_call", "audio")
# What clients and their documentation send where a server has only one model.
_PLACEHOLDER = re.compile(r"|-|default|dummy|model|tgi|gpt-.*|https?://.*")

_ROLE = {"enum": ["system", "developer", "user", "assistant"]}
# The handler checks a message, as it does on the native route.
Message = Annotated[Any, WithJsonSchema({"type": "object", "properties": {"role": _ROLE}, "required": ["role"]})]


class StreamOptions(Form):
    include_usage: bool = Field(default=False, description="true or false")

    neutral: ClassVar = {"include_obfuscation": [False]}


class ChatForm(Form):
    messages: list[Message] = Field(min_length=1, description="a list of at least one message")
    model: str = Field("", description=f"a name that {MODELS_PATH} lists")
    stream: bool = Field(False, description="true or false")
    stream_options: StreamOptions = Field(StreamOptions(), description='an object, such as {"include_usage": true}')
    max_tokens: SkipValidation[int | None] = None  # The handler checks these two.
    max_completion_tokens: SkipValidation[int | None] = None

    ignored: ClassVar = ("metadata", "safety_identifier", "parallel_tool_calls", *TENANT_FIELDS)
    neutral: ClassVar = {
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


async def complete(service: Service, request: Request, form: ChatForm) -> Response:
    model, chosen = _choose(service, form.model)
    fields = _fields(service, form)
    for name, value in chosen.items():
        if fields.setdefault(name, value) != value:
            problem = f"{name} is {show(fields[name])}, but the model {show(model)} sets it to {show(value)}."
            raise BadParameter(name, problem, "Leave it out.")
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    if form.stream:
        call = await service.stream(request, {"inputs": fields})
        return event_response(_events(head, call, form.stream_options))
    return json_response(_completion(head, await service.answer(request, {"inputs": fields})))


API = Api(
    path="/v1/chat/completions",
    method="chat_models",
    form=ChatForm,
    answer=complete,
    summary="Answer a conversation",
    reply_keys=("id", "model", "choices"),
    other_replies=("text/event-stream",),
)


def _fields(service: Service, form: ChatForm) -> dict[str, Any]:
    form.stream_options.handler_fields(declared=set())  # It refuses an unknown option.
    _require_honoured(form.messages)
    declared = service.field_names()
    if issubclass(service.handler.request_type, GenerationRequest):
        declared.update(TENANT_FIELDS)
    fields = form.handler_fields(declared)
    limit = "max_new_tokens" if "max_new_tokens" in declared else "max_tokens"
    for name, value in (("max_tokens", form.max_tokens), ("max_completion_tokens", form.max_completion_tokens)):
        if value is None:
            continue
        if limit not in declared:
            raise unsupported(name, f"{show(name)} is a parameter that")
        if fields.setdefault(limit, value) != value:
            problem = f"{name} is {show(value)}, but another token limit is {show(fields[limit])}."
            raise BadParameter(name, problem, "Send only one of them.")
    return fields | {"messages": form.messages}


def _require_honoured(messages: list[Any]) -> None:
    """The handler would pass over these, though they change what OpenAI answers."""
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


def _completion(head: dict[str, Any], body: Any) -> dict[str, Any]:
    reply = _checked(body)
    message = {"role": "assistant", "content": reply["generated_text"], "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
    return _other_keys(reply) | head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}


async def _events(head: dict[str, Any], call: HttpCall, options: StreamOptions) -> AsyncIterator[str]:
    head = head | {"object": "chat.completion.chunk"}
    yield event(head | _delta({"role": "assistant", "content": ""}))
    try:
        async for pieces in call.pieces():
            text = "".join(piece.text for piece in pieces if isinstance(piece, Piece))
            if text:
                yield event(head | _delta({"content": text}))
            elif not pieces:
                yield KEEP_ALIVE
        reply = _checked(call.reply)
    except HttpError as error:
        yield event(error_body(error))
        return
    yield event(_other_keys(reply) | head | _delta({}, _finish_reason(reply)))
    if options.include_usage:
        yield event(head | {"choices": [], "usage": _usage(reply)})
    yield DONE


def _delta(delta: dict[str, str], finish_reason: str | None = None) -> dict[str, Any]:
    return {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]}


def _checked(body: Any) -> dict[str, Any]:
    if text_of(body) is None:
        raise bad_reply("a chat completion", "generated_text")
    return sole_reply(body)


def _finish_reason(reply: dict[str, Any]) -> str:
    if reply.get("finish_reason") in ("length", "time_limit"):
        return "length"
    return "stop"


def _usage(reply: dict[str, Any]) -> dict[str, int] | None:
    match reply.get("usage"):
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return None


def _other_keys(reply: dict[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in reply.items() if key not in _TRANSLATED}
    if reply.get("finish_reason") == "time_limit":
        others["warnings"] = [*others.get("warnings", []), _CUT_BY_TIME]
    return others


async def list_models(request: Request) -> Response:
    models = [_model(name) for name in _model_names(service_of(request))]
    return json_response({"object": "list", "data": models})


async def show_model(request: Request) -> Response:
    service = service_of(request)
    name = request.path_params["name"]
    if name not in _model_names(service):
        raise _not_found(service, name)
    return json_response(_model(name))


def _choose(service: Service, name: str) -> tuple[str, dict[str, Any]]:
    """The name for the reply, and the fields that it sets."""
    choices = _model_choices(service)
    if name in choices:
        return name, choices[name]
    own_names = (service.name, service.handler.manifest.repo)
    if choices and name not in own_names and not _PLACEHOLDER.fullmatch(name):
        raise _not_found(service, name)
    return service.name, {}


def _model_choices(service: Service) -> dict[str, dict[str, Any]]:
    if not offers(service.handler, API.method):
        return {}
    return dict(service.handler.chat_models())


def _model_names(service: Service) -> list[str]:
    return list(dict.fromkeys([service.name, *_model_choices(service)]))


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": STARTED, "owned_by": "handlerkit"}


def _not_found(service: Service, name: str) -> BadParameter:
    fix = f"Send one of {_model_names(service)}."
    return BadParameter("model", f"There is no model {show(name)}.", fix, kind="model_not_found", status=404)
