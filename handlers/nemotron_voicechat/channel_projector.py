"""Joins the model's three channels (text ids, function ids and audio) into events. It needs neither torch nor NeMo."""

import codecs
import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from common.errors import Fault
from voice.call_parser import BadCall, parse_calls

PARSE_ERROR = "nemotron_function_call_parse_error"

Event = dict[str, Any]
Samples = NDArray[np.float32]
TokenBytes = Callable[[int], bytes]
EncodeAudio = Callable[[Samples, int, str, float], str]  # Takes the samples, rate, format and speed.


@dataclass(frozen=True)
class SpecialIds:
    bos: int
    eos: int
    pad: int
    start_of_call: int
    end_of_call: int

    def __post_init__(self) -> None:
        ids = astuple(self)
        if not all(isinstance(each, int) for each in ids) or len(set(ids)) < len(ids):
            raise Fault(f"The special ids are {self}.", "Give five different integers.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What one request wants."""

    modalities: Collection[str] = ("text", "audio")
    response_format: str = "wav"
    speed: float = 1.0
    tool_names: Collection[str] = ()


class Projector:
    """Keeps each request's state. The channels may come in chunks of any size and in any order."""

    def __init__(self, encode_audio: EncodeAudio, sample_rate: int, frame_samples: int) -> None:
        self.encode_audio, self.sample_rate, self.frame_samples = encode_audio, sample_rate, frame_samples
        self._vocabulary: tuple[SpecialIds, TokenBytes] | None = None
        self._streams: dict[str, _Stream] = {}

    def configure(self, ids: SpecialIds, token_bytes: TokenBytes) -> None:
        """`token_bytes` gives a token's UTF-8, which may be part of a character, and nothing for a control token."""
        self._vocabulary = ids, token_bytes

    def begin(self, request_id: str, options: Options | None = None, conversation: str | None = None) -> None:
        """Start afresh, even if the id was used before."""
        if self._vocabulary is None:
            raise RuntimeError("The projector has no special ids. Call configure() before begin().")
        self._streams[request_id] = _Stream(self, *self._vocabulary, request_id, options or Options(), conversation)

    def push(
        self, request_id: str, text_ids: Iterable[int] = (), function_ids: Iterable[int] = (), audio: ArrayLike = ()
    ) -> list[Event]:
        """The events that these chunks complete. A terminal request takes no more."""
        stream = self._stream(request_id)
        if stream.terminal:
            return []
        samples = np.asarray(audio, np.float32).reshape(-1)
        return [*stream.text(text_ids), *stream.function(function_ids), *stream.audio(samples)]

    def mark_terminal(self, request_id: str) -> list[Event]:
        """The stream has stopped. Flushes what was pending: an open call, half a character, pending turn ends."""
        return list(self._stream(request_id).finish())

    def is_terminal(self, request_id: str) -> bool:
        return request_id in self._streams and self._streams[request_id].terminal

    def close(self, request_id: str) -> list[Event]:
        """Mark the request terminal and forget it."""
        stream = self._streams.pop(request_id, None)
        if stream is None:
            return []
        return list(stream.finish())

    def close_conversation(self, conversation: str) -> list[Event]:
        members = [name for name, stream in self._streams.items() if stream.conversation == conversation]
        events = []
        for name in members:
            events += self.close(name)
        return events

    def _stream(self, request_id: str) -> "_Stream":
        if request_id not in self._streams:
            raise Fault(f"The request {request_id!r} is not open.", "Call begin() first.")
        return self._streams[request_id]


@dataclass
class _Stream:
    projector: Projector
    ids: SpecialIds
    token_bytes: TokenBytes
    request_id: str
    options: Options
    conversation: str | None

    def __post_init__(self) -> None:
        self.text_frame = self.function_frame = -1  # The latest of each.
        self.samples = 0  # Counted in samples, so chunks that are not whole frames cannot drift.
        self.in_turn = self.terminal = False
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")
        self.pending_ends: deque[int] = deque()  # Frames of an eos that the audio has not covered yet.
        self.call: bytearray | None = None

    def text(self, tokens: Iterable[int]) -> Iterator[Event]:
        for token in map(int, tokens):
            self.text_frame += 1
            if token == self.ids.bos:
                self.in_turn = True
            elif token == self.ids.eos:
                yield from self._end_turn()
            elif token == self.ids.pad:
                yield from self._listen()
            else:
                yield from self._word(token)

    def function(self, tokens: Iterable[int]) -> Iterator[Event]:
        for token in map(int, tokens):
            self.function_frame += 1
            if token == self.ids.start_of_call:
                yield from self._calls()
                self.call = bytearray()
            elif token == self.ids.end_of_call:
                yield from self._calls()
            elif self.call is not None and token != self.ids.pad:
                self.call += self.token_bytes(token)

    def audio(self, samples: Samples) -> Iterator[Event]:
        """A chunk is cut where a turn ends, so that each end comes with its own audio and none of the next turn's."""
        while samples.size:
            to_end = None
            if self.pending_ends:
                to_end = self._end_of(self.pending_ends[0]) - self.samples
            piece = samples[:to_end]
            samples = samples[piece.size :]
            self.samples += piece.size
            end_of_turn = piece.size == to_end
            if end_of_turn:
                self.pending_ends.popleft()
            frame = (self.samples - 1) // self.projector.frame_samples
            if "audio" in self.options.modalities:
                yield self._speech(frame, end_of_turn=end_of_turn) | self._sound(piece)
            elif end_of_turn:
                yield self._speech(frame, end_of_turn=True)

    def finish(self) -> Iterator[Event]:
        self.terminal = True
        yield from self._words(b"", final=True)
        yield from self._calls()
        while self.pending_ends:
            yield self._speech(self.pending_ends.popleft(), end_of_turn=True)

    def _end_of(self, frame: int) -> int:
        return (frame + 1) * self.projector.frame_samples

    def _end_turn(self) -> Iterator[Event]:
        if not self.in_turn:
            return
        self.in_turn = False
        self.pending_ends.append(self.text_frame)
        yield from self._words(b"", final=True)
        if self.samples >= self._end_of(self.text_frame):
            yield self._speech(self.pending_ends.popleft(), end_of_turn=True)

    def _listen(self) -> Iterator[Event]:
        if not self.in_turn:
            listening = {"is_listen": True, "model_listen": True, "listen_source": "model_listen"}
            yield self._event("llm", self.text_frame, **listening, end_of_turn=False)

    def _word(self, token: int) -> Iterator[Event]:
        piece = self.token_bytes(token)
        if piece:
            self.in_turn = True  # Words without a bos are spoken all the same.
            yield from self._words(piece)

    def _words(self, piece: bytes, *, final: bool = False) -> Iterator[Event]:
        text = self.characters.decode(piece, final)
        if text and "text" in self.options.modalities:
            yield self._event("llm", self.text_frame, text=text, is_listen=False, end_of_turn=False)

    def _calls(self) -> Iterator[Event]:
        if self.call is None:
            return
        text = self.call.decode(errors="replace")
        self.call = None
        frame = self.function_frame
        for index, call in enumerate(parse_calls(text, self.options.tool_names)):
            if isinstance(call, BadCall):
                yield self._event("function", frame, error_code=PARSE_ERROR, error=call.error)
            else:
                # Not random, so that every replica gives a call the same id.
                digest = hashlib.sha256(ascii((self.request_id, frame, index, call)).encode()).hexdigest()
                fields = {"call_id": f"call_{digest[:32]}", "name": call.name, "arguments": call.arguments}
                yield self._event("function", frame, function_call=True, **fields)

    def _sound(self, samples: Samples) -> Event:
        rate, options = self.projector.sample_rate, self.options
        return {
            "audio_data": self.projector.encode_audio(samples, rate, options.response_format, options.speed),
            "audio_format": options.response_format,
            "sample_rate_hz": rate,
            "audio_duration_ms": round(1000 * samples.size / rate / options.speed),
            "audio_text_mark": True,
        }

    def _speech(self, frame: int, *, end_of_turn: bool) -> Event:
        return self._event("tts", frame, text="", is_listen=False, end_of_turn=end_of_turn)

    def _event(self, role: str, frame: int, **fields: Any) -> Event:
        return {"stage_role": role, "data_plane_request_id": self.request_id, "frame": frame, **fields}
