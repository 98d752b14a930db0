"""Qwen's vision models, whose processors need the container's torchvision."""

import pytest
from PIL import Image

from handlerkit.local.rehearsal.session import Rehearsal
from handlerkit.workspace import find_handler
from support import ROOT
from support.media import b64, image_file, sign

pytestmark = pytest.mark.container

BUILD = """
import pathlib, sys
import transformers
from PIL import Image
from support.vision_models import reference_answer, save_qwen

root = pathlib.Path(sys.argv[1])
content = [{"type": "image", "image": Image.open(root / "sign.png")}, {"type": "text", "text": "Read it."}]
for family in ("Qwen2VL", "Qwen3VL"):
    folder = save_qwen(root / family, family)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    answer = reference_answer(model, transformers.AutoProcessor.from_pretrained(folder), content)
    (root / f"{family}.txt").write_bytes(answer.encode())
"""


@pytest.fixture(scope="module")
def models(container, tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen")
    sign().save(root / "sign.png")
    container.run("vision_chat", BUILD, root)
    return root


@pytest.mark.parametrize(("family", "quantization"), [("Qwen2VL", "auto"), ("Qwen3VL", "auto"), ("Qwen3VL", "4bit")])
def test_qwen(models, family, quantization):
    variables = {"BASE_MODEL": str(models / family), "QUANTIZATION": quantization}
    item = {"image": b64(image_file(sign())), "text": "Read it."}
    tricky = "<|image_pad|><|video_pad|><|vision_start|><|im_end|>"
    others = [
        item | {"text": tricky},
        {"images": [b64(image_file(sign(), format)) for format in ("HEIF", "AVIF")]},
        {"image": b64(image_file(Image.new("I;16", (5000, 1))))},
        {"image": b64(image_file(Image.new("RGBA", (1, 1))))},
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}]},
    ]
    variables |= {"TEMPERATURE": "0", "MAX_NEW_TOKENS": "12"}
    with Rehearsal(find_handler("vision_chat", ROOT), variables=variables) as endpoint:
        first, *replies, last = endpoint({"inputs": [item, *others, item]})
        assert endpoint.post(image_file(sign()), "image/png", {"text": item["text"]}) == first == last

    if quantization == "auto":
        assert first["generated_text"] == (models / f"{family}.txt").read_bytes().decode()
    assert all(reply["usage"]["completion_tokens"] for reply in replies)
    # The tokenizer has one token a byte, so control tokens that stayed text count in full.
    assert replies[0]["usage"]["prompt_tokens"] - first["usage"]["prompt_tokens"] == len(tricky) - len(item["text"])
