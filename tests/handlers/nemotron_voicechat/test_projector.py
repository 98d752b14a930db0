import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from channel_projector import PARSE_ERROR, Options, Projector, SpecialIds
from support import ROOT
from support.voicechat import FOLDER
from voice.call_parser import BadCall, Call, parse_calls

BOS, EOS, PAD, START, END, OTHER_CONTROL = range(256, 262)  # Below them, a token is one byte.
FRAME = 1764
TOOLS = ("a", "b")
A, B = '{"name": "a", "arguments": {"x": 1}}', '{"name": "b"}'


def unconfigured():
    return Projector(lambda samples, *_: f"{samples.size} samples", 22_050, FRAME)


def opened(**options):
    projector = unconfigured()
    projector.configure(SpecialIds(BOS, EOS, PAD, START, END), lambda token: bytes([token]) if token < 256 else b"")
    projector.begin("r", Options(tool_names=TOOLS, **options))
    return projector


def frames(count):
    return np.zeros(round(count * FRAME), np.float32)


def call(text):
    return [START, *text.encode(), END]


def text_of(events):
    return "".join(event.get("text", "") for event in events)


def ends(events):
    return [event["frame"] for event in events if event.get("end_of_turn")]


def outcomes(events):
    return [event.get("name") or event["error_code"] for event in events if event["stage_role"] == "function"]


def called(text):
    return outcomes(opened().push("r", function_ids=call(text)))


def test_every_event_has_the_fields_of_its_kind():
    projector = opened(response_format="flac")
    events = projector.push("r", [PAD, BOS, *b"x", EOS], call(A) + call("?"), frames(4))
    projector.push("r", audio=frames(2))
    events += projector.push("r", [BOS, EOS])
    assert {event.pop("data_plane_request_id") for event in events} == {"r"}
    assert int(events[2].pop("call_id").removeprefix("call_"), 16)
    assert "not valid JSON" in events[3].pop("error")
    quiet = {"is_listen": False, "end_of_turn": False}
    listening = {"is_listen": True, "model_listen": True, "listen_source": "model_listen", "end_of_turn": False}
    turn_end = {"stage_role": "tts", "text": "", "is_listen": False, "end_of_turn": True}
    sound = {"audio_data": "7056 samples", "audio_format": "flac", "sample_rate_hz": 22_050, "audio_duration_ms": 320}
    assert events == [
        {"stage_role": "llm", "frame": 0, **listening},
        {"stage_role": "llm", "frame": 2, "text": "x", **quiet},
        {"stage_role": "function", "frame": 37, "function_call": True, "name": "a", "arguments": '{"x":1}'},
        {"stage_role": "function", "frame": 40, "error_code": PARSE_ERROR},
        {**turn_end, "frame": 3, **sound, "audio_text_mark": True},
        {**turn_end, "frame": 5},
    ]


def test_only_the_wanted_modalities_are_sent():
    turn = [BOS, *b"hi", EOS]
    text = opened(modalities=["text"]).push("r", turn, audio=frames(5))
    assert (text_of(text), ends(text), any("audio_data" in event for event in text)) == ("hi", [3], False)
    audio = opened(modalities=["audio"], speed=2).push("r", turn, audio=frames(5))
    assert (text_of(audio), [event["audio_duration_ms"] for event in audio]) == ("", [160, 40])


def test_a_turn_ends_only_once_the_audio_covers_its_eos():
    projector = opened()
    assert ends(projector.push("r", [BOS, *b"a", EOS], audio=frames(3)[1:])) == []
    assert ends(projector.push("r", audio=[0.0])) == [2]


def test_a_call_does_not_end_a_turn():
    events = opened().push("r", [BOS, *[PAD] * 40], call(A), frames(41))
    assert (outcomes(events), ends(events)) == (["a"], [])


def test_pads_inside_a_call_and_ids_outside_one_are_skipped():
    padded = [token for byte in B.encode() for token in (byte, PAD)]
    assert outcomes(opened().push("r", function_ids=[*b"junk", END, START, *padded, END, *b"junk"])) == ["b"]


def test_it_needs_five_distinct_special_ids_and_an_open_request():
    with pytest.raises(RuntimeError, match="configure"):
        unconfigured().begin("r")
    with pytest.raises(ValueError, match="five different"):
        SpecialIds(1, 2, 2, 3, 4)
    with pytest.raises(ValueError, match="begin"):
        opened().push("other", [PAD])


def test_a_terminal_request_takes_no_more():
    projector = opened()
    assert not projector.is_terminal("r")
    projector.mark_terminal("r")
    assert projector.is_terminal("r")
    assert projector.push("r", [PAD], call(A), frames(1)) == []


def test_closing_a_conversation_closes_its_requests_alone():
    projector = opened()
    for name, conversation in [("x", "one"), ("y", "one"), ("z", "two")]:
        projector.begin(name, conversation=conversation)
        projector.push(name, [BOS, EOS])
    assert [event["data_plane_request_id"] for event in projector.close_conversation("one")] == ["x", "y"]
    assert ends(projector.push("z", audio=frames(2))) == [1]
    with pytest.raises(ValueError, match="not open"):
        projector.push("y", [PAD])


def test_it_imports_neither_torch_nor_nemo():
    code = "import sys, channel_projector; print({'torch', 'nemo', 'transformers'} & set(sys.modules))"
    code = f"import sys; sys.path[:0] = {[str(FOLDER), str(ROOT)]}; {code}"
    assert subprocess.check_output([sys.executable, "-B", "-c", code], text=True).strip() == "set()"


class TestFaultsOfTheUpstreamProjector:
    def test_keeps_every_id_of_a_chunk(self):
        events = opened().push("r", np.array([BOS, *b"hello"]), call(A))
        assert (text_of(events), outcomes(events)) == ("hello", ["a"])

    def test_joins_a_character_that_spans_tokens(self):
        projector = opened()
        first, *rest = "😀é".encode()
        events = projector.push("r", [BOS, first, PAD]) + [e for byte in rest for e in projector.push("r", [byte])]
        assert [event["text"] for event in events] == ["😀", "é"]

    def test_does_not_listen_inside_a_turn(self):
        events = opened().push("r", [PAD, BOS, PAD, *b"a", PAD, EOS, PAD])
        assert [event["frame"] for event in events if event["is_listen"]] == [0, 6]

    def test_gives_every_end_that_one_audio_chunk_covers(self):
        events = opened().push("r", [BOS, EOS] * 3, audio=frames(7))
        assert ends(events) == [1, 3, 5]
        assert [event["audio_duration_ms"] for event in events] == [160, 160, 160, 80]

    @pytest.mark.parametrize("stop", [Projector.mark_terminal, Projector.close])
    @pytest.mark.parametrize(("text", "outcome"), [(A, "a"), (A[:-9], PARSE_ERROR)])
    def test_keeps_an_open_call_and_a_pending_end_when_the_stream_stops(self, stop, text, outcome):
        projector = opened()
        projector.push("r", [BOS, EOS], call(text)[:-1])
        events = stop(projector, "r")
        assert (outcomes(events), ends(events)) == ([outcome], [1])
        assert stop(projector, "r") == []

    @pytest.mark.parametrize(("size", "chunks"), [(0.25, 48), (1.5, 8)])
    def test_does_not_drift_on_chunks_that_are_not_whole_frames(self, size, chunks):
        projector = opened()
        projector.push("r", [BOS, *[PAD] * 10, EOS])
        assert [ends(projector.push("r", audio=frames(size))) for _ in range(chunks)] == [[]] * (chunks - 1) + [[11]]

    def test_does_not_end_a_turn_that_never_began(self):
        assert ends(opened().push("r", [EOS, OTHER_CONTROL, EOS, BOS, EOS, EOS], audio=frames(6))) == [4]

    def test_keeps_a_call_at_a_second_start(self):
        assert outcomes(opened().push("r", function_ids=call(A)[:-1] + call(B))) == ["a", "b"]

    def test_keeps_the_call_of_a_second_block(self):
        assert called(f"<TOOLCALL>[{A}]</TOOLCALL>\n<TOOLCALL>{B}</TOOLCALL>") == ["a", "b"]

    @pytest.mark.parametrize(
        "bad", ["7", "[]", '{"name": " "}', '{"name": "a", "arguments": [1]}', '{"name": "a", "arguments": {x: y}}']
    )
    def test_keeps_good_calls_beside_a_bad_one(self, bad):
        assert called(f"[{A}, {bad}, {B}]") == ["a", PARSE_ERROR, "b"]

    @pytest.mark.parametrize("arguments", ["null", '""', '"{}"', "{}"])
    def test_takes_null_arguments_as_none(self, arguments):
        assert parse_calls(f'{{"name": "a", "arguments": {arguments}}}', TOOLS) == [Call("a", "{}")]

    @pytest.mark.parametrize("arguments", ['{"x": NaN}', '{"x": [-Infinity]}', '{"x": 1e999}', r'"{\"x\": NaN}"'])
    def test_refuses_nan(self, arguments):
        assert called(f'[{{"name": "a", "arguments": {arguments}}}, {B}]') == [PARSE_ERROR, "b"]

    def test_survives_deep_nesting(self):
        deep = "[" * 50_000 + "]" * 50_000
        assert called(f'[{{"name": "a", "arguments": {{"x": {deep}}}}}, {B}]') == [PARSE_ERROR, "b"]

    def test_refuses_an_undeclared_tool(self):
        [bad] = parse_calls('{"name": "c"}', TOOLS)
        assert "'c' is not among the request's tools" in bad.error

    @pytest.mark.parametrize("closed", [False, True])
    def test_keeps_no_state_across_a_reused_or_closed_id(self, closed):
        projector = opened()
        projector.push("r", [BOS, EOS, BOS, 0xE2], [START, *b"[{"], frames(0.5))
        projector.close("r") if closed else projector.mark_terminal("r")
        projector.begin("r", Options(tool_names=TOOLS))
        chunks = [PAD, BOS, *b"a", EOS], call(A), frames(4)
        assert projector.push("r", *chunks) == opened().push("r", *chunks)


def summary(events):
    return (
        [(event["frame"], event.get("text")) for event in events if event["stage_role"] == "llm"],
        [event for event in events if event["stage_role"] == "function"],
        ends(events),
        sum(int(event["audio_data"].split()[0]) for event in events if "audio_data" in event),
    )


def joined(pieces):
    return st.lists(st.sampled_from(pieces), max_size=15).map(
        lambda chosen: [token for each in chosen for token in each]
    )


@given(
    text=joined([[BOS], [EOS], [PAD], [OTHER_CONTROL], b"hi", "é😀".encode(), b"\xe2"]),
    function=joined([[START], [END], [PAD], call(A), B.encode(), b"[", b","]),
    samples=st.integers(0, 40 * FRAME),
    cuts=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, FRAME)), max_size=80),
)
def test_chunking_and_interleaving_change_nothing(text, function, samples, cuts):
    channels = [text, function, np.zeros(samples, np.float32)]
    whole, pieces, events = opened(), opened(), []
    expected = whole.push("r", *channels) + whole.close("r")
    for channel, count, extra in cuts:
        size = count // 2 * FRAME + extra if channel == 2 else count
        chunks = [(), (), ()]
        chunks[channel], channels[channel] = channels[channel][:size], channels[channel][size:]
        events += pieces.push("r", *chunks)
        assert all((frame + 1) * FRAME <= samples - len(channels[2]) for frame in ends(events))
    assert summary(events + pieces.push("r", *channels) + pieces.close("r")) == summary(expected)


FRAGMENTS = [
    *'[]{},:"\\ ',
    "<TOOLCALL>",
    "</TOOLCALL>",
    A,
    '"name"',
    '"arguments"',
    '"a"',
    "NaN",
    r'"\ud800"',
    "9" * 5000,
]


@given(st.text() | st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_no_text_makes_the_call_parser_raise(text):
    calls = parse_calls(text, TOOLS)
    assert calls
    for each in calls:
        assert (
            len(each.error.encode()) < 1000
            if isinstance(each, BadCall)
            else isinstance(json.loads(each.arguments), dict)
        )


STRINGS = st.text() | st.lists(st.sampled_from(FRAGMENTS[:12])).map("".join)


@given(
    st.lists(st.dictionaries(STRINGS, STRINGS | st.lists(st.integers()), max_size=3), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_any_arguments_come_through(every_arguments, as_string, tagged):
    text = json.dumps([{"name": "a", "arguments": json.dumps(each) if as_string else each} for each in every_arguments])
    calls = parse_calls(f"<TOOLCALL>{text}</TOOLCALL>" if tagged else text, TOOLS)
    assert calls == [Call("a", json.dumps(each, separators=(",", ":"))) for each in every_arguments]
