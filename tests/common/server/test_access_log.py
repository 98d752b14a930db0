"""Request ids and the access log, as a server's process writes them."""

import os
import re
import textwrap

import httpx2
import openai
import pytest

from support.serving import eventually, serving

pytestmark = pytest.mark.slow

KEY, PRIVATE = "the-servers-key", "PRIVATE"
HANDLER = textwrap.dedent(
    """
    import logging, time
    from dataclasses import dataclass

    from common import request
    from common.endpoint import Endpoint
    from common.fields import field

    logging.basicConfig()

    @dataclass(kw_only=True)
    class Request(request.Request):
        messages: list = field(help="The conversation.")

    class EndpointHandler(Endpoint):
        request_type = Request

        def load(self, settings):
            pass

        def chat_models(self):
            return {}

        def predict(self, request):
            return {"generated_text": "".join(self.stream(request))}

        def stream(self, request):
            yield "Hi"
            said = request.messages[0]["content"]
            while said == "wait":
                request.require_time("Waiting")
                time.sleep(0.01)
            if said.startswith("bug"):
                logging.getLogger("mine").warning("About to fail, %d%% sure", 100)
                raise KeyError(said)
    """
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files, environ = {"handler.py": HANDLER, "endpoint.toml": ""}, os.environ | {"API_KEY": KEY}
    with (
        serving(tmp_path_factory.mktemp("logged"), "--server", "handlerkit", files=files, env=environ) as server,
        httpx2.Client(base_url=server.url, headers={"X-API-Key": KEY}, verify=False) as server.client,
    ):
        yield server


def body(text, **more):
    return {"inputs": {"messages": [{"role": "user", "content": text}]}, **more}


def logged(server, request_id):
    """The method, route, status and outcome in the request's one line."""
    pattern = rf"(?m)\[{re.escape(request_id)}\] 127\.0\.0\.1 (.*) \d+ ms$"
    (line,) = eventually(lambda: re.findall(pattern, server.log))
    return line


@pytest.mark.parametrize(
    ("method", "path", "options", "line"),
    [
        ("POST", "/", {"json": body(PRIVATE)}, "POST / 200 answered"),
        ("POST", "/predict", {"json": body(PRIVATE, stream=True)}, "POST /predict 200 answered"),
        ("POST", "/", {"json": body(f"bug {PRIVATE}")}, "POST / 500 failed"),
        ("POST", "/", {"json": body(f"bug {PRIVATE}", stream=True)}, "POST / 200 failed"),
        ("POST", f"/?text={PRIVATE}", {"json": {"inputs": {}}}, "POST / 400 refused"),
        ("POST", "/v1/chat/completions", {"headers": {"X-API-Key": PRIVATE}}, "POST /v1/chat/completions 401 -"),
        ("POST", "/", {"headers": {"Origin": f"http://{PRIVATE}.example"}}, "POST / 403 -"),
        ("GET", f"/{PRIVATE}%0Aforged", {}, "GET - 404 -"),
        ("GET", f"/v1/models/{PRIVATE}", {}, "GET /v1/models/{name:path} 404 -"),
    ],
)
def test_every_reply_has_an_id_and_one_line_without_content(server, method, path, options, line):
    response = server.client.request(method, path, **options)
    assert logged(server, response.headers["x-request-id"]) == line
    assert PRIVATE not in server.log and KEY not in server.log


@pytest.mark.parametrize("sent", [b"", b"two words", b"a]b", b"%s", b"\xc3\xa9", b"tab\there", b"x" * 129])
def test_an_id_that_is_not_safe_is_replaced(server, sent):
    response = server.client.get("/info", headers={"X-Request-Id": sent})
    assert re.fullmatch("req_[0-9a-f]{32}", response.headers["x-request-id"])


def test_the_openai_client_shows_the_id_that_the_handlers_errors_carry(server):
    create = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0).chat.completions.create
    (model,) = server.client.get("/v1/models").json()["data"]
    reply = create(model=model["id"], **body("Hi")["inputs"], extra_headers={"X-Request-Id": "job-7:a.b"})
    assert reply._request_id == "job-7:a.b"

    with pytest.raises(openai.InternalServerError) as raised:
        create(model=model["id"], **body("bug")["inputs"])
    mark = f"[{raised.value.request_id}]"
    assert f"{mark} The request failed." in server.log and f"{mark} About to fail, 100% sure" in server.log


def test_a_stream_whose_client_left_is_logged_as_abandoned(server):
    with server.client.stream("POST", "/", json=body("wait", stream=True)) as response:
        pass
    assert logged(server, response.headers["x-request-id"]) == "POST / 200 abandoned"


def test_a_poll_is_logged_only_when_its_status_changes(server):
    for _ in range(3):
        for path in ("/health", "/live", "/metrics", "/playground/status.json"):
            assert server.client.get(path).status_code == 200
    refused = server.client.get("/metrics", headers={"X-API-Key": "wrong"})
    assert logged(server, refused.headers["x-request-id"]) == "GET /metrics 401 -"
    assert [server.log.count(f"GET {route} 200") for route in ("/health", "/live", "/metrics", "-")] == [1, 1, 1, 0]


def test_liveness_answers_a_probe_by_any_name(server):
    statuses = [server.client.get(path, headers={"Host": "pod.example"}).status_code for path in ("/live", "/info")]
    assert statuses == [200, 403]
