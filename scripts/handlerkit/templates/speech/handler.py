"""Turns speech into text, with Whisper, Moonshine or a CTC model, for `InferenceClient.automatic_speech_recognition`.

- A sound file in `inputs` gives `{text}`, with `chunks` of `{text, timestamp}` if timestamps are asked for.
- A list of files is a batch.
- On the bundle's own server it also answers the `openai` client.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint, Reply
from interface import Request, Settings

if TYPE_CHECKING:
    from common.transcriber import Recording


class EndpointHandler(Endpoint[Settings, Request, "Recording"]):
    adds_warnings = False
    gathers = True  # The items of any requests may share a `predict_batch`.

    def load(self, settings: Settings) -> None:
        from model import Listener  # Here, since torch and transformers may be only in the private runtime.

        self.model = Listener(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Recording":
        return self.model.prepare(request)

    def predict_batch(self, recordings: list["Recording"]) -> list[Reply]:
        return self.model.answer(recordings)

    def transcription_inputs(self, audio: bytes, language: str | None, timestamps: bool | str) -> dict[str, Any]:
        """Turns on OpenAI's /v1/audio/transcriptions."""
        inputs: dict[str, Any] = {"audio": audio, "return_timestamps": timestamps, "details": bool(timestamps)}
        if language:
            inputs["generation_parameters"] = {"language": language}
        return inputs
