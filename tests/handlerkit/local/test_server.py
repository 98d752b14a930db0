import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import jsonschema
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from handlerkit.cli import main
from support import write_files
from support.media import image_file
from support.serving import PARROT, PLAIN, eventually, serving

pytestmark = pytest.mark.slow

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("plain"), files=PLAIN) as server:
        yield server


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("parrot"), files=PARROT) as server:
        yield server


def ask(server, inputs="hi"):
    return httpx2.post(server.url, json={"inputs": inputs}, timeout=60)


def test_it_listens_on_loopback_and_a_browser_gets_the_health_route_too(plain):
    assert plain.url.startswith("http://127.0.0.1:")
    for path in ("/", "/health"):
        assert httpx2.get(plain.url + path, headers={"Accept": "text/html"}).text == "Ok"


def test_the_host_guard_is_on_without_any_flag(plain):
    def send(headers):
        return httpx2.post(plain.url, json={"inputs": "hi"}, headers=headers)

    refused = send({"Host": "dev.example"})
    assert refused.status_code == 403 and "--allow-host" in refused.json()["error"]
    assert send({"Origin": "http://dev.example"}).status_code == 403
    assert send({"Origin": plain.url}).status_code == 200


@pytest.mark.parametrize("path", ["/", "/predict"])
def test_a_query_string_arrives_half_converted(plain, path):
    reply = httpx2.post(f"{plain.url}{path}?n=3&t=0.5&on=true", json={"inputs": "සිංහල"}).json()

    assert reply["got"] == {"inputs": "සිංහල", "parameters": {"n": 3, "t": "0.5", "on": True}}


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b'{"text": "hi"}', JSON, '"inputs"'),
        (b'{"inputs": ', JSON, "not valid JSON"),
        (b'{"inputs": "hi"}', {}, "not supported"),
        (b'{"inputs": "hi"}', {"Content-Type": "application/json; charset=utf-8"}, "not supported"),
        (b'{"inputs": "hi"}', JSON | {"Accept": "application/json, */*"}, "Accept"),
        (b"ID3", {"Content-Type": "audio/mp3"}, "not supported"),
        (b"no image", {"Content-Type": "image/png"}, "not an image"),
        (b'{"inputs": "raise"}', JSON, "no such thing"),
        (b'{"inputs": "die"}', JSON, "exit code 3"),
    ],
)
def test_every_failure_is_a_400_and_the_next_request_works(plain, body, headers, message):
    response = httpx2.post(plain.url, content=body, headers=headers, timeout=60)

    assert response.status_code == 400
    assert message in response.json()["error"]
    assert ask(plain).status_code == 200


def test_raw_media_bodies(plain):
    picture = image_file(Image.new("L", (3, 2)))

    assert httpx2.post(plain.url, content=picture, headers={"Content-Type": "image/png"}).json() == {"size": [3, 2]}
    assert httpx2.post(plain.url, content=b"RIFF", headers={"Content-Type": "audio/wav"}).json() == {"bytes": 4}


def test_calls_queue_one_at_a_time_while_health_and_metrics_answer(plain):
    with ThreadPoolExecutor(3) as pool, httpx2.Client() as client:
        calls = [pool.submit(ask, plain, {"sleep": seconds}) for seconds in (1.2, 1.1, 1.0)]
        eventually(lambda: client.get(f"{plain.url}/metrics").text == "inf_batch_current_size 1\ninf_queue_size 2\n")

    assert [call.result().json()["got"]["inputs"]["sleep"] for call in calls] == [1.2, 1.1, 1.0]


def test_the_log_holds_no_request_content(plain):
    httpx2.post(f"{plain.url}/?text=private-query", json={"inputs": "private-body"})

    assert "Answered a request" in plain.log
    assert "private" not in plain.log


def test_the_hub_client_works(parrot):
    client = InferenceClient(parrot.url, token="unused")

    assert client.text_generation("Polly") == "Polly"


def test_openapi_describes_real_requests_and_replies(parrot):
    document = httpx2.get(f"{parrot.url}/openapi.json").json()
    request, response = (
        jsonschema.Draft202012Validator(document | {"$ref": f"#/components/schemas/{name}"})
        for name in ("Request", "Response")
    )
    examples = document["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]["examples"]

    assert list(examples) == ["1-hello", "2-loud", "3-batch"]
    for example in examples.values():
        request.validate(example["value"])
        response.validate(httpx2.post(parrot.url, json=example["value"]).json())
    for wrong in ({"text": "hi"}, {"inputs": []}, {"inputs": "hi", "parameters": {"times": 6}}):
        assert not request.is_valid(wrong)
        assert httpx2.post(parrot.url, json=wrong).status_code == 400


def test_a_plain_handler_has_openapi_too(plain):
    schemas = httpx2.get(f"{plain.url}/openapi.json").json()["components"]["schemas"]

    assert schemas["Request"]["required"] == ["inputs"]


def test_reload_follows_edits_and_outlives_broken_ones(tmp_path):
    with serving(tmp_path, "--reload", files=PLAIN) as server:
        source = tmp_path / "handler.py"
        good = source.read_text()

        source.write_text(good + "\ndef broken(:\n")
        assert "syntax" in eventually(lambda: ask(server).json().get("error"))
        assert ask(server).status_code == 503

        source.write_text("import words\n" + good.replace('"v1"', "words.WORD"))
        eventually(lambda: "No module named 'words'" in ask(server).text)
        (tmp_path / "words.py").write_text("WORD = 'v2'")
        eventually(lambda: ask(server).json().get("generated_text") == "v2")

        (tmp_path / "endpoint.toml").write_text("summary = ")
        eventually(lambda: "not valid TOML" in ask(server).text)
        (tmp_path / "endpoint.toml").unlink()
        eventually(lambda: ask(server).status_code == 200)


def test_reload_follows_common_and_may_start_broken_or_lose_its_folder(tmp_path):
    handler = "from common.words import WORD\nEndpointHandler = lambda path: lambda data: WORD"
    write_files(tmp_path, {"common/__init__.py": "", "common/words.py": "", "handlers/a/handler.py": handler})

    with serving(tmp_path / "handlers/a", "--reload") as server:
        assert ask(server).status_code == 503
        (tmp_path / "common/words.py").write_text("WORD = 'mended'")
        eventually(lambda: ask(server).json() == "mended")

        (tmp_path / "handlers/a").rename(tmp_path / "away")
        eventually(lambda: "has no handler.py" in ask(server).text)
        (tmp_path / "away").rename(tmp_path / "handlers/a")
        eventually(lambda: ask(server).json() == "mended")


def test_an_edit_frees_a_request_that_is_stuck_in_the_old_code(tmp_path):
    with serving(tmp_path, "--reload", files=PLAIN) as server, ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(ask, server, {"sleep": 600})
        eventually(lambda: "size 1" in httpx2.get(f"{server.url}/metrics").text)
        (tmp_path / "handler.py").write_text("EndpointHandler = lambda path: lambda data: 'freed'")

        assert stuck.result().json() == "freed"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("options", [[], ["--reload"]])
def test_it_stops_cleanly_in_mid_request(tmp_path, stop, options):
    (temporary := tmp_path / "tmp").mkdir()
    environ = os.environ | {"TMPDIR": str(temporary)}
    with serving(tmp_path / "h", *options, files=PLAIN, env=environ) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(ask, server, {"sleep": 600})
        eventually(lambda: "size 1" in httpx2.get(f"{server.url}/metrics").text)
        server.process.send_signal(stop)

        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
    assert list(temporary.iterdir()) == []


def test_a_port_in_use_is_reported_before_the_model_loads(tmp_path, capfd):
    write_files(tmp_path, {"handler.py": "raise SystemError('loaded')"})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 1

    log = capfd.readouterr().err
    assert "--port" in log
    assert "loaded" not in log


def test_without_reload_a_handler_that_does_not_start_ends_the_command(tmp_path, capfd):
    write_files(tmp_path, {"handler.py": "raise OSError('no weights')"})
    code = main(["serve", str(tmp_path), "--port", "0"])

    out, log = capfd.readouterr()
    assert (code, out) == (1, "")
    assert "did not start: no weights" in log


def test_a_broken_example_is_left_out(tmp_path):
    examples = {"examples/bad.json": "{", "examples/good.json": json.dumps({"inputs": 1})}
    with serving(tmp_path, files=PLAIN | examples) as server:
        assert httpx2.get(f"{server.url}/playground/handler.json").json()["examples"] == [["good", {"inputs": 1}]]
        assert "bad.json" in server.log
