"""The sound of a live call that no model has heard yet, and the speech in it."""

import numpy as np
import soxr

from ..audio import Samples
from ..vad import RATE, Span, SpeechStream
from .clips import LONG_PAUSE, MARGIN, WINDOW, Clip, cut_into_clips

MOST_SECONDS = WINDOW + LONG_PAUSE  # More than a clip that may still grow can last.


class Unheard:
    """It takes samples at the detector's rate, and gives clips at `rate`. Times count from its first sample."""

    def __init__(self, stream: SpeechStream, rate: int) -> None:
        self.stream = stream
        self._rate = rate
        self._sound = np.empty(0, np.float32)
        self._dropped = 0  # Samples.
        self._speech_end = 0.0

    @property
    def start(self) -> float:
        return self._dropped / RATE

    @property
    def end(self) -> float:
        return (self._dropped + len(self._sound)) / RATE

    @property
    def silence(self) -> float:
        """Seconds since anyone spoke."""
        return self.stream.time - self._speech_end

    def add(self, samples: Samples) -> None:
        self._sound = np.concatenate([self._sound, samples])
        self.stream.push(samples)
        if self.stream.speech:
            self._speech_end = self.stream.speech[-1].end

    def await_speech(self, padding: float) -> bool:
        """Whether any has begun. Of the sound before it, only `padding` is kept, and that is heard with it."""
        speech = self.stream.speech
        if not speech:
            self._drop_before(self.stream.undecided_since - padding)
            return False
        self._drop_before(speech[0].start - padding)
        if speech[0].start > self.start:
            speech.insert(0, Span(self.start, speech[0].start, chance=0))
        return True

    def take_overflow(self) -> list[Clip]:
        """So that memory is flat however long an utterance lasts: the clips that later sound cannot change."""
        if self.end - self.start < MOST_SECONDS:
            return []
        clips = self._clips_until(self.end)
        if clips and self.silence < LONG_PAUSE:
            self._drop_before(self.start + clips.pop().span.start)
        else:
            self._drop_before(self.stream.time - LONG_PAUSE + MARGIN)
        return clips

    def take_until_pause(self) -> list[Clip]:
        """The pause's second half stays, since the next word's soft start may lie in it."""
        end = max(self.stream.undecided_since, self._speech_end)
        clips = self._clips_until(end)
        self._drop_before((self._speech_end + end) / 2)
        self.stream.speech.clear()
        return clips

    def take_all(self) -> list[Clip]:
        return self._clips_until(self.end)

    def _clips_until(self, end: float) -> list[Clip]:
        sound = Span(0, max(end - self.start, 0)).of(self._sound, RATE)
        speech = [
            Span(max(span.start - self.start, 0), span.end - self.start, span.chance) for span in self.stream.speech
        ]
        return cut_into_clips(soxr.resample(sound, RATE, self._rate), self._rate, speech)

    def _drop_before(self, time: float) -> None:
        count = max(round(time * RATE) - self._dropped, 0)
        self._sound = self._sound[count:]
        self._dropped += count
        self.stream.speech[:] = [span for span in self.stream.speech if span.end > self.start]
