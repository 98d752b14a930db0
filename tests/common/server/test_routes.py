"""The platform's routes under our own server: bodies, replies, statuses, the key, health and metrics."""

import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import numpy
import pytest
from PIL import Image

from common.engines.meter import METERS, Meter
from common.errors import Fault, Refusal
from support.own_server import own_server

RAISES = {
    "refusal": Refusal("No.", "Ask nicely.", kind="rude"),
    "value": ValueError("bad input"),
    "fault": Fault("A file is damaged.", "Replace it."),
    "bug": KeyError("lost"),
    "exit": SystemExit(3),
}
RETURNS = {
    "array": numpy.array([1.5, numpy.nan]),
    "huge": 2**70,
    "half": "\ud800",
    "bytes": b"raw",
    "picture": Image.new("RGB", (3, 2)),
    "error": {"error": "returned"},
    "usage": {"usage": {"prompt_tokens": 5, "completion_tokens": 7}},
}


class HandWritten:
    def __init__(self):
        self.go = threading.Event()

    def __call__(self, data):
        inputs = data["inputs"] if isinstance(data, dict) else None
        if isinstance(inputs, bytes):
            return {"bytes": len(inputs)}
        if isinstance(inputs, Image.Image):
            return {"mode": inputs.mode, "size": inputs.size}
        if inputs == "wait":
            self.go.wait(60)
        if isinstance(inputs, str) and inputs in RAISES:
            raise RAISES[inputs]
        if isinstance(inputs, str) and inputs in RETURNS:
            return RETURNS[inputs]
        return data


@pytest.fixture(scope="module")
def server():
    with own_server(HandWritten(), max_body_bytes=200_000) as running:
        yield running


def png():
    file = io.BytesIO()
    Image.new("LA", (4, 5)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("path", "content_type", "body", "reply"),
    [
        ("/", "application/json", b'{"inputs": null, "more": 1}', {"inputs": None, "more": 1}),
        ("/predict", "application/json; charset=utf-8", b'["inputs"]', ["inputs"]),
        (
            "/?a=1&b=true&c=x",
            "application/json",
            b'{"inputs":1}',
            {"inputs": 1, "parameters": {"a": 1, "b": True, "c": "x"}},
        ),
        ("/", "application/json", b'{"inputs": 1, "stream": "sideways"}', {"inputs": 1, "stream": "sideways"}),
        ("/", "audio/mp3", b"x" * 100_000, {"bytes": 100_000}),
        ("/", "image/png", png(), {"mode": "RGB", "size": [4, 5]}),
    ],
    ids=["json", "list", "query", "own-field", "audio", "image"],
)
def test_a_hand_written_handler_gets_what_the_platform_gives_it(server, path, content_type, body, reply):
    headers = {"Content-Type": content_type, "Accept": "application/json, text/plain, */*"}
    assert server.client.post(path, content=body, headers=headers).json() == reply


@pytest.mark.parametrize(
    ("inputs", "reply"), [("array", [1.5, None]), ("huge", 2**70), ("half", "\ud800"), ("error", RETURNS["error"])]
)
def test_a_reply_is_sent_as_the_platform_sends_it(server, inputs, reply):
    response = server.post(inputs)
    assert (response.status_code, response.json()) == (200, reply)


def test_an_image_reply_follows_accept(server):
    response = server.client.post("/", json={"inputs": "picture"}, headers={"Accept": "image/jpeg"})
    assert Image.open(io.BytesIO(response.content)).format == "JPEG"
    assert server.post("picture").json().startswith("iVBOR")


@pytest.mark.parametrize(
    ("inputs", "status", "kind"),
    [
        ("refusal", 400, "rude"),
        ("value", 400, "refusal"),
        ("fault", 500, "error"),
        ("bug", 500, "bug"),
        ("exit", 500, "bug"),
        ("bytes", 500, "bad-reply"),
        ("x" * 200_000, 413, "too-large"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_each_failure_has_its_status_and_the_next_request_works(server, inputs, status, kind):
    response = server.client.post("/", json={"inputs": inputs}, headers={"X-Handlerkit-Debug": "1"})
    assert (response.status_code, response.json()["kind"]) == (status, kind)
    assert response.json().keys() == {"error", "kind"}  # Only `serve` names files.
    assert server.post("fine").status_code == server.client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("path", "content_type", "body"),
    [
        ("/", "application/json", b"{"),
        ("/", "application/json", b"{}"),
        ("/", "text/plain", b'{"inputs": 1}'),
        ("/", "image/png", b"no"),
        ("/?n=\u00bd", "application/json", b'{"inputs": 1}'),
        ("/?n=" + "9" * 5000, "application/json", b'{"inputs": 1}'),
    ],
    ids=["syntax", "no-inputs", "type", "image", "fraction", "digits"],
)
def test_a_body_that_the_platform_refuses_is_refused(server, path, content_type, body):
    assert server.client.post(path, content=body, headers={"Content-Type": content_type}).status_code == 400


def test_a_body_without_a_length_is_limited_too(server):
    chunks = (b" " * 50_000 for _ in range(5))
    assert server.client.post("/", content=chunks, headers={"Content-Type": "application/json"}).status_code == 413


def test_a_wrong_route_or_method_says_so(server):
    assert server.client.get("/nowhere").json()["kind"] == "no-route"
    response = server.client.put("/")
    assert (response.status_code, set(response.headers["allow"].split(", "))) == (405, {"GET", "HEAD", "POST"})


def test_openapi_has_each_route_and_describes_an_error(server):
    document = server.client.get("/openapi.json").json()
    assert document["paths"].keys() == {"/", "/predict", "/health", "/live", "/metrics", "/info", "/v1/models"}
    assert {"200", "400", "413", "429", "500"} <= document["paths"]["/"]["post"]["responses"].keys()
    jsonschema.validate(server.post("bug").json(), document["components"]["schemas"]["Error"])


def test_it_answers_503_until_the_handler_is_there():
    with own_server(None) as server:
        for response in (server.client.get("/health"), server.client.get("/"), server.post("hi")):
            assert (response.status_code, response.json()["kind"]) == (503, "loading")
            assert response.headers["retry-after"] == "1"
        assert server.client.get("/live").text == "Ok"
        server.service.open(HandWritten())
        assert server.client.get("/health").text == "Ok"
        server.service.stopping = True
        assert [server.client.get(path).status_code for path in ("/health", "/live")] == [503, 200]


def test_every_route_but_health_needs_the_key():
    with own_server(HandWritten(), api_key="s3cret") as server:
        assert [server.client.get(path).status_code for path in ("/", "/health", "/live")] == [200, 200, 200]
        for path in ("/metrics", "/info", "/openapi.json", "/v1/models", "/nowhere"):
            assert server.client.get(path).status_code == 401
        attempts = [
            ({}, 401),
            ({"Authorization": "Bearer s3cre"}, 401),
            ({"Authorization": "Basic s3cret"}, 401),
            ({"Authorization": "Bearer s3cr\u00e9t".encode()}, 401),
            ({"Authorization": "bearer s3cret"}, 200),
            ({"Authorization": "Bearer for-the-proxy", "X-API-Key": "s3cret"}, 200),
        ]
        for headers, status in attempts:
            assert server.client.post("/", json={"inputs": 1}, headers=headers).status_code == status


def test_a_full_queue_gives_429_and_the_metrics_follow():
    handler = HandWritten()
    with own_server(handler, max_queued_requests=2) as server, ThreadPoolExecutor() as pool:
        sent = [pool.submit(server.post, "wait") for _ in range(3)]
        server.await_load(waiting=2, running=1)
        refused = server.post("one more")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        during = server.metrics()
        assert (during["inf_queue_size",], during["inf_batch_current_size",]) == (2, 1)
        handler.go.set()
        assert [each.result().status_code for each in sent] == [200] * 3
        server.post("bug")
        after = server.metrics()
    assert [after["handlerkit_responses_total", status] for status in ("200", "429", "500")] == [3, 1, 1]
    assert [after["handlerkit_requests_total", outcome] for outcome in ("answered", "failed")] == [3, 1]
    assert after["handlerkit_request_seconds_count",] == 3


def test_tokens_come_from_the_schedulers_or_else_from_the_replies(server, monkeypatch):
    names = [("handlerkit_prompt_tokens_total",), ("handlerkit_completion_tokens_total",)]
    monkeypatch.setattr("common.server.metrics.METERS", [])
    server.post("usage")
    assert [server.metrics()[name] for name in names] == [5, 7]
    meter = Meter(prompt_tokens={"a": 4, "b": 7}, written_tokens={"a": 13})
    monkeypatch.setattr("common.server.metrics.METERS", [meter])
    assert [server.metrics()[name] for name in names] == [11, 13]


def test_a_hung_handler_fails_health_until_it_returns():
    handler = HandWritten()
    with own_server(handler) as server, ThreadPoolExecutor() as pool:
        hung = pool.submit(server.post, "wait")
        server.await_load(waiting=0, running=1)
        assert server.client.get("/health").status_code == 200
        server.service.queue.stuck_after = 0
        assert server.client.get("/health").json()["kind"] == server.post("next").json()["kind"] == "stuck"
        assert server.client.get("/live").status_code == 503
        handler.go.set()
        assert hung.result().status_code == server.client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("state", "kind"), [({"busy_since": time.monotonic() - 1000}, "stuck"), ({"failure": "out of luck"}, "died")]
)
def test_a_hung_or_dead_scheduler_fails_health(server, state, kind):
    meter = Meter()
    vars(meter).update(state)
    METERS.add(meter)
    try:
        responses = [server.client.get(path) for path in ("/health", "/live")]
    finally:
        METERS.discard(meter)
    assert [(each.status_code, each.json()["kind"]) for each in responses] == [(503, kind)] * 2


def test_a_bug_that_leaves_cuda_unusable_fails_health(monkeypatch):
    def synchronize(device=0):
        if device == 1:  # A model that is spread over the GPUs may fail on any.
            raise RuntimeError("CUDA error: device-side assert triggered\nAdvice.")

    cuda = SimpleNamespace(
        is_initialized=lambda: True, is_available=lambda: True, device_count=lambda: 2, synchronize=synchronize
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    with own_server(HandWritten()) as server:
        assert server.post("bug").status_code == 500
        assert server.client.get("/health").json()["kind"] == "died"
