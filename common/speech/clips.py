"""Cuts a sound into clips that a model hears in one pass, and puts the model's times back on the speech."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ..audio import Samples
from ..vad import Span

WINDOW = 30.0  # Seconds, like the other lengths here: the longest input of a model.
MARGIN = 0.5  # Heard on each side of the speech, since a soft first or last sound may lie outside a span.
LONG_PAUSE = 2.0  # Ends a clip. Whisper makes up words in a longer one, or stops at it.
SHORT_PAUSE = 0.1  # Unbroken speech is cut at its quietest stretch of this length.
LEAST_CUE = 0.02
QUIET_PEAK = 0.1  # Whisper mishears a clip that is quieter, so that one is amplified to this.
SURE_OF_SPEECH = 0.9  # The detector's probability.


@dataclass(frozen=True)
class Options:
    """How to hear a clip. All but `timestamps` and `vad_filter` are for Whisper."""

    timestamps: bool | Literal["word"] = False
    vad_filter: bool = True
    language: str | None = None
    task: str | None = None
    num_beams: int = 1
    prompt: str = ""
    truncate: bool = False  # The prompt.
    earlier_language: str | None = None  # The one that was last detected in a live call.


class Cue(NamedTuple):
    """A phrase or a word, and when it is said."""

    text: str
    start: float
    end: float


@dataclass
class Heard:
    """A model's transcript of a clip. Times count from the clip's start."""

    text: str
    cues: list[Cue] = field(default_factory=list)
    language: str | None = None
    stopped_early: bool = False


@dataclass
class Clip:
    sound: Samples  # The whole recording, from whose start the spans count.
    rate: int
    span: Span
    speech: list[Span]

    @classmethod
    def whole(cls, sound: Samples, rate: int) -> "Clip":
        span = Span(0, len(sound) / rate)
        return cls(sound, rate, span, [span])

    @property
    def samples(self) -> Samples:
        samples = self.span.of(self.sound, self.rate)
        peak = np.abs(samples).max(initial=0)
        if 0 < peak < QUIET_PEAK:
            return samples / peak * QUIET_PEAK
        return samples

    @property
    def is_surely_speech(self) -> bool:
        return any(span.chance >= SURE_OF_SPEECH for span in self.speech)

    def divided(self, longest: float) -> list["Clip"]:
        """Its speech, in clips that are cut at pauses and last at most `longest` before their margins."""
        groups: list[list[Span]] = []
        for whole in self.speech:
            for span in self._pieces(whole, longest):
                if groups and _may_join(groups[-1], span, longest):
                    groups[-1].append(span)
                else:
                    groups.append([span])
        clips = []
        for index, group in enumerate(groups):
            start = max(group[0].start - MARGIN, self.span.start)
            end = min(group[-1].end + MARGIN, self.span.end)
            if index > 0:
                start = max(start, (groups[index - 1][-1].end + group[0].start) / 2)
            if index + 1 < len(groups):
                end = min(end, (group[-1].end + groups[index + 1][0].start) / 2)
            clips.append(Clip(self.sound, self.rate, Span(start, end), group))
        return clips

    def speech_after(self, time: float) -> float:
        """Seconds of it, after a time in the clip."""
        rest = Span(self.span.start + time, self.span.end)
        return sum(max(_overlap(span, rest), 0) for span in self.speech)

    def place(self, cues: list[Cue]) -> list[Cue]:
        """In the recording's time: on the speech, in order, and none without length."""
        placed = []
        earliest = self.span.start
        for index, cue in enumerate(cues):
            spoken = self._on_speech(Span(self.span.start + cue.start, self.span.start + cue.end))
            latest = max(self.span.end - LEAST_CUE * (len(cues) - index - 1), earliest)
            start = max(min(spoken.start, latest - LEAST_CUE), earliest)
            end = min(max(spoken.end, start + LEAST_CUE), latest)
            placed.append(Cue(cue.text, round(start, 3), round(end, 3)))
            earliest = end
        return placed

    def _on_speech(self, timed: Span) -> Span:
        """Whisper counts a pause as part of a word or phrase, often with an edge of the speech beyond it."""
        nearest = max(self.speech, key=lambda span: _overlap(span, timed))
        spoken = [span for span in self.speech if span == nearest or _overlap(span, timed) > span.seconds / 2]
        start, end = spoken[0].start, spoken[-1].end
        return Span(min(max(timed.start, start), end), max(min(timed.end, end), start))

    def _pieces(self, span: Span, longest: float) -> list[Span]:
        pieces = []
        while span.seconds > longest:
            reach = min(longest, span.seconds - longest / 4)  # So that no scrap is left over.
            cut = self._quietest(Span(span.start + longest / 2, span.start + reach))
            pieces.append(span._replace(end=cut))
            span = span._replace(start=cut)
        return [*pieces, span]

    def _quietest(self, span: Span) -> float:
        width = round(SHORT_PAUSE * self.rate)
        energy = np.cumsum(np.square(span.of(self.sound, self.rate), dtype=np.float64))
        first = int(np.argmin(energy[width:] - energy[:-width]))
        return span.start + first / self.rate + SHORT_PAUSE / 2


def cut_into_clips(sound: Samples, rate: int, speech: list[Span]) -> list[Clip]:
    whole = Clip(sound, rate, Span(0, len(sound) / rate), speech)
    return whole.divided(WINDOW - 2 * MARGIN)


def opening_of(clips: list[Clip]) -> Clip:
    """The first speech of a recording, up to the window's length, without the pauses between its clips."""
    rate = clips[0].rate
    most = round(WINDOW * rate)
    sound = np.empty(0, np.float32)
    for clip in [clip for clip in clips if clip.is_surely_speech] or clips:
        if len(sound) < most:
            sound = np.concatenate([sound, clip.samples])[:most]
    return Clip.whole(sound, rate)


def _may_join(group: list[Span], span: Span, longest: float) -> bool:
    return span.start - group[-1].end < LONG_PAUSE and span.end - group[0].start <= longest


def _overlap(one: Span, other: Span) -> float:
    """In seconds. For two that do not meet, minus the distance between them."""
    return min(one.end, other.end) - max(one.start, other.start)
