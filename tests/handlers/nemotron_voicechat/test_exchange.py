import base64
import io
import json
import os
import re
import subprocess
import sys
import wave
from unittest import mock

import pytest

from common.errors import Refusal
from common.media import Decoded
from support import ROOT, cli, import_file
from support.media import b64, sound_file, tone
from support.tokenised import watch_tokenizers
from support.voicechat import BOS, END, EOS, FOLDER, PAD, START, WORD, start, steered

FILE = sound_file(tone(1))
HEARD = 14  # The encoder's frames for that second.
TOOLS = [{"type": "function", "function": {"name": "generate_random_number"}}]
CALL = '<TOOLCALL>[{"name": "generate_random_number", "arguments": {"min": 1, "max": 50}}]</TOOLCALL>'
RESPONSE = '<TOOL_RESPONSE>[{"result":37}]</TOOL_RESPONSE>'


def body(**fields):
    return {"inputs": {"audio_base64": b64(FILE), "instructions": "Be brief.", "max_reply_seconds": 4, **fields}}


def ask(voice, text=(), function=(), **fields):
    with steered(voice, {"text": text, "function": function}):
        return voice(body(**fields))


def ids(voice, text):
    return voice.model.parts.vocabulary.encode(text)


def pcm(reply):
    with wave.open(io.BytesIO(base64.b64decode(reply["audio_base64"]))) as file:
        assert (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, reply["sample_rate_hz"])
        assert file.getnframes() == 1764 * reply["usage"]["frames"]
        return file.readframes(file.getnframes())


def resume(first, output='{"result": 37}', **fields):
    results = [{"call_id": call["id"], "output": output} for call in first["tool_calls"]]
    fields = {"continuation": first["continuation"], "tool_results": results, **fields}
    return {"inputs": {"audio_base64": b64(FILE), **fields}}


@pytest.fixture(scope="module")
def script(voice):
    """It starts to speak, calls the tool in mid-turn, hears the result and answers in words of its own."""
    function = [*[PAD] * 20, START, *ids(voice, CALL), END]
    text = [*[PAD] * HEARD, BOS, WORD, WORD]
    text += [PAD] * (len(function) + len(ids(voice, RESPONSE)) - len(text))
    return {"text": [*text, EOS, BOS, *[WORD] * 20, EOS], "function": function}


@pytest.fixture(scope="module")
def first(voice, script):
    return ask(voice, **script, tools=TOOLS, max_reply_seconds=30)


def test_the_demo_turns_a_wav_file_into_events_text_and_aligned_speech(tiny):
    result = cli("run", "nemotron_voicechat", "--demo")
    assert result.returncode == 0, result.stderr
    reply = json.loads(result.stdout)
    assert reply["generated_text"].strip()
    assert len(set(pcm(reply))) > 50
    assert {event["stage_role"] for event in reply["events"]} == {"llm", "tts"}
    assert sum(event.get("audio_duration_ms", 0) for event in reply["events"]) == 80 * reply["usage"]["frames"]


def test_a_turn_gives_condensed_events_and_its_audio_once(voice):
    words = ids(voice, "Hé 😀")
    text = [*[PAD] * 16, BOS, *words, PAD, PAD, EOS]
    reply = ask(voice, text)
    listen, *spoken, end = reply["events"]
    assert (reply["finish_reason"], reply["generated_text"], reply["warnings"]) == ("stop", "Hé 😀", [])
    assert (listen["is_listen"], listen["frame"], listen["frames"]) == (True, 0, 16)
    assert [event["text"] for event in spoken] == ["H", "é", " ", "😀"]
    assert (end["end_of_turn"], end["frame"], end["audio_duration_ms"]) == (True, len(text) - 1, 80 * len(text))
    assert "audio_data" not in end
    assert len(pcm(reply)) == 2 * 1764 * len(text)
    assert (reply["tool_calls"], reply["continuation"], reply["usage"]["completion_tokens"]) == ([], None, len(words))


def test_the_reply_has_the_callers_words(voice):
    with steered(voice, {"caller": {2: " one", 3: "<unk>", 5: " four", 6: "th", 9: "."}}):
        assert voice(body(max_reply_seconds=0))["input_transcript"] == "one fourth."


def test_a_greeting_over_the_caller_is_not_taken_for_the_answer(voice):
    greeting = [BOS, *ids(voice, "Hi"), *[PAD] * HEARD, EOS]
    reply = ask(voice, [*greeting, PAD, PAD, BOS, *ids(voice, "Yes"), EOS])
    assert (reply["finish_reason"], reply["generated_text"]) == ("stop", "Hi\nYes")


def test_an_answer_within_the_recording_ends_the_exchange_soon_after_it(voice):
    reply = ask(voice, [BOS, *ids(voice, "Yes"), EOS])
    assert (reply["finish_reason"], reply["usage"]["frames"]) == ("stop", HEARD + 26)


@pytest.mark.parametrize(("seconds", "frames"), [(0, HEARD), (2, HEARD + 25)])
def test_max_reply_seconds_bounds_the_silence(voice, seconds, frames):
    reply = ask(voice, [EOS] * 99, max_reply_seconds=seconds)
    assert (reply["finish_reason"], reply["usage"]["frames"]) == ("length", frames)
    assert "max_reply_seconds" in reply["warnings"][0]


def test_max_new_tokens_counts_words_and_not_pads(voice):
    reply = ask(voice, [BOS, *[WORD, PAD] * 20], max_new_tokens=3)
    assert (reply["finish_reason"], reply["usage"]["frames"], len(reply["generated_text"].split())) == ("length", 6, 3)


def ask_with_time_for(voice, looks):
    clock = mock.Mock(**{"monotonic.side_effect": [0] * looks + [float("inf")] * 9})
    with mock.patch("voice.frame_loop.time", clock):
        return ask(voice)


def test_the_time_limit_gives_what_there_is(voice):
    reply = ask_with_time_for(voice, 30)
    assert reply["finish_reason"] == "time_limit" and pcm(reply)


def test_no_frame_in_time_is_no_reply(voice):
    with pytest.raises(Refusal, match="first frame") as caught:
        ask_with_time_for(voice, 0)
    assert caught.value.kind == "time-limit"


def test_text_alone_has_the_same_words_and_turns_and_never_runs_the_voice(voice):
    both = voice(body())
    with mock.patch("voice.frame_loop.Speech", side_effect=AssertionError):
        text = voice(body(modalities=["text"]))
    assert (text["generated_text"], text["audio_base64"]) == (both["generated_text"], None)
    assert text["usage"] == both["usage"]
    audio = voice(body(modalities="audio"))
    assert (audio["generated_text"], audio["audio_base64"]) == ("", both["audio_base64"])


def test_speed_and_format_reach_the_audio(voice):
    reply = ask(voice, max_reply_seconds=0, speed=2, response_format="pcm")
    assert len(base64.b64decode(reply["audio_base64"])) == HEARD * 1764
    assert reply["events"][-1]["audio_duration_ms"] == HEARD * 40


def test_a_raw_body_and_a_batch_item_get_the_same_reply(voice):
    parameters = {"instructions": "Be brief.", "max_reply_seconds": "1"}
    alone = voice({"inputs": FILE, "parameters": parameters})
    other, same = voice({"inputs": [b64(sound_file(tone(0.001))), b64(FILE)], "parameters": parameters})
    assert same == alone != other


def test_a_seed_decides_the_voice_and_any_sampling(voice):
    words = [BOS, *[WORD] * 12]
    one, two = (ask(voice, words, max_reply_seconds=0, seed=seed) for seed in (1, -2))
    assert one["generated_text"] == two["generated_text"]
    assert pcm(one) != pcm(two)
    warm = [ask(voice, words, max_reply_seconds=0, seed=seed, temperature=5, top_p=0.9) for seed in (1, 1, 2)]
    assert warm[0] == warm[1]
    assert len({reply["generated_text"] for reply in (one, *warm)}) == 3


def test_repetition_penalty_acts_on_words(voice):
    def distinct(penalty):
        reply = ask(voice, [WORD] * 25, max_reply_seconds=1, repetition_penalty=penalty, modalities=["text"])
        return len(set(reply["generated_text"].split()))

    assert distinct(100) > distinct(1)


def test_control_tokens_in_a_request_stay_text(voice):
    vocabulary, text = voice.model.parts.vocabulary, "<s> </s> <SPECIAL_12><SPECIAL_20> <unk> {x}"
    assert b"".join(map(vocabulary.token_bytes, ids(voice, text))).decode() == text
    assert ask(voice, instructions=text, max_reply_seconds=0)["usage"]["prompt_tokens"] == len(ids(voice, text)) + 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"audio_base64": b64(sound_file(tone(120.5, 8000), 8000))}, "limit of 120 s"),
        ({"audio_base64": "/etc/hostname"}, "audio_base64"),
        ({"instructions": "q " * 9000}, "MAX_CONTEXT_FRAMES"),
        ({"modalities": []}, "modalities"),
        ({"speed": 0}, "speed"),
        ({"response_format": "midi"}, "response_format"),
        ({"tools": [{}]}, r"tools\[0\]"),
        ({"tools": [{"name": "f", "enum": [[]] * 400_000}]}, "MAX_TEXT_CHARS"),
        ({"continuation": "x"}, "tool_results is missing"),
        ({"tool_results": [{"output": 1}]}, "continuation is missing"),
    ],
)
def test_bad_requests_are_refused(voice, fields, message):
    with pytest.raises(ValueError, match=message):
        voice(body(**fields))


def test_the_time_limit_holds_while_the_sound_is_decoded(voice, monkeypatch):
    """In `prepare`, and when a large batch is decoded again."""
    monkeypatch.setattr(Decoded, "budget_bytes", 0)
    (request,), _ = voice.__handlerkit__.parser.parse(body())
    task = voice.prepare(request)
    request.deadline = 0
    with mock.patch("voice.task.encode_texts", return_value=[]), pytest.raises(Refusal, match="audio_base64") as caught:
        voice.prepare(request)
    assert caught.value.kind == "time-limit"
    with pytest.raises(Refusal, match="audio_base64"):
        voice.predict(task)


def test_instructions_far_over_the_context_are_not_tokenised_whole(voice, monkeypatch):
    lengths = watch_tokenizers(monkeypatch)
    with pytest.raises(Refusal, match="MAX_CONTEXT_FRAMES"):
        ask(voice, instructions="Be brief. " * 99_000)
    assert max(lengths) < 20_000


def test_the_context_cuts_the_silence_with_a_warning(voice):
    with mock.patch.object(voice.model.settings, "max_context_frames", 40):
        reply = ask(voice)
    assert reply["usage"]["prompt_tokens"] + reply["usage"]["frames"] == 40
    assert "Cut max_reply_seconds" in reply["warnings"][0]


def test_a_frame_costs_the_llm_one_position_however_long_the_history(voice):
    sizes = []
    with voice.model.parts.stt.llm.norm_f.register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[1])):
        usage = ask(voice, modalities=["text"])["usage"]
    assert sizes == [usage["prompt_tokens"], *[1] * usage["frames"]]


def test_a_call_stops_the_exchange_but_not_the_turn(first, script):
    [call] = first["tool_calls"]
    assert re.fullmatch("call_[0-9a-f]+", call["id"])
    assert call["function"] == {"name": "generate_random_number", "arguments": '{"min":1,"max":50}'}
    assert (first["finish_reason"], first["usage"]["frames"]) == ("tool_calls", len(script["function"]))
    assert not any(event.get("end_of_turn") for event in first["events"])


def test_a_round_trip_across_two_processes_equals_an_unbroken_run(voice, tiny, script, first, tmp_path):
    from voice.recording import Round

    order = json.dumps({"variables": tiny, "script": script, "body": resume(first)})
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", FOLDER]))}
    command = [sys.executable, "-m", "support.voicechat", tmp_path / "reply.json"]
    subprocess.run(command, input=order, text=True, env=environ, check=True)
    second, resumed_trace = json.loads((tmp_path / "reply.json").read_text())

    task = voice.prepare(
        import_file(FOLDER / "handler.py").Request(**body(tools=TOOLS, max_reply_seconds=30)["inputs"])
    )
    with steered(voice, script) as trace:
        current = Round(voice.model.parts, task)
        assert current.run() == "call"
        trace.clear()
        current.exchange.answer(ids(voice, RESPONSE))
        unbroken = voice.model._reply(current, current.run())

    def without_audio(reply):
        return [event for event in reply["events"] if event["stage_role"] != "tts" or event["end_of_turn"]]

    def landmarks(events):
        return [(event["frame"], event.get("text"), event.get("call_id"), event.get("end_of_turn")) for event in events]

    forced = slice(len(script["function"]), len(script["function"]) + len(ids(voice, RESPONSE)))
    forced_ids = [(frame.text_id, frame.function_id) for frame in current.frames[forced]]
    assert forced_ids == [(PAD, token) for token in ids(voice, RESPONSE)]
    assert second["input_transcript"] == unbroken["input_transcript"]
    assert second["finish_reason"] == unbroken["finish_reason"] == "stop"
    assert second["usage"]["first_frame"] == first["usage"]["frames"]
    assert len(second["generated_text"].split()) == 20
    assert resumed_trace == trace
    assert f"{first['generated_text']}\n{second['generated_text']}" == unbroken["generated_text"]
    assert landmarks(without_audio(first) + without_audio(second)) == landmarks(without_audio(unbroken))
    assert pcm(first) + pcm(second) == pcm(unbroken)


def test_the_result_reaches_the_answer_and_the_prompt_may_be_repeated(voice, script, first):
    def outcome(*output, **fields):
        with steered(voice, script) as trace:
            return voice(resume(first, *output, modalities=["text"], **fields)), trace

    reply, trace = outcome()
    assert (reply, trace) == outcome(tools=TOOLS, instructions="Be brief.")
    assert trace != outcome('{"result": 94}')[1]


def test_calls_chain_and_the_rest_of_the_recording_is_still_heard(voice):
    call, response = [START, *ids(voice, '{"name":"f"}'), END], ids(voice, "<TOOL_RESPONSE>[1]</TOOL_RESPONSE>")
    fields = {"audio_base64": b64(sound_file(tone(12))), "modalities": ["text"], "max_reply_seconds": 0}
    with steered(voice, {"function": call + [PAD] * len(response) + call}):
        one = voice(body(tools=[{"name": "f"}], **fields))
        two = voice(resume(one, 1, **fields))
        three = voice(resume(two, 1, **fields))
    assert [reply["finish_reason"] for reply in (one, two, three)] == ["tool_calls", "tool_calls", "length"]
    assert one["tool_calls"][0]["id"] != two["tool_calls"][0]["id"]
    assert sum(reply["usage"]["frames"] for reply in (one, two, three)) == 151


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"audio_base64": b64(sound_file(tone(1, hertz=441)))}, "does not match this request's audio"),
        ({"instructions": "Be long."}, "does not match this request's instructions"),
        ({"tools": [{"name": "f"}]}, "does not match this request's tools"),
        ({"tool_results": [{"call_id": "call_0", "output": 1}]}, "waits for call_"),
        ({"tool_results": [{"output": "q " * 9000}]}, "tool_results take"),
        ({"continuation": "gASVBQAAAAAAAACMAXiULg=="}, "did not write"),
    ],
)
def test_a_mismatched_continuation_is_refused(voice, first, fields, message):
    with pytest.raises(ValueError, match=message):
        voice(resume(first, **fields))


def test_a_call_that_cannot_be_used_says_so(voice):
    reply = ask(voice, function=[START, *ids(voice, '{"name":"f"}'), END])
    assert (reply["finish_reason"], reply["tool_calls"], reply["continuation"]) == ("invalid_tool_call", [], None)
    assert "not among the request's tools" in reply["warnings"][0]


def test_a_call_that_the_frame_limit_cuts_is_reported(voice):
    reply = ask(voice, function=[START, *ids(voice, CALL)], max_reply_seconds=0)
    assert reply["finish_reason"] == "length"
    assert any(event.get("error_code") == "nemotron_function_call_parse_error" for event in reply["events"])


def stream(voice, sent):
    (request,), _ = voice.__handlerkit__.parser.parse(sent)
    return request, voice.stream(voice.prepare(request))


def drain(events):
    """All that a stream yields, and what it returns."""
    seen = []
    while True:
        try:
            seen.append(next(events))
        except StopIteration as end:
            return seen, end.value


def test_a_stream_joins_to_the_whole_reply_in_both_rounds_of_a_call(voice, script, first):
    def spoken(events):
        return [event for event in events if event["stage_role"] != "tts" and not event.get("is_listen")]

    def ends(events):
        return [event["frame"] for event in events if event.get("end_of_turn")]

    with steered(voice, script):
        rounds = [(body(tools=TOOLS, max_reply_seconds=30), first), (resume(first), voice(resume(first)))]
        for sent, whole in rounds:
            events, reply = drain(stream(voice, sent)[1])
            sounds = [event for event in events if "audio_data" in event]
            one_frame = {"sample_rate_hz": whole["sample_rate_hz"], "usage": {"frames": 1}}
            start, count = whole["usage"]["first_frame"], whole["usage"]["frames"]
            assert reply == whole
            assert [event["frame"] for event in sounds] == list(range(start, start + count))
            assert b"".join(pcm({**one_frame, "audio_base64": event["audio_data"]}) for event in sounds) == pcm(whole)
            assert spoken(events) == spoken(whole["events"]) != []
            assert ends(events) == ends(whole["events"])


def test_a_frame_is_sent_before_the_next_is_made_and_none_is_made_once_the_client_has_left(voice):
    with steered(voice, {}) as trace:
        request, events = stream(voice, body(response_format="pcm"))
        listen, sound = next(events), next(events)
        assert (listen["is_listen"], len(base64.b64decode(sound["audio_data"]))) == (True, 2 * 1764)
        request.deadline = float("-inf")
        rest, reply = drain(events)
    assert (rest, reply["usage"]["frames"], len(trace)) == ([], 1, 2)  # A score from each of the two heads.


@pytest.mark.parametrize(("name", "value"), [("response_format", "mp3"), ("speed", 2)])
def test_sound_that_would_not_join_is_not_streamed(voice, name, value):
    with pytest.raises(Refusal, match=name) as caught:
        next(stream(voice, body(**{name: value}))[1])
    assert caught.value.kind == "no-stream"
    events, _ = drain(stream(voice, body(**{name: value}, modalities=["text"], max_reply_seconds=0))[1])
    assert events and not any("audio_data" in event for event in events)


def test_the_trial_script_passes_only_on_the_call_and_an_answer(voice, script, tmp_path):
    trial = import_file("scripts/try_voicechat.py")
    (tmp_path / "both.wav").write_bytes(sound_file([[sample, 0.9] for sample in tone(1)]))
    audio = trial.callers_channel(tmp_path / "both.wav")
    assert base64.b64decode(audio)[-1000:] == FILE[-1000:]
    with steered(voice, script):
        replies = trial.converse(voice, {"audio_base64": audio, "tools": TOOLS, "response_format": "pcm"})
    assert trial.called_and_answered(replies)
    assert not trial.called_and_answered(replies[:1])
    trial.write_speech(tmp_path / "out.wav", replies)
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.getnframes() == 1764 * len(script["text"])


@pytest.mark.gpu
def test_on_a_gpu_a_continuation_repeats_exactly(tiny, script):
    voice = start(tiny)
    assert voice.model.parts.stt.lm_head.weight.is_cuda
    with steered(voice, script):
        first = voice(body(tools=TOOLS, max_reply_seconds=30))
        assert voice(resume(first)) == voice(resume(first))
