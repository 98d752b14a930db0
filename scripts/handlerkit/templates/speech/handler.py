"""Turns speech into text, with Whisper, Moonshine or a CTC model, for `InferenceClient.automatic_speech_recognition`.

- A sound file in `inputs` gives `{text}`, with `chunks` of `{text, timestamp}` if timestamps are asked for.
- A list of files is a batch.
- On the bundle's own server it also streams, and answers the `openai` client: transcriptions, translations, and live
  calls on /v1/realtime?intent=transcription.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint, Pieces, Reply
from common.live import Call, Outgoing
from interface import Request, Session, Settings

if TYPE_CHECKING:
    from common.transcriber import Recording


class EndpointHandler(Endpoint[Settings, Request, "Recording"]):
    session_type = Session
    adds_warnings = False
    concurrent = True  # Requests and live calls take turns at the model. Keep nothing of one on `self`.
    warms_up = True

    def load(self, settings: Settings) -> None:
        from model import Listener  # Here, since torch and transformers may be only in the private runtime.

        self.model = Listener(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Recording":
        return self.model.prepare(request)

    def predict_batch(self, recordings: list["Recording"]) -> list[Reply]:
        return self.model.answer(recordings)

    def stream(self, recording: "Recording") -> Pieces:
        return self.model.stream(recording)

    def live(self, call: Call) -> Iterator[Outgoing]:
        return self.model.live(call)

    def transcription_inputs(self, audio: bytes, language: str | None, timestamps: bool | str) -> dict[str, Any]:
        """Turns on OpenAI's /v1/audio/transcriptions."""
        inputs: dict[str, Any] = {"audio": audio, "return_timestamps": timestamps, "details": bool(timestamps)}
        if language:
            inputs["generation_parameters"] = {"language": language}
        return inputs

    def translation_inputs(self, audio: bytes, language: str | None, timestamps: bool | str) -> dict[str, Any]:
        """Turns on /v1/audio/translations, which gives English text."""
        inputs = self.transcription_inputs(audio, language, timestamps)
        return inputs | {"generation_parameters": {"language": language, "task": "translate"}}
