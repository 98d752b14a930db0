"""How many tiles SmolVLM and Idefics3 cut a picture into. Each tile is a pass of the vision model."""

from typing import Any, Literal

from PIL import Image


class Tiling:
    """Sets up the image processor once, at start-up, so that no request changes it.

    Left alone, it scales every picture to one long side, up as well as down, and then cuts it. That reads best. With
    that step off, it only rounds each picture up to whole tiles. `fit` then does the scaling down.
    """

    def __init__(self, processor: Any, splitting: bool | Literal["fit"]) -> None:
        self._longest_side: int | None = None
        images = getattr(processor, "image_processor", None)
        if images is None or splitting is True or not getattr(images, "do_image_splitting", False):
            return
        if splitting is False:
            images.do_image_splitting = False
        elif hasattr(images, "resize_for_vision_encoder") and images.do_resize:
            self._longest_side = images.size.get("longest_edge")
            images.do_resize = self._longest_side is None

    def fit(self, image: Image.Image) -> None:
        if self._longest_side:
            image.thumbnail((self._longest_side, self._longest_side), Image.Resampling.LANCZOS, reducing_gap=None)
