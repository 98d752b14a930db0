"""`stream: true`, as the real client and as a plain reader of events see it."""

import itertools
import select
import threading
from dataclasses import dataclass

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, GenerationError

from common import request
from common.endpoint import Endpoint, Refusal
from common.engines.meter import METERS, Meter
from common.env import Settings
from common.fields import field
from common.piece import Piece
from support.own_server import own_server, read_events
from support.serving import eventually


@dataclass(kw_only=True)
class Request(request.Request):
    refuses_stream = True

    text: str = field(help="Its characters are the pieces, and some of them are commands.", bare=True)
    details: bool = field(False, "Unused.")


class Speller(Endpoint[Settings, Request]):
    def load(self, settings):
        self.go, self.closed = threading.Semaphore(0), threading.Event()

    def predict(self, item):
        usage = {"prompt_tokens": 3, "completion_tokens": len(item.text)}
        return {"generated_text": item.text, "finish_reason": "stop", "usage": usage}

    def stream(self, item):
        for character in item.text:
            if character == "?":
                raise Refusal("No questions.")
            if character == "!":
                raise KeyError("bang")
            if character == ".":
                self.go.acquire(timeout=60)
            elif character == "@":
                yield {"error": "only an event"}
            elif character == "%":
                yield Piece("", 7, -0.5, reasoning="Hm", top_tokens=({"id": 7, "text": "Hm", "logprob": -0.5},))
            elif character == "#":
                yield from itertools.repeat("x" * 100_000, 200)
            elif character == "~":
                yield from self.endless()
            else:
                yield Piece(character, ord(character), -0.5)
        return self.predict(item)

    def endless(self):
        try:
            while not self.closed.wait(0.001):
                yield "~"
        finally:
            self.closed.set()


@pytest.fixture(scope="module")
def server():
    with own_server(Speller()) as running:
        yield running


@pytest.fixture
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr("common.server.call.KEEP_ALIVE_SECONDS", 0.01)


def events_of(server, inputs):
    return list(read_events(server.post(inputs, stream=True).iter_lines()))


def texts(events):
    return [data["token"]["text"] for name, data in events if name is None]


def test_the_real_client_reads_the_pieces_and_the_details(server):
    text = "a\n\u2028\x85\u0dc3\U0001f600"
    with InferenceClient(server.url) as client:
        assert list(client.text_generation(text, stream=True)) == [*text, ""]
        *pieces, last = client.text_generation("hi", stream=True, details=True)
        assert client.text_generation("hi", stream=False) == "hi"
    assert [(each.index, each.token.id, each.token.logprob) for each in pieces] == [(0, 104, -0.5), (1, 105, -0.5)]
    assert (last.generated_text, last.details.finish_reason) == ("hi", "stop")
    assert (last.details.generated_tokens, last.details.input_length) == (2, 3)


def test_reasoning_and_top_tokens_come_beside_the_text_that_the_real_client_joins(server):
    with InferenceClient(server.url) as client:
        assert "".join(client.text_generation("%a", stream=True)) == "a"
        thought, said, _ = client.text_generation("%a", stream=True, details=True)
    assert (thought["reasoning_content"], thought.top_tokens[0].text) == ("Hm", "Hm")
    assert "reasoning_content" not in said and said.top_tokens is None


def test_an_error_is_a_status_before_the_first_piece_and_an_event_after_it(server):
    with InferenceClient(server.url) as client:
        with pytest.raises(BadRequestError):
            client.text_generation("?", stream=True)
        pieces = client.text_generation("a!", stream=True)
        assert next(pieces) == "a"
        with pytest.raises(GenerationError):
            next(pieces)
    name, error = events_of(server, "a?")[-1]
    assert (name, error["status"], error["kind"]) == ("error", 400, "refusal")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/", {"inputs": "ab", "stream": True}),
        ("/", {"inputs": {"text": "ab", "stream": "True"}}),
        ("/", {"inputs": "ab", "stream": False, "parameters": {"stream": True}}),
        ("/predict?stream=true", {"inputs": "ab"}),
    ],
)
def test_the_last_event_holds_the_unstreamed_reply(server, path, body):
    events = list(read_events(server.client.post(path, json=body).iter_lines()))
    assert texts(events) == ["a", "b"]
    assert (events[-1][0], events[-1][1]["reply"]) == ("reply", server.post("ab").json())


def test_a_stream_flag_that_is_no_boolean_is_refused(server):
    assert server.post("ab", stream="sideways").status_code == 400


def test_a_dict_is_sent_as_it_is_and_a_batch_whole(server):
    assert events_of(server, "@")[0] == ("handler", {"error": "only an event"})
    ((name, data),) = events_of(server, ["a", "b"])
    assert (name, data["reply"]) == ("reply", server.post(["a", "b"]).json())


class Filtered(Speller):
    def __call__(self, data):
        return {"generated_text": super().__call__(data)["generated_text"].replace("b", "*")}


class Guarded(Speller):
    def __call__(self, data):
        return super().__call__({"inputs": data["inputs"].upper()})

    def stream(self, item):
        return iter(item.text)


class HandWritten:
    def __call__(self, data):
        return [{"generated_text": data["inputs"]}]


@pytest.mark.parametrize(("handler", "pieces"), [(Filtered, ["a*"]), (Guarded, ["A", "B"]), (HandWritten, ["ab"])])
def test_no_piece_bypasses_a_handlers_own_call(handler, pieces):
    with own_server(handler()) as server:
        events = events_of(server, "ab")
        assert server.client.get("/info").json()["streams"] == (len(pieces) > 1)
    assert texts(events) == pieces and events[-1][1]["generated_text"] == "".join(pieces)


def test_a_piece_arrives_while_the_handler_works_and_silence_is_filled(server, quick_keep_alives):
    before = server.metrics()["handlerkit_first_token_seconds_count",]
    with server.client.stream("POST", "/", json={"inputs": "a.b", "stream": True}) as response:
        lines = response.iter_lines()
        assert texts([next(read_events(lines))]) == ["a"]
        assert ": keep-alive" in lines
        server.service.handler.go.release()
        assert texts(read_events(lines)) == ["b"]
    assert server.metrics()["handlerkit_first_token_seconds_count",] == before + 1


def test_a_queued_stream_has_no_status(server, quick_keep_alives):
    meter = Meter(waiting=1)
    METERS.add(meter)
    with server.send_only({"inputs": ".a", "stream": True}) as in_scheduler:
        server.await_load(waiting=0, running=1)
        with server.send_only({"inputs": "b", "stream": True}) as in_queue:
            server.await_load(waiting=1, running=1)
            assert select.select([in_scheduler, in_queue], [], [], 0.1)[0] == []
            METERS.discard(meter)  # Now it reads a long prompt, and needs keep-alives.
            assert in_scheduler.recv(12) == b"HTTP/1.1 200"
            assert select.select([in_queue], [], [], 0.1)[0] == []
            server.service.handler.go.release()
            assert in_queue.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_leaves_closes_the_generator(server):
    with server.send_only({"inputs": "~", "stream": True}) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
    eventually(server.service.handler.closed.is_set)
    assert server.post("next").status_code == 200


def test_a_client_that_reads_nothing_holds_up_nobody(server):
    with server.send_only({"inputs": "#", "stream": True}) as client:  # 20 MB, far beyond the sockets' buffers.
        assert client.recv(12) == b"HTTP/1.1 200"
        assert texts(events_of(server, "ab")) == ["a", "b"]


def test_a_stream_that_ignores_the_time_limit_is_ended(monkeypatch):
    monkeypatch.setenv("REQUEST_TIME_LIMIT", "0.01")
    monkeypatch.setattr("common.hosting.call.GRACE_SECONDS", 1)
    with own_server(Speller()) as server:
        name, error = events_of(server, "~")[-1]
    assert (name, error["kind"]) == ("error", "time-limit")
