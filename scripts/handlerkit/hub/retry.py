"""Calls through the Hub client that end, one way or the other, in bounded time.

Left alone, the client has no timeout, retries only some of its routes, and sleeps for as long as a server asks.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import httpx2
import tenacity
from huggingface_hub import get_session, set_client_factory
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from .. import output
from ..errors import Failure

T = TypeVar("T")

PAUSES = (0.5, 1.0, 2.0, 4.0)  # Seconds between tries.
LONGEST_PAUSE = 60.0
TIMEOUT = httpx2.Timeout(30, connect=10)

_bounded = ContextVar("bounded", default=False)


class Transient(Failure):
    """A 429, a 5xx or a broken connection. The request may have taken effect all the same."""

    kind = "transient"

    def __init__(self, message: str, wait: float = 0, fix: str = "") -> None:
        super().__init__(message, fix)
        self.wait = wait


class Refused(Failure):
    """The server understood the request and will not do it."""

    kind = "refused"

    def __init__(self, error: HfHubHTTPError) -> None:
        response = error.response
        reason = " ".join((error.server_message or response.reason_phrase).split())
        super().__init__(f"HTTP {response.status_code}: {reason}")
        self.status, self.code = response.status_code, response.headers.get("X-Error-Code")


def once(call: Callable[[], T]) -> T:
    """One try. Raises Transient or Refused."""
    _install_client()
    reset = _bounded.set(True)
    try:
        return call()
    except HfHubHTTPError as error:
        raise Refused(error) from error
    finally:
        _bounded.reset(reset)


def retry(call: Callable[[], T]) -> T:
    """For calls that are safe to repeat."""
    retrying = tenacity.Retrying(retry=tenacity.retry_if_exception_type(Transient), wait=_next_pause)
    return retrying(once, call)


def _next_pause(state: tenacity.RetryCallState) -> float:
    """The seconds to wait before the next try. Raises if there is to be none."""
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, Transient)
    if error.wait > LONGEST_PAUSE:
        problem = f"{error}, and asks for a wait of {error.wait:g} s."
        raise Transient(problem, error.wait, "Run the command again after that.")
    if state.attempt_number > len(PAUSES):
        problem = f"{error}, after {state.attempt_number} tries."
        raise Transient(problem, error.wait, "Check the connection, and run the command again later.")
    seconds = max(error.wait, PAUSES[state.attempt_number - 1])
    output.note(f"{error}; trying again in {seconds:g} s")
    return seconds


class _Client(httpx2.Client):
    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if not _bounded.get():
            return super().send(request, **options)
        request.extensions["timeout"] = TIMEOUT.as_dict()
        host = request.url.netloc.decode()
        try:
            response = super().send(request, **options)
        except httpx2.RequestError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise Transient(f"The connection to {host} failed ({cause})") from error
        if response.status_code in (408, 429) or response.is_server_error:
            response.close()
            raise Transient(f"{host} answered {response.status_code} {response.reason_phrase}", _asked_wait(response))
        return response


@cache
def _install_client() -> None:
    hooks = get_session().event_hooks  # They enforce HF_HUB_OFFLINE.
    set_client_factory(lambda: _Client(event_hooks=hooks, follow_redirects=True, timeout=None))


def _asked_wait(response: httpx2.Response) -> float:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
