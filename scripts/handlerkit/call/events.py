"""A reply that comes as server-sent events, as handlerkit's server sends it for `"stream": true`."""

from collections.abc import Callable
from typing import Any

import httpx2

from ..common.fields import BOOLEANS
from ..errors import RequestFailed

OnText = Callable[[str], None]


def asks_for_stream(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    for layer in (body.get("parameters"), body.get("inputs"), body):
        if isinstance(layer, dict) and layer.get("stream") is not None:
            return BOOLEANS.get(str(layer["stream"]).lower(), False)
    return False


def is_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")


def read_stream(response: httpx2.Response, on_text: OnText | None) -> Any:
    """The whole reply, which the last event carries. `on_text` gets each piece of text, and then a line break."""
    characters = 0
    try:
        for event in httpx2.EventSource(response, max_event_size=None):  # The reply may hold minutes of sound.
            data: Any = event.json()
            if event.event == "reply":
                return data["reply"]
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
