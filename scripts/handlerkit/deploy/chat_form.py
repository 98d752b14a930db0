"""An example of the chat starter's as OpenAI chat requests, which is the only form that vLLM takes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .. import output
from ..common.chat_request import ChatRequest, ChatSettings
from ..common.errors import Refusal
from ..common.hosting.parser import Parser
from ..errors import RequestFailed
from ..workspace.expected import Example

ROUTE = "/v1/chat/completions"
MODELS_ROUTE = "/v1/models"
REPLY_KEYS = ("generated_text", "finish_reason")
GREETING = Example("a greeting", 1, {"inputs": "Hello", "parameters": {"max_new_tokens": 8}}, {})


def chat_examples(examples: Iterable[Example]) -> list[Example]:
    """Those that have a chat form, each held only to what a chat reply has. There is always one."""
    usable = []
    for example in examples:
        try:
            _translate(example.body)
        except Refusal as error:
            output.note(f"{example.place} is not sent to vLLM: {error.problem}")
            continue
        expectation = dict(example.expectation)
        if "reply" in expectation:
            expectation["reply"] = _chat_part(expectation["reply"])
        usable.append(replace(example, expectation=expectation))
    return usable or [GREETING]


def served_name(listing: Any) -> str | None:
    """None without a listing, so that the chat request itself shows what is wrong."""
    match listing:
        case {"data": [{"id": str(name)}, *_]}:
            return name
    return None


def ask_in_chat_form(send: Callable[[Any], Any], model: str | None, body: Any) -> Any:
    """The reply, as the handler would word it."""
    requests, is_batch = _translate(body)
    replies = []
    for request in requests:
        completion = send({"model": model, **request})
        try:
            choice = completion["choices"][0]
            replies.append({"generated_text": choice["message"]["content"], "finish_reason": choice["finish_reason"]})
        except (LookupError, TypeError):
            raise RequestFailed(f"{ROUTE} did not answer with a chat completion.") from None
    if is_batch:
        return replies
    return replies[0]


def _translate(body: Any) -> tuple[list[dict[str, Any]], bool]:
    settings = ChatSettings()
    items, is_batch = Parser(ChatRequest, settings, environ={}).parse(body)
    requests = []
    for item in items:
        assert isinstance(item, ChatRequest)
        lacking = (item.adapter, item.grammar, item.truncate, item.return_full_text, item.no_repeat_ngram_size)
        if item.warnings or any(lacking):
            raise Refusal("it has a field that an OpenAI request lacks.")
        requests.append(_chat_request(item, settings))
    return requests, is_batch


def _chat_request(item: ChatRequest, settings: ChatSettings) -> dict[str, Any]:
    item.settle_sampling()
    response_format = item.response_format
    if item.json_schema:
        response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": item.json_schema}}
    request = {
        "messages": item.conversation(settings),
        "max_tokens": item.max_new_tokens,
        "temperature": item.temperature,
        "top_p": item.top_p,
        "top_k": item.top_k or None,
        "min_p": item.min_p or None,
        "repetition_penalty": item.repetition_penalty,
        "seed": item.seed,
        "stop": item.stop,
        "response_format": response_format,
    }
    return {name: value for name, value in request.items() if value is not None}


def _chat_part(expected: Any) -> Any:
    if isinstance(expected, list):
        return [_chat_part(each) for each in expected]
    if isinstance(expected, dict):
        return {key: value for key, value in expected.items() if key in REPLY_KEYS or key.startswith("$")}
    return expected
