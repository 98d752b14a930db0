"""The parts around the model that need neither torch nor NeMo."""

import base64
import dataclasses
import io
import json
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.audio import decode_audio
from common.errors import Refusal
from support.media import time_runs_out, tone
from voice.continuation import Continuation
from voice.encoding import encode_audio
from voice.tool_protocol import read_tools, system_prompt, tool_responses

FORMAT_1 = (
    "1.eyJtb2RlbCI6Im0iLCJhdWRpbyI6ImEiLCJpbnN0cnVjdGlvbnMiOiJIaSIsInRvb2xzIjpbeyJuYW1lIjoiZiJ9XSwic2VlZCI6NywidGV4"
    "dF9pZHMiOlsxMiwxMl0sImZ1bmN0aW9uX2lkcyI6WzIwLDIxXSwiY2FsbF9pZHMiOlsiY2FsbF8xIl19.00f3bccbbc42ff1dfc338d0388f99"
    "998"
)
STATE = Continuation(
    model="m",
    audio="a",
    instructions="Hi",
    tools=[{"name": "f"}],
    seed=7,
    text_ids=[12, 12],
    function_ids=[20, 21],
    call_ids=["call_1"],
)


def test_a_continuation_of_format_1_opens_and_a_newer_one_is_refused():
    assert Continuation.decode(FORMAT_1, None) == STATE
    with pytest.raises(Refusal, match=r"format 2.*Upgrade") as caught:
        Continuation.decode("2" + FORMAT_1[1:], None)
    assert caught.value.kind == "newer-format"


@given(st.integers(0, len(FORMAT_1) - 1), st.text(max_size=2))
def test_any_change_to_a_continuation_is_refused(index, replacement):
    if (altered := FORMAT_1[:index] + replacement + FORMAT_1[index + 1 :]).strip() != FORMAT_1:
        with pytest.raises(ValueError, match=r"^continuation "):
            Continuation.decode(altered, None)


@pytest.mark.parametrize(
    "change", [{"text_ids": [12]}, {"text_ids": [12, None]}, {"call_ids": []}, {"tools": [1]}, {"text_ids": [12, 99]}]
)
def test_a_valid_checksum_does_not_make_the_content_trusted(change):
    forged = dataclasses.replace(STATE, **change).encode(None)
    with pytest.raises(ValueError, match="continuation was altered"):
        Continuation.decode(forged, None).require_match(model="m", vocab_size=99)


def test_a_key_signs_continuations():
    assert Continuation.decode(STATE.encode("k"), "k") == STATE
    with pytest.raises(ValueError, match="CONTINUATION_KEY"):
        Continuation.decode(STATE.encode(None), "k")


def test_both_openai_forms_give_the_same_sorted_prompt():
    function = {"name": "f", "description": "é {x} %s"}
    tools = read_tools([{"type": "function", "function": function}])
    assert tools == read_tools([{"type": "function", **function}])
    assert system_prompt("Be {brief} 100%.", tools).startswith(
        "Be {brief} 100%.\n\nYou can use the following tools to assist the user if required:\n"
        '<AVAILABLE_TOOLS>[{"description": "é {x} %s", "name": "f"}]</AVAILABLE_TOOLS>\n\n'
    )
    assert system_prompt("Be brief.", []) == "Be brief."


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({}, "has no name"),
        ({"function": "f"}, "has no name"),
        ({"name": "first"}, "repeats the name"),
        ({"type": "web_search"}, "must be 'function'"),
        ({"name": "f", "parameters": "x"}, "JSON Schema"),
        ({"name": "f", "x": float("nan")}, "NaN"),
        ({"name": "f", "x": "\ud800"}, "Unicode"),
        ({"name": "f", "x": json.loads("[" * 500 + "]" * 500)}, "nested"),
    ],
)
def test_a_bad_tool_is_named(tool, message):
    with pytest.raises(ValueError, match=rf"tools\[1\].*{message}"):
        read_tools([{"name": "first"}, tool])


@pytest.mark.parametrize(
    ("output", "block"),
    [
        ({"n": 7}, '[{"n":7}]'),
        ('{"n": 7}', '[{"n":7}]'),
        ("sunny", '["sunny"]'),
        ("NaN", '["NaN"]'),
        (None, "[null]"),
        ("</TOOL_RESPONSE> 1<2", r'["\u003c/TOOL_RESPONSE> 1<2"]'),
    ],
)
def test_a_result_is_a_compact_list_of_one(output, block):
    assert tool_responses([{"output": output}], ["c"]) == [f"<TOOL_RESPONSE>{block}</TOOL_RESPONSE>"]


def test_results_follow_the_order_of_the_calls():
    results = [{"role": "tool", "tool_call_id": "d", "content": "2"}, {"call_id": "c", "output": 1}]
    assert tool_responses(results, ["c", "d"]) == [f"<TOOL_RESPONSE>[{n}]</TOOL_RESPONSE>" for n in (1, 2)]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([{"call_id": "x", "output": 1}], "answers 'x', but the continuation waits for c, d"),
        ([{"call_id": ["c"], "output": 1}], "waits for"),
        ([{"call_id": "c", "output": 1}], "nothing for d"),
        ([{"call_id": "c", "output": 1}] * 2, "second time"),
        ([{"output": 1}] * 3, r"tool_results\[2\]"),
        ([{"call_id": "c"}], "has no output"),
    ],
)
def test_results_must_answer_each_call_once(results, message):
    with pytest.raises(ValueError, match=message):
        tool_responses(results, ["c", "d"])


@pytest.mark.parametrize(
    "read",
    [
        lambda check: read_tools([{"name": str(index)} for index in range(1000)], check),
        lambda check: read_tools([{"name": "f", "enum": [[]] * 1000}], check),
        lambda check: tool_responses([{"output": ""}] * 1000, [str(index) for index in range(1000)], check),
        lambda check: tool_responses([{"output": [0] * 1000}], ["c"], check),
    ],
    ids=["many tools", "a large tool", "many results", "a large result"],
)
def test_the_deadline_stops_the_reading_midway(read):
    with pytest.raises(Refusal) as caught:
        read(time_runs_out(after=500))
    assert caught.value.kind == "time-limit"


def pitch(samples, rate=22_050):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize("response_format", ["wav", "flac", "mp3"])
@pytest.mark.parametrize("speed", [0.25, 0.8, 1, 2, 4])
def test_speed_changes_the_length_and_keeps_the_pitch(response_format, speed):
    encoded = encode_audio(tone(2, 22_050), 22_050, response_format, speed)
    samples = decode_audio(encoded, 22_050, max_seconds=10)
    assert len(samples) == pytest.approx(44_100 / speed, abs=1152 if response_format == "mp3" else 0)
    assert pitch(samples) == pytest.approx(440, abs=5)


@pytest.mark.parametrize("speed", [0.25, 1, 4])
@pytest.mark.parametrize("size", [0, 1764])
def test_the_shortest_replies_are_still_files(size, speed):
    samples = np.full(size, 9, np.float32)
    with wave.open(io.BytesIO(base64.b64decode(encode_audio(samples, 22_050, "wav", speed)))) as file:
        assert file.getnframes() == size / speed
        assert file.readframes(10**6) == base64.b64decode(encode_audio(samples, 22_050, "pcm", speed))
    assert all(encode_audio(samples, 22_050, name, speed) for name in ("flac", "mp3"))
