"""`"stream": true`, against the bundle's own server."""

import json
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from common import request
from common.endpoint import Endpoint, Refusal
from common.env import Settings
from common.errors import Busy
from common.fields import field
from support.loopback import Response
from support.own_server import own_server

EVENTS = {"Content-Type": "text/event-stream"}
PIECE = b'data: {"token": {"text": "So far"}}\n\n'


@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="Each character is a piece. A full stop waits, and a question mark fails.", bare=True)


class Speller(Endpoint[Settings, Request]):
    def load(self, settings):
        self.go = threading.Event()
        self.busy = []

    def predict(self, item):
        return {"generated_text": item.text}

    def stream(self, item):
        for character in item.text:
            if character == "?":
                raise Refusal("No questions.")
            if character == ".":
                assert self.go.wait(60)
            yield {"step": 1}
            if self.busy:
                raise self.busy.pop()
            yield character
        return self.predict(item)


@pytest.fixture(scope="module")
def speller():
    return Speller()


@pytest.fixture(scope="module")
def server(speller):
    with own_server(speller) as running:
        yield running


def test_text_is_shown_before_the_reply_is_finished(cloud, server, speller, requests):
    command = [
        sys.executable,
        "-P",
        "-m",
        "handlerkit",
        "call",
        server.url,
        requests("Hi. Bye"),
        "--set",
        "stream=true",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        early = process.stderr.read(2)
        speller.go.set()
        later, out = process.stderr.read(), process.stdout.read()

    assert (early, later.splitlines()[0]) == ("Hi", ". Bye")
    assert json.loads(out) == {"generated_text": "Hi. Bye", "warnings": []}


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "සිංහල\u2028\n🙂", "stream": True},
        {"inputs": "සිංහල\u2028\n🙂", "parameters": {"stream": True}},
        {"inputs": {"text": "සිංහල\u2028\n🙂", "stream": "TRUE"}},
    ],
    ids=["beside inputs", "in parameters", "as a table's cell"],
)
def test_the_pieces_and_the_output_line_are_those_of_the_whole_reply(tool, server, requests, body):
    Path("streamed.json").write_text(json.dumps(body))

    streamed = tool("call", server.url, "streamed.json")

    assert streamed.out == tool("call", server.url, requests("සිංහල\u2028\n🙂")).out
    assert streamed.log.startswith("සිංහල\u2028\n🙂\n")


def test_streams_are_shown_only_one_at_a_time_and_are_never_batched(tool, server, requests):
    arguments = ["call", server.url, requests("one", "two"), "--set", "stream=true", "--batch-size", 2]

    together, in_turn = tool(*arguments), tool(*arguments, "--concurrency", 1)

    assert together.log.startswith("Answered 2 of 2.")
    assert in_turn.log.startswith("one\ntwo\nAnswered 2 of 2.")
    assert together.replies == in_turn.replies == [{"generated_text": text, "warnings": []} for text in ("one", "two")]


def test_at_a_terminal_streams_go_in_turn_and_without_a_bar(tool, server, requests, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)

    result = tool("call", server.url, requests("one", "two"), "--set", "stream=true")

    assert result.log.startswith("one\ntwo\nAnswered 2 of 2.")


def test_a_stream_that_fails_is_an_error_line_and_is_not_kept_for_the_next_run(tool, server, requests):
    arguments = ["call", server.url, requests("Why?", "fine"), "--set", "stream=true", "--out", "out.jsonl"]

    assert tool(*arguments).code == 1

    failed, fine = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert failed == {"error": "The stream failed after 3 characters: No questions."}
    assert fine["generated_text"] == "fine"
    assert "Kept 1 of 2" in tool(*arguments).log


def test_a_stream_that_only_waited_is_sent_again(tool, server, speller, requests):
    speller.busy.append(Busy("it waited."))

    result = tool("call", server.url, requests("Hi"), "--set", "stream=true")

    assert (result.code, result.replies[0]["generated_text"], speller.busy) == (0, "Hi", [])


def test_a_stream_cannot_steer_the_terminal(tool, server, requests):
    result = tool("call", server.url, requests("\x1b[2J"), "--set", "stream=true")

    assert "\x1b" not in result.log + result.out
    assert result.replies[0]["generated_text"] == "\x1b[2J"


def ends_early(echo):
    yield PIECE


def breaks(echo):
    yield PIECE
    raise ConnectionError


def stalls(echo):
    yield PIECE
    echo.release.wait(60)


def speaks_otherwise(echo):
    yield b'data: {"choices": []}\n\n'


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (ends_early, "was cut after 6 characters"),
        (breaks, "was cut after 6 characters"),
        (stalls, "was cut after 6 characters"),
        (speaks_otherwise, "not those of handlerkit's server"),
    ],
)
def test_a_stream_without_its_reply_fails_and_is_not_sent_twice(tool, echo, requests, events, cause):
    echo.reply = lambda _: Response(events(echo), headers=EVENTS)
    patience = 1 if events is stalls else 60

    result = tool("call", echo.url, requests("a"), "--set", "stream=true", "--wait", 0, "--timeout", patience)

    assert (result.code, echo.asked) == (1, ["a"])
    assert cause in result.replies[0]["error"]


def test_a_server_that_answers_whole_is_understood(tool, echo, requests):
    assert tool("call", echo.url, requests("a"), "--set", "stream=true").replies == [{"echo": "a"}]
