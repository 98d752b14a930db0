"""Whether a release works: its commit's examples, sent as its server takes them and held to their expected replies."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .. import output
from ..call.sender import Sender, Unavailable
from ..checks.endpoint import API_KEY
from ..common import env
from ..common.chat_request import ChatRequest, ChatSettings
from ..common.errors import Refusal
from ..common.hosting.parser import Parser
from ..container.facts import is_returned_error
from ..errors import Failure, RequestFailed
from ..hub import Hub
from ..redact import redact, remember
from ..workspace.expected import Example
from .commit import examples_at
from .settings import Settings

REPLY_CHARS_SHOWN = 300
CHAT_ROUTE = "/v1/chat/completions"
REPLY_KEYS = ("generated_text", "finish_reason")
SAME_IN_OPENAI = (
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "continue_final_message"),
    *("frequency_penalty", "presence_penalty", "logit_bias", "min_tokens", "ignore_eos"),
)
GREETING = Example("a greeting", 1, {"inputs": "Hello", "parameters": {"max_new_tokens": 8}}, {})


class NotWorking(Failure):
    """The endpoint took the settings and does not work with them, so they should be undone."""

    kind = "not-working"


def examples_for(hub: Hub, release: Settings) -> list[Example]:
    """From the commit itself: the local ones may be meant for other code."""
    if release.lacks_key:
        return []
    snapshot = hub.snapshot(*release.source)
    examples = examples_at(hub, snapshot, first_only=release.first_only) if snapshot else []
    if release.server == "vllm":
        return _chat_examples(examples)
    return examples


def name_of(example: Example) -> str:
    if example.path.endswith(".jsonl") or example.line > 1:
        return example.place
    return example.path


@dataclass(frozen=True)
class Trial:
    label: str  # The endpoint's.
    release: Settings
    examples: Sequence[Example]
    token: str | None
    secrets: Collection[str]  # Values, to hide.
    was_live: bool = False  # The release has served before, and is the rollback target.

    def ask(self, url: str, example: Example, timeout: float) -> str:
        """The reply, fit to show. Raises NotWorking if it is wrong, and Unavailable without one."""
        name = name_of(example)
        try:
            reply = self._send(url, example.body, wait=timeout, timeout=timeout)
        except RequestFailed as error:
            raise NotWorking(f"{self.label} started, but failed {name}: {self._hide(error)}") from None
        text = self._hide(json.dumps(reply, ensure_ascii=False))
        if len(text) > REPLY_CHARS_SHOWN:
            text = f"{text[:REPLY_CHARS_SHOWN]}..."
        judged = reply
        if self.was_live and isinstance(reply, list):  # A batch that fails in part must not block the way back.
            judged = reply[:1]
        if is_returned_error(judged):
            raise NotWorking(f"{self.label} started, but answered {name} with an error: {text}")
        try:
            example.require(reply)
        except Failure as miss:
            if self.was_live and miss.kind == "time-limit":  # A slow release is better than no way back.
                output.note(f"warning: the time limit cut the reply to {name}.")
                return text
            problem = f"{self.label} started, but its reply to {name} is not the expected one: {miss.problem}"
            raise NotWorking(self._hide(problem), miss.fix, kind=miss.kind) from None
        return text

    def wakes(self, url: str, timeout: float) -> bool:
        """A sleeping endpoint starts only for a request. This one does not wait, so that a failed start shows."""
        body = self.examples[0].body if self.examples else GREETING.body
        try:
            self._send(url, body, wait=0, timeout=timeout)
        except Unavailable as error:
            if error.kind == "unreachable" or (error.kind == "forbidden" and not self.release.lacks_key):
                raise
            return False
        except RequestFailed:
            pass  # Then it is awake, and the example proper reports the refusal.
        return True

    def _send(self, url: str, body: Any, *, wait: float, timeout: float) -> Any:
        connect = partial(Sender, token=self.token, api_key=self._api_key(), wait=wait, timeout=timeout)
        with connect(url) as send:
            if self.release.server != "vllm":
                return send(body)
            models = send.get("/v1/models")
        with connect(url.rstrip("/") + CHAT_ROUTE) as send:
            return _ask_as_chat(send, models, body)

    def _api_key(self) -> str | None:
        """It has a header of its own, since the platform's proxy takes the Hub token from `Authorization`."""
        if self.release.server != "handlerkit":
            return None
        key = env.read(API_KEY, self.release.env)
        if API_KEY in self.release.secrets:
            key = env.read(API_KEY)
        remember(key)
        return key

    def _hide(self, text: object) -> str:
        return redact(str(text), self.secrets)


def _chat_examples(examples: Iterable[Example]) -> list[Example]:
    """For vLLM: those that can be sent as chat requests, or else a greeting. Only a chat reply's keys are checked."""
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


def _ask_as_chat(send: Sender, models: Any, body: Any) -> Any:
    """vLLM's reply, in the chat starter's form."""
    try:
        model = models["data"][0]["id"]
    except (LookupError, TypeError):
        model = None  # The chat request then shows what is wrong.
    requests, is_batch = _translate(body)
    replies = []
    for request in requests:
        completion = send({"model": model, **request})
        try:
            choice = completion["choices"][0]
            replies.append({"generated_text": choice["message"]["content"], "finish_reason": choice["finish_reason"]})
        except (LookupError, TypeError):
            raise RequestFailed(f"{CHAT_ROUTE} did not answer with a chat completion.") from None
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
        **{name: getattr(item, name) for name in SAME_IN_OPENAI if name in item.sent_fields},
    }
    return {name: value for name, value in request.items() if value is not None}


def _chat_part(expected: Any) -> Any:
    if isinstance(expected, list):
        return [_chat_part(each) for each in expected]
    if isinstance(expected, dict):
        return {key: value for key, value in expected.items() if key in REPLY_KEYS or key.startswith("$")}
    return expected
