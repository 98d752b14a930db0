"""Cost is bounded before it is spent: raw images, large JSON, many bodies at once, and waiting behind a hang."""

import io
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from common import request
from common.endpoint import Endpoint, Refusal
from common.env import Settings
from common.fields import field
from common.hosting.private import Forwarder
from common.server import bodies, openai, raw_image, rules
from support.own_server import own_server, read_events
from support.serving import eventually

PNG = {"Content-Type": "image/png"}
JSON = {"Content-Type": "application/json"}


@dataclass(kw_only=True)
class Text(request.Request):
    text: str = field(help="The text.", bare=True)
    messages: list[Any] | None = field(None, "Not counted as text.", media="embedded")


@dataclass(kw_only=True)
class Photo(request.Request):
    image: Any = field(help="The image.", media="image", bare=True)


@dataclass(kw_only=True)
class Anything(request.Request):
    image: Any = field(help="Not declared as media.", bare=True)


class Talker(Endpoint[Settings, Text]):
    """It hangs on "hang", and holds a lock meanwhile."""

    def load(self, settings):
        self.go, self.lock = threading.Event(), threading.Lock()

    def predict(self, item):
        with self.lock:
            if item.text == "hang":
                self.go.wait(60)
        return {"generated_text": "done"}

    def stream(self, item):
        yield "first"
        return self.predict(item)

    def chat_models(self):
        return {}

    embedding_inputs = str


class Concurrent(Talker):
    concurrent = True


class Looker(Endpoint[Settings, Photo]):
    def load(self, settings):
        pass

    def predict(self, item):
        return type(item.image).__name__


class Untyped(Looker):
    request_type = Anything


class OwnCall(Looker):
    def __call__(self, data):
        return super().__call__(data)


class HandWritten:
    concurrent = True

    def __init__(self):
        self.go = threading.Event()

    def __call__(self, data):
        self.go.wait(60)
        if isinstance(data["inputs"], Image.Image):
            return data["inputs"].mode
        return len(data["inputs"])


def png(size=(40, 50)):
    file = io.BytesIO()
    Image.new("L", size).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr("common.server.service.WATCH_SECONDS", 0.01)


@pytest.fixture
def decodes(monkeypatch):
    """The size of each image file whose pixels are read."""
    sizes, load = [], ImageFile.ImageFile.load

    def counted(image):
        if image.tile:
            sizes.append(image.size)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    return sizes


def test_a_handler_of_text_refuses_a_raw_image_undecoded(decodes):
    with own_server(Talker()) as server:
        response = server.client.post("/", content=png(), headers=PNG)
    assert (response.status_code, decodes) == (400, [])
    assert "raw bytes, but must be text" in response.text


def test_the_platforms_image_is_not_sent_to_a_private_runtime_that_takes_none():
    def forward(cls):
        forwarder = object.__new__(type("Forwarding", (Forwarder, cls), {}))
        forwarder._child = lambda body: "sent"
        return forwarder({"inputs": Image.new("RGB", (1, 1))})

    assert [forward(cls) for cls in (Looker, Untyped, OwnCall)] == ["sent"] * 3
    with pytest.raises(Refusal, match="takes none"):
        forward(Talker)


@pytest.mark.parametrize(("cls", "gets"), [(Looker, "bytes"), (Untyped, "Image"), (OwnCall, "Image")])
def test_a_media_field_gets_the_file_and_other_code_gets_the_platforms_image(cls, gets):
    with own_server(cls()) as server:
        assert server.client.post("/", content=png(), headers=PNG).json() == gets


def test_raw_images_are_decoded_only_in_their_turn_and_within_the_limits(decodes, monkeypatch):
    monkeypatch.setenv("MAX_MEGAPIXELS", "0.002")
    monkeypatch.setattr(raw_image._HELD, "total", 2 * 2000)
    handler = HandWritten()
    with own_server(handler, max_concurrent_requests=3) as server, ThreadPoolExecutor(5) as pool:
        refused = server.client.post("/", content=png((41, 50)), headers=PNG)
        assert "MAX_MEGAPIXELS" in refused.json()["error"]
        sent = [pool.submit(server.client.post, "/", content=png(), headers=PNG) for _ in range(5)]
        server.await_load(waiting=2, running=3)
        eventually(lambda: len(decodes) >= 2 and raw_image._HELD._queue)
        assert decodes == [(40, 50)] * 2
        handler.go.set()
        assert [each.result().json() for each in sent] == ["RGB"] * 5


TEXTS = st.text('a,:[{"\\\n\xe9\u65e5\U0001f600', max_size=12)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=8,
)


def count_values(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_values, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(count_values, value))
    return 1


@given(VALUES, st.booleans(), st.integers(1, 9))
def test_values_are_counted_exactly_wherever_the_blocks_end(value, escaped, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rules, "QUICK_BYTES", block)
        values, _ = bodies.measure_json(json.dumps(value, ensure_ascii=escaped).encode(), 10**6)
    assert values == count_values(value)


@pytest.mark.parametrize(
    ("body", "megabytes"),
    [
        ('["%s", "\u65e5"]', 1),
        ('["%s\\u003d"]', 1),
        ('["%s\U0001f600"]', 4),
        ('["\\ud83d\\ude00%s"]', 4),
    ],
)
def test_one_wide_character_widens_its_own_string_alone(body, megabytes):
    _, size = bodies.measure_json((body % ("a" * 10**6)).encode(), 10)
    assert size == pytest.approx(megabytes * 1e6, rel=0.01)


def test_no_route_parses_a_body_of_too_many_values(monkeypatch):
    with own_server(Talker(), max_json_values=100) as server:
        assert server.post("[1, 1]," * 1000).status_code == 200
        parsed = []
        monkeypatch.setattr(orjson, "loads", parsed.append)
        offered, _ = openai.describe(server.service)
        paths = [path for path, methods in offered.items() if "post" in methods]
        assert len(paths) >= 2
        for path in ("/", *paths):
            response = server.client.post(path, json={"inputs": [1] * 98})
            assert (response.status_code, "MAX_JSON_VALUES" in response.text) == (413, True)
        disguised = server.client.post(paths[0], content=b"[%s1]" % (b"1," * 100), headers=PNG)
        assert (disguised.status_code, parsed) == (413, [])


def test_a_long_list_inside_a_string_is_not_parsed_either():
    handler = Talker()
    assert handler({"inputs": {"text": "a", "messages": "[1]"}})
    with pytest.raises(Refusal, match="must be a list"):
        handler({"inputs": {"text": "a", "messages": f"[{'1,' * 10**6}1]"}})


LARGE = {
    "text": (orjson.dumps({"inputs": "a" * 2_000_000}), JSON),
    "values": (orjson.dumps({"inputs": [1] * 20_000}), JSON),
    "audio": (b"[" * 2_000_000, {"Content-Type": "audio/wav"}),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_bodies_share_a_limit_that_small_ones_pass(name):
    handler, (body, headers) = HandWritten(), LARGE[name]
    with own_server(handler, max_bodies_mb=5) as server, ThreadPoolExecutor(3) as pool:

        def post():
            return server.client.post("/", content=body, headers=headers)

        sent = [pool.submit(post) for _ in range(2)]
        server.await_load(waiting=0, running=2)
        refused = post()
        assert (refused.status_code, "MAX_BODIES_MB" in refused.text) == (429, True)
        sent.append(pool.submit(server.post, "small"))
        server.await_load(waiting=0, running=3)
        handler.go.set()
        assert [each.result().status_code for each in sent] == [200] * 3
        eventually(lambda: not server.service._bodies._shares)


def test_a_body_counts_until_the_handler_lets_go_of_it():
    handler = HandWritten()
    with own_server(handler, max_bodies_mb=1) as server:
        with server.send_only({"inputs": "a" * 2_000_000}):
            server.await_load(waiting=0, running=1)
        eventually(lambda: all(call.left for call in server.service.queue.running))
        assert server.post("a" * 2_000_000).status_code == 429
        handler.go.set()
        server.await_load(waiting=0, running=0)
        assert server.post("a" * 2_000_000).json() == 2_000_000  # Alone, it may be over the limit.


def test_text_that_would_outgrow_the_limit_once_parsed_is_refused():
    with own_server(Talker(), max_bodies_mb=3, max_body_bytes=3_000_000) as server:
        response = server.post("\U0001f600" + "a" * 999_000)
    assert (response.status_code, "once parsed" in response.text) == (413, True)


def test_an_upload_that_stalls_gives_up_its_share(monkeypatch):
    monkeypatch.setattr("common.server.replies.STALLED_UPLOAD_SECONDS", 0.3)
    with own_server(Talker()) as server, socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
        client.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3000000\r\n\r\n" + bytes(2_000_000))
        assert client.recv(100).startswith(b"HTTP/1.1 408")
        eventually(lambda: not server.service._bodies._shares)


def make_overdue(server):
    for call in list(server.service.queue.running):
        eventually(lambda call=call: call.started)
        call.started = time.monotonic() - 1000


def test_requests_behind_a_hung_predict_get_503_and_the_server_recovers_with_it():
    handler, chat = Talker(), {"messages": [{"role": "user", "content": "Hi"}], "text": "a"}
    with own_server(handler) as server, ThreadPoolExecutor(5) as pool:
        sent = [pool.submit(server.post, "hang")]
        server.await_load(waiting=0, running=1)
        for stream in (False, True):
            sent.append(pool.submit(server.post, "next", stream=stream))
            sent.append(pool.submit(server.client.post, "/v1/chat/completions", json=chat | {"stream": stream}))
        server.await_load(waiting=4, running=1)
        make_overdue(server)
        assert [(each.result().status_code, "stuck" in each.result().text) for each in sent] == [(503, True)] * 5
        assert (server.service.load(), server.client.get("/health").status_code) == ((0, 1), 503)
        handler.go.set()
        server.await_load(waiting=0, running=0)
        assert server.post("next").status_code == 200


def test_a_stream_that_waits_on_a_hang_inside_the_handler_ends_with_503():
    handler = Concurrent()
    with own_server(handler) as server, server.send_only({"inputs": "hang"}):
        eventually(handler.lock.locked)
        with server.client.stream("POST", "/", json={"inputs": "next", "stream": True}) as response:
            make_overdue(server)
            *_, (name, last) = read_events(response.iter_lines())
        handler.go.set()
    assert (name, last["status"], last["kind"]) == ("error", 503, "stuck")
