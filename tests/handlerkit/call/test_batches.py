"""`--batch-size`: fewer requests, and the same output."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.loopback import Refusal


def batching(answer, *, always_list=False, most=100):
    """A handler that refuses a whole batch for one bad item."""

    def reply(inputs):
        if not isinstance(inputs, list):
            return [answer(inputs)] if always_list else answer(inputs)
        if "bad" in inputs or len(inputs) > most:
            raise Refusal(400, "the batch is bad")
        return [answer(item) for item in inputs]

    return reply


def labelled(text):
    return {"label": text}


def vector(text):
    return [len(text), 0.5]


def ranking(text):
    return [{"label": text}, {"label": "other"}]


def test_lines_go_in_groups_and_each_gets_its_own_output_line(tool, echo, requests):
    echo.reply = batching(labelled)

    result = tool("call", echo.url, requests(*"abcdefgh"), "--batch-size", 3, "--concurrency", 1)

    assert (result.code, result.replies) == (0, [labelled(text) for text in "abcdefgh"])
    assert echo.asked == [list("abc"), "a", list("def"), list("gh")]  # The lone one shows what form a reply has.
    assert " lines). Latency" in result.log


@settings(max_examples=30)
@given(
    inputs=st.lists(st.sampled_from(["a", "bb", "ccc", "bad"]), min_size=1, max_size=9),
    size=st.integers(2, 6),
    answer=st.sampled_from([labelled, vector, ranking, str.upper]),
    always_list=st.booleans(),
    most=st.sampled_from([2, 100]),
)
def test_the_output_is_that_of_lines_sent_singly(tool, echo, requests, inputs, size, answer, always_list, most):
    echo.reply = batching(answer, always_list=always_list, most=most)
    expected = [{"error": "inputs is bad"} if text == "bad" else echo.reply(text) for text in inputs]

    result = tool("call", echo.url, requests(*inputs), "--batch-size", size)

    assert (result.code, result.replies) == (int("bad" in inputs), expected)


def test_a_bad_line_is_isolated_in_a_few_requests(tool, echo, requests):
    echo.reply = batching(labelled)
    inputs = [*map(str, range(40)), "bad", *map(str, range(23))]

    result = tool("call", echo.url, requests(*inputs), "--batch-size", 64)

    assert [index for index, reply in enumerate(result.replies) if "error" in reply] == [40]
    assert "line 41 failed: inputs is bad" in result.log
    assert len(echo.asked) <= 14


def test_a_line_whose_error_is_returned_and_not_raised_is_isolated_too(tool, echo, requests):
    def reply(inputs):
        if "odd" in inputs:
            return [{"error": "odd"}]
        return batching(labelled, always_list=True)(inputs)

    echo.reply = reply

    result = tool("call", echo.url, requests("a", "odd", "c", "d"), "--batch-size", 4)

    assert result.replies == [[labelled("a")], [{"error": "odd"}], [labelled("c")], [labelled("d")]]


@pytest.mark.parametrize(
    "answer",
    [labelled, lambda inputs: ranking(str(inputs)), vector],
    ids=["an object", "a ranking as long as the batch", "a vector as long as the batch"],
)
def test_a_handler_that_takes_no_batches_gets_its_lines_singly(tool, echo, requests, answer):
    echo.reply = answer

    result = tool("call", echo.url, requests(*"abcdef"), "--batch-size", 2, "--concurrency", 1)

    assert result.replies == [answer(text) for text in "abcdef"]
    assert echo.asked[-4:] == list("cdef")
    assert result.log.count("so lines go singly") == 1


def test_only_lines_with_the_same_parameters_share_a_request(tool, echo):
    echo.reply = batching(labelled)
    bodies = [
        {"inputs": "a", "parameters": {"top_k": 1}},
        {"inputs": "b", "parameters": {"top_k": 2}},
        {"inputs": "c", "parameters": {"top_k": 2}},
        {"inputs": ["d", "e"], "parameters": {"top_k": 2}},
        {"inputs": "f", "parameters": {"top_k": 2}},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, bodies)))

    result = tool("call", echo.url, "in.jsonl", "--batch-size", 9, "--concurrency", 1)

    assert echo.bodies[:2] == [bodies[0], {"inputs": ["b", "c"], "parameters": {"top_k": 2}}]
    assert result.replies == [*map(labelled, "abc"), [labelled("d"), labelled("e")], labelled("f")]


def test_a_run_resumes_with_another_batch_size(tool, echo, requests):
    echo.reply = batching(labelled)
    tool("call", echo.url, requests("a", "bad", "c", "d"), "--batch-size", 4, "--out", "out.jsonl")
    echo.requests.clear()

    tool("call", echo.url, requests("a", "b", "c", "d"), "--out", "out.jsonl")

    assert echo.asked == ["b"]
    assert Path("out.jsonl").read_text().splitlines() == [json.dumps(labelled(text)) for text in "abcd"]
