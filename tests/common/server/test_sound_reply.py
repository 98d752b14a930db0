"""A handler that returns a sound file's bytes."""

import base64
import io
import json
import wave

import av
import pytest
from huggingface_hub import InferenceClient

from common.hosting.worker import sound_type
from handlerkit.errors import RequestFailed
from handlerkit.local import LocalEndpoint
from handlerkit.workspace import Handler
from support import ROOT, cli, import_file, write_files
from support.own_server import own_server

SPEAKER = """
import io, wave
from dataclasses import dataclass
from common import request
from common.endpoint import Endpoint
from common.fields import field

@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="Its bytes are the samples.", bare=True)

class EndpointHandler(Endpoint):
    request_type = Request
    adds_warnings = False

    def load(self, settings):
        pass

    def predict(self, request):
        file = io.BytesIO()
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 1, 8000, 0, "NONE", ""))
            wav.writeframes(request.text.encode())
        others = {"keyed": {"audio": file.getvalue()}, "bare": b"samples", "text": "No sound."}
        return others.get(request.text, file.getvalue())
"""
FILES = {"handler.py": SPEAKER, "runtime.lock": "# format: 1\n", "endpoint.toml": 'deploy.server = "handlerkit"'}


def said(file):
    with wave.open(io.BytesIO(base64.b64decode(file) if isinstance(file, str) else file)) as wav:
        return wav.readframes(100).decode()


@pytest.fixture(scope="module", params=["host", "private"])
def server(request, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("speaker"), FILES)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HANDLER_RUNTIME": request.param, "HANDLER_CACHE": folder, "PYTHONPATH": ROOT}.items():
            patch.setenv(name, str(value))
        handler = import_file(folder / "handler.py").EndpointHandler(str(folder))
    with own_server(handler) as server:
        yield server
    if request.param == "private":
        handler.__handlerkit__.child.close()


def ask(server, text, accept):
    return server.client.post("/", json={"inputs": text}, headers={"Accept": accept})


def test_text_to_speech_gets_the_file(server):
    assert said(InferenceClient(server.url).text_to_speech("Hello")) == "Hello"


@pytest.mark.parametrize("accept", ["", "*/*", "audio/*", "audio/x-wav", "audio/flac, Audio/WAV;q=0.5"])
def test_the_type_is_that_of_the_bytes(server, accept):
    response = ask(server, "Hello", accept)
    assert (response.headers["content-type"], said(response.content)) == ("audio/wav", "Hello")


def test_in_json_it_is_base64(server):
    assert said(ask(server, "Hello", "application/json, text/plain, */*").json()) == "Hello"
    one, keyed = server.post(["One", "keyed"]).json()
    assert (said(one), said(keyed["audio"])) == ("One", "keyed")


@pytest.mark.parametrize(
    ("text", "accept", "status", "told"),
    [
        ("Hello", "audio/flac", 400, "replied with audio/wav"),
        ("text", "audio/wav", 400, "did not reply with one sound"),
        ("bare", "*/*", 500, "not a whole sound file"),
    ],
)
def test_what_cannot_be_sent_as_asked_is_an_error(server, text, accept, status, told):
    response = ask(server, text, accept)
    assert response.status_code == status and told in response.json()["error"]


@pytest.mark.parametrize(
    ("container", "codec", "name"),
    [
        ("flac", "flac", "flac"),
        ("mp3", "mp3", "mpeg"),
        ("ogg", "libopus", "ogg"),
        ("webm", "libopus", "webm"),
        ("ipod", "aac", "m4a"),
    ],
)
def test_what_ffmpeg_writes_is_known(container, codec, name):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame("s16", "mono", 4800)
        frame.sample_rate = 48_000
        output.mux([*stream.encode(frame), *stream.encode(None)])
    assert sound_type(file.getvalue()) == f"audio/{name}"


@pytest.mark.parametrize("runtime", ["host", "private"])
def test_the_platforms_rules_refuse_it_and_name_the_fix(tmp_path, runtime):
    handler = Handler(write_files(tmp_path / "speaker", FILES))
    variables = {"HANDLER_RUNTIME": runtime, "HANDLER_CACHE": str(tmp_path / "cache")}
    with LocalEndpoint(handler, variables=variables, as_platform=True) as endpoint:
        for text in ("Hello", "keyed"):
            with pytest.raises(RequestFailed, match='Set server = "handlerkit"'):
                endpoint({"inputs": text})


def test_run_saves_it(tmp_path):
    folder = write_files(tmp_path / "speaker", FILES)
    done = cli("run", folder, "-", "--save-audio", f"{tmp_path}/out/", stdin='{"inputs": ["One", "keyed", "text"]}')
    files = [tmp_path / f"out/reply-{index}.wav" for index in (0, 1)]
    assert json.loads(done.stdout) == [*({"audio_file": str(file)} for file in files), "No sound."]
    assert [said(file.read_bytes()) for file in files] == ["One", "keyed"]
