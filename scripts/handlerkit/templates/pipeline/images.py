"""The tasks that look at an image, on transformers' pipeline."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import transformers
from PIL import Image

from common.errors import Refusal
from common.image import decode_image
from common.media import Decoded
from common.one_pass import in_batches, require_time_for_any
from common.request import Request
from common.stack import Stack
from interface import TASK, ImageClassification, ImageRequest, ObjectDetection, Settings

MAX_ASPECT = 50  # Processors scale the shorter side up, which makes a sliver huge, or the longer down, to nothing.


@dataclass
class Item:
    request: Request
    image: Decoded[Image.Image]
    options: dict[str, Any]  # The pipeline's.
    size: tuple[int, int] | None = None  # Set where images that differ in it cannot be padded alike.
    length = 0

    @property
    def kind(self) -> Hashable:
        return repr(self.options), self.size


class ImageTask:
    def __init__(self, stack: Stack, settings: Settings) -> None:
        parts = {"image_processor": getattr(stack.processor, "image_processor", stack.processor)}
        if not getattr(stack.model, "hf_device_map", None):
            parts["device"] = stack.model.device  # Or the pipeline would move it.
        self.pipeline = transformers.pipeline(TASK, model=stack.model, **parts)
        self.settings = settings
        self.pipeline(Image.new("RGB", (64, 64)))  # So that a model that cannot do the task stops the start.

    def decode(self, request: ImageRequest) -> tuple[Decoded[Image.Image], tuple[int, int]]:
        """The image and its size."""

        def read() -> Image.Image:
            return decode_image(
                request.image,
                max_pixels=self.settings.max_pixels,
                max_bytes=self.settings.max_media_bytes,
                check_time=lambda: request.require_time("Decoding the images"),
            )

        image = read()
        if max(image.size) > MAX_ASPECT * min(image.size):
            problem = f"image is {image.width} by {image.height}; one side may be at most {MAX_ASPECT} times the other."
            raise Refusal(problem, "Crop it.", kind="bad-shape")
        return Decoded(image, 4 * image.width * image.height, read), image.size

    def answer(self, items: list[Item]) -> list[Any]:
        return in_batches(items, self._run, self.settings.batch_size)

    def _run(self, items: list[Item]) -> list[Any]:
        require_time_for_any((item.request for item in items), "Running the model")
        images = (item.image.get() for item in items)  # One at a time, since a decoded image may be large.
        return list(self.pipeline(images, batch_size=self.settings.batch_size, **items[0].options))


class Classifier(ImageTask):
    def prepare(self, request: ImageClassification) -> Item:
        image, _ = self.decode(request)
        return Item(request, image, {"top_k": request.top_k, "function_to_apply": request.function_to_apply})


class Detector(ImageTask):
    def prepare(self, request: ObjectDetection) -> Item:
        image, size = self.decode(request)
        return Item(request, image, {"threshold": request.threshold}, size)
