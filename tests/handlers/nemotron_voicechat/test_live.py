"""Live calls: through `live` with a list of events, and over /v1/realtime with the `openai` client."""

import gc
import logging
import random
import sys
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from common import live, pcm
from common.errors import Refusal
from support import import_file
from support.calls import call_from_pipecat, calling, sound_of, words_of
from support.media import sound_file, speech
from support.own_server import own_server
from support.voicechat import BOS, END, EOS, FOLDER, PAD, START, steered
from voice.pace import Pace

Session = import_file(FOLDER / "interface.py").Session
FRAME_BYTES = 3840
TOOLS = [{"type": "function", "name": "f"}]
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


def noise(frames):
    return np.random.default_rng(frames).integers(-3000, 3000, frames * FRAME_BYTES // 2, "<i2").tobytes()


def sounds(frames):
    return [live.Sound(noise(1))] * frames


def ids(voice, text):
    return voice.model.parts.vocabulary.encode(text)


def turn(voice, words, pads=0):
    return [BOS, *ids(voice, words), *[PAD] * pads, EOS]


def channel(parts):
    """A script's list, from the ids that begin at each of some frames."""
    script = []
    for frame, tokens in parts.items():
        assert len(script) <= frame
        script += [PAD] * (frame - len(script)) + tokens
    return script


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def said(events):
    """With a bar for the end of each turn."""
    return "".join(getattr(event, "text", "|") for event in of(live.Words | live.TurnEnded, events)).rstrip("|")


@contextmanager
def watched(keep=lambda exchange, frame: frame):
    """Yields a list that fills with what `keep` makes of each frame."""
    from voice.frame_loop import Exchange

    step, kept = Exchange.step, []

    def watch(exchange):
        frame = step(exchange)
        kept.append(keep(exchange, frame))
        return frame

    with mock.patch.object(Exchange, "step", watch):
        yield kept


def hold(voice, events, script, heard=None, **settings):
    """A whole call. `events` may be a generator that looks at what has been `heard` so far."""
    heard = [] if heard is None else heard

    def caller():
        yield Session(**{"instructions": "Hi", **settings})
        yield from events

    with steered(voice, script), watched() as frames:
        for event in voice.live(live.Call(caller())):
            heard.append(event)
    return heard, frames


@pytest.fixture(scope="module")
def server(voice):
    with own_server(voice) as server:
        yield server


@contextmanager
def connected(server, **session):
    with calling(server.url) as caller:
        caller.connection.session.update(session={"type": "realtime", "instructions": "Hi", **session})
        caller.until("session.updated")
        yield caller


@pytest.mark.parametrize("seed", range(4))
def test_sound_in_pieces_of_any_size_gives_the_frames_of_one_request(voice, seed):
    """Nothing is steered. The voice's 16 kHz samples are played at 24 kHz."""
    chance = random.Random(seed)
    samples = np.rint(speech()[: chance.randrange(12_000, 46_000)] * 20_000).astype("<i2")
    settings = {"instructions": "Hi", "seed": seed, "temperature": chance.choice([0, 2])}
    with watched() as expected:
        file = sound_file(samples / 32_768, live.RATE)
        reply = voice({"inputs": file, "parameters": settings | {"max_reply_seconds": 1}})

    events, longest = [Session(**settings)], [3, 700, 4000, 30_000][seed]
    while len(samples):
        size = chance.randint(0, longest)
        events.append(live.Sound(samples[:size].tobytes()))
        samples = samples[size:]
    with watched() as frames, mock.patch("voice.live_call.MOST_SILENT_SECONDS", 1):
        heard = list(voice.live(live.Call(events)))

    def whole(made):
        return [(frame.text_id, frame.function_id, frame.transcript, frame.speech.tobytes()) for frame in made]

    assert whole(frames[: len(expected)]) == whole(expected)
    assert len({frame.text_id for frame in expected}) > 3
    assert said(heard).replace("|", " ").split()[:3] == reply["generated_text"].split()[:3]


@pytest.mark.parametrize("pieces_a_frame", [1, 4])
def test_a_frame_is_made_by_the_time_that_its_80_ms_have_come(voice, pieces_a_frame):
    made = []

    def caller():
        yield Session(instructions="Hi")
        for _ in range(40):
            yield from [live.Sound(noise(1)[: FRAME_BYTES // pieces_a_frame])] * pieces_a_frame
            made.append(len(frames))

    with watched() as frames, mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0):
        list(voice.live(live.Call(caller())))
    assert made == list(range(1, 41))


def test_only_a_turns_speech_is_sent_and_all_of_it(voice):
    text = channel({3: turn(voice, "Hé 😀", pads=2), 20: turn(voice, "No")})
    heard, frames = hold(voice, sounds(10), {"text": text})
    assert said(heard) == "Hé 😀|No"
    encoder, spoken = pcm.Encoder(22_050), frames[3 : text.index(EOS) + 1]
    expected = encoder.encode(np.concatenate([frame.speech for frame in spoken])).pcm + encoder.flush().pcm
    first_turn = heard[: heard.index(live.TurnEnded())]
    assert b"".join(sound.pcm for sound in of(live.Sound, first_turn)) == expected
    assert len(expected) == FRAME_BYTES * len(spoken)


def test_a_cancelled_turn_ends_in_the_model_too_and_no_more_of_it_is_sent(voice):
    script = {"text": channel({0: [BOS, *ids(voice, "abc")], 10: turn(voice, "Yes")}), "caller": {}}
    heard, frames = hold(voice, [*sounds(2), live.Cancel(), *sounds(1)], script)
    assert frames[2].text_id == EOS
    assert said(heard).startswith("a|") and said(heard).endswith("Yes")
    after = heard[heard.index(live.TurnEnded()) + 1]
    assert isinstance(after, live.Words)


def test_a_cancel_between_turns_costs_the_next_turn_nothing(voice):
    heard, _ = hold(voice, [*sounds(2), live.Cancel()], {"text": channel({5: turn(voice, "Yes")})})
    assert said(heard) == "|Yes"


def test_results_go_in_in_the_order_of_the_calls_with_an_error_for_an_invalid_one(voice):
    block = [START, *ids(voice, '[{"name":"f"},{"name":"g"},{"name":"f"}]'), END]
    heard = []

    def caller():
        yield from sounds(len(block) + 1)
        first, second = of(live.ToolCall, heard)
        yield live.ToolResult(second, "2")
        yield from sounds(1)
        yield live.ToolResult(first, "q " * 9000)
        yield live.ToolResult(first, "1")

    with mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0):
        _, frames = hold(voice, caller(), {"function": block}, heard, tools=TOOLS)
    given = b"".join(voice.model.parts.vocabulary.token_bytes(frame.function_id) for frame in frames if frame.given)
    outputs = ("1", '{"error":"The call was not valid."}', "2")
    assert given.decode() == "".join(f"<TOOL_RESPONSE>[{output}]</TOOL_RESPONSE>" for output in outputs)
    assert [frame.index for frame in frames] == list(range(len(frames)))
    assert [refusal.kind for refusal in of(Refusal, heard)] == ["too-long"]


def test_a_prompt_that_follows_the_first_sound_counts_as_if_it_had_come_first(voice):
    """As pipecat sends it."""
    late = [*sounds(3), Session(instructions="Be brief."), live.Message("Hello"), *sounds(3)]
    with mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0):
        _, frames = hold(voice, late, {})
        _, expected = hold(voice, sounds(6), {}, instructions="Be brief.\n\nUser: Hello")
    assert [frame.speech.tobytes() for frame in frames[3:]] == [frame.speech.tobytes() for frame in expected]


def test_later_the_prompt_may_be_repeated_but_not_changed(voice):
    same, other = Session(instructions="Hi", temperature=1), Session(instructions="Bye")
    with mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0):
        heard, frames = hold(voice, [*sounds(65), same, other, live.Message("Hello"), *sounds(2)], {})
    assert [refusal.kind for refusal in of(Refusal, heard)] == ["too-late", "too-late"]
    assert [frame.index for frame in frames] == list(range(len(frames))) and len(frames) > 67


def test_a_sampled_call_has_a_seed_of_its_own(voice):
    def seed():
        with watched(lambda exchange, _: exchange.seed) as seeds, mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0):
            list(
                voice.live(
                    live.Call([Session(instructions="Hi"), Session(instructions="Hi", temperature=1), *sounds(1)])
                )
            )
        return seeds[0]

    assert seed() != seed()


def test_a_client_that_takes_the_turns_gets_one_transcript_for_each_commit(voice):
    script = {"caller": {1: " one", 5: " two", 20: " three", 23: "."}, "text": channel({30: turn(voice, "Yes")})}
    events = [*sounds(3), live.Clear(), *sounds(19), live.Commit(), live.Respond()]
    heard, _ = hold(voice, events, script, detect_turns=False)
    assert [each.text for each in of(live.Transcript, heard) if each.final] == ["two three."]
    assert not of(live.SpeechStarted | live.SpeechStopped, heard)


def test_a_full_context_ends_the_call_after_its_last_words(voice, server):
    script = {"text": [BOS, *ids(voice, "Yes")], "caller": {94: " one"}}
    with steered(voice, script), mock.patch.object(voice.model.settings, "max_context_frames", 100):
        with connected(server) as caller:
            caller.speak(noise(110))
            assert "MAX_CONTEXT_FRAMES" in caller.error().message
        assert words_of(caller.events) == "Yes"
        assert [event.transcript for event in caller.events if event.type == TRANSCRIBED] == ["one"]


def test_a_recording_and_a_request_for_a_turn_are_answered_with_no_more_sound(voice, server):
    call = [START, *ids(voice, '{"name":"f"}'), END]
    answer_at = 10 + len(call) + len(ids(voice, "<TOOL_RESPONSE>[7]</TOOL_RESPONSE>"))
    script = {"function": channel({10: call}), "text": channel({answer_at: turn(voice, "Seven")})}
    with steered(voice, script), connected(server, tools=TOOLS, audio={"output": {"voice": "alloy"}}) as caller:
        caller.speak(noise(5))
        caller.connection.input_audio_buffer.commit()
        caller.connection.response.create()
        [item] = caller.until("response.done")[-1].response.output
        caller.send(
            "conversation.item.create", item={"type": "function_call_output", "call_id": item.call_id, "output": "7"}
        )
        caller.connection.response.create()
        assert words_of(caller.until("response.done")) == "Seven"
        caller.connection.response.create()
        with mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0):
            assert caller.until("response.done")[-1].response.output == []


def test_bad_tools_are_refused_and_the_call_goes_on(voice, server):
    with steered(voice, {"text": turn(voice, "Yes")}), connected(server) as caller:
        caller.send("session.update", session={"tools": TOOLS * 2})
        assert "repeats the name" in caller.error().message
        caller.speak(noise(10))
        assert words_of(caller.until("response.done")) == "Yes"


@pytest.mark.slow
@pytest.mark.parametrize("turns", ["server", "client"])
def test_pipecat_talks_over_the_model_and_answers_its_tool_call(voice, server, turns):
    call = [START, *ids(voice, '{"name":"f","arguments":{"max":50}}'), END]
    text = channel({40: turn(voice, "Once", pads=10), 200: turn(voice, "It is 37")})
    script = {"text": text, "function": channel({62: call}), "caller": {48: " one", 50: " two"}}
    with steered(voice, script), watched() as frames:
        seen = call_from_pipecat(server.url, noise(110), kind="conversation", turns=turns, awaited="37")
    assert seen["errors"] == [] and seen["tools"] == [{"max": 50}]
    assert seen["said"] == "OnceIt is 37" and seen["heard"][0] == "one two" and seen["sound"]
    given = b"".join(voice.model.parts.vocabulary.token_bytes(frame.function_id) for frame in frames if frame.given)
    assert given == b'<TOOL_RESPONSE>[{"result":37}]</TOOL_RESPONSE>'


def tensor_bytes(tensors):
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def memory(exchange):
    """The bytes of Python's objects and arrays, of tensors outside the two attention caches, and of those caches."""
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 names of attributes alive.
    layers = [*exchange._cache.layers, *exchange._speech.cache.layers]
    cached = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    caches = tensor_bytes(each for each in cached if each is not None)
    tensors = tensor_bytes(each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta)
    return np.array([tracemalloc.get_traced_memory()[0], tensors - caches, caches])


@pytest.mark.slow
def test_a_two_minute_call_with_an_interruption_and_a_tool_call_in_flat_memory(voice, server):
    call = [START, *ids(voice, '{"name":"f","arguments":{"max":50}}'), END]
    result = ids(voice, '<TOOL_RESPONSE>[{"result":37}]</TOOL_RESPONSE>')
    story, answer = turn(voice, "Once upon a time", pads=30), turn(voice, "It is 37", pads=10)
    script = {
        "text": channel({10: story, 900: answer} | dict.fromkeys(range(1000, 1500, 100), turn(voice, "Yes", pads=60))),
        "function": channel({700: call}),
        "caller": {35: " one", 38: " two", 690: " three"} | dict.fromkeys(range(1080, 1500, 100), " four"),
    }
    latest, given, positions, second = {}, [], [], noise(10)

    def note(exchange, frame):
        latest.update(exchange=exchange, frames=latest.get("frames", 0) + 1)
        if frame.given:
            given.append(frame.function_id)

    def talk(frames):
        """It speaks for so long, and returns what came meanwhile. The server answers a truncate after all before it."""
        for start in range(frames):
            caller.speak(second[start % 10 * FRAME_BYTES :][:FRAME_BYTES])
        caller.send("conversation.item.truncate", item_id="any", content_index=0, audio_end_ms=0)
        return caller.until("conversation.item.truncated")

    def endings(events):
        return [event.response.status for event in events if event.type == "response.done"]

    def measure():
        for record in (caller.events, trace, kept, positions):
            record.clear()
        return memory(latest["exchange"])

    last_norm = voice.model.parts.stt.llm.norm_f
    with steered(voice, script) as trace, watched(note) as kept, connected(server, tools=TOOLS) as caller:
        opening = talk(100)
        [started] = [event for event in opening if event.type == "input_audio_buffer.speech_started"]
        assert started.audio_start_ms == 35 * 80
        assert endings(opening) == ["cancelled", "completed"]  # It talks on, until its own eos.
        assert len(sound_of(opening)) == FRAME_BYTES * len(story)
        assert words_of(opening) == "Once upon a time"
        assert [event.transcript for event in opening if event.type == TRANSCRIBED] == ["one two"]

        talk(550)
        [made] = [event for event in talk(100) if event.type == "response.function_call_arguments.done"]
        assert (made.name, made.arguments) == ("f", '{"max":50}')
        output = {"type": "function_call_output", "call_id": made.call_id, "output": '{"result": 37}'}
        caller.connection.conversation.item.create(item=output)
        caller.connection.response.create()
        assert words_of(talk(200)) == "It is 37"
        assert given == result

        tracemalloc.start()
        try:
            talk(50)
            before = measure()
            with last_norm.register_forward_pre_hook(lambda _, hidden: positions.append(hidden[0].shape[1])):
                assert endings(talk(500)) == ["completed"] * 5
            assert positions == [1] * 500
            python, tensors, caches = measure() - before
        finally:
            tracemalloc.stop()
    print(f"Growth over the last 40 s, in bytes: Python {python}, other tensors {tensors}, caches {caches}")
    assert latest["frames"] == latest["exchange"].frames == 1500  # None was made twice.
    assert python < 100_000  # Those 40 s of sound take 1,920,000.
    assert tensors == 0
    assert caches == 500 * (64 + 512)  # A key and a value for each frame, in the LLM and in the guided voice.


@pytest.mark.parametrize(("frame_ms", "warnings"), [(79, 0), (100, 3)])
def test_falling_behind_is_logged_ever_more_rarely(caplog, frame_ms, warnings):
    with mock.patch("voice.pace.time") as clock, caplog.at_level(logging.WARNING, "handlerkit"):
        clock.monotonic.side_effect = [frame * frame_ms / 1000 for frame in range(301)]
        pace = Pace(0.08)
        for _ in range(300):
            pace.count_frame()
    assert len(caplog.messages) == warnings


@pytest.mark.parametrize(("waiting", "is_logged"), [(0, False), (0.5, True)])
def test_a_call_is_behind_only_while_sound_waits(voice, caplog, waiting, is_logged):
    """The clock moves by 0.3 s each time that it is read."""
    clock = mock.Mock(**{"monotonic.side_effect": (0.3 * tick for tick in range(999))})
    with (
        mock.patch("voice.pace.time", clock),
        mock.patch.object(live.Call, "waiting_seconds", waiting),
        mock.patch("voice.live_call.MOST_SILENT_SECONDS", 0),
    ):
        hold(voice, sounds(10), {})
    assert ("behind its caller" in caplog.text) == is_logged
