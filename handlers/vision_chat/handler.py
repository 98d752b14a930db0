"""Answers a question about images, with any `AutoModelForImageTextToText` model that has a chat template.

- `inputs` is `{image, text}`, `{images, text}` or `{messages}`. A raw image body takes its question from `?text=`.
- An image is a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file, as base64 or a data URL. Links are never opened.
- The server flattens a raw body before the handler sees it, so send transparent and 16-bit images as base64.
- `image`, `images` and `text` beside `messages` join the last user message.
- On the bundle's own server it also streams, and answers the `openai` client.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.chat_request import REPLY_PARTS
from common.endpoint import GENERATION_REPLY, Endpoint, Pieces, Reply
from interface import Request, Settings

if TYPE_CHECKING:
    from common.chat import Turn


class EndpointHandler(Endpoint[Settings, Request, "Turn"]):
    reply_keys: ClassVar = {"generated_text": "The answer, without the prompt.", **GENERATION_REPLY, **REPLY_PARTS}
    concurrent = True

    def load(self, settings: Settings) -> None:
        from model import VisionChat

        self.model = VisionChat(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Turn":
        return self.model.prepare(request)

    def predict(self, turn: "Turn") -> Reply:
        return self.model.chat.answer(turn)

    def stream(self, turn: "Turn") -> Pieces:
        return self.model.chat.stream(turn)

    def chat_models(self) -> dict[str, dict[str, Any]]:
        """Turns on OpenAI's /v1/chat/completions, with nothing for `model` to choose."""
        return {}
