"""Admits a call, moves its messages between the socket and its thread, and holds it to its limits."""

import asyncio
import binascii
import contextlib
import threading
import time

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from ... import live
from ...fields import show
from .. import access_log, rules
from ..bodies import measure_json
from ..options import ServerSettings
from ..replies import HttpError
from ..service import Service, service_of
from . import wire
from .call import LiveCall
from .items import split_sound
from .session import Session

WATCH_SECONDS = 0.2
WRAP_UP_SECONDS = 10.0  # For the handler's last events, once a call is to end.
REDIAL_SECONDS = 2.0  # How long a call waits for the place of one that has hung up.
MAX_EVENT_VALUES = 100_000


async def _serve(socket: WebSocket) -> None:
    service = service_of(socket)
    service.open_sockets += 1
    try:
        await wire.accept(socket)
        await wire.close(socket, await _hold_and_record(service, socket))
    finally:
        service.open_sockets -= 1


async def _hold_and_record(service: Service, socket: WebSocket) -> HttpError | None:
    try:
        call = await _admit(service, socket.query_params.get("intent"))
    except HttpError as refusal:
        error: HttpError | None = refusal.with_traceback(None)
    else:
        error = await _Line(service, socket, call).hold()
    outcome = wire.outcome_of(error)
    service.metrics.calls.labels(outcome).inc()
    entry = access_log.CURRENT.get()
    if entry:
        entry.outcome = outcome
    return error


async def _explain_upgrade(_: Request) -> Response:
    fix = "Connect with ws:// or wss://, through proxies that pass the Upgrade header."
    raise HttpError(426, f"{wire.PATH} is a WebSocket.", fix, kind="no-upgrade")


ROUTES = [WebSocketRoute(wire.PATH, _serve), Route(wire.PATH, _explain_upgrade)]


async def _admit(service: Service, intent: str | None) -> LiveCall:
    service.require_health()
    queue = service.queue
    if queue.session_parser is None:
        fix = "An `Endpoint` turns it on with the method `live`."
        raise HttpError(404, f"This handler does not answer {wire.PATH}.", fix, kind="no-route")
    session = Session.first(queue.session_parser, service.name)
    if intent not in (None, "transcription" if session.only_transcribes else "conversation"):
        work = "only transcribes" if session.only_transcribes else "holds conversations"
        raise HttpError(400, f"intent is {show(intent)}, but this handler {work}.", "Leave it out.", kind="bad-intent")
    await _await_place(service)
    call = LiveCall(queue, session, service.settings)
    queue.calls.add(call)
    threading.Thread(target=call.run, name="call", daemon=True).start()
    return call


async def _await_place(service: Service) -> None:
    """It waits only for a call that is over, whose handler has yet to return."""
    calls = service.queue.calls
    most, limit = service.settings.max_calls, "MAX_CALLS"
    if service.handler.max_calls is not None and service.handler.max_calls < most:
        most, limit = service.handler.max_calls, "the handler's max_calls"
    deadline = time.monotonic() + REDIAL_SECONDS
    while len(calls) >= most:
        if time.monotonic() > deadline or sum(not call.is_over for call in list(calls)) >= most:
            problem = f"The server is busy: its limit of calls at once is {most} ({limit})."
            raise HttpError(429, problem, "Try again shortly.", kind="too-many-calls")
        await asyncio.sleep(0.01)


class _Line:
    """A call's side on the event loop."""

    def __init__(self, service: Service, socket: WebSocket, call: LiveCall) -> None:
        self._service, self._socket, self._call = service, socket, call
        self._began = time.monotonic()
        self._half_sample = b""  # A client may cut its sound at any byte.

    async def hold(self) -> HttpError | None:
        """Until the call has ended. Returns the reason, if there is one to tell."""
        call = self._call
        try:
            async with asyncio.TaskGroup() as tasks:
                receiving, sending = tasks.create_task(self._receive()), tasks.create_task(self._send())
                while not sending.done() and self._may_go_on():
                    await asyncio.wait([sending], timeout=WATCH_SECONDS)
                receiving.cancel()
                sending.cancel()
        finally:
            call.abandon()
            self._service.metrics.call_seconds.inc(time.monotonic() - self._began)
        return call.error

    def _may_go_on(self) -> bool:
        call = self._call
        try:
            self._service.require_step(call.started)
        except HttpError as error:
            call.end(error.with_traceback(None))
            return False
        reason = self._reason_to_end()
        if reason:
            call.end(reason)
        return not _has_passed(WRAP_UP_SECONDS, call.ending_since)

    def _reason_to_end(self) -> HttpError | None:
        settings = self._service.settings
        if self._service.stopping:
            return HttpError(503, "The server is stopping.", "Call again.", kind="stopping")
        if _has_passed(settings.max_call_seconds, self._began):
            problem = f"The call has lasted {settings.max_call_seconds:g} s (MAX_CALL_SECONDS)."
            return HttpError(408, problem, "Call again.", kind="session_expired")
        if _has_passed(settings.max_idle_seconds, self._call.quiet_since) and not self._call.inbox.has_item():
            problem = f"The caller has sent nothing for {settings.max_idle_seconds:g} s (MAX_IDLE_SECONDS)."
            return HttpError(408, problem, "Call again, and keep sending sound.", kind="idle")
        return None

    async def _send(self) -> None:
        outbox = self._call.outbox
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # uvicorn has closed it, for a broken frame.
            while True:
                await outbox.wait(outbox.has_item)
                message = outbox.take()
                if message is None:
                    return
                await self._socket.send_text(message)
                await asyncio.sleep(0)  # Neither of those need have let another client in.

    async def _receive(self) -> None:
        """While the inbox is full it reads nothing, and so TCP makes the client wait."""
        inbox = self._call.inbox
        while True:
            await inbox.wait(inbox.has_room)
            message = await self._socket.receive()
            if message["type"] == "websocket.disconnect":
                self._call.abandon()
                return
            raw = message.get("bytes") or (message.get("text") or "").encode()
            try:
                event, size = await rules.off_loop(len(raw), _parse, raw, self._service.settings)
            except HttpError as error:
                inbox.put(error.with_traceback(None), len(str(error)))
            else:
                self._deliver(event, size)
            await asyncio.sleep(0)

    def _deliver(self, event: wire.Event | bytes, size: int) -> None:
        if not isinstance(event, bytes):
            self._call.inbox.put(event, size)
            return
        pcm = self._half_sample + event
        whole = len(pcm) - len(pcm) % 2
        self._half_sample = pcm[whole:]
        for sound in split_sound(pcm[:whole]):
            self._call.received_seconds += sound.seconds
            self._call.inbox.put(sound, len(sound.pcm))


def _has_passed(seconds: float, since: float | None) -> bool:
    return since is not None and time.monotonic() - since > seconds


def _parse(raw: bytes, settings: ServerSettings) -> tuple[wire.Event | bytes, int]:
    """The event, or the sound of one that appends some, and the most memory that it takes."""
    values, size = measure_json(raw, MAX_EVENT_VALUES)
    if len(raw) > settings.max_message_mb * 1e6 or values > MAX_EVENT_VALUES:
        problem = f"A message is over {settings.max_message_mb:g} MB (MAX_MESSAGE_MB) or {MAX_EVENT_VALUES:,} values."
        raise HttpError(413, problem, "Send sound in shorter pieces.", kind="too-large")
    event = None
    with contextlib.suppress(orjson.JSONDecodeError):
        event = orjson.loads(raw)
    if not isinstance(event, dict):
        fix = "Send each event as one object, with sound as base64 in input_audio_buffer.append."
        raise HttpError(400, "A message is not a JSON object.", fix, kind="invalid_json")
    if event.get("type") != "input_audio_buffer.append":
        return event, size
    with contextlib.suppress(TypeError, ValueError):
        return binascii.a2b_base64(event.get("audio"), strict_mode=True), size  # type: ignore[arg-type]
    fix = f"Send the base64 of mono 16-bit samples at {live.RATE:,} Hz."
    raise HttpError(400, f"audio is {show(event.get('audio'))}.", fix, kind="invalid_value")
