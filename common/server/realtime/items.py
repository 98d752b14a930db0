"""The items of a conversation, and the events that tell of them: the caller's utterances and the model's responses."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

from ... import live
from .wire import Event, message, new_id

TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Items:
    """It remembers only the last, so that a long call takes no more memory than a short one."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send = send
        self.last_id: str | None = None

    def tell(self, kind: str, /, **fields: object) -> None:
        self._send(message(kind, **fields))

    def add(self, item: Event) -> None:
        self.tell("conversation.item.added", item=item, previous_item_id=self.last_id)
        self.last_id = item["id"]

    def add_whole(self, item: Event) -> None:
        self.add(item)
        self.tell("conversation.item.done", item=item)


def new_item(kind: str, status: str = "completed", **fields: object) -> Event:
    return {"id": new_id("item"), "object": "realtime.item", "type": kind, "status": status, **fields}


@dataclass
class _Utterance:
    id: str
    seconds: float | None = None  # Known once it is committed.
    is_transcribed: bool = False


class Utterances:
    """The caller's side. Whatever the handler says of an utterance is about the latest."""

    def __init__(self, items: Items) -> None:
        self._items = items
        self._latest: _Utterance | None = None
        self._uncommitted_seconds = 0.0

    @property
    def awaits_transcript(self) -> bool:
        return self._latest is not None and self._latest.seconds is not None and not self._latest.is_transcribed

    def hear(self, sound: live.Sound) -> None:
        self._uncommitted_seconds += sound.seconds

    def start(self, at: float) -> None:
        item_id = self._uncommitted().id
        self._items.tell("input_audio_buffer.speech_started", item_id=item_id, audio_start_ms=round(at * 1000))

    def stop(self, at: float) -> None:
        utterance = self._latest or self._begin()
        self._items.tell("input_audio_buffer.speech_stopped", item_id=utterance.id, audio_end_ms=round(at * 1000))
        self._commit(utterance)

    def commit(self) -> None:
        self._commit(self._uncommitted())

    def clear(self) -> None:
        self._uncommitted_seconds = 0.0
        if not self.awaits_transcript:
            self._latest = None
        self._items.tell("input_audio_buffer.cleared")

    def transcribe(self, transcript: live.Transcript) -> None:
        utterance = self._latest
        if utterance is None or utterance.is_transcribed:
            utterance = self._begin()
        where = {"item_id": utterance.id, "content_index": 0}
        if not transcript.final:
            self._items.tell(f"{TRANSCRIPTION}.delta", delta=transcript.text, **where)
            return
        self._commit(utterance)
        utterance.is_transcribed = True
        usage = {"type": "duration", "seconds": round(utterance.seconds or 0, 3)}
        self._items.tell(f"{TRANSCRIPTION}.completed", transcript=transcript.text, usage=usage, **where)

    def fail(self, error: Event) -> None:
        assert self._latest
        self._latest.is_transcribed = True
        self._items.tell(f"{TRANSCRIPTION}.failed", item_id=self._latest.id, content_index=0, error=error)

    def _begin(self) -> _Utterance:
        self._latest = _Utterance(new_id("item"))
        return self._latest

    def _uncommitted(self) -> _Utterance:
        if self._latest and self._latest.seconds is None:
            return self._latest
        return self._begin()

    def _commit(self, utterance: _Utterance) -> None:
        if utterance.seconds is not None:
            return
        utterance.seconds, self._uncommitted_seconds = self._uncommitted_seconds, 0.0
        self._items.tell("input_audio_buffer.committed", item_id=utterance.id, previous_item_id=self._items.last_id)
        self._items.add_whole(new_item("message", id=utterance.id, role="user", content=[{"type": "input_audio"}]))


class Response:
    """The model's side: one response, from `response.created` to `response.done`."""

    def __init__(self, items: Items, *, speaks: bool, metadata: Event | None) -> None:
        self.calls_tools = False
        self._items, self._speaks = items, speaks
        self._id = new_id("resp")
        self._output: list[Event] = []  # The items that are done.
        self._message: Event | None = None  # The one under way.
        self._words: list[str] = []
        modalities = ["audio" if speaks else "text"]
        self._fields: Event = {"id": self._id, "object": "realtime.response", "output_modalities": modalities}
        self._fields |= {"metadata": metadata} if metadata else {}
        items.tell("response.created", response=self._fields | {"status": "in_progress", "output": []})

    def play(self, sound: live.Sound) -> None:
        if self._speaks:
            for piece in split_sound(sound.pcm):
                self._tell_of_message("output_audio.delta", delta=base64.b64encode(piece.pcm).decode())

    def say(self, text: str) -> None:
        self._tell_of_message("output_audio_transcript.delta" if self._speaks else "output_text.delta", delta=text)
        self._words.append(text)

    def call_tool(self, call: live.ToolCall, call_id: str) -> None:
        self.calls_tools = True
        self._end_message("completed")
        item = new_item("function_call", "in_progress", name=call.name, call_id=call_id, arguments="")
        self._begin_item(item)
        fields = {"item_id": item["id"], "call_id": call_id, "name": call.name, "arguments": call.arguments}
        self._tell("function_call_arguments.done", **fields)
        self._end_item(item | {"status": "completed", "arguments": call.arguments})

    def end(self, cancelled_for: str | None = None) -> None:
        self._end_message("incomplete" if cancelled_for else "completed")
        ending: Event = {"status": "completed", "output": self._output}
        if cancelled_for:
            ending |= {"status": "cancelled", "status_details": {"type": "cancelled", "reason": cancelled_for}}
        self._items.tell("response.done", response=self._fields | ending)

    def _tell(self, kind: str, /, **fields: object) -> None:
        self._items.tell(f"response.{kind}", response_id=self._id, output_index=len(self._output), **fields)

    def _tell_of_message(self, kind: str, /, **fields: object) -> None:
        if self._message is None:
            self._message = new_item("message", "in_progress", role="assistant", content=[])
            self._begin_item(self._message)
            self._tell_of_message("content_part.added", part=self._part())
        self._tell(kind, item_id=self._message["id"], content_index=0, **fields)

    def _part(self) -> Event:
        if self._speaks:
            return {"type": "audio", "transcript": "".join(self._words)}
        return {"type": "text", "text": "".join(self._words)}

    def _end_message(self, status: str) -> None:
        if self._message is None:
            return
        part = self._part()
        if self._speaks:
            self._tell_of_message("output_audio.done")
            self._tell_of_message("output_audio_transcript.done", transcript=part["transcript"])
        else:
            self._tell_of_message("output_text.done", text=part["text"])
        self._tell_of_message("content_part.done", part=part)
        content = [part | {"type": f"output_{part['type']}"}]
        self._end_item(self._message | {"status": status, "content": content})
        self._message, self._words = None, []

    def _begin_item(self, item: Event) -> None:
        self._tell("output_item.added", item=item)
        self._items.add(item)

    def _end_item(self, item: Event) -> None:
        self._tell("output_item.done", item=item)
        self._items.tell("conversation.item.done", item=item)
        self._output.append(item)


def split_sound(pcm: bytes) -> list[live.Sound]:
    """Into seconds, so that no step of a handler is long, and no message is over a client's limit."""
    step = live.BYTES_A_SECOND
    return [live.Sound(pcm[start : start + step]) for start in range(0, len(pcm), step)]
