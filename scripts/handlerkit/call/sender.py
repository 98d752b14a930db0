"""Requests to an endpoint's URL, with bounded waiting while it wakes."""

import json
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import httpx2

from .. import output
from ..common.errors import Busy
from ..common.fields import BOOLEANS
from ..container import request_rules
from ..errors import Failure, RequestFailed
from ..hub.endpoints import origin, parse_url
from ..redact import redact

OnText = Callable[[str], None]

DEFAULT_WAIT = 600.0
DEFAULT_TIMEOUT = 600.0
NOT_READY = (429, 502, 503)
CONNECTION_TRIES = 3
MAX_REDIRECTS = 5
LONGEST_PAUSE = 5.0
# The proxy's whole message, and its only sign of a pause. A handler's refusal may well quote a part of it.
PAUSED = re.compile(r"(Bad Request: )?(The )?endpoint is paused(, ask a maintainer.*|\.)?", re.IGNORECASE)
_MESSAGE_CHARS = 200
_MAY_CALL = (
    'Use a token that may call it: a fine-grained one needs "Make calls to Inference Endpoints" '
    "(inference.endpoints.infer.write), which managing them does not include. "
    "If the server has an API_KEY, set that variable here too."
)


class Unavailable(Failure):
    """There was no reply, and no refusal of this request in particular, so the next one may well fail too."""

    kind = "unavailable"


class _NotReady(Exception):
    """The request was not worked on, and may be sent again."""


@dataclass(frozen=True)
class _Body:
    content: bytes
    content_type: str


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
        self._url, self._token, self._wait, self._timeout = parse_url(url), token, wait, timeout
        self._api_key = api_key
        self._name = origin(self._url)  # For messages: the rest of a URL may hold a password or a key.
        self.root = self._url.path.rstrip("/").removesuffix("/predict")  # Empty for the route that takes `inputs`.
        self._client = httpx2.Client(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None))
        self._announced, self._closed = threading.Lock(), threading.Event()
        self.on_text: OnText | None = None

    def __call__(self, body: Any) -> Any:
        return self.post(json.dumps(body).encode(), request_rules.JSON)

    def post(self, content: bytes, content_type: str) -> Any:
        """The reply. Raises RequestFailed if this request was refused, and Unavailable otherwise."""
        return self._once_ready(self._url, _Body(content, content_type), self._reply)

    def get(self, path: str) -> Any:
        """The JSON document at `path` beside the route that takes requests, or None if there is none."""
        return self._once_ready(self._url.copy_with(path=self.root + path), None, _document)

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _once_ready(self, url: httpx2.URL, body: _Body | None, read: Callable[[httpx2.Response], Any]) -> Any:
        deadline, pause = time.monotonic() + self._wait, 0.25
        while True:
            try:
                with closing(self._follow(url, body, max(0.0, deadline - time.monotonic()))) as response:
                    self._require_ready(response)
                    return read(response)
            except _NotReady as error:
                cause = str(error)
            left = deadline - time.monotonic()
            if left <= 0:
                problem = f"{self._name} was not ready after {self._wait:g} s ({cause})."
                kind = Busy.kind if Busy.OPENING in cause else None
                raise Unavailable(problem, "Read the endpoint's logs, or give it longer.", kind=kind)
            if self._announced.acquire(blocking=False):
                output.note(f"Waiting up to {self._wait:g} s for {self._name} to be ready ({cause})")
            if self._closed.wait(min(pause, left)):
                raise Unavailable("The request was cancelled.")
            pause = min(pause * 2, LONGEST_PAUSE)

    def _require_ready(self, response: httpx2.Response) -> None:
        if not response.is_error:
            return
        if PAUSED.fullmatch(_message(response)):
            problem = f"{self._name} is paused, and requests do not wake it."
            raise Unavailable(problem, "Resume it, or deploy again.", kind="paused")
        if response.status_code in NOT_READY or _message(response).startswith(Busy.OPENING):
            raise _NotReady(_describe(response))

    def _follow(self, url: httpx2.URL, body: _Body | None, wait: float) -> httpx2.Response:
        for _ in range(MAX_REDIRECTS + 1):
            response = self._send(url, body, wait)
            # The other redirects ask for a GET, which would drop the request and reach the health route.
            if response.status_code not in (307, 308) or response.next_request is None:
                return response
            url = response.next_request.url
        raise Unavailable(f"{self._name} redirected more than {MAX_REDIRECTS} times.", "Give the endpoint's own URL.")

    def _send(self, url: httpx2.URL, body: _Body | None, wait: float) -> httpx2.Response:
        method, content, headers = "GET", None, {"Accept": request_rules.JSON}
        if body:
            method, content, headers["Content-Type"] = "POST", body.content, body.content_type
        if wait:
            headers["X-Scale-Up-Timeout"] = str(math.ceil(wait))  # The platform's proxy holds the request that long.
        if self._token and origin(url) == self._name:
            headers["Authorization"] = f"Bearer {self._token}"
        if self._api_key and origin(url) == self._name:
            headers["X-API-Key"] = self._api_key
        timeout = httpx2.Timeout(wait + self._timeout, connect=10)
        request = self._client.build_request(method, url, content=content, headers=headers, timeout=timeout)
        for attempt in range(CONNECTION_TRIES):  # Handlers keep no state, so sending again is safe.
            time.sleep(attempt / 2)
            try:
                response = self._client.send(request, stream=True)
                if not _is_stream(response):  # A stream is never sent again, since part of it may have been shown.
                    with closing(response):
                        response.read()
                return response
            except (httpx2.ReadTimeout, httpx2.WriteTimeout):
                problem = f"{self._name} gave no answer in {wait + self._timeout:.0f} s."
                raise Unavailable(problem, "Send less work, or give it longer.", kind="no-answer") from None
            except httpx2.LocalProtocolError:  # Its message would quote the header.
                raise Unavailable("The token cannot be sent in a header.", "Remove any line break from it.") from None
            except httpx2.RequestError as error:
                last_error = error
        raise _connection_failure(origin(url), last_error)

    def _reply(self, response: httpx2.Response) -> Any:
        if _is_stream(response):
            return _read_stream(response, self.on_text)
        if response.is_success:
            try:
                return response.json()
            except ValueError:
                pass
        status, problem = response.status_code, f"{self._name} answered {_describe(response)}."
        if response.is_success:
            raise Unavailable(f"{problem} That is not JSON.", "Check that the URL is an endpoint's.")
        if status in (401, 403) and self._token:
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
