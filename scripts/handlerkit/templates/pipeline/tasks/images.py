"""The tasks that look at an image."""

from PIL import Image

from common.errors import Refusal
from common.image import decode_image
from common.media import Decoded
from common.stack import Stack
from interface import ImageClassification, ImageRequest, ObjectDetection, Settings
from tasks import Item, Task

MAX_ASPECT = 50  # Processors scale the shorter side up, which makes a sliver huge, or the longer down, to nothing.


class ImageTask(Task):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__(stack, settings, image_processor=getattr(stack.processor, "image_processor", stack.processor))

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


class Classifier(ImageTask):
    def sample(self) -> ImageClassification:
        return ImageClassification(image=Image.new("RGB", (64, 64)))

    def prepare(self, request: ImageClassification) -> Item:
        image, _ = self.decode(request)
        return Item(request, image.get, {"top_k": request.top_k, "function_to_apply": request.function_to_apply})


class Detector(ImageTask):
    def sample(self) -> ObjectDetection:
        return ObjectDetection(image=Image.new("RGB", (64, 64)))

    def prepare(self, request: ObjectDetection) -> Item:
        image, size = self.decode(request)
        return Item(request, image.get, {"threshold": request.threshold}, shape=size)
