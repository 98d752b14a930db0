"""Replies other than a dict, over HTTP, from the server's process and from the private runtime."""

import base64
import io
import os

import httpx2
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from support.serving import eventually, serving

HANDLER = """
from dataclasses import dataclass
from PIL import Image
from common import request
from common.endpoint import Endpoint
from common.fields import field, show

@dataclass(kw_only=True)
class Request(request.Request):
    refuses_stream = True
    kind: str = field(help="What to reply with.", bare=True)
    width: int = 3

class EndpointHandler(Endpoint):
    request_type = Request

    def load(self, settings):
        pass

    def predict(self, request):
        if request.kind.startswith("warn"):
            request.warnings.append(f"The model's reply to {show(request.kind)} is made up.")
        if request.kind.startswith("crash"):
            raise KeyError(request.kind)
        picture = Image.new("RGBA", (request.width, 2), (9, 8, 7, 6))
        return {"list": [{"a": 1}], "number": 0.5, "string": "text"}.get(request.kind, picture)
"""


@pytest.fixture(scope="module", params=["host", "private"])
def server(request, tmp_path_factory):
    files = {"handler.py": HANDLER, "endpoint.toml": "", "runtime.lock": "# format: 1\n"}
    variables = {"HANDLER_RUNTIME": request.param, "HANDLER_CACHE": str(tmp_path_factory.mktemp("cache"))}
    with serving(tmp_path_factory.mktemp("draws"), files=files, env=os.environ | variables) as running:
        assert ("Using the private runtime" in running.log) == (request.param == "private")
        yield running


def post(server, inputs, accept="*/*", **fields):
    return httpx2.post(server.url, json={"inputs": inputs, **fields}, headers={"Accept": accept}, timeout=60)


def test_nothing_is_added(server):
    assert post(server, "list").json() == [{"a": 1}]
    assert post(server, ["number", "string"]).json() == [0.5, "text"]


def test_text_to_image_gets_the_picture(server):
    picture = InferenceClient(server.url).text_to_image("a dot", width=5)
    assert (picture.format, picture.size, picture.getpixel((0, 0))) == ("PNG", (5, 2), (9, 8, 7, 6))


def test_the_picture_has_the_bytes_that_the_platform_sends(server):
    png = io.BytesIO()
    Image.new("RGBA", (3, 2), (9, 8, 7, 6)).save(png, format="PNG")
    response = post(server, "a dot", "image/png")
    assert (response.headers["content-type"], response.content) == ("image/png", png.getvalue())
    assert base64.b64decode(post(server, "a dot").json()) == png.getvalue()
    assert Image.open(io.BytesIO(post(server, "a dot", "image/tiff").content)).format == "TIFF"


@pytest.mark.parametrize(
    ("inputs", "accept"),
    [("string", "image/png"), (["a dot"], "image/png"), ("a dot", "image/jpg"), ("a dot", "image/jpeg")],
)
def test_what_the_platform_cannot_encode_is_a_400(server, inputs, accept):
    response = post(server, inputs, accept)
    assert response.status_code == 400 and accept in response.json()["error"]


def test_a_warning_refuses_the_request_and_no_log_has_its_text(server):
    warned, misspelt = post(server, "warn hunter2"), post(server, "number", widths=1)
    assert (warned.status_code, misspelt.status_code) == (400, 400)
    assert "is made up" in warned.json()["error"] and "'width'" in misspelt.json()["error"]
    assert "hunter2" in post(server, "crash hunter2").json()["error"]
    eventually(lambda: "KeyError" in server.log)
    assert "hunter2" not in server.log


def test_a_streaming_client_is_told_why_not(server):
    with pytest.raises(Exception, match="cannot stream"):
        list(InferenceClient(server.url).text_generation("string", stream=True))
