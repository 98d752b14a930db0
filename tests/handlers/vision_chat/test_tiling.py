"""How many tiles a picture becomes, on the real processors with tiles of 64 pixels and a long side of 256."""

import pytest
import torch
import transformers
from PIL import Image

from support.media import sign
from support.vision_models import byte_tokenizer
from tiling import Tiling


@pytest.fixture(params=["Idefics3ImageProcessorPil", "SmolVLMImageProcessorPil"])
def processor(request):
    images = getattr(transformers, request.param)(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    return transformers.Idefics3Processor(images, byte_tokenizer(["<global-img>"]), image_seq_len=1)


def encode(processor, tiling, *sizes):
    images = [sign().resize(size) for size in sizes]
    for image in images:
        tiling.fit(image)
    return processor(text="<image>" * len(images), images=[images], return_tensors="pt")


@pytest.mark.parametrize(
    ("splitting", "tiles"),
    [("fit", [1, 1, 1, 3, 7, 13, 5]), (True, [17, 9, 17, 9, 13, 13, 5]), (False, [1] * 7)],
)
def test_tiles_by_size(processor, splitting, tiles):
    tiling = Tiling(processor, splitting)
    sizes = [(1, 1), (50, 25), (64, 64), (65, 30), (100, 150), (1000, 700), (4000, 40)]
    assert [encode(processor, tiling, size)["pixel_values"].shape[1] for size in sizes] == tiles


def test_each_picture_of_a_request_is_tiled_by_its_own_size_and_the_processor_stays_as_it_is(processor):
    tiling = Tiling(processor, "fit")
    before = processor.image_processor.to_dict()
    sizes = [(50, 25), (1000, 700), (65, 30)]
    together = encode(processor, tiling, *sizes)
    for key in ("input_ids", "pixel_values"):
        assert torch.equal(together[key], torch.cat([encode(processor, tiling, size)[key] for size in sizes], dim=1))
    assert processor.image_processor.to_dict() == before


@pytest.mark.parametrize("size", [(256, 128), (1024, 512), (768, 1024)])
def test_a_large_picture_reaches_the_model_as_the_processor_alone_gives_it(processor, size):
    alone = encode(processor, Tiling(processor, True), size)
    torch.testing.assert_close(dict(encode(processor, Tiling(processor, "fit"), size)), dict(alone), atol=0, rtol=0)


def test_a_checkpoint_that_does_not_tile_is_left_alone(processor):
    processor.image_processor.do_image_splitting = False
    image = Image.new("RGB", (999, 999))
    Tiling(processor, "fit").fit(image)
    assert processor.image_processor.do_resize and image.size == (999, 999)
