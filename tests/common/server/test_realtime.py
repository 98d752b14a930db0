"""The events of /v1/realtime, as the `openai` client sends and reads them."""

import random
import re

import pytest

from common import live
from support import ROOT
from support.calls import calling, sound_of, words_of
from support.live_handlers import Chat, Dictation, EndpointHandler, Scribe
from support.own_server import own_server
from support.serving import serving

TRANSCRIPTION = "conversation.item.input_audio_transcription"


@pytest.fixture(scope="module")
def server():
    with own_server(EndpointHandler()) as server:
        yield server


@pytest.fixture(scope="module")
def scribe():
    with own_server(Scribe()) as server:
        yield server


@pytest.fixture
def caller(server):
    server.service.handler.heard = []
    with calling(server.url) as caller:
        assert caller.next().session.type == "realtime"
        yield caller


def kinds(events):
    return [event.type for event in events]


def update(caller, **session):
    caller.connection.session.update(session={"type": "realtime", **session}, event_id="mine")
    return caller.next()


def test_live_needs_no_server():
    call = live.Call([Dictation(language="de"), live.Sound(b"ja"), live.Commit()])
    assert list(Scribe().live(call)) == [live.Transcript("de ja")]
    assert call.is_over


def test_a_turn_is_one_response(caller):
    caller.speak(b"abcd")
    caller.write("Hello")
    caller.connection.response.create()
    events = caller.until("response.done")
    assert [kind.removeprefix("response.") for kind in kinds(events)] == [
        *("created", "output_item.added", "conversation.item.added", "content_part.added", "output_audio.delta"),
        *("conversation.item.added", "conversation.item.done", "output_audio_transcript.delta"),
        *("output_audio.done", "output_audio_transcript.done", "content_part.done", "output_item.done"),
        *("conversation.item.done", "done"),
    ]
    response = events[-1].response
    assert (response.status, response.output[0].content[0].transcript) == ("completed", "Hello")
    assert {event.response_id for event in events if hasattr(event, "response_id")} == {response.id}
    assert len({event.event_id for event in events}) == len(events)


def test_sound_cut_at_any_byte_comes_whole_and_in_order(caller):
    chance = random.Random(0)
    pieces = [chance.randbytes(size) for size in (1, 0, 3, 961, 1_500_001, 7, 1)]
    for piece in pieces:
        caller.speak(piece)
    caller.write("end")
    assert sound_of(caller.until("response.done")) == b"".join(pieces)


def test_text_alone_is_sent_as_text(caller):
    update(caller, output_modalities=["text"])
    caller.speak(b"ab")
    caller.write("Hello")
    caller.connection.response.create(response={"output_modalities": ["text"]})
    events = caller.until("response.done")
    assert [event.delta for event in events if hasattr(event, "delta")] == ["Hello"]
    assert events[-1].response.output[0].content[0].text == "Hello"


def test_a_response_that_is_asked_for_ends_even_if_empty(caller):
    caller.connection.response.create(response={"metadata": {"topic": "none"}, "conversation": "auto"})
    created, done = caller.until("response.done")
    assert (created.response.id, done.response.output) == (done.response.id, [])
    assert done.response.metadata == {"topic": "none"}


def test_the_handler_gets_its_settings_first_and_at_each_change(server, caller):
    detection = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300, "silence_duration_ms": 500}
    hearing = {"turn_detection": detection, "transcription": {"model": "whisper-1"}, "noise_reduction": {"type": None}}
    audio = {"input": hearing, "output": {"format": {"type": "audio/pcm", "rate": 24000}, "speed": 1.0}}
    update(caller, model="gpt", audio=audio, tracing="auto", tool_choice="auto", max_output_tokens="inf", include=[])
    update(caller, instructions="Be brief.", temperature=1)
    shown = update(caller, temperature=None).session
    assert (shown.instructions, shown.audio.input.turn_detection.threshold) == ("Be brief.", 0.5)
    heard = [(each.instructions, each.temperature) for each in server.service.handler.heard if isinstance(each, Chat)]
    assert heard == [("", 0), ("Be brief.", 1), ("Be brief.", 0)]


@pytest.mark.parametrize(
    ("session", "told"),
    [
        ({"audio": {"output": {"voice": "alloy"}}}, "voice is 'alloy', which this server does not honour"),
        ({"audio": {"output": {"speed": 1.5}}}, "Leave it out, or send 1."),
        ({"audio": {"input": {"format": {"type": "audio/pcmu"}}}}, "audio/pcm"),
        ({"audio": {"input": {"format": {"type": "audio/pcm", "rate": 16000}}}}, "24000"),
        ({"audio": {"input": {"turn_detection": None}}}, "turn_detection is null"),
        ({"audio": {"input": {"turn_detection": {"type": "magic"}}}}, "server_vad"),
        ({"audio": {"input": {"transcription": {"language": "de"}}}}, "language is 'de'"),
        ({"audio": 3}, "Send an object"),
        ({"output_modalities": ["video"]}, "'text', 'audio'"),
        ({"modalities": ["text"]}, "modalities is ['text']"),
        ({"type": "transcription"}, "of the type 'realtime'"),
        ({"instruction": "Hi"}, "The nearest is 'instructions'"),
        ({"temperature": 3}, "at most 2"),
        ({"instructions": "forbidden"}, "That is forbidden."),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_and_changes_nothing(caller, session, told):
    before = update(caller).session
    error = update(caller, **{"tools": [{"type": "function", "name": "clock"}]} | session).error
    assert told in error.message and error.event_id == "mine"
    assert update(caller).session == before


def test_a_setting_that_the_handler_ignores_is_logged_once_and_not_shown(caller, caplog):
    for _ in range(2):
        shown = update(caller, audio={"input": {"noise_reduction": {"type": "far_field"}}}).session
        assert shown.audio.input.noise_reduction is None and shown.audio.input.format.rate == 24_000
    update(caller)
    assert caplog.text.count("sets noise_reduction, which this handler ignores") == 1


def test_tool_calls_share_a_response_and_each_takes_one_result(caller):
    caller.write("tools")
    events = caller.until("response.done")
    weather, clock = events[-1].response.output
    assert (weather.name, weather.arguments, clock.name) == ("weather", '{"city": "Oslo"}', "clock")
    told = [event.call_id for event in events if event.type == "response.function_call_arguments.done"]
    assert told == [weather.call_id, clock.call_id]

    def answer(call, output):
        item = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        caller.connection.conversation.item.create(item=item)

    answer(clock, "forbidden")
    assert "forbidden" in caller.error().message
    answer(clock, "noon")
    events = caller.until("response.output_audio_transcript.delta")
    assert (events[0].item.output, words_of(events)) == ("noon", "clock: noon")
    answer(clock, "noon")
    assert caller.error().param == "call_id"


def test_what_the_model_says_over_the_caller_goes_in_a_new_response(caller):
    for command in ("On", "overlap", "end"):
        caller.write(command)
    first, second = caller.until("response.done"), caller.until("response.done")
    assert (first[-1].response.status, first[-1].response.status_details.reason) == ("cancelled", "turn_detected")
    assert (words_of(first), words_of(second), second[-1].response.status) == ("On", " and on", "completed")
    heard = [event for event in first + second if event.type.startswith(("input_audio", TRANSCRIPTION))]
    order = [kind.rpartition(".")[2] for kind in kinds(heard)]
    assert order == ["speech_started", "delta", "speech_stopped", "committed", "completed"]
    assert len({event.item_id for event in heard}) == 1
    assert (heard[0].audio_start_ms, heard[2].audio_end_ms, heard[4].transcript) == (250, 500, "Mm-hm.")
    item_id = first[-1].response.output[0].id
    caller.connection.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=40)
    assert caller.next().audio_end_ms == 40


def test_a_cancel_drops_the_rest_of_its_turn_alone(caller):
    caller.connection.response.cancel()  # With no response, it asks for nothing.
    caller.write("One")
    caller.connection.response.cancel()
    for command in ("Two", "end", "Three", "end"):
        caller.write(command)
    cancelled, following = caller.until("response.done"), caller.until("response.done")
    assert cancelled[-1].response.status_details.reason == "client_cancelled"
    assert (words_of(cancelled), words_of(following)) == ("One", "Three")


def test_a_handler_that_polls_works_on_until_an_event_comes(caller):
    caller.write("hum")
    for _ in range(3):
        caller.until("response.output_audio_transcript.delta")
    caller.speak(b"ab")
    assert caller.until("response.done")[-1].response.output[0].content[0].transcript.startswith("mmm")


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ("{", "not a JSON object"),
        (b"\x00\xff", "sound as base64"),
        ("[" * 5000 + "]" * 5000, "not a JSON object"),
        ('{"type": "x", "y": [' + "0," * 100_000 + "0]}", "100,000 values"),
        ("{}", "type is missing"),
        ('{"type": ["x"]}', "must be text"),
        ('{"type": "conversation.item.delete"}', "is an event that this server does not honour"),
        ('{"type": "input_audio_buffer.append"}', "audio is None"),
        ('{"type": "input_audio_buffer.append", "audio": "a?b="}', "base64"),
        ('{"type": "session.update", "session": 1}', "must be an object"),
        ('{"type": "conversation.item.create", "item": {"type": "message", "role": "user"}}', "content is missing"),
        ('{"type": "conversation.item.create", "previous_item_id": "root"}', "before the last"),
        ('{"type": "conversation.item.truncate", "item_id": "a"}', "content_index is missing"),
        ('{"type": "response.create", "response": {"instructions": "Sing."}}', "Send it in session.update"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_nonsense_is_refused_and_the_call_goes_on(caller, message, told):
    caller.socket.send(message)
    assert told in caller.error().message
    assert update(caller).type == "session.updated"


@pytest.mark.parametrize(
    ("command", "code", "told"),
    [("bye", 1000, None), ("refuse", 1008, "Not that."), ("crash", 1011, "CRASH"), ("junk", 1011, "common.live")],
)
def test_a_handler_ends_its_call(caller, caplog, command, code, told):
    caller.write("Hello")
    caller.write(command)
    assert caller.close_code() == code
    last = caller.events[-1]
    assert told in last.error.message if told else last.type == "response.done"
    assert ("Traceback" in caplog.text, "CRASH" in caplog.text) == (code == 1011, False)


def test_each_commit_is_transcribed(scribe):
    with calling(scribe.url, intent="transcription") as caller:
        assert caller.next().session.type == "transcription"
        hearing = {"transcription": {"model": "any", "language": "fr"}, "turn_detection": None}
        assert update(caller, type="transcription", audio={"input": hearing}).type == "session.updated"
        caller.speak(b"no")
        caller.connection.input_audio_buffer.clear()
        for sound in (b"oui" + bytes(23_997), b"??", b""):
            caller.speak(sound)
            caller.connection.input_audio_buffer.commit()
        cleared, committed, _, _, completed = caller.until(f"{TRANSCRIPTION}.completed")
        assert (cleared.type, committed.item_id) == ("input_audio_buffer.cleared", completed.item_id)
        assert (completed.transcript, completed.usage.seconds) == ("fr oui", 0.5)
        committed, _, _, failed = caller.until(f"{TRANSCRIPTION}.failed")
        assert (committed.previous_item_id, failed.item_id) == (completed.item_id, committed.item_id)
        assert failed.error.message == "It is noise. Speak."
        assert caller.until(f"{TRANSCRIPTION}.completed")[-1].transcript == "fr "
        caller.connection.response.create()
        assert "only transcribes" in caller.error().message


def test_a_message_is_refused_unless_the_handler_reads_it():
    class Deaf(Scribe):
        session_type = live.Conversation

    with own_server(Deaf()) as server, calling(server.url) as caller:
        caller.write("Hello")
        assert "session's instructions" in caller.error().message


def test_an_intent_that_the_handler_lacks_is_refused(server):
    with calling(server.url, intent="transcription") as caller:
        assert "holds conversations" in caller.error().message
        assert caller.close_code() == 1008


def test_info_tells_of_the_route(scribe):
    info = scribe.client.get("/info").json()
    assert "/v1/realtime" in info["routes"]
    assert (info["live"]["intent"], list(info["live"]["session"])) == ("transcription", ["language", "detect_turns"])
    response = scribe.client.get("/v1/realtime")
    assert response.status_code == 426 and "is a WebSocket" in response.json()["error"]["message"]


def test_the_manuals_handler_says_an_utterance_back(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/realtime.md").read_text(), re.DOTALL)[1]
    with (
        serving(tmp_path, "--server", "handlerkit", files={"handler.py": code}) as server,
        calling(server.url) as caller,
    ):
        caller.speak(b"abcd")
        caller.send("input_audio_buffer.commit")
        events = caller.until("response.done")
    assert (words_of(events), sound_of(events)) == ("You said:", b"abcd")
