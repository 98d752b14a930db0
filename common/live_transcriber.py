"""Speech to text in a live call: each utterance's text, when a pause or a commit ends it."""

from collections.abc import Iterator
from dataclasses import replace

from . import live, pcm, vad
from .errors import Refusal
from .speech.clips import Clip, Options
from .speech.unheard import Unheard
from .speech.whisper import Whisper
from .speech_request import SpeechSession
from .transcriber import Transcriber

__all__ = ["transcribe_live"]

STEP_BYTES = live.BYTES_A_SECOND * vad.FRAME // vad.RATE  # Sound is read in these, whatever pieces it comes in.


def transcribe_live(transcriber: Transcriber, call: live.Call) -> Iterator[live.Outgoing]:
    """The whole of a handler's `live`. Its `session_type` must be a `SpeechSession`."""
    listener = _Listener(transcriber)
    transcriber.live_calls.add(listener)
    try:
        for event in call:
            match event:
                case SpeechSession():
                    yield from listener.configure(event)
                case live.Sound():
                    yield from listener.listen(event)
                case live.Commit():
                    yield from listener.commit()
                case live.Clear():
                    listener.start_afresh()
        if listener.is_speaking:  # The server is ending the call.
            yield live.SpeechStopped(listener.seconds)
            yield from listener.commit()
    finally:
        transcriber.live_calls.remove(listener)


class _Listener:
    def __init__(self, transcriber: Transcriber) -> None:
        self._transcriber = transcriber
        self._session = SpeechSession()
        self._options = transcriber.model.checked(Options())
        self._language: str | None = None  # As last detected.
        self._received = 0  # Bytes.
        self.start_afresh()

    @property
    def seconds(self) -> float:
        return self._received / live.BYTES_A_SECOND

    def start_afresh(self) -> None:
        self.is_speaking = False  # Between a `SpeechStarted` and its utterance's end.
        self._text = ""  # Of the utterance so far.
        self._origin = self.seconds
        self._unread = b""  # Short of a step.
        self._decoder = pcm.Decoder(vad.RATE)
        self._unheard = Unheard(self._transcriber.detector.stream(), self._transcriber.rate)

    def configure(self, session: SpeechSession) -> Iterator[Refusal]:
        model = self._transcriber.model
        options = Options(prompt=session.prompt.strip(), truncate=session.truncate)
        if isinstance(model, Whisper):  # Clients name a language by default, and it cannot change another's text.
            options = replace(options, language=session.language)
        try:
            self._options = model.checked(options)
            self._session = session
        except Refusal as refusal:
            yield refusal

    def listen(self, sound: live.Sound) -> Iterator[live.Outgoing]:
        self._received += len(sound.pcm)
        unread = self._unread + sound.pcm
        whole = len(unread) // STEP_BYTES * STEP_BYTES
        self._unread = unread[whole:]
        for at in range(0, whole, STEP_BYTES):
            self._unheard.stream.threshold = self._session.threshold
            self._unheard.add(self._decoder.decode(live.Sound(unread[at : at + STEP_BYTES])))
            if self._session.detect_turns:
                yield from self._detect_turn()
            yield from self._hear(self._unheard.take_overflow())

    def commit(self) -> Iterator[live.Outgoing]:
        self._unheard.add(self._decoder.decode(live.Sound(self._unread)))
        self._unheard.add(self._decoder.flush())
        yield from self._finish(self._unheard.take_all())
        self.start_afresh()

    def _detect_turn(self) -> Iterator[live.Outgoing]:
        if not self.is_speaking:
            self.is_speaking = self._unheard.await_speech(self._session.prefix_padding_ms / 1000)
            if self.is_speaking:
                yield live.SpeechStarted(self._origin + self._unheard.start)
        elif self._unheard.silence > self._session.silence_duration_ms / 1000:
            yield live.SpeechStopped(self._origin + self._unheard.stream.time)
            yield from self._finish(self._unheard.take_until_pause())

    def _finish(self, clips: list[Clip]) -> Iterator[live.Transcript]:
        yield from self._hear(clips)
        yield live.Transcript(self._text)
        self.is_speaking, self._text = False, ""

    def _hear(self, clips: list[Clip]) -> Iterator[live.Transcript]:
        """Text that awaits a commit is held back, since it belongs to no utterance yet."""
        for clip in clips:
            heard = self._transcriber.hear(
                self._session, [clip], replace(self._options, earlier_language=self._language)
            )
            if not self._options.language:
                self._language = heard.language or self._language
            earlier = self._text
            self._text = (earlier + self._transcriber.model.separator + heard.text).strip()
            if self.is_speaking and self._text != earlier:
                yield live.Transcript(self._text.removeprefix(earlier), final=False)
