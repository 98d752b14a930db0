"""The starters on the container's torch, and the detector, which needs its torchvision. test_handlers.py has chat."""

import io
import json
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from huggingface_hub import InferenceClient
from PIL import Image

from handlerkit.local.platform_server import create_app
from handlerkit.local.rehearsal.session import Rehearsal
from handlerkit.workspace import Handler
from handlerkit.workspace.packaged import TEMPLATES
from support import cli
from support.media import b64, image_file
from support.starters import close_to, example_file, fields, new_handler

pytestmark = [pytest.mark.container, pytest.mark.model]

DETR = "facebook/detr-resnet-50"
MODELS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "seq2seq": "google-t5/t5-small",
    "speech": "openai/whisper-tiny",
}
OTHER_STARTERS = {path.parent.name for path in TEMPLATES.glob("*/handler.py")} - {"starter", "pipeline"}
DETECT = """
import json, sys, transformers
print(json.dumps(transformers.pipeline("object-detection", sys.argv[1])(sys.argv[2])))
"""


@contextmanager
def client_of(endpoint):
    server = uvicorn.Server(uvicorn.Config(create_app(endpoint), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield InferenceClient(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=600)
        server.should_exit = True
        thread.join()


def test_object_detection(container, tmp_path):
    folder = new_handler(tmp_path / "work", DETR).folder
    path = tmp_path / "sign.png"
    path.write_bytes(example_file("object-detection"))
    sign, strip = b64(path.read_bytes()), b64(image_file(Image.new("RGB", (100, 2))))
    mirrored = Image.open(io.BytesIO(path.read_bytes())).transpose(Image.Transpose.FLIP_TOP_BOTTOM)

    with Rehearsal(Handler(folder)) as endpoint, client_of(endpoint) as client:
        found = fields(client.object_detection(path))
        _, _, in_a_batch = endpoint({"inputs": [b64(image_file(mirrored)), strip, sign]})

    expected = json.loads(container.run(str(folder), DETECT, DETR, path))
    assert found == close_to(expected) and in_a_batch == close_to(expected)
    assert "stop sign" in [each["label"] for each in found]


@pytest.mark.parametrize("starter", sorted(OTHER_STARTERS))
def test_the_lock_as_it_is_answers_the_examples(tmp_path, starter):
    folder = new_handler(tmp_path, MODELS[starter]).folder
    assert (folder / "handler.py").read_bytes() == (TEMPLATES / starter / "handler.py").read_bytes()

    result = cli("rehearse", folder)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "Using the private runtime" in result.stderr
