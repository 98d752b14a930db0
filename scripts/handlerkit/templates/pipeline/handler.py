"""Does the task that `task` in endpoint.toml names, for the `InferenceClient` method of that name.

A list in `inputs` is a batch, and gives a list of these replies:

- text-classification: `[{label, score}]`, best first, in an outer list even for one text.
- zero-shot-classification and image-classification: `[{label, score}]`, best first.
- token-classification: `[{entity_group, score, word, start, end}]`, where `word` is `text[start:end]`.
- object-detection: `[{label, score, box}]`.
- automatic-speech-recognition: `{text}`, with `chunks` of `{text, timestamp}` if timestamps are asked for.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint
from interface import REQUESTS, TASK, Request, Settings


class EndpointHandler(Endpoint[Settings, Request, Any]):
    request_type = REQUESTS[TASK]
    adds_warnings = False
    gathers = True  # The items of any requests may share a `predict_batch`.
    always_list = TASK == "text-classification"  # The client takes the first of a list.

    def load(self, settings: Settings) -> None:
        from model import load_task  # Here, since torch and transformers may be only in the private runtime.

        self.model = load_task(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict_batch(self, items: list[Any]) -> list[Any]:
        return self.model.answer(items)

    if TASK == "automatic-speech-recognition":

        def transcription_inputs(self, audio: bytes, language: str | None, timestamps: bool | str) -> dict[str, Any]:
            """Turns on OpenAI's /v1/audio/transcriptions."""
            inputs: dict[str, Any] = {"audio": audio, "return_timestamps": timestamps, "details": bool(timestamps)}
            if language:
                inputs["generation_parameters"] = {"language": language}
            return inputs
