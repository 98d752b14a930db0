"""A line's fault costs one line, a server's fault stops the run, and neither loses output or shows a secret."""

import json
import threading

import pytest

from handlerkit.call import sender
from handlerkit.workspace.outputs import RECORDS
from support.hub import WRITE_TOKEN
from support.loopback import Refusal, Response

pytestmark = pytest.mark.slow

QUICK = ["--wait", 0, "--timeout", 1]
PAUSED = "Bad Request: The endpoint is paused, ask a maintainer to restart it"


@pytest.fixture(autouse=True)
def one_connection_try(monkeypatch):
    monkeypatch.setattr(sender, "CONNECTION_TRIES", 1)


def disturb(echo, fault, when):
    """`fault` is "hang", "drop", a status or a response."""
    dispatch = echo._dispatch

    def disturbed(request):
        if not when(request.json["inputs"]):
            return dispatch(request)
        if fault == "hang":
            echo.release.wait(60)
        if fault in ("hang", "drop"):
            return None
        return Response({"error": "no"}, fault) if isinstance(fault, int) else fault

    echo._dispatch = disturbed


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("fault", "bad"),
    [("hang", [5]), ("drop", [0]), ("drop", range(12)), (502, [5]), (504, [0]), (403, [5]), (Response(b"<p>"), [5])],
)
def test_a_line_that_never_gets_a_reply_becomes_an_error_line(tool, echo, requests, tmp_path, fault, bad):
    disturb(echo, fault, lambda number: number in bad)
    arguments = ["call", echo.url, requests(*range(20)), "--out", "out.jsonl", *QUICK]

    for _ in range(2):
        assert tool(*arguments).code == 1
        replies = read(tmp_path / "out.jsonl")
        assert [reply.get("echo") for reply in replies] == [None if each in bad else each for each in range(20)]
        assert all(f"Line {each + 1} " in replies[each]["error"] for each in bad)


def test_lines_that_went_down_with_it_are_answered(tool, echo, requests):
    together, victims = threading.Barrier(3), {0, 2}

    def crashes(number):
        if number in victims or (number == 1 and victims):
            together.wait(30)
            together.wait(30)
            victims.discard(number)
            together.wait(30)
            return True
        return number == 1

    disturb(echo, "drop", crashes)

    result = tool("call", echo.url, requests(*range(6)), "--concurrency", 3)

    assert [reply.get("echo") for reply in result.replies] == [0, None, 2, 3, 4, 5]


@pytest.mark.parametrize("answered", [0, 5])
@pytest.mark.parametrize("fault", ["hang", "drop", 504, Response({"error": PAUSED}, 400)])
def test_a_dead_server_stops_the_run(tool, echo, requests, fault, answered):
    disturb(echo, fault, lambda _: len(echo.requests) > answered)

    result = tool("call", echo.url, requests(*range(200)), "--concurrency", 1, *QUICK)

    assert (result.code, result.replies) == (1, [{"echo": number} for number in range(answered)])
    assert len(echo.requests) == answered + 2


@pytest.mark.parametrize(("fault", "flags"), [("drop", []), ("drop", ["--restart"]), (500, ["--restart"])])
def test_a_failed_rerun_leaves_the_finished_output(tool, echo, requests, tmp_path, fault, flags):
    tool("call", echo.url, requests("bad", "a", "b"), "--out", "out/replies.jsonl")
    finished = (tmp_path / "out/replies.jsonl").read_bytes()
    disturb(echo, fault, lambda _: True)

    assert tool("call", echo.url, "in.jsonl", "--out", "out/replies.jsonl", *flags).code == 1

    assert (tmp_path / "out/replies.jsonl").read_bytes() == finished
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"replies.jsonl", "replies.jsonl.journal", RECORDS}


def test_the_output_is_whole_all_through_a_rerun_and_keeps_its_link_and_mode(tool, echo, requests, tmp_path):
    real, seen = tmp_path / "real.jsonl", []
    real.touch(0o600)
    (tmp_path / "out.jsonl").symlink_to(real)
    tool("call", echo.url, requests("a"), "--out", "out.jsonl")
    echo.before = lambda _: seen.append(read(real))  # What a kill would leave.

    tool("call", echo.url, requests("new", "a"), "--out", "out.jsonl")

    assert (seen, read(real)) == ([[{"echo": "a"}]], [{"echo": "new"}, {"echo": "a"}])
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("message", ["'my endpoint is paused' is not a label", "The endpoint is paused is no label"])
def test_a_refusal_that_speaks_of_a_pause_is_a_refusal(tool, echo, requests, message):
    disturb(echo, Refusal(400, message).response, lambda inputs: inputs == "a")

    assert tool("call", echo.url, requests("a", "b")).replies == [{"error": message}, {"echo": "b"}]


@pytest.mark.parametrize("as_json", [True, False])
def test_an_error_is_redacted_and_a_reply_is_exact(tool, echo, requests, monkeypatch, tmp_path, as_json):
    monkeypatch.setenv("THEIR_TOKEN", "their-own-token")
    text = f"\x1b[2J {WRITE_TOKEN} ".ljust(190, ".") + "their-own-token"
    disturb(echo, Response({"error": text} if as_json else text.encode(), 400), lambda inputs: inputs == "a")
    arguments = ["call", echo.url, requests("a", text), "--token-env", "THEIR_TOKEN"]

    result = tool(*arguments)
    tool(*arguments, "--out", "out.jsonl")

    assert result.replies == read(tmp_path / "out.jsonl") and result.replies[1] == {"echo": text}
    shown = result.log + result.replies[0]["error"]
    assert "***" in shown and not any(each in shown for each in ("\x1b", WRITE_TOKEN, "their-own"))


def test_a_reply_keeps_its_value_and_cannot_steer_the_terminal(tool, echo, requests, tmp_path):
    text = "\x9b2J\u202e ලංකා"

    tool("call", echo.url, requests(text), "--out", "out.jsonl")

    assert (tmp_path / "out.jsonl").read_text() == '{"echo": "\\u009b2J\\u202e ලංකා"}\n'
