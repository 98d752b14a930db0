"""Speech to text, with Whisper or a CTC model."""

import io
import wave
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from common.audio import Samples, decode_audio
from common.errors import Refusal
from common.fields import show
from common.media import Decoded
from common.stack import Stack
from interface import Settings, SpeechRecognition, WhisperOptions
from tasks import Job, Task

WINDOW_SECONDS = 30  # A longer sound is heard in parts.
LEAST_SECONDS = 0.1  # A shorter one is padded, since it would not fill a CTC model's first convolution.


class Transcriber(Task):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        extractor = getattr(stack.processor, "feature_extractor", stack.processor)
        super().__init__(stack, settings, tokenizer=stack.tokenizer, feature_extractor=extractor)
        self.rate = extractor.sampling_rate
        self.is_whisper = self.pipeline.type == "seq2seq_whisper"
        if not self.is_whisper:
            self.batch_size = 1  # The pipeline would let these models hear the padding, which changes their text.

    def sample(self) -> SpeechRecognition:
        file = io.BytesIO()
        with wave.open(file, "wb") as silence:
            silence.setparams((1, 2, self.rate, 0, "NONE", ""))
            silence.writeframes(bytes(2 * self.rate))
        return SpeechRecognition(audio=file.getvalue())

    def prepare(self, request: SpeechRecognition) -> Job:
        samples = self._decode(request)
        sound = Decoded(samples, samples.nbytes, lambda: self._decode(request))
        is_long = len(samples) > WINDOW_SECONDS * self.rate
        if self.is_whisper:
            options = self._whisper_options(request, is_long)
        else:
            options = self._other_options(request, is_long)
        job = Job(request, sound.get, options, len(samples), shape=len(samples) if is_long else None)
        if self.is_whisper and request.details:
            options["return_language"] = True
            job.shape = object()  # Like no other, since the pipeline reads only the language of a batch's first sound.
        return job

    def reply(self, job: Job, output: Any) -> Any:
        reply = {"text": output["text"]}
        if job.request.return_timestamps:
            reply["chunks"] = self._chunks(job, output)
        if job.request.details:
            languages = [chunk.get("language") for chunk in output.get("chunks", [])]
            reply["duration"] = job.length / self.rate
            reply["language"] = next(filter(None, languages), None)
        return reply

    def _chunks(self, job: Job, output: Any) -> list[dict[str, Any]]:
        chunks = []
        for chunk in output["chunks"]:
            start, end = chunk["timestamp"]
            if end is None:  # The sound stops in mid-phrase.
                end = max(start, job.length / self.rate)
            chunks.append({"text": chunk["text"], "timestamp": [start, end]})
        return chunks

    def _decode(self, request: SpeechRecognition) -> Samples:
        samples = decode_audio(
            request.audio,
            self.rate,
            max_seconds=self.settings.max_audio_seconds,
            max_bytes=self.settings.max_media_bytes,
            too_long="Split it, or raise MAX_AUDIO_SECONDS.",
            warnings=request.warnings,
            check_time=lambda: request.require_time("Decoding the sound"),
        )
        lacking = round(LEAST_SECONDS * self.rate) - len(samples)
        return np.pad(samples, (0, max(lacking, 0)))

    def _whisper_options(self, request: SpeechRecognition, is_long: bool) -> dict[str, Any]:
        asked, config = request.generation_parameters or WhisperOptions(), self.pipeline.generation_config
        if request.return_timestamps == "word" and not getattr(config, "alignment_heads", None):
            raise Refusal("This model has no alignment_heads, so it cannot time words.", "Set return_timestamps true.")
        language = (asked.language or "").lower()
        code = TO_LANGUAGE_CODE.get(language, language)
        is_multilingual = getattr(config, "is_multilingual", False)
        if not is_multilingual and (asked.task or code not in ("", "en")):
            raise Refusal("This model only transcribes English.", "Leave language and task out.")
        generation: dict[str, Any] = {"num_beams": asked.num_beams}
        if asked.task:
            generation["task"] = asked.task
        if code and is_multilingual:
            if f"<|{code}|>" not in config.lang_to_id:
                raise Refusal(f"language is {show(asked.language)}, which the model lacks.", "Send one such as `fr`.")
            generation["language"] = code
        # Whisper moves through a long sound by its own timestamps.
        return {"return_timestamps": request.return_timestamps or is_long, "generate_kwargs": generation}

    def _other_options(self, request: SpeechRecognition, is_long: bool) -> dict[str, Any]:
        if request.generation_parameters:
            problem = "language and the other generation_parameters are for Whisper, which this model is not."
            raise Refusal(problem, "Leave them out.")
        options: dict[str, Any] = {}
        if request.return_timestamps:
            if self.pipeline.type != "ctc":
                raise Refusal("This model gives no timestamps.", "Leave return_timestamps out.")
            options["return_timestamps"] = "word"
        if is_long:
            options["chunk_length_s"] = WINDOW_SECONDS
        return options
