import json
import shutil
import signal
import subprocess
import sys

import pytest

from handlerkit.workspace.outputs import RECORDS
from support.serving import eventually, hear_signals

FROZEN_FORMAT_1 = """\
{"format": 1, "target": "http://example.test"}
{"key": "26ddd240a25e29549ea022c9a35c9ac9-1", "reply": {"echo": "kept"}}
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "out.jsonl.journal"


def echoes(path):
    return [json.loads(line).get("echo") for line in path.read_text().splitlines()]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_goes_on_with_no_line_lost_or_doubled(tool, echo, requests, out, stop):
    arguments = ["call", echo.url, requests(*range(30)), "--out", out, "--concurrency", "2"]
    echo.before = lambda number: number in (5, 20) and echo.release.wait(60)
    with subprocess.Popen([sys.executable, "-P", "-m", "handlerkit", *arguments], preexec_fn=hear_signals) as process:
        eventually(lambda: 20 in echo.asked and len(out.read_text().splitlines()) == 5)
        assert "Another call is writing" in tool(*arguments).log
        process.send_signal(stop)
    assert echoes(out) == list(range(5))
    echo.release.set()
    echo.requests.clear()

    assert tool(*arguments).code == 0

    assert echoes(out) == list(range(30))
    assert sorted(echo.asked) == [5, *range(20, 30)]


@pytest.mark.slow
def test_a_run_may_be_cut_anywhere_in_the_journal(tool, echo, requests, out, journal):
    arguments = ["call", echo.url, requests("a", "ආ", "a"), "--out", out]
    tool(*arguments)
    whole = journal.read_bytes()

    for length in range(1, len(whole), 23):
        journal.write_bytes(whole[:length])
        shutil.rmtree(out.parent / RECORDS)  # As after a kill, which leaves no line that the journal lacks.
        out.write_text('{"echo": "a"}\n' * (b'"a"}}\n' in whole[:length]) + '{"ec')

        assert tool(*arguments).code == 0
        assert echoes(out) == ["a", "ආ", "a"]


def test_an_edited_input_sends_only_what_is_new(tool, echo, requests, out):
    tool("call", echo.url, requests("a", "b", "c", "same"), "--out", out)
    echo.requests.clear()

    tool("call", echo.url, requests("new", "c", "a", "same", "same"), "--out", out)

    assert echoes(out) == ["new", "c", "a", "same", "same"]
    assert sorted(echo.asked) == ["new", "same"]


def test_an_input_saved_another_way_sends_nothing(tool, echo, requests, out):
    tool("call", echo.url, source := requests("a", "b"), "--out", out)
    source.write_bytes(b'\xef\xbb\xbf{"inputs":"a"}\r\n\r\n{ "inputs": "b" }')

    tool("call", echo.url, source, "--out", out)

    assert (echoes(out), len(echo.requests)) == (["a", "b"], 2)


def test_failed_lines_are_tried_again(tool, echo, requests, out):
    arguments = ["call", echo.url, requests("a", "b", "c"), "--out", out, "--concurrency", 1]
    echo.fail("POST", 500, skip=1)
    assert (tool(*arguments).code, echoes(out)) == (1, ["a", None, "c"])

    assert (tool(*arguments).code, echoes(out)) == (0, ["a", "b", "c"])
    assert echo.asked == ["a", "b", "c", "b"]


def test_restart_or_a_deleted_output_sends_everything(tool, echo, requests, out):
    arguments = ["call", echo.url, requests("a"), "--out", out]
    tool(*arguments)
    tool(*arguments, "--restart")
    out.unlink()
    tool(*arguments)

    assert (echo.asked, echoes(out)) == (["a"] * 3, ["a"])


def test_replies_of_two_endpoints_are_mixed_only_on_request(tool, echo, other, requests, out):
    tool("call", echo.url, requests("a"), "--out", out)
    arguments = ["call", other.url, requests("a", "b"), "--out", out]

    assert (tool(*arguments).code, echoes(out)) == (1, ["a"])
    assert (tool(*arguments, "--resume").code, echoes(out), other.asked) == (0, ["a", "b"], ["b"])
    assert tool(*arguments).code == 0


def test_a_file_that_call_did_not_write_is_left_alone(tool, echo, requests, out, journal):
    out.write_text("my notes")

    result = tool("call", echo.url, requests("a"), "--out", out)

    assert (result.code, out.read_text(), journal.exists()) == (1, "my notes", False)


def test_format_1_is_read_and_a_newer_one_refused(tool, echo, requests, out, journal):
    arguments = ["call", echo.url, requests("a"), "--out", out, "--resume"]
    out.write_text("")
    journal.write_text(FROZEN_FORMAT_1)
    assert (tool(*arguments).code, echoes(out), echo.requests) == (0, ["kept"], [])

    journal.write_text(FROZEN_FORMAT_1.replace('"format": 1', '"format": 3'))
    assert "Upgrade handlerkit" in tool(*arguments).log
    assert echoes(out) == ["kept"]


def test_format_1_goes_on_unasked_at_the_same_url_but_for_a_reply_that_was_cut(tool, echo, requests, out, journal):
    arguments = ["call", echo.url, requests("a", "a"), "--out", out]
    cut = {"key": "26ddd240a25e29549ea022c9a35c9ac9-2", "reply": {"finish_reason": "time_limit"}}
    journal.write_text(FROZEN_FORMAT_1.replace("http://example.test", echo.url) + json.dumps(cut) + "\n")
    out.write_text('{"echo": "kept"}\n{"finish_reason": "time_limit"}\n')

    assert (tool(*arguments).code, echoes(out), echo.asked) == (0, ["kept", "a"], ["a"])
