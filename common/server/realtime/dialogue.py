"""Translates one call: the client's events for the handler, and the handler's for the client."""

import logging
from collections.abc import Callable
from typing import Any, Literal

from ... import live
from ...errors import Refusal
from ...fields import Spec, show
from ..openai.forms import BadParameter, unsupported
from ..replies import HttpError, http_error
from .items import Items, Response, Utterances, new_item
from .session import Session
from .wire import Event, error_fields, new_id

log = logging.getLogger("handlerkit")

Received = Event | live.Sound | HttpError  # The last stands for a message that could not be read.

ROLE = Literal["user", "system", "assistant"]
TEXT_PARTS = ("input_text", "output_text", "text")


class Dialogue:
    """An event that the handler may refuse is acknowledged only once the handler has gone on without doing so."""

    def __init__(self, session: Session, send: Callable[[str], None]) -> None:
        self._session = session
        self._items = Items(send)
        self._utterances = Utterances(self._items)
        self._event_id: str | None = None  # The client's, of the event last read.
        self._acknowledge: Callable[[], None] | None = None
        self._response: Response | None = None
        self._asked: Event | None = None  # A `response.create` that has had no response yet.
        self._in_turn = False
        self._muted = False  # The turn under way was cancelled.
        self._warned_of: set[str] = set()
        self._tool_calls: dict[str, live.ToolCall] = {}  # Those with no result yet, by id.

    def begin(self) -> live.Incoming:
        self._items.tell("session.created", session=self._session.document)
        return self._session.settings()

    def settle(self) -> None:
        """The handler has done with the event last read."""
        self._send_acknowledgement()
        if self._response and self._response.calls_tools:  # A client runs the tools once the response is done.
            self._end_response()

    def read(self, received: Received) -> live.Incoming | None:
        """None for what is answered here."""
        self._event_id = None
        if isinstance(received, live.Sound):
            self._utterances.hear(received)
            return received
        if isinstance(received, HttpError):
            self._refuse(received)
            return None
        try:
            self._event_id = _value(received, "event_id", str, "") or None
            return self._read_event(received)
        except HttpError as error:
            self._refuse(error)
        except ValueError as error:
            self._refuse(http_error(error))
        return None

    def write(self, event: live.Outgoing) -> None:
        if not isinstance(event, Refusal):
            self._send_acknowledgement()
        match event:
            case live.Sound(b"") | live.Words(""):
                pass
            case live.Sound() | live.Words() if self._muted:
                pass
            case live.Sound():
                self._responding().play(event)
            case live.Words(text):
                self._responding().say(text)
            case live.ToolCall():
                call_id = new_id("call")
                self._tool_calls[call_id] = event
                self._responding().call_tool(event, call_id)
            case live.TurnEnded():
                self._end_turn()
            case live.SpeechStarted(at):
                self._utterances.start(at)
                # Clients now discard the response. A full-duplex model may talk on, and that goes in a new one.
                self._end_response("turn_detected")
            case live.SpeechStopped(at):
                self._utterances.stop(at)
            case live.Transcript():
                self._utterances.transcribe(event)
            case Refusal():
                self._pass_on(http_error(event))
            case _:
                raise TypeError(f"live yielded a value of type {type(event).__name__}. Yield an event of common.live.")

    def finish(self) -> None:
        """The handler has returned."""
        self._send_acknowledgement()
        self._end_response()

    def _read_event(self, event: Event) -> live.Incoming | None:
        kind = _value(event, "type", str)
        match kind:
            case "session.update":
                return self._update(_value(event, "session", dict))
            case "input_audio_buffer.commit":
                self._utterances.commit()
                return live.Commit()
            case "input_audio_buffer.clear":
                self._utterances.clear()
                return live.Clear()
            case _ if self._session.only_transcribes:
                raise unsupported("type", f"{show(kind)} is an event that", "This handler only transcribes.")
            case "conversation.item.create":
                if event.get("previous_item_id") not in (None, self._items.last_id):
                    raise unsupported("previous_item_id", "An item before the last is something that")
                return self._create(_value(event, "item", dict))
            case "conversation.item.truncate":
                types = {"item_id": str, "content_index": int, "audio_end_ms": int}
                fields = {name: _value(event, name, its_type) for name, its_type in types.items()}
                self._items.tell("conversation.item.truncated", **fields)
                return None
            case "response.create":
                return self._ask(_value(event, "response", dict, {}))
            case "response.cancel":
                return self._cancel()
        raise unsupported("type", f"{show(kind)} is an event that")

    def _update(self, changes: Event) -> live.Incoming | None:
        session = self._session.updated(changes)

        def acknowledge() -> None:
            self._session = session
            self._items.tell("session.updated", session=session.in_effect)
            for name in sorted(session.unheeded() - self._warned_of):
                log.warning("A call sets %s, which this handler ignores.", name)
                self._warned_of.add(name)

        settings = None if session.fields() == self._session.fields() else session.settings()
        self._acknowledge = acknowledge
        return settings

    def _create(self, sent: Event) -> live.Incoming:
        item_id = _value(sent, "id", str, "") or new_id("item")
        kind = _value(sent, "type", Literal["function_call_output", "message"])
        if kind == "message":
            return self._read_message(sent, item_id)
        return self._read_result(sent, item_id)

    def _read_message(self, sent: Event, item_id: str) -> live.Message:
        if not getattr(self._session.parser.cls, "takes_messages", False):
            raise unsupported("item", "A message is an item that", "Put its text in the session's instructions.")
        role, parts = _value(sent, "role", ROLE), _value(sent, "content", list[dict[str, Any]])
        if any(part.get("type") not in TEXT_PARTS for part in parts):
            raise unsupported("content", "content has more than text, which", "Send sound to input_audio_buffer.")
        text = self._bounded("content", "\n".join(_value(part, "text", str) for part in parts))
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
        self._acknowledge = lambda: self._items.add_whole(new_item("message", id=item_id, role=role, content=content))
        return live.Message(text, role)

    def _read_result(self, sent: Event, item_id: str) -> live.ToolResult:
        call_id, output = _value(sent, "call_id", str), self._bounded("output", _value(sent, "output", str))
        if call_id not in self._tool_calls:
            problem = f"call_id is {show(call_id)}, but no tool call with that id awaits a result."
            raise BadParameter("call_id", problem, "Answer each call once, with its own call_id.")

        def acknowledge() -> None:
            del self._tool_calls[call_id]
            self._items.add_whole(new_item("function_call_output", id=item_id, call_id=call_id, output=output))

        self._acknowledge = acknowledge
        return live.ToolResult(self._tool_calls[call_id], output)

    def _bounded(self, name: str, text: str) -> str:
        most = self._session.parser.settings.max_text_chars
        if len(text) > most:
            problem = f"{name} has {len(text):,} characters; the limit is {most:,} (MAX_TEXT_CHARS)."
            raise BadParameter(name, problem, "Send less text.", kind="too-large")
        return text

    def _ask(self, options: Event) -> live.Respond:
        metadata = _value(options, "metadata", dict[str, str], {})
        changes = {name: value for name, value in options.items() if name != "metadata" and value is not None}
        if changes.get("conversation") == "auto":
            del changes["conversation"]
        session = self._session.updated(changes)
        if (session.fields(), session.speaks) != (self._session.fields(), self._session.speaks):
            raise unsupported("response", "A setting for one response is something that", "Send it in session.update.")
        self._muted = False
        if self._response is None:
            self._asked = metadata
        return live.Respond()

    def _cancel(self) -> live.Cancel:
        self._muted, self._asked = self._in_turn, None
        self._end_response("client_cancelled")
        return live.Cancel()

    def _responding(self) -> Response:
        if self._response is None:
            self._response = Response(self._items, speaks=self._session.speaks, metadata=self._asked)
            self._in_turn, self._asked = True, None
        return self._response

    def _end_turn(self) -> None:
        if self._asked is not None:  # The client waits for a response, even an empty one.
            self._responding()
        self._end_response()
        self._in_turn = self._muted = False

    def _end_response(self, cancelled_for: str | None = None) -> None:
        response, self._response = self._response, None
        if response:
            response.end(None if response.calls_tools else cancelled_for)

    def _send_acknowledgement(self) -> None:
        acknowledge, self._acknowledge = self._acknowledge, None
        if acknowledge:
            acknowledge()

    def _pass_on(self, refusal: HttpError) -> None:
        """The handler's own."""
        if self._session.only_transcribes and self._utterances.awaits_transcript and not self._acknowledge:
            self._utterances.fail(error_fields(refusal))
        else:
            self._acknowledge = None
            self._refuse(refusal)

    def _refuse(self, error: HttpError) -> None:
        self._items.tell("error", error=error_fields(error, self._event_id))


def _value(event: Event, name: str, kind: Any, default: Any = None) -> Any:
    if event.get(name) is not None:
        return Spec(type=kind).parse(event[name], name)
    if default is None:
        raise BadParameter(name, f"{name} is missing.", "Add it to the event.", kind="missing_required_parameter")
    return default
