"""Requests to an endpoint's URL, with bounded waiting while it wakes."""

import json
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Self

import httpx2
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
    wait_incrementing,
)

from .. import output
from ..common.errors import Busy
from ..common.fields import BOOLEANS
from ..common.server import rules
from ..errors import Failure, RequestFailed
from ..hub.endpoints import origin, parse_url
from ..redact import redact

OnText = Callable[[str], None]

DEFAULT_WAIT = 600.0
DEFAULT_TIMEOUT = 600.0
NOT_READY = (429, 502, 503)
CONNECTION_TRIES = 3
MAX_REDIRECTS = 5
SCALE_UP = "X-Scale-Up-Timeout"  # The platform's proxy holds a request for so many seconds.
BACKOFF = wait_exponential(0.25, max=5)
# The proxy's whole message, and its only sign of a pause. A handler's refusal may well quote a part of it.
PAUSED = re.compile(r"(Bad Request: )?(The )?endpoint is paused(, ask a maintainer.*|\.)?", re.IGNORECASE)
_MESSAGE_CHARS = 200
_MAY_CALL = (
    'Use a token that may call it: a fine-grained one needs "Make calls to Inference Endpoints" '
    "(inference.endpoints.infer.write), which managing them does not include. "
    "If the server has an API_KEY, set that variable here too."
)


class Unavailable(Failure):
    """The server neither answered nor refused this request, so the next one is likely to fail too."""

    kind = "unavailable"


class _NotReady(Exception):
    """The request was not worked on, and may be sent again."""


class Sender:
    """Call it with a request body, from any number of threads.

    `token` and `api_key` go to the scheme, host and port of `url` and nowhere else. An endpoint that is asleep or busy
    is given `wait` seconds to take a request, and then `timeout` seconds to answer it. Set `on_text` to see the text
    of a streamed reply as it comes.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        api_key: str | None = None,
        wait: float = DEFAULT_WAIT,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._url, self._wait, self._timeout = parse_url(url), wait, timeout
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        if api_key:
            self._credentials["X-API-Key"] = api_key
        self._name = origin(self._url)  # For messages: the rest of a URL may hold a password or a key.
        self.root = self._url.path.rstrip("/").removesuffix("/predict")  # Empty for the route that takes `inputs`.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        self._client = httpx2.Client(headers={"Accept": rules.JSON}, limits=limits)
        self._announced = threading.Lock()
        self.on_text: OnText | None = None

    def __call__(self, body: Any) -> Any:
        return self.post(json.dumps(body).encode(), rules.JSON)

    def post(self, content: bytes, content_type: str) -> Any:
        """The reply. Raises RequestFailed if this request was refused, and Unavailable otherwise."""
        request = self._client.build_request("POST", self._url, content=content, headers={"Content-Type": content_type})
        return self._once_ready(request, self._reply)

    def get(self, path: str) -> Any:
        """The JSON document at `path` beside the route that takes requests, or None if there is none."""
        return self._once_ready(
            self._client.build_request("GET", self._url.copy_with(path=self.root + path)), _document
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def _once_ready(self, request: httpx2.Request, read: Callable[[httpx2.Response], Any]) -> Any:
        deadline = time.monotonic() + self._wait

        def left() -> float:
            return max(0.0, deadline - time.monotonic())

        attempts = Retrying(
            retry=retry_if_exception_type(_NotReady),
            stop=stop_after_delay(self._wait),
            wait=lambda state: min(BACKOFF(state), left()),
            before_sleep=self._announce,
            reraise=True,
        )
        try:
            for attempt in attempts:
                with attempt, closing(self._follow(request, left())) as response:
                    self._require_ready(response)
                    return read(response)
        except _NotReady as error:
            problem = f"{self._name} was not ready after {self._wait:g} s ({error})."
            kind = Busy.kind if Busy.OPENING in str(error) else None
            raise Unavailable(problem, "Read the endpoint's logs, or give it longer.", kind=kind) from None

    def _announce(self, state: RetryCallState) -> None:
        if state.outcome and self._announced.acquire(blocking=False):
            output.note(f"Waiting up to {self._wait:g} s for {self._name} to be ready ({state.outcome.exception()})")

    def _require_ready(self, response: httpx2.Response) -> None:
        if not response.is_error:
            return
        if PAUSED.fullmatch(_message(response)):
            problem = f"{self._name} is paused, and requests do not wake it."
            raise Unavailable(problem, "Resume it, or deploy again.", kind="paused")
        if response.status_code in NOT_READY or _message(response).startswith(Busy.OPENING):
            raise _NotReady(_describe(response))

    def _follow(self, request: httpx2.Request, wait: float) -> httpx2.Response:
        """The client's own redirects would carry X-API-Key to another host."""
        request.extensions["timeout"] = httpx2.Timeout(wait + self._timeout, connect=10).as_dict()
        request.headers.pop(SCALE_UP, None)
        if wait:
            request.headers[SCALE_UP] = str(math.ceil(wait))
        for _ in range(MAX_REDIRECTS + 1):
            for name in self._credentials:
                request.headers.pop(name, None)
            if origin(request.url) == self._name:
                request.headers.update(self._credentials)
            response = self._send(request)
            # The other redirects ask for a GET, which would drop the request and reach the health route.
            if response.status_code not in (307, 308) or response.next_request is None:
                return response
            request = response.next_request
        raise Unavailable(f"{self._name} redirected more than {MAX_REDIRECTS} times.", "Give the endpoint's own URL.")

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        """Handlers keep no state, so it is safe to send again after a broken connection."""
        retrying = Retrying(
            retry=retry_if_exception_type(httpx2.RequestError),
            stop=stop_after_attempt(CONNECTION_TRIES),
            wait=wait_incrementing(0.5, 0.5),
            reraise=True,
        )
        try:
            return retrying(self._send_once, request)
        except httpx2.RequestError as error:
            raise _connection_failure(origin(request.url), error) from None

    def _send_once(self, request: httpx2.Request) -> httpx2.Response:
        try:
            response = self._client.send(request, stream=True)
            if not _is_stream(response):  # A stream is never sent again, since part of it may have been shown.
                with closing(response):
                    response.read()
            return response
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            problem = f"{self._name} gave no answer in {request.extensions['timeout']['read']:.0f} s."
            raise Unavailable(problem, "Send less work, or give it longer.", kind="no-answer") from None
        except httpx2.LocalProtocolError:  # Its message would quote the header.
            raise Unavailable("The token cannot be sent in a header.", "Remove any line break from it.") from None

    def _reply(self, response: httpx2.Response) -> Any:
        if _is_stream(response):
            return _read_stream(response, self.on_text)
        if response.is_success:
            with suppress(ValueError):
                return response.json()
        status, problem = response.status_code, f"{self._name} answered {_describe(response)}."
        if response.is_success:
            raise Unavailable(f"{problem} That is not JSON.", "Check that the URL is an endpoint's.")
        if status in (401, 403) and "Authorization" in self._credentials:
            raise Unavailable(problem, _MAY_CALL, kind="forbidden")
        if status in (401, 403):
            fix = "The Hub token goes only to your own endpoints. Name a token for this one with --token-env."
            raise Unavailable(problem, fix, kind="forbidden")
        if status == 504:  # A proxy's time-out, which a dead server behind it earns for every request.
            raise Unavailable(problem, "Send less work, or read the endpoint's logs.", kind="no-answer")
        if response.next_request:
            raise Unavailable(f"{problem} It points to {origin(response.next_request.url)}.", "Check the URL.")
        if status < 400 or status in (404, 405):
            raise Unavailable(problem, "Check the URL.")
        if status == 400:
            raise RequestFailed(_message(response))
        raise RequestFailed(_describe(response))


def asks_for_stream(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    for layer in (body.get("parameters"), body.get("inputs"), body):
        if isinstance(layer, dict) and layer.get("stream") is not None:
            return BOOLEANS.get(str(layer["stream"]).lower(), False)
    return False


def _is_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")


def _read_stream(response: httpx2.Response, on_text: OnText | None) -> Any:
    """The whole reply, which the last event carries. `on_text` gets each piece of text, and then a line break."""
    characters = 0
    try:
        for event in httpx2.EventSource(response, max_event_size=None):  # The reply may hold minutes of sound.
            data: Any = event.json()
            if event.event == "reply":
                return data["reply"]
            if event.event == "error" and not characters and str(data["error"]).startswith(Busy.OPENING):
                raise _NotReady(data["error"])
            if event.event == "error":
                raise RequestFailed(f"The stream failed after {characters:,} characters: {data['error']}")
            if event.event == "message":
                characters += len(data["token"]["text"])
                if on_text:
                    on_text(data["token"]["text"])
        cause = "it ended with no reply"
    except httpx2.RequestError as error:
        cause = str(error).rstrip(".") or type(error).__name__
    except (ValueError, LookupError, TypeError):
        problem = "The stream's events are not those of handlerkit's server."
        raise RequestFailed(problem, "Leave stream out.", kind="foreign-stream") from None
    finally:
        if on_text and characters:
            on_text("\n")
    problem = f"The stream was cut after {characters:,} characters: {cause}."
    raise RequestFailed(problem, "Send it again, or read the server's log.", kind="cut-stream")


def _document(response: httpx2.Response) -> Any:
    try:
        return response.raise_for_status().json()
    except (httpx2.HTTPStatusError, httpx2.StreamError, ValueError):
        return None


def _connection_failure(name: str, error: httpx2.RequestError) -> Unavailable:
    cause = str(error).rstrip(".") or type(error).__name__
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        fix = "Check the URL, and that the server is running."
        return Unavailable(f"Cannot reach {name}: {cause}.", fix, kind="unreachable")
    return Unavailable(f"{name} broke the connection: {cause}.", "Read the server's log.", kind="no-answer")


def _message(response: httpx2.Response) -> str:
    try:
        return str(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        text = redact(" ".join(response.text.split()))  # Before the cut, which could leave half a secret.
        return text[:_MESSAGE_CHARS] or response.reason_phrase


def _describe(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code}: {_message(response)}"
