"""The caller's side of a live call, cut into utterances where the recogniser starts and stops writing."""

from collections.abc import Iterator

from common.live import Outgoing, SpeechStarted, SpeechStopped, Transcript

from .frame_loop import Frame

PAUSE_FRAMES = 10  # 0.8 s. The recogniser writes nothing in the middle of a long word too.


class Utterances:
    def __init__(self) -> None:
        self.detects_turns = True
        self._text = ""
        self._is_committed = False  # By the client. Its last words may be yet to come, since the recogniser lags.
        self._frame = self._busy_at = -1  # The latest frame, and the latest with words or a commit.
        self._spoke_at = 0.0

    def note(self, frame: Frame, seconds: float) -> Iterator[Outgoing]:
        if frame.index <= self._frame:  # A model that has started again hears the same words again.
            return
        self._frame = frame.index
        if self._text:
            piece = frame.transcript
        else:  # A full stop may come long after its sentence, and is no new utterance.
            piece = frame.transcript.lstrip(" .,?!")
        if piece:
            if self.detects_turns and not (self._text or self._is_committed):
                yield SpeechStarted(seconds)
            self._text += piece
            self._busy_at, self._spoke_at = frame.index, seconds
            yield Transcript(piece, final=False)
        elif frame.index >= self._busy_at + PAUSE_FRAMES:
            yield from self.finish()

    def commit(self) -> None:
        self._is_committed = True
        self._busy_at = self._frame

    def clear(self) -> None:
        if not self._is_committed:
            self._text = ""

    def finish(self) -> Iterator[Outgoing]:
        """End the utterance, unless that is still for the client to do."""
        if not self._is_committed:
            if not (self._text and self.detects_turns):
                return
            yield SpeechStopped(self._spoke_at)
        yield Transcript(self._text.strip())
        self._text, self._is_committed = "", False
