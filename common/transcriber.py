"""Speech to text, for a sound of any length. The model hears only the clips in which a voice detector finds speech."""

import functools
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .audio import Samples, decode_audio
from .media import Decoded
from .one_pass import in_batches, require_time_for_any
from .request import Request
from .speech.clips import WINDOW, Clip, Cue, Heard, cut_into_clips
from .speech.models import Options, Pipelined, Whisper, language_name
from .speech_request import SpeechRequest, SpeechSettings, WhisperOptions
from .stack import Stack
from .vad import Span, VoiceDetector

__all__ = ["Options", "Recording", "Transcriber", "Transcript"]

LEAST_DIVIDED_SECONDS = 6  # A shorter clip cannot reach the token limit, so splitting it would not help.


@dataclass
class Recording:
    """One sound to transcribe."""

    request: SpeechRequest
    sound: Decoded[Samples]
    duration: float
    speech: list[Span]
    options: Options

    length = 0  # For `in_batches`. Lengths need not be alike, since Whisper pads every clip to the same one.

    @property
    def kind(self) -> Hashable:
        """A long recording is not batched with others: that bounds memory, and its own clips fill a batch."""
        if self.duration > WINDOW:
            return id(self)
        return None


@dataclass
class Transcript:
    text: str
    cues: list[Cue]  # Each has `text`, `start` and `end`. Empty unless timestamps were asked for.
    duration: float
    language: str | None  # Its English name, if the model tells.


@dataclass
class _Attempt:
    clip: Clip
    options: Options

    length = 0

    @property
    def kind(self) -> Hashable:
        return self.options


class Transcriber:
    """For Whisper, Moonshine or a CTC model. One thread at a time may `transcribe`."""

    def __init__(self, stack: Stack, settings: SpeechSettings) -> None:
        extractor = getattr(stack.processor, "feature_extractor", stack.processor)
        self.rate: int = extractor.sampling_rate
        self._settings = settings
        self._batch_size = settings.batch_size
        self._detector = VoiceDetector()
        self._model: Whisper | Pipelined
        if stack.model.config.model_type == "whisper":
            self._model = Whisper(stack, extractor)
        else:
            self._model = Pipelined(stack, extractor)
        self._under_way = [Request()]
        stack.model.register_forward_pre_hook(lambda *_: require_time_for_any(self._under_way, "Transcribing"))

    def warm_up(self) -> None:
        """Run the model once, so that one that cannot transcribe stops the start."""
        second = Span(0, 1)
        silence = Clip(np.zeros(self.rate, np.float32), self.rate, second, [second])
        self._model.hear([silence], self._model.checked(Options()))

    def prepare(self, request: SpeechRequest) -> Recording:
        def decode() -> Samples:
            return decode_audio(
                request.audio,
                self.rate,
                max_seconds=self._settings.max_audio_seconds,
                max_bytes=self._settings.max_media_bytes,
                too_long="Split it, or raise MAX_AUDIO_SECONDS.",
                check_time=lambda: request.require_time("Decoding the sound"),
            )

        whisper = request.generation_parameters or WhisperOptions()
        options = Options(request.return_timestamps, request.vad_filter, **asdict(whisper))
        options = self._model.checked(options)
        samples = decode()
        duration = len(samples) / self.rate
        speech = [Span(0, duration)]
        if options.vad_filter:
            check_time = functools.partial(request.require_time, "Finding the speech")
            speech = self._detector.find_speech(samples, self.rate, check_time)
        return Recording(request, Decoded(samples, samples.nbytes, decode), duration, speech, options)

    def answer(self, recordings: list[Recording]) -> list[dict[str, Any]]:
        transcripts = self.transcribe(recordings)
        return [_reply(each.request, heard) for each, heard in zip(recordings, transcripts, strict=True)]

    def transcribe(self, recordings: list[Recording]) -> list[Transcript]:
        try:
            return in_batches(recordings, self._transcribe_together, self._batch_size)
        finally:
            self._under_way = [Request()]

    def _transcribe_together(self, recordings: list[Recording]) -> list[Transcript]:
        self._under_way = [recording.request for recording in recordings]
        plans = []
        for recording in recordings:
            clips = cut_into_clips(recording.sound.get(), self.rate, recording.speech)
            clips = list(filter(self._model.holds_speech, clips))
            options = self._model.with_language(recording.options, clips)
            plans.append((recording, options, [_Attempt(clip, options) for clip in clips]))
        results = iter(self._hear([attempt for _, _, attempts in plans for attempt in attempts]))
        transcripts = []
        for recording, options, attempts in plans:
            heard = self._joined([next(results) for _ in attempts])
            transcripts.append(Transcript(heard.text, heard.cues, recording.duration, language_name(options)))
        return transcripts

    def _hear(self, attempts: list[_Attempt]) -> list[Heard]:
        """With times that count from the recording's start."""
        results = []
        for attempt, heard in zip(attempts, in_batches(attempts, self._run, self._batch_size), strict=True):
            seconds = attempt.clip.span.seconds
            if heard.stopped_early and seconds > LEAST_DIVIDED_SECONDS:
                parts = [_Attempt(clip, attempt.options) for clip in attempt.clip.divided(seconds / 2)]
                results.append(self._joined(self._hear(parts)))
            else:
                results.append(Heard(heard.text, attempt.clip.place(heard.cues)))
        return results

    def _run(self, attempts: list[_Attempt]) -> list[Heard]:
        return self._model.hear([attempt.clip for attempt in attempts], attempts[0].options)

    def _joined(self, parts: list[Heard]) -> Heard:
        text = self._model.separator.join(part.text for part in parts if part.text)
        return Heard(text, [cue for part in parts for cue in part.cues])


def _reply(request: SpeechRequest, heard: Transcript) -> dict[str, Any]:
    reply: dict[str, Any] = {"text": heard.text}
    if request.return_timestamps:
        reply["chunks"] = [{"text": cue.text, "timestamp": [cue.start, cue.end]} for cue in heard.cues]
    if request.details:
        reply["duration"] = heard.duration
        reply["language"] = heard.language
    return reply
