"""Putting settings on an endpoint and proving that it works with them."""

import json
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from huggingface_hub import InferenceEndpoint

from .. import output
from ..call.sender import Sender, Unavailable
from ..common.manifest import Hardware
from ..errors import Failure, RequestFailed
from ..hub import Hub
from ..hub.endpoints import NEEDS_PERMISSION, get_endpoint
from ..hub.retry import Refused, Transient, retry
from ..redact import redact
from .settings import Settings, mismatches

RUNNING, ASLEEP, PAUSED = "running", "scaledToZero", "paused"
FAILED = ("failed", "updateFailed")
WORKING = (RUNNING, ASLEEP, PAUSED)

FIRST_POLL, LONGEST_POLL = 0.2, 5.0
PROGRESS_EVERY = 30.0
# For a moment after an update, the state may still be the old revision's.
STALE_STATE_SECONDS = 10.0
REPLY_CHARS_SHOWN = 300


class NotWorking(Failure):
    """The endpoint took the settings and does not work with them, so they should be undone."""


@dataclass(frozen=True)
class Rollout:
    hub: Hub
    namespace: str
    name: str
    secrets: Mapping[str, str]
    timeout: float

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.name}"

    def fetch(self) -> InferenceEndpoint | None:
        return get_endpoint(self.hub, self.namespace, self.name)

    def create(self, settings: Settings, hardware: Hardware) -> InferenceEndpoint:
        place = {"vendor": hardware.vendor, "region": hardware.region}
        arguments = settings.arguments | place | {"framework": "custom", "secrets": dict(self.secrets)}
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About `vendor`, which still works.
                return self._call("create", self.hub.api.create_inference_endpoint, **arguments)
        except Failure:
            # A try whose answer was lost makes the next one a conflict.
            if (made := self.fetch()) and made.revision == settings.revision:
                return made
            raise

    def update(self, settings: Settings) -> InferenceEndpoint:
        # Secrets cannot be read, so they are sent whole or not at all.
        arguments = settings.arguments | {"secrets": dict(self.secrets) or None}
        return self._call("update", self.hub.api.update_inference_endpoint, **arguments)

    def resume(self) -> InferenceEndpoint:
        return self._call("resume", self.hub.api.resume_inference_endpoint)

    def pause(self) -> None:
        self._call("pause", self.hub.api.pause_inference_endpoint)

    def prove(
        self, settings: Settings, example: tuple[str, Any] | None, *, before: Settings | None, stale: str | None = None
    ) -> str:
        """Wait, read the settings back and send the example. Returns the URL.

        `stale` is a state that the endpoint had before the update and still reported after it.
        """
        endpoint = self._wait(example[1] if example else {"inputs": ""}, stale)
        found = Settings.of(endpoint)
        if found.revision not in (settings.revision, before and before.revision):
            raise Failure(
                f"Someone else has moved {self.label} to {found.label} meanwhile. It was left as they set it."
            )
        if wrong := list(mismatches(settings, found)):
            raise NotWorking(f"{self.label} did not keep its settings: {'; '.join(wrong)}.")
        if not endpoint.url:
            raise NotWorking(f"{self.label} is {endpoint.status}, but has no URL.")
        if example:
            self._send(endpoint.url, *example)
        else:
            output.note(f"{settings.label} has no examples/*.json, so no request was sent.")
        return endpoint.url

    def hide(self, text: object) -> str:
        return redact(str(text), self.secrets.values())

    def _wait(self, wake_with: Any, stale: str | None) -> InferenceEndpoint:
        """The client's own `wait` never returns for a paused or sleeping endpoint."""
        started, interval = time.monotonic(), FIRST_POLL
        shown, shown_at = None, 0.0
        while True:
            if not (endpoint := self.fetch()):
                raise Failure(f"{self.label} was deleted while it was starting.")
            state, elapsed = endpoint.status, time.monotonic() - started
            if state != shown or elapsed - shown_at >= PROGRESS_EVERY:
                output.note(f"  {elapsed:4.0f} s  {state}")
                shown, shown_at = state, elapsed
            if state != stale or elapsed >= min(STALE_STATE_SECONDS, self.timeout):
                stale = None
                if state == RUNNING or (state == ASLEEP and self._wakes(endpoint, wake_with)):
                    return endpoint
                if state in FAILED:
                    status = endpoint.raw["status"]
                    cause = self.hide(status.get("errorMessage") or status.get("message") or state).strip()
                    raise NotWorking(f"{self.label} did not start: {cause}\nIts log in the dashboard has the rest.")
                if state == PAUSED:
                    raise Failure(f"{self.label} was paused while it was starting. Deploy again to resume it.")
            if elapsed >= self.timeout:
                raise NotWorking(
                    f"{self.label} was still {state} after {self.timeout:g} s. Read its log, or raise --timeout."
                )
            time.sleep(min(interval, self.timeout - elapsed))
            interval = min(interval * 1.5, LONGEST_POLL)

    def _wakes(self, endpoint: InferenceEndpoint, body: Any) -> bool:
        """A sleeping endpoint starts only for a request. This one does not wait, so that a failed start shows."""
        if not endpoint.url:
            return False
        with Sender(endpoint.url, token=self.hub.token, wait=0, timeout=min(self.timeout, PROGRESS_EVERY)) as send:
            try:
                send(body)
            except Unavailable:
                return False
            except RequestFailed:
                pass  # Then it is awake, and the example proper reports the refusal.
        return True

    def _send(self, url: str, path: str, body: Any) -> None:
        try:
            with Sender(url, token=self.hub.token, wait=self.timeout, timeout=self.timeout) as send:
                reply = send(body)
        except (RequestFailed, Unavailable) as error:
            raise NotWorking(f"{self.label} started, but failed {path}: {self.hide(error)}") from None
        text = self.hide(json.dumps(reply, ensure_ascii=False))
        text = text if len(text) <= REPLY_CHARS_SHOWN else f"{text[:REPLY_CHARS_SHOWN]}..."
        # Hand-written handlers return their errors, and the platform sends those as HTTP 200.
        first = reply[0] if isinstance(reply, list) and reply else reply
        if isinstance(first, dict) and first.get("error"):
            raise NotWorking(f"{self.label} started, but answered {path} with an error: {text}")
        output.note(f"{path} -> {text}")

    def _call(self, verb: str, method: Any, **arguments: Any) -> InferenceEndpoint:
        # `from None`, since a server may quote the request, secrets and all.
        try:
            endpoint: InferenceEndpoint = retry(lambda: method(self.name, namespace=self.namespace, **arguments))
        except Refused as error:
            fix = NEEDS_PERMISSION if error.status in (401, 402, 403) else "Check endpoint.toml against the dashboard."
            raise Failure(f"Cannot {verb} {self.label} ({self.hide(error)}). {fix}") from None
        except Transient as error:
            raise Failure(f"{error} The dashboard shows whether the request to {verb} {self.label} arrived.") from None
        return endpoint
