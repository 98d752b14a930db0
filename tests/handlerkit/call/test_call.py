import contextlib
import os
import pty
import socket
import subprocess
import sys
import termios
import threading

import pytest

from handlerkit.call.sender import Sender, Unavailable
from support.hub import WRITE_TOKEN


def test_requests_run_together_and_come_back_in_order(tool, echo, requests):
    together = threading.Barrier(3)

    def first_ends_last(number):
        if number < 3:
            together.wait(30)
        if number == 0:
            assert echo.release.wait(30)
        if number == 19:
            echo.release.set()

    echo.before = first_ends_last

    result = tool("call", echo.url, requests(*range(20)), "--concurrency", 3)

    assert (result.code, result.replies) == (0, [{"echo": number} for number in range(20)])
    assert sorted(echo.asked) == list(range(20))


def test_a_refused_line_keeps_its_place(tool, echo, requests):
    result = tool("call", echo.url, requests("a", "bad", "c"))

    assert (result.code, result.replies) == (1, [{"echo": "a"}, {"error": "inputs is bad"}, {"echo": "c"}])
    assert "line 2" in result.log


def test_nothing_is_sent_from_a_file_with_a_broken_line(tool, echo, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"inputs": 1}\n{"inputs": }\n')

    result = tool("call", echo.url, "in.jsonl")

    assert (result.code, echo.requests) == (1, [])
    assert "line 2" in result.log


def test_a_terminal_gets_a_progress_bar(cloud, echo, requests):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [sys.executable, "-P", "-m", "handlerkit", "call", echo.url, requests(1, 2, 3)]
    replies = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True).stdout
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            shown += chunk

    assert b"100%" in shown
    assert replies == b'{"echo": 1}\n{"echo": 2}\n{"echo": 3}\n'


def test_a_waking_or_flaky_endpoint_is_tried_again(tool, echo, requests):
    echo.fail("POST", 503)
    echo.fail("POST", drop=True)
    echo.fail("POST", 502)

    result = tool("call", echo.url, requests("a"), "--wait", 60)

    assert result.replies == [{"echo": "a"}]
    assert result.log.count("Waiting up to 60 s") == 1
    assert echo.requests[0].headers["X-Scale-Up-Timeout"] == "60"


def test_the_wait_is_bounded_for_the_whole_file(tool, echo, requests):
    echo.fail("POST", 503, times=1000)

    result = tool("call", echo.url, requests(*range(50)), "--wait", 0.3, "--concurrency", 2)

    assert (result.code, result.replies) == (1, [])
    assert "not ready after 0.3 s" in result.log
    assert set(echo.asked) <= {0, 1}


def test_a_silent_endpoint_times_out(tool, echo, requests):
    echo.before = lambda _: echo.release.wait(30)

    result = tool("call", echo.url, requests("a"), "--wait", 0, "--timeout", 0.2)

    assert result.code == 1
    assert "gave no answer" in result.log


def test_a_closed_port_is_an_error_that_hides_the_urls_secrets(tool, requests):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = tool("call", f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/?key=hunter2", requests("a"))

    assert result.code == 1
    assert "Cannot reach" in result.log
    assert "hunter2" not in result.log


def test_a_sleeping_endpoint_is_woken_by_name(tool, deployed, requests):
    deployed.sleep()

    assert tool("call", "plain", requests("a")).replies == [{"generated_text": "v1", "got": {"inputs": "a"}}]


def test_a_paused_endpoint_is_named_as_such_and_not_waited_for(tool, deployed, requests):
    deployed.pause()

    for target in ("plain", deployed.url):
        result = tool("call", target, requests("a"))
        assert result.code == 1
        assert "tester/plain is paused" in result.log
    with Sender(deployed.url, token=WRITE_TOKEN) as sender, pytest.raises(Unavailable, match="is paused"):
        sender({"inputs": "a"})


def test_the_token_goes_to_the_users_endpoint_and_to_no_other_url(tool, deployed, echo, requests):
    assert tool("call", f"{deployed.url}/predict", requests("a")).code == 0
    assert tool("call", f"{echo.url}/{deployed.url}", requests("a")).code == 0

    assert [request.token for request in deployed.requests] == [WRITE_TOKEN]
    assert [request.token for request in echo.requests] == [None]


@pytest.mark.parametrize("status", [307, 308])
def test_the_token_does_not_follow_a_redirect(tool, deployed, echo, requests, status):
    deployed.fail("POST", status, headers={"Location": echo.url})

    assert tool("call", "plain", requests("a")).replies == [{"echo": "a"}]
    assert [request.token for request in echo.requests] == [None]


@pytest.mark.parametrize("status", [301, 302, 303])
def test_a_redirect_that_would_drop_the_body_is_not_followed(tool, echo, other, requests, status):
    echo.fail("POST", status, headers={"Location": other.url})

    result = tool("call", echo.url, requests("a"))

    assert (result.code, other.requests) == (1, [])
    assert other.url in result.log


def test_the_api_key_goes_only_to_an_endpoint_that_has_one(tool, deployed, echo, requests, monkeypatch):
    monkeypatch.setenv("API_KEY", "sesame")
    tool("call", "plain", requests("a"))
    deployed.settings["model"]["secrets"]["API_KEY"] = "sesame"

    tool("call", "plain", requests("a"))
    tool("call", echo.url, requests("a"))

    assert [request.headers["X-API-Key"] for request in deployed.requests + echo.requests] == [None, "sesame", None]


def test_a_stage_has_its_own_endpoint(tool, deploy, requests, tmp_path):
    deploy("plain-staging", "v2")
    (tmp_path / "handlers/plain/endpoint.toml").write_text("[stages.staging]\nhardware.max_replicas = 1\n")

    [reply] = tool("call", "plain", requests("a"), "--stage", "staging").replies

    assert reply["generated_text"] == "v2"


def test_a_token_can_be_named_for_any_url(tool, echo, requests, monkeypatch):
    monkeypatch.setenv("THEIR_TOKEN", "theirs")

    tool("call", echo.url, requests("a"), "--token-env", "THEIR_TOKEN")

    assert [request.token for request in echo.requests] == ["theirs"]


@pytest.mark.parametrize(
    "options",
    [["--concurrency", 0], ["--restart"], ["--out", "in.jsonl", "--restart"], ["--out", "."], ["--token-env", "hf_x"]],
)
def test_wrong_options_send_nothing_and_harm_nothing(tool, echo, requests, options):
    source = requests("a")

    result = tool("call", echo.url, source, *options)

    assert (result.code, echo.requests, source.read_text()) == (2, [], '{"inputs": "a"}\n')
    assert "hf_x" not in result.log


def test_a_url_needs_its_scheme(tool, echo, requests):
    result = tool("call", echo.url.removeprefix("http://"), requests("a"))

    assert (result.code, echo.requests) == (2, [])
    assert "Write it as https://host" in result.log
