"""Speech to text, for a sound of any length. The model hears only the clips in which a voice detector finds speech."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from .allowance import Allowance
from .audio import Samples, decode_audio
from .media import Decoded
from .one_pass import Turns, in_batches, require_time_for_any
from .request import Request
from .speech.clips import WINDOW, Clip, Heard, Options, cut_into_clips, opening_of
from .speech.pipelined import Pipelined
from .speech.whisper import Whisper, language_name
from .speech_request import SpeechRequest, SpeechSettings, WhisperOptions
from .stack import Stack
from .vad import Span, VoiceDetector

__all__ = ["Recording", "Transcriber"]

LEAST_DIVIDED_SECONDS = 6  # A shorter clip cannot reach the token limit, so splitting it would not help.
MOST_PREPARED = 4  # Sounds that are decoded and searched for speech at one time.
LONG_SECONDS_HELD = 3600  # Of all the long recordings that are being heard: 230 MB. The next waits.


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
    def is_long(self) -> bool:
        return self.duration > WINDOW

    @property
    def kind(self) -> Hashable:
        """A long recording is not batched with others: that bounds memory, and its own clips fill a batch."""
        return id(self) if self.is_long else None


@dataclass
class _Job:
    """One clip's turn at the model."""

    request: Request
    clip: Clip
    options: Options
    work: Callable[[list[Clip], Options], list[Any]]
    length: int = 1  # How many of a batch's places it takes.

    @property
    def kind(self) -> Hashable:
        return self.work, self.options, self.length


class Transcriber:
    """For Whisper, Moonshine or a CTC model. Several threads may use it at once."""

    def __init__(self, stack: Stack, settings: SpeechSettings) -> None:
        extractor = getattr(stack.processor, "feature_extractor", stack.processor)
        self.rate: int = extractor.sampling_rate
        self.detector = VoiceDetector()
        self.model: Whisper | Pipelined
        if stack.model.config.model_type == "whisper":
            self.model = Whisper(stack, extractor)
        else:
            self.model = Pipelined(stack, extractor)
        self.live_calls: set[object] = set()
        self._settings = settings
        self._turns = Turns(self._run, most_tokens=settings.batch_size)
        self._preparing = Allowance(MOST_PREPARED)
        self._long_seconds = Allowance(LONG_SECONDS_HELD)
        self._under_way = [Request()]
        stack.model.register_forward_pre_hook(lambda *_: require_time_for_any(self._under_way, "Transcribing"))

    def warm_up(self) -> None:
        """Run the model once, so that one that cannot transcribe stops the start."""
        silence = Clip.whole(np.zeros(self.rate, np.float32), self.rate)
        self.hear(Request(), [silence], self.model.checked(Options()))

    def prepare(self, request: SpeechRequest) -> Recording:
        whisper = asdict(request.generation_parameters or WhisperOptions())
        options = Options(request.return_timestamps, request.vad_filter, **whisper)
        options = self.model.checked(replace(options, prompt=request.prompt.strip(), truncate=request.truncate))
        decode = functools.partial(self._decode, request)
        check_time = functools.partial(request.require_time, "Finding the speech")
        with self._preparing.take(1, check_time):
            samples = decode()
            duration = len(samples) / self.rate
            speech = [Span(0, duration)]
            if options.vad_filter:
                speech = self.detector.find_speech(samples, self.rate, check_time)
        return Recording(request, Decoded(samples, samples.nbytes, decode), duration, speech, options)

    def answer(self, recordings: list[Recording]) -> list[dict[str, Any]]:
        """The replies, in order."""
        return in_batches(recordings, self._answer_together, self._settings.batch_size)

    def stream(self, recording: Recording) -> Generator[str, None, dict[str, Any]]:
        """Each clip's text as soon as it is heard. It returns what `answer` would."""
        heard = Heard("")
        with self._holding(recording):
            for job in self._plan(recording):
                earlier = heard.text
                heard = self._joined([heard, *self._hear([job])])
                yield heard.text.removeprefix(earlier)
        return _reply(recording, heard)

    def hear(self, request: Request, clips: list[Clip], options: Options) -> Heard:
        """For a caller that cuts its own clips, and has had its options `checked`."""
        return self._joined(self._hear([_Job(request, clip, options, self.model.hear) for clip in clips]))

    def _decode(self, request: SpeechRequest) -> Samples:
        return decode_audio(
            request.audio,
            self.rate,
            max_seconds=self._settings.max_audio_seconds,
            max_bytes=self._settings.max_media_bytes,
            too_long="Split it, or raise MAX_AUDIO_SECONDS.",
            check_time=lambda: request.require_time("Decoding the sound"),
        )

    def _holding(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        seconds = recording.duration if recording.is_long else 0
        return self._long_seconds.take(seconds, lambda: recording.request.require_time("Transcribing"))

    def _answer_together(self, recordings: list[Recording]) -> list[dict[str, Any]]:
        with self._holding(recordings[0]):
            plans = [self._plan(recording) for recording in recordings]
            results = iter(self._hear(list(itertools.chain(*plans))))
        heard = [self._joined([next(results) for _ in plan]) for plan in plans]
        return list(map(_reply, recordings, heard))

    def _plan(self, recording: Recording) -> list[_Job]:
        """A recording has one language. That of a lone clip is found as it is heard, which saves a pass."""
        request, options = recording.request, recording.options
        clips = cut_into_clips(recording.sound.get(), self.rate, recording.speech)
        if len(clips) > 1 and not options.language and isinstance(self.model, Whisper) and self.model.is_multilingual:
            (language,) = self._take_turns([_Job(request, opening_of(clips), options, self.model.detect_languages)])
            options = replace(options, language=language)
        return [_Job(request, clip, options, self.model.hear) for clip in clips]

    def _hear(self, jobs: list[_Job]) -> list[Heard]:
        """With times that count from the recording's start."""
        results = []
        for job, heard in zip(jobs, list(self._take_turns(jobs)), strict=True):
            seconds = job.clip.span.seconds
            if heard.stopped_early and seconds > LEAST_DIVIDED_SECONDS:
                options = replace(job.options, language=heard.language)
                results.append(self.hear(job.request, job.clip.divided(seconds / 2), options))
            else:
                results.append(replace(heard, cues=job.clip.place(heard.cues)))
        return results

    def _take_turns(self, jobs: list[_Job]) -> Iterator[Any]:
        """During a live call a file's clip takes a whole pass, so that an utterance waits for one, and not a batch."""
        size = self._settings.batch_size
        for at in range(0, len(jobs), size):
            batch = jobs[at : at + size]
            for job in batch:
                if self.live_calls and isinstance(job.request, SpeechRequest):
                    job.length = size
            yield from self._turns.answer(batch)

    def _run(self, jobs: list[_Job]) -> list[Any]:
        self._under_way = [job.request for job in jobs]
        try:
            return jobs[0].work([job.clip for job in jobs], jobs[0].options)
        finally:
            self._under_way = [Request()]

    def _joined(self, parts: list[Heard]) -> Heard:
        text = self.model.separator.join(part.text for part in parts if part.text)
        language = next((part.language for part in parts if part.language), None)
        return Heard(text, [cue for part in parts for cue in part.cues], language)


def _reply(recording: Recording, heard: Heard) -> dict[str, Any]:
    reply: dict[str, Any] = {"text": heard.text}
    if recording.request.return_timestamps:
        reply["chunks"] = [{"text": cue.text, "timestamp": [cue.start, cue.end]} for cue in heard.cues]
    if recording.request.details:
        reply["duration"] = recording.duration
        reply["language"] = language_name(heard.language or recording.options.language)
    return reply
