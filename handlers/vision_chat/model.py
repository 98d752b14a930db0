"""The vision model, and a request's images as it takes them."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from PIL import Image

from common.allowance import Allowance
from common.chat import Chat, Messages, Turn
from common.errors import Fault, Refusal
from common.generation.messages import Message, Picture, read_messages
from common.image import decode_image
from common.manifest import Manifest
from common.media_messages import decoded, join_last_user_message, media_in, require_short_text
from common.request import GenerationRequest
from common.sources import plan_stack
from interface import Request, Settings
from tiling import Tiling

MAX_ASPECT = 100  # Qwen's processors refuse an image that is over 200 times as long as it is wide.
WARM_UP_SIZE = (224, 56)  # Some processors scale up the long side and cut tiles, and a strip makes few of them.
DEFAULT_QUESTION = "Describe the image."


class VisionChat:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        if manifest.model is None:
            raise Fault("endpoint.toml has no [model] table.", "Add one that names the base.")
        model = dataclasses.replace(manifest.model, quantization=settings.quantization or manifest.model.quantization)
        self.settings = settings
        self.chat = Chat(model, plan_stack(model, repo, settings=settings), settings)
        self.tiling = Tiling(self.chat.processor, settings.image_splitting)
        # However many requests are prepared at once, their pixels take no more memory than the largest one's may.
        self._pixels = Allowance(settings.max_total_megapixels * 1e6)
        self._require_sight()
        self._warm_up()

    def prepare(self, request: Request) -> Turn:
        messages = read_conversation(request, self.settings)
        count = len(media_in(messages, Picture))
        megapixels = min(self.settings.shrink_megapixels, self.settings.max_total_megapixels / max(count, 1))

        def decode(warnings: list[str]) -> Messages:
            return decoded(messages, lambda picture: self._image_part(request, picture, megapixels, warnings))

        with self._pixels.take(
            count * megapixels * 1e6, lambda: request.require_time("Waiting for other requests' images")
        ):
            return self.chat.prepare(request, decode, request.min_p)

    def _image_part(self, request: Request, part: Picture, megapixels: float, warnings: list[str]) -> dict[str, Any]:
        most_pixels = math.ceil(megapixels * 1e6)
        image = decode_image(
            part.value,
            label=part.label,
            max_pixels=self.settings.max_pixels,
            max_bytes=self.settings.max_media_bytes,
            shrink_to=most_pixels,
            warnings=warnings,
            check_time=lambda: request.require_time(f"Decoding {part.label}", "Send fewer or smaller images."),
        )
        if megapixels < self.settings.shrink_megapixels and image.width * image.height >= most_pixels:
            warnings.append(
                f"Scaled {part.label} down to {megapixels:.3g} megapixels, its share of MAX_TOTAL_MEGAPIXELS."
            )
        if max(image.size) > MAX_ASPECT * min(image.size):
            warnings.append(f"Stretched the short side of {part.label}, which is too narrow for the model.")
            image.thumbnail((4096, 4096))
            least = math.ceil(max(image.size) / MAX_ASPECT)
            image = image.resize((max(image.width, least), max(image.height, least)))
        self.tiling.fit(image)
        return {"type": "image", "image": image}

    def _warm_up(self) -> None:
        """A model that loads but cannot answer should stop start-up. The second token is the first to use the cache."""
        content = [{"type": "image", "image": Image.new("RGB", WARM_UP_SIZE)}, {"type": "text", "text": "?"}]
        messages = [{"role": "user", "content": content}]
        self.chat.answer(self.chat.prepare(GenerationRequest(max_new_tokens=2), lambda _: messages))

    def _require_sight(self) -> None:
        """A text model's template leaves images out, and the model would then answer without having seen them."""
        parts = [{"type": "image"}, {"type": "text", "text": DEFAULT_QUESTION}]
        render = self.chat.processor.apply_chat_template
        try:
            seeing = render([{"role": "user", "content": parts}])
            blind = render([{"role": "user", "content": parts[1:]}])
        except TypeError:  # It joins strings, and was given a list.
            seeing = blind = ""
        if seeing == blind or str(parts) in seeing:
            raise self.chat.stack.plan.base.error(
                "has a chat template that does not place images.",
                "Save the processor with the model, as well as the tokenizer, "
                "or set BASE_MODEL to a vision chat model.",
            )


def read_conversation(request: Request, settings: Settings) -> list[Message]:
    """Every form of request as one list of messages, checked before any image is decoded."""
    _require_few_images(len(request.images or []), settings.max_images)
    messages = read_messages(request.messages or [], settings.max_message_parts, request.warnings)

    pictures = [Picture(each, f"images[{at}]") for at, each in enumerate(request.images or [])]
    if request.image is not None:
        pictures.insert(0, Picture(request.image, "image"))
    if not messages and not pictures:
        raise Refusal("image is missing.", 'Send {"inputs": {"image": BASE64, "text": ...}}, or images, or messages.')
    join_last_user_message(messages, pictures, request.text, DEFAULT_QUESTION)

    _require_few_images(len(media_in(messages, Picture)), settings.max_images)
    if request.messages:
        require_short_text(messages, settings.max_text_chars)
    return messages


def _require_few_images(count: int, most: int) -> None:
    if count > most:
        raise Refusal(f"There are {count:,} images; the limit is {most:,} (MAX_IMAGES).", "Send fewer.")
