"""Speech to text, with Whisper, Moonshine or a CTC model."""

import io
import wave
from dataclasses import asdict
from typing import Any

from common import transcriber
from common.audio import Samples, decode_audio
from common.stack import Stack
from common.transcriber import Options, Recording, Transcript
from interface import Settings, SpeechRecognition, WhisperOptions


class Transcriber:
    def __init__(self, stack: Stack, settings: Settings) -> None:
        self.settings = settings
        self.model = transcriber.Transcriber(stack, settings.batch_size)

    def sample(self) -> SpeechRecognition:
        file = io.BytesIO()
        with wave.open(file, "wb") as silence:
            silence.setparams((1, 2, self.model.rate, 0, "NONE", ""))
            silence.writeframes(bytes(2 * self.model.rate))
        return SpeechRecognition(audio=file.getvalue(), vad_filter=False)

    def prepare(self, request: SpeechRecognition) -> Recording:
        def decode() -> Samples:
            return decode_audio(
                request.audio,
                self.model.rate,
                max_seconds=self.settings.max_audio_seconds,
                max_bytes=self.settings.max_media_bytes,
                too_long="Split it, or raise MAX_AUDIO_SECONDS.",
                check_time=lambda: request.require_time("Decoding the sound"),
            )

        whisper = request.generation_parameters or WhisperOptions()
        options = Options(timestamps=request.return_timestamps, vad_filter=request.vad_filter, **asdict(whisper))
        return self.model.prepare(request, decode, options)

    def answer(self, recordings: list[Recording]) -> list[Any]:
        transcripts = self.model.transcribe(recordings)
        return [self.reply(each.request, heard) for each, heard in zip(recordings, transcripts, strict=True)]

    def reply(self, request: Any, heard: Transcript) -> dict[str, Any]:
        reply: dict[str, Any] = {"text": heard.text}
        if request.return_timestamps:
            reply["chunks"] = [{"text": cue.text, "timestamp": [cue.start, cue.end]} for cue in heard.cues]
        if request.details:
            reply["duration"] = heard.duration
            reply["language"] = heard.language
        return reply
