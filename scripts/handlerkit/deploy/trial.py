"""Whether a release works: its commit's examples, sent as its server takes them and held to their expected replies."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .. import output
from ..call.sender import Sender, Unavailable
from ..checks.endpoint import API_KEY
from ..common import env
from ..container.request_rules import is_returned_error
from ..errors import Failure, RequestFailed
from ..hub import Hub
from ..redact import redact, remember
from ..workspace.expected import Example
from . import chat_form
from .release import examples_at
from .settings import Settings

REPLY_CHARS_SHOWN = 300


class NotWorking(Failure):
    """The endpoint took the settings and does not work with them, so they should be undone."""

    kind = "not-working"


def lacks_key(release: Settings) -> bool:
    """Whether its server wants a key that this machine does not have."""
    return release.server == "handlerkit" and API_KEY in release.secrets and not env.read(API_KEY)


def examples_for(hub: Hub, release: Settings) -> list[Example]:
    """From the commit itself: the local ones may be meant for other code."""
    if lacks_key(release):
        return []
    snapshot = hub.snapshot(*release.source)
    examples = examples_at(hub, snapshot, first_only=release.first_only) if snapshot else []
    if release.server == "vllm":
        return chat_form.chat_examples(examples)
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
    was_live: bool = False  # The release is, or would be, the way back.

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
        if is_returned_error(reply):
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
        body = self.examples[0].body if self.examples else chat_form.GREETING.body
        try:
            self._send(url, body, wait=0, timeout=timeout)
        except Unavailable as error:
            if error.kind == "unreachable" or (error.kind == "forbidden" and not lacks_key(self.release)):
                raise
            return False
        except RequestFailed:
            pass  # Then it is awake, and the example proper reports the refusal.
        return True

    def note_if_empty(self) -> None:
        if lacks_key(self.release):
            output.note(f"{API_KEY} is not set here, so no example was sent.")
        elif not self.examples:
            output.note(f"{self.release.label} has no examples/*.json, so no request was sent.")

    def _send(self, url: str, body: Any, *, wait: float, timeout: float) -> Any:
        if self.release.server == "vllm":
            with Sender(url, token=self.token, wait=wait, timeout=timeout) as send:
                model = chat_form.served_name(send.get(chat_form.MODELS_ROUTE))
            with Sender(url.rstrip("/") + chat_form.ROUTE, token=self.token, wait=wait, timeout=timeout) as send:
                return chat_form.ask_in_chat_form(send, model, body)
        with Sender(url, token=self.token, api_key=self._api_key(), wait=wait, timeout=timeout) as send:
            return send(body)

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
