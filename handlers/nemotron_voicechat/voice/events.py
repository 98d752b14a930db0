"""An exchange's events: from the projector a frame at a time, and condensed as one reply carries them."""

from collections.abc import Iterable

import numpy as np

from channel_projector import Event, Options, Projector, Samples

from .encoding import encode_audio
from .frame_loop import Frame, Parts
from .recording import Round, Stop


def open_projector(parts: Parts, name: str, options: Options) -> Projector:
    """With one request, whose events have no `audio_data`."""
    projector = Projector(lambda *_: "", parts.voice.sample_rate, parts.voice.frame_samples)
    projector.configure(parts.vocabulary.ids, parts.vocabulary.token_bytes)
    projector.begin(name, options)
    return projector


def join_speech(frames: Iterable[Frame]) -> Samples:
    return np.concatenate([np.empty(0, np.float32), *(frame.speech for frame in frames)])


class EventFeed:
    """The events that follow the task's continuation. Unless `with_audio`, their `audio_data` is empty."""

    def __init__(self, current: Round, *, with_audio: bool) -> None:
        request, state = current.task.request, current.task.state
        self._frames, self._name = current.frames, current.task.request_id
        self._with_audio = with_audio and "audio" in request.modalities
        self._first = self._next = len(state.text_ids)
        options = Options(
            modalities=request.modalities,
            response_format=request.response_format,
            speed=request.speed,
            tool_names={tool["name"] for tool in state.tools},
        )
        self._projector = open_projector(current.exchange.parts, self._name, options)
        # The client has these events. They may leave a turn or a character open.
        self._projector.push(self._name, state.text_ids, state.function_ids, self._silence(self._first))
        if self._with_audio:
            self._projector.encode_audio = encode_audio

    def take(self, stop: Stop | None) -> list[Event]:
        """The new frames' events. A `stop` also flushes pending ones, unless it only pauses for a tool call."""
        frames = self._frames[self._next :]
        self._next += len(frames)
        text_ids = [frame.text_id for frame in frames]
        function_ids = [frame.function_id for frame in frames]
        audio = join_speech(frames) if self._with_audio else self._silence(len(frames))
        events = self._projector.push(self._name, text_ids, function_ids, audio)
        if stop not in (None, "call") and self._next > self._first:
            events += self._projector.close(self._name)
        return events

    def _silence(self, frames: int) -> Samples:
        """Tells the projector how far the audio has come, and takes no memory."""
        return np.broadcast_to(np.float32(0), frames * self._projector.frame_samples)


def condense(events: Iterable[Event]) -> list[Event]:
    """In frame order, with each run of listening as one event that counts its `frames`, and without the audio."""
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: event["frame"]):
        if not event.get("is_listen"):
            kept.append({key: value for key, value in event.items() if key != "audio_data"})
        elif kept and _listens_up_to(kept[-1], event["frame"]):
            kept[-1]["frames"] += 1
        else:
            kept.append(event | {"frames": 1})
    return kept


def _listens_up_to(event: Event, frame: int) -> bool:
    return bool(event.get("is_listen")) and event["frame"] + event["frames"] == frame


def transcript(events: Iterable[Event]) -> str:
    """One line a turn."""
    pieces = ["\n" if event.get("end_of_turn") else event.get("text", "") for event in events]
    lines = [line.strip() for line in "".join(pieces).split("\n")]
    return "\n".join(line for line in lines if line)


def tool_calls(events: Iterable[Event]) -> list[Event]:
    calls = []
    for event in events:
        if event.get("function_call"):
            function = {"name": event["name"], "arguments": event["arguments"]}
            calls.append({"id": event["call_id"], "type": "function", "function": function})
    return calls
