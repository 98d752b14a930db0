"""Answers a question about images, with any `AutoModelForImageTextToText` model that has a chat template.

- `inputs` is `{image, text}`, `{images, text}` or `{messages}`. A raw image body takes its question from `?text=`.
- An image is a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file, as base64 or a data URL. Links are never opened.
- The server flattens a raw body before the handler sees it, so send transparent and 16-bit images as base64.
- `image`, `images` and `text` beside `messages` join the last user message.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from common.env import ModelSettings
from common.fields import field
from common.manifest import Quantization
from common.media import ImageSettings
from common.request import GenerationRequest


@dataclass(kw_only=True)
class Settings(ImageSettings, ModelSettings):
    quantization: Quantization | None = field(
        None,
        "bitsandbytes. Unset: endpoint.toml's, which is `auto`: 4-bit NF4 on a GPU, none on a CPU. "
        "A checkpoint that is already quantised loads as it is.",
    )
    max_images: int = field(16, "Most images in one item.", ge=1)
    shrink_megapixels: float = field(4.2, "A larger image is scaled down to this for the model.", ge=0.001, le=1e6)
    image_splitting: bool = field(True, "Let SmolVLM and Idefics read an image in tiles: more detail, more time.")


@dataclass(kw_only=True)
class Request(GenerationRequest):
    ignored: ClassVar = ("inputs",)  # See `bare_field`.

    image: Any = field(None, "The image.", media="image", bare=True)
    images: list[Any] | None = field(None, "Several images, in order.", media="image")
    text: str | None = field(
        None, "The question. Unset or blank: `Describe the image.`", aliases=("question", "prompt")
    )
    messages: list[Any] | None = field(
        None, "A conversation in the OpenAI chat form, with images as data URLs.", media="embedded"
    )
    temperature: float = 0.7
    min_p: float = field(
        0.1, "Sample only tokens at least this fraction as likely as the best.", ge=0, le=1, env="MIN_P"
    )

    @classmethod
    def bare_field(cls, value: Any, others: Mapping[str, Any]) -> str:
        """Beside images at the top level, text in `inputs` is the question, or is there only to get past the server."""
        if isinstance(value, str) and any(others.get(name) is not None for name in ("image", "images", "messages")):
            return "text" if value.strip() else "inputs"
        return "image"


class EndpointHandler(Endpoint):
    settings_type = Settings
    request_type = Request
    reply_keys: ClassVar = {"generated_text": "The answer, without the prompt.", **GENERATION_REPLY}

    def load(self, settings: Settings) -> None:
        from model import VisionChat

        self.model = VisionChat(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict(self, turn: Any) -> Reply:
        return self.model.chat.answer(turn)
