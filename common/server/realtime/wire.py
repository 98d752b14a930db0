"""A call's handshake, its messages as text, and its last words."""

import asyncio
import contextlib
import json
import uuid
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ..replies import HttpError

PATH = "/v1/realtime"
SUBPROTOCOL = "realtime"
FAREWELL_SECONDS = 2.0
MAX_REASON_BYTES = 123  # What a close frame holds.

Event = dict[str, Any]

# How a call may end, for the log and the metrics, with the close code of each.
CLOSE_CODES = {
    "completed": 1000,
    "idle": 1000,
    "expired": 1000,
    "stopped": 1001,
    "refused": 1008,
    "failed": 1011,
    "busy": 1013,
}
_OUTCOMES = {"idle": "idle", "session_expired": "expired", "stopping": "stopped", "stuck": "failed", "died": "failed"}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def message(kind: str, /, **fields: Any) -> str:
    return json.dumps({"type": kind, "event_id": new_id("event"), **fields})


def error_fields(error: HttpError, event_id: str | None = None) -> Event:
    """`event_id` is that of the client's event at fault."""
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    name = getattr(error, "name", None)
    return {"type": error_type, "code": error.kind, "message": str(error), "param": name, "event_id": event_id}


def outcome_of(error: HttpError | None) -> str:
    if error is None:
        return "completed"
    if error.kind in _OUTCOMES:
        return _OUTCOMES[error.kind]
    return {429: "busy", 503: "busy", 500: "failed"}.get(error.status, "refused")


async def accept(socket: WebSocket) -> None:
    """A browser fails unless one of its subprotocols comes back, and the one with the key must not."""
    await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope["subprotocols"] else None)


async def close(socket: WebSocket, error: HttpError | None) -> None:
    # Starlette raises RuntimeError for a socket that it has seen closed.
    with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        async with asyncio.timeout(FAREWELL_SECONDS):
            reason = b""
            if error:
                await socket.send_text(message("error", error=error_fields(error)))
                reason = error.problem.encode(errors="replace")[:MAX_REASON_BYTES]
            await socket.close(CLOSE_CODES[outcome_of(error)], reason.decode(errors="ignore"))


async def turn_away(socket: WebSocket, error: HttpError) -> None:
    """After the handshake, since neither a browser nor the `openai` client shows why one was refused."""
    await accept(socket)
    await close(socket, error)
