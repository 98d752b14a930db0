"""Requests that only waited, replies that the time limit cut, and errors that came with status 200."""

import json
from pathlib import Path

import pytest

from common.errors import Busy
from common.server.openai.parts import _CUT_BY_TIME
from handlerkit.errors import Failure
from handlerkit.workspace.expected import Example
from support import write_files
from support.loopback import Response
from support.serving import PARROT

BUSY = str(Busy("it waited for 300 s."))
CUT = {"generated_text": "Once upon", "finish_reason": "time_limit"}
WHOLE = {"generated_text": "Once upon a time", "finish_reason": "stop"}
EVENTS = {"Content-Type": "text/event-stream"}


def in_turn(*replies):
    waiting = list(replies)
    return lambda _: waiting.pop(0)


def stream(event, data):
    return Response(f"event: {event}\ndata: {json.dumps(data)}\n\n".encode(), headers=EVENTS)


@pytest.mark.parametrize(
    "busy",
    [
        Response({"error": BUSY}, 400),
        Response({"error": BUSY, "kind": "busy"}, 503),
        stream("error", {"error": BUSY, "kind": "busy", "status": 503}),
    ],
    ids=["platform's server", "own server", "stream"],
)
def test_a_request_that_only_waited_is_sent_again(tool, echo, requests, busy):
    echo.reply = in_turn(busy, busy, WHOLE)

    result = tool("call", echo.url, requests("a"))

    assert (result.code, result.replies) == (0, [WHOLE])


def test_a_server_that_stays_busy_stops_the_run(tool, echo, requests):
    echo.reply = lambda _: Response({"error": BUSY}, 400)

    result = tool("call", echo.url, requests("a", "b"), "--wait", 0)

    assert (result.code, result.replies) == (1, [])
    assert "was not ready" in result.log


def test_run_sends_a_request_that_only_waited_again(tool, requests, tmp_path):
    waits_once = """
            def prepare(self, request):
                from common.errors import Busy
                if not hasattr(self, "waited"):
                    self.waited = True
                    raise Busy("it waited.")
                return request

            def predict("""
    code = PARROT["handler.py"].replace("\n            def predict(", waits_once)
    write_files(tmp_path / "handlers/parrot", PARROT | {"handler.py": code})

    result = tool("run", "parrot", requests("a"))

    assert (result.code, result.replies[0]["generated_text"]) == (0, "a")


@pytest.mark.parametrize(
    "unfinished",
    [
        CUT,
        [WHOLE, CUT],
        {"warnings": [_CUT_BY_TIME]},
        {"details": CUT},
        {"error": "Out of memory"},
        [WHOLE, {"error": "Out of memory"}],
    ],
)
def test_an_unfinished_reply_is_written_but_not_counted_or_kept(tool, echo, requests, unfinished):
    echo.reply = in_turn(unfinished, WHOLE, WHOLE)
    arguments = ["call", echo.url, requests("a", "b"), "--out", "out.jsonl", "--concurrency", 1]

    first = tool(*arguments)

    assert (first.code, "Answered 1 of 2" in first.log) == (1, True)
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0]) == unfinished
    assert (tool(*arguments).code, echo.asked) == (0, ["a", "b", "a"])


def test_only_the_items_of_a_batch_that_were_cut_are_sent_again(tool, echo, requests):
    echo.reply = in_turn([CUT, WHOLE, CUT], CUT, [WHOLE, WHOLE], WHOLE)
    arguments = ["call", echo.url, requests("a", "b", "c"), "--out", "out.jsonl", "--batch-size", 3]

    assert [tool(*arguments).code for _ in range(2)] == [1, 0]
    assert echo.asked == [["a", "b", "c"], "a", ["a", "c"], "a"]


def test_replies_that_were_cut_alike_do_not_agree(tool, echo, other, requests):
    echo.reply = other.reply = lambda _: CUT

    result = tool("compare", echo.url, other.url, requests("a"))

    assert (result.code, "agree" in result.out) == (1, False)


@pytest.mark.parametrize("expectation", [{}, {"reply": [{}, {"generated_text": {"$starts": "Once"}}]}])
def test_a_reply_that_was_cut_meets_no_expectation(expectation):
    example = Example("examples/1.json", 1, {"inputs": ["a", "b"]}, expectation)

    example.require([WHOLE, WHOLE])
    with pytest.raises(Failure, match="REQUEST_TIME_LIMIT"):
        example.require([WHOLE, CUT])
