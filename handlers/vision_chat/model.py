"""The vision model, and a request's images as it takes them."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from PIL import Image

from common.chat import Chat, Messages, Turn
from common.errors import Fault
from common.generation.messages import Message, Picture
from common.image import decode_image
from common.manifest import Manifest
from common.request import GenerationRequest
from common.sources import plan_stack
from conversation import DEFAULT_QUESTION, read_conversation
from interface import Request, Settings

MAX_ASPECT = 100  # Qwen's processors refuse an image that is over 200 times as long as it is wide.
WARM_UP_SIZE = (224, 56)  # Some processors scale up the long side and cut tiles, and a strip makes few of them.


class VisionChat:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        if manifest.model is None:
            raise Fault("endpoint.toml has no [model] table.", "Add one that names the base.")
        model = dataclasses.replace(manifest.model, quantization=settings.quantization or manifest.model.quantization)
        self.settings = settings
        self.chat = Chat(model, plan_stack(model, repo, settings=settings))
        images = getattr(self.chat.processor, "image_processor", None)
        if images and not settings.image_splitting and hasattr(images, "do_image_splitting"):
            images.do_image_splitting = False
        self._require_sight()
        self._warm_up()

    def prepare(self, request: Request) -> Turn:
        messages = read_conversation(request, self.settings)
        return self.chat.prepare(request, lambda warnings: self._decode(request, messages, warnings), request.min_p)

    def _decode(self, request: Request, messages: list[Message], warnings: list[str]) -> Messages:
        decoded = []
        for message in messages:
            content = [self._part(request, part, warnings) for part in message.parts]
            decoded.append({"role": message.role, "content": content})
        return decoded

    def _part(self, request: Request, part: str | Picture, warnings: list[str]) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        image = decode_image(
            part.value,
            label=part.label,
            max_pixels=self.settings.max_pixels,
            max_bytes=self.settings.max_media_bytes,
            shrink_to=round(self.settings.shrink_megapixels * 1e6),
            warnings=warnings,
            check_time=lambda: request.require_time(f"Decoding {part.label}", "Send fewer or smaller images."),
        )
        if max(image.size) > MAX_ASPECT * min(image.size):
            warnings.append(f"Stretched the short side of {part.label}, which is too narrow for the model.")
            image.thumbnail((4096, 4096))
            least = math.ceil(max(image.size) / MAX_ASPECT)
            image = image.resize((max(image.width, least), max(image.height, least)))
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
