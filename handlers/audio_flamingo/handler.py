"""Describes and answers questions about sound, speech and music, with NVIDIA's Audio Flamingo 3.

**The model's licence is non-commercial.** Read it on the model's page before you deploy.

- `inputs` is `{audio_base64, prompt}`, or the body is a raw sound file and the rest is in the query string.
- A sound is a WAV, FLAC, MP3, Ogg, WebM or M4A file of any rate, as base64 or a data URL. Links are never opened.
- Single mode is the base model, trained on up to 150 s. Think mode adds the think adapter, trained on up to 600 s, and
  asks the model to reason first. For long sound without the reasoning, send `reason: false` in think mode.
- A request for a mode that is switched off gets the other, with a warning.
- On the bundle's own server it also streams, and answers the `openai` client, whose `model` picks the mode.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.chat_request import REPLY_PARTS
from common.endpoint import GENERATION_REPLY, Endpoint, Pieces, Reply
from interface import Request, Settings

if TYPE_CHECKING:
    from model import Task


class EndpointHandler(Endpoint[Settings, Request, "Task"]):
    reply_keys: ClassVar = {
        "generated_text": "The answer, without the prompt.",
        "mode": "`think` or `single`: the mode that answered.",
        **GENERATION_REPLY,
        **REPLY_PARTS,
    }
    concurrent = True

    def load(self, settings: Settings) -> None:
        from model import AudioFlamingo

        self.model = AudioFlamingo(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Task":
        return self.model.prepare(request)

    def predict(self, task: "Task") -> Reply:
        return self.model.answer(task)

    def stream(self, task: "Task") -> Pieces:
        return self.model.stream(task)

    def chat_models(self) -> dict[str, dict[str, Any]]:
        """Turns on OpenAI's /v1/chat/completions."""
        return {mode: {"think_mode": mode == "think"} for mode, offered in self.model.offered.items() if offered}
