import json
import re
from pathlib import Path

import pytest

from support import write_files
from support.hub import WRITE_TOKEN
from support.loopback import Refusal
from support.serving import PARROT, serving

STAGED = {"endpoint.toml": "[stages.staging]\nhardware.max_replicas = 1\n"}


@pytest.fixture
def compare(tool, echo, other, requests):
    """Compares two URLs, whose replies to the inputs 0, 1, 2... are the items of `a` and `b`."""

    def run(a, b, *options):
        echo.reply, other.reply = replying(a), replying(b)
        return tool("compare", echo.url, other.url, requests(*range(len(a))), *options)

    return run


def replying(replies):
    def reply(index):
        if isinstance(replies[index], Exception):
            raise replies[index]
        return replies[index]

    return reply


def test_equal_replies_agree_and_both_latencies_are_given(compare, echo, other):
    result = compare([{"a": 1, "b": 2}, "x"], [{"b": 2.0, "a": 1}, "x"])

    assert (result.code, echo.bodies) == (0, other.bodies)
    assert result.out.endswith("2 of 2 replies agree (100%).\n")
    sides = re.findall(r"(A|B) is (\S+)\n .* requests a second. Latency: median .* p95 .* p99", result.out)
    assert sides == [("A", echo.url), ("B", other.url)]


def test_a_difference_is_shown_with_its_line_its_path_and_both_values(compare):
    long = "the same start " * 20

    result = compare(
        [1, [{"label": "cat"}], {"text": long + "yes"}, {"flag": True}],
        [1, [{"label": "dog"}], {"text": long + "no"}, {"flag": 1, "new": None}],
    )

    assert result.code == 1
    assert 'line 2\n  reply[0].label\n    A: "cat"\n    B: "dog"\n' in result.out
    assert re.search(r'A: "\.\.\..*yes"\n +B: "\.\.\..*no"', result.out)
    assert "reply.flag\n    A: true\n    B: 1\n  reply.new\n    A: absent\n    B: null" in result.out
    assert "1 of 4 replies agree (25%)." in result.out


@pytest.mark.parametrize(("options", "agreed"), [([], 2), (["--tolerance", 0], 1), (["--tolerance", 0.1], 3)])
def test_numbers_agree_within_the_tolerance(compare, options, agreed):
    result = compare([[0.5], [0.5], [0.5]], [[0.5], [0.501], [0.6]], *options)

    assert f"{agreed} of 3 replies agree" in result.out


@pytest.mark.parametrize(("least", "code"), [(0, 0), (0.7, 0), (0.71, 1)])
def test_the_exit_code_follows_min_agreement(compare, least, code):
    result = compare([0] * 10, [0] * 7 + [1] * 3, "--min-agreement", least)

    assert result.code == code
    assert ("below 71%" in result.log) == bool(code)


@pytest.mark.parametrize("share", ["95", "-0.1", "nan", "70%"])
def test_min_agreement_is_a_share(compare, capsys, share):
    with pytest.raises(SystemExit):
        compare([0], [0], "--min-agreement", share)

    assert "not a number from 0 to 1" in capsys.readouterr().err


def test_a_failure_on_one_side_is_a_difference_and_the_same_on_both_is_left_out(compare):
    no, never = Refusal(400, "No"), Refusal(400, "Never")

    result = compare([1, no, 1, no, no, {"error": "x"}], [1, 1, no, never, no, {"error": "x"}])

    assert re.findall(r"^  (only . failed|both.*)$", result.out, re.MULTILINE) == [
        "only A failed",
        "only B failed",
        "both failed, differently",
    ]
    assert "Left out 2 that failed alike" in result.out
    assert "1 of 4 replies agree" in result.out


def test_requests_that_all_fail_prove_nothing(compare):
    result = compare([Refusal(400, "No")], [Refusal(400, "No")], "--min-agreement", 0)

    assert result.code == 1
    assert "Every request failed on both sides" in result.log


def test_a_side_that_is_down_fails_the_comparison(compare, other):
    other.fail("POST", 503, times=100)

    result = compare([1], [1], "--min-agreement", 0, "--wait", 0)

    assert (result.code, "agree" in result.out) == (1, False)
    assert f"{other.url} was not ready" in result.log


def test_a_reply_that_changes_by_itself_is_pointed_out_and_can_be_ignored(tool, echo, other, requests):
    echo.reply = lambda inputs: [{"text": inputs, "took": -1}]
    other.reply = lambda inputs: [{"text": inputs, "took": len(other.requests)}]
    arguments = ["compare", echo.url, other.url, requests("a")]

    assert "B does not agree with itself: line 1, sent again, changed reply[].took" in tool(*arguments).log
    assert tool(*arguments, "--ignore", "took").code == 0


def test_out_lists_every_row_of_a_table_that_differs(tool, echo, other):
    Path("in.csv").write_text("id;inputs\n" + "".join(f"00{row};{row}\n" for row in range(8)))
    other.reply = lambda inputs: {"echo": "0"}

    result = tool("compare", echo.url, other.url, "in.csv", "--keep", "id", "--out", "new/out.jsonl")

    records = list(map(json.loads, Path("new/out.jsonl").read_text().splitlines()))
    assert len(records) == 7
    assert records[0] == {
        "line": 3,
        "kept": {"id": "001"},
        "paths": ["reply.echo"],
        "a": {"echo": "1"},
        "b": {"echo": "0"},
    }
    assert 'line 3, id "001"' in result.out
    assert "and 2 more lines" in result.out
    assert "would overwrite the input" in tool("compare", echo.url, other.url, "in.csv", "--out", "in.csv").log


def test_a_local_handler_production_and_a_stage_are_compared(tool, deploy, deployed, requests, tmp_path):
    write_files(tmp_path / "handlers/plain", STAGED)
    deploy("plain-staging", "v2").sleep()
    file = requests("a", "raise")

    same = tool("compare", "plain", "plain@", file)
    changed = tool("compare", "plain@", "plain@staging", file)

    assert same.code == 0, same.out
    assert "A is plain on this machine" in same.out
    assert "Left out 1 that failed alike" in same.out
    assert changed.code == 1
    assert 'A: "v1"\n    B: "v2"' in changed.out
    assert "Waking tester/plain-staging" in changed.log
    assert "Its stages are staging" in tool("compare", "plain", "plain@stagign", file).log


def test_each_token_goes_only_to_its_own_side(tool, deployed, echo, requests, monkeypatch):
    monkeypatch.setenv("THEIR_TOKEN", "theirs")

    tool("compare", "plain@", echo.url, requests("a"), "--token-env", "THEIR_TOKEN")

    assert {request.token for request in deployed.requests} == {WRITE_TOKEN}
    assert {request.token for request in echo.requests} == {"theirs"}
    assert tool("compare", "plain", "plain@", requests("a"), "--token-env", "THEIR_TOKEN").code == 2


@pytest.mark.slow
def test_a_handler_agrees_with_itself_behind_its_own_server(tool, tmp_path):
    Path("in.csv").write_text("Say,Times\na,2\nb,\nc,many\n")

    with serving(tmp_path / "handlers/parrot", "--server", "handlerkit", files=PARROT) as server:
        result = tool("compare", server.url, "parrot", "in.csv", "--batch-size", 3)

    assert "Left out 1 that failed alike" in result.out
    assert "2 of 2 replies agree" in result.out
