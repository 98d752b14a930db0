"""What the handler reads at start-up, and what a request may hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from common.chat_request import ReplyRequest
from common.env import EngineSettings
from common.fields import field
from common.manifest import Quantization
from common.media import ImageSettings


@dataclass(kw_only=True)
class Settings(ImageSettings, EngineSettings):
    quantization: Quantization | None = field(
        None,
        "bitsandbytes. Unset: endpoint.toml's, which is `auto`: 4-bit NF4 on a GPU, none on a CPU. "
        "A checkpoint that is already quantised loads as it is.",
    )
    max_images: int = field(16, "Most images in one item.", ge=1)
    max_message_parts: int = field(10_000, "Most messages and parts of messages, together, in one item.", ge=2)
    shrink_megapixels: float = field(
        16.8, "A larger image is scaled down to this, which is as much as Qwen3-VL reads.", ge=0.001, le=1e6
    )
    max_total_megapixels: float = field(
        67.2, "What the model reads of one item's images together. Each has an equal share.", ge=0.001, le=1e6
    )
    image_splitting: bool | Literal["fit"] = field(
        True,
        "How SmolVLM and Idefics tile an image. True: as the processor does, which scales a small image up. "
        "`fit`: only as far as it has pixels, which is faster and misreads more. False: one tile.",
    )


@dataclass(kw_only=True)
class Request(ReplyRequest):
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
        has_images = any(others.get(name) is not None for name in ("image", "images", "messages"))
        if not has_images or not isinstance(value, str):
            return "image"
        if value.strip():
            return "text"
        return "inputs"
