"""Putting settings on an endpoint and proving that it works with them."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import InferenceEndpoint
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_before_delay, wait_exponential

from .. import output
from ..call.sender import Unavailable
from ..checks.endpoint import API_KEY
from ..common.manifest import Hardware
from ..errors import Failure
from ..hub import Hub
from ..hub.endpoints import NEEDS_PERMISSION, get_endpoint
from ..hub.retry import Refused, Transient, retry
from ..redact import redact
from ..workspace.expected import Example
from .logs import explain_failure
from .settings import GEO_REGIONS, Container, Settings, mismatches, more_open
from .trial import NotWorking, Trial, name_of

_T = TypeVar("_T")

RUNNING, ASLEEP, PAUSED, UPDATING = "running", "scaledToZero", "paused", "updating"
FAILED = ("failed", "updateFailed")
WORKING = (RUNNING, ASLEEP, PAUSED)

FIRST_POLL, LONGEST_POLL = 0.2, 5.0
PROGRESS_EVERY = 30.0
# For a moment after an update, the state may still be the old revision's.
STALE_STATE_SECONDS = 10.0
_LONGEST_OUTAGE = 300.0

_CHECK_MANIFEST = "Check endpoint.toml against the dashboard."
_IF_PRIVATE_IS_REFUSED = (
    'If it is the type "private" that is refused, set access = "authenticated" under [deploy], '
    "which admits anyone with a Hugging Face account."
)


def just_updated(endpoint: InferenceEndpoint) -> bool:
    """Whether its state, and the replica that answers, may still be those from before an update."""
    return abs(time.time() - endpoint.updated_at.timestamp()) < STALE_STATE_SECONDS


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

    def look(self) -> InferenceEndpoint:
        """`fetch`, for when a change is under way."""
        endpoint = self.patiently(self.fetch)
        if endpoint is None:
            raise Failure(f"{self.label} was deleted while it was starting.", "Deploy again to make it anew.")
        return endpoint

    def create(self, settings: Settings, hardware: Hardware, access: str) -> None:
        arguments = settings.arguments | {
            "vendor": None if hardware.region in GEO_REGIONS else hardware.vendor,
            "region": hardware.region,
            "framework": "custom",
            "type": access,
            "secrets": dict(self.secrets),
        }
        if settings.container:
            arguments |= settings.container.arguments(before=Container())
        made: InferenceEndpoint | None
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About `vendor`, which still works.
                made = self._call("create", self.hub.api.create_inference_endpoint, **arguments)
        except Failure:
            made = self.fetch()  # A try whose answer was lost makes the next one a conflict.
            if made is None or made.revision != settings.revision:
                raise
        if more_open(made.type, access):
            raise NotWorking(f"{self.label} was made {made.type}, not {access}.", "Delete it in the dashboard.")

    def update(self, settings: Settings, before: Container) -> InferenceEndpoint:
        # Secrets cannot be read, so they are sent whole or not at all.
        arguments = settings.arguments | {"secrets": dict(self.secrets) or None}
        if settings.container:
            arguments |= settings.container.arguments(before)
        return self._call("update", self.hub.api.update_inference_endpoint, **arguments)

    def resume(self) -> InferenceEndpoint:
        return self._call("resume", self.hub.api.resume_inference_endpoint)

    def pause(self) -> None:
        self._call("pause", self.hub.api.pause_inference_endpoint)

    def trial(self, settings: Settings, examples: Sequence[Example], *, was_live: bool = False) -> Trial:
        return Trial(self.label, settings, examples, self.hub.token, self.secrets.values(), was_live)

    def verify(self, trial: Trial, *, before: Settings | None, stale: str | None = None) -> str:
        """Wait, read the settings back and send the examples. Returns the URL."""
        settings = trial.release
        try:
            endpoint = self.wait(trial, stale)
            url = self._read_back(endpoint, settings, before)
            if settings.lacks_key:
                output.note(f"{API_KEY} is not set here, so no example was sent.")
            elif not trial.examples:
                output.note(f"{settings.label} has no examples/*.json, so no request was sent.")
            for example in trial.examples:
                reply = self.patiently(partial(trial.ask, url, example, self.timeout))
                output.note(f"{name_of(example)} -> {reply}")
        except (Unavailable, Transient) as error:
            if error.kind not in ("forbidden", "unreachable", Transient.kind):
                raise NotWorking(f"{self.label} did not answer its example: {error}") from None
            # The fault is on this side, and says nothing about the release.
            raise Failure(
                f"{self.label} has {settings.label}, which could not be tested. Nothing was undone. {error.problem}",
                f"{error.fix} Deploy again to finish, or roll back.",
                kind=error.kind,
            ) from None
        return url

    def wait(self, trial: Trial | None = None, stale: str | None = None) -> InferenceEndpoint:
        """The client's own `wait` never returns for a paused or sleeping endpoint.

        `stale` is a state that the endpoint had before an update and still reported after it.
        """
        started, interval = time.monotonic(), FIRST_POLL
        shown, shown_at = None, 0.0
        while True:
            endpoint = self.look()
            state, elapsed = endpoint.status, time.monotonic() - started
            if state != shown or elapsed - shown_at >= PROGRESS_EVERY:
                output.note(f"  {elapsed:4.0f} s  {state}")
                shown, shown_at = state, elapsed
            if state != stale or elapsed >= min(STALE_STATE_SECONDS, self.timeout):
                stale = None
                if self._has_started(endpoint, trial):
                    return endpoint
            if elapsed >= self.timeout:
                raise NotWorking(
                    f"{self.label} was still {state} after {self.timeout:g} s.", "Read its log, or raise --timeout."
                )
            time.sleep(min(interval, self.timeout - elapsed))
            interval = min(interval * 1.5, LONGEST_POLL)

    def patiently(self, call: Callable[[], _T]) -> _T:
        """Outlast an outage of the API or the network, since giving up would leave a change half made."""
        deadline = stop_before_delay(min(self.timeout, _LONGEST_OUTAGE))
        return Retrying(retry=retry_if_exception(_is_outage), wait=_backoff, stop=deadline, reraise=True)(call)

    def explain(self, error: NotWorking) -> None:
        """Call it before undoing a change, since that start would push the cause out of the log."""
        output.note(f"error: {error}")
        explain_failure(self.hub, self.namespace, self.name, self.secrets.values())

    def hide(self, text: object) -> str:
        return redact(str(text), self.secrets.values())

    def _read_back(self, endpoint: InferenceEndpoint, sent: Settings, before: Settings | None) -> str:
        found = Settings.of(endpoint)
        if endpoint.raw["model"].get("secrets") is None:  # The API need not list their names.
            found = replace(found, secrets=sent.secrets)
        unchanged = before is not None and found.revision == before.revision
        if found.revision != sent.revision and not unchanged:
            raise Failure(
                f"Someone else has moved {self.label} to {found.label} meanwhile. It was left as they set it.",
                "Agree on a revision, and deploy again.",
            )
        wrong = list(mismatches(sent, found))
        if wrong:
            raise NotWorking(f"{self.label} did not keep its settings: {'; '.join(wrong)}.")
        if not endpoint.url:
            raise NotWorking(f"{self.label} is {endpoint.status}, but has no URL.")
        return endpoint.url

    def _has_started(self, endpoint: InferenceEndpoint, trial: Trial | None) -> bool:
        """Raises if it never will."""
        if endpoint.status in FAILED:
            status = endpoint.raw["status"]
            cause = self.hide(status.get("errorMessage") or status.get("message") or endpoint.status).strip(". \n")
            raise NotWorking(f"{self.label} did not start: {cause}.", "`handlerkit logs` has the rest.")
        if endpoint.status == PAUSED:
            raise Failure(f"{self.label} was paused while it was starting.", "Deploy again to resume it.")
        if endpoint.status == ASLEEP and endpoint.url:
            trial = trial or self.trial(Settings.of(endpoint), [])
            return self.patiently(partial(trial.wakes, endpoint.url, min(self.timeout, PROGRESS_EVERY)))
        return endpoint.status == RUNNING

    def _call(self, verb: str, method: Callable[..., InferenceEndpoint], **arguments: Any) -> InferenceEndpoint:
        send = partial(method, self.name, namespace=self.namespace, **arguments)
        # `from None`, since a server may quote the request, secrets and all.
        try:
            return self.patiently(lambda: retry(send))
        except Refused as error:
            fix = _CHECK_MANIFEST
            if error.status in (401, 402, 403):
                fix = NEEDS_PERMISSION
            if error.status in (400, 403, 422) and arguments.get("type") == "private":
                fix = f"{fix} {_IF_PRIVATE_IS_REFUSED}"
            raise Failure(f"Cannot {verb} {self.label} ({self.hide(error)}).", fix) from None
        except Transient as error:
            fix = f"The dashboard shows whether the request to {verb} {self.label} arrived. {error.fix}"
            raise Failure(error.problem, fix) from None


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, Transient) or (isinstance(error, Unavailable) and error.kind == "unreachable")


def _backoff(state: RetryCallState) -> float:
    """At least as long as the server asked for."""
    assert state.outcome
    asked = getattr(state.outcome.exception(), "wait", 0)
    return max(asked, wait_exponential(FIRST_POLL, max=LONGEST_POLL, exp_base=1.5)(state))
