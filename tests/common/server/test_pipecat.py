"""What pipecat 1.15's services sent in calls with these handlers, sent again. It ends a call at any `error`.

Each list in pipecat_calls.json is one call. Sound is cut to one sample a piece, with no piece twice in a row.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from common import live
from common.endpoint import Endpoint
from common.fields import field
from support.calls import calling, words_of
from support.own_server import own_server

CALLS = Path(__file__).with_name("pipecat_calls.json")


@dataclass(kw_only=True)
class Visit(live.Conversation):
    takes_messages = True

    instructions: str = field("", "Said as the greeting.")
    tools: list[dict[str, Any]] = field([], "The first is called after each utterance.")
    detect_turns: bool = field(True, "Any sound but zeros is speech.")


@dataclass(kw_only=True)
class Dictation(live.Transcription):
    language: str = field("", "Comes back.")
    detect_turns: bool = field(True, "Any sound but zeros is speech.")


def utterances(call):
    """The call's events, with `SpeechStarted` and `SpeechStopped` in place of its sound."""
    is_speaking = False
    for event in call:
        if isinstance(event, Visit | Dictation):
            detects_turns = event.detect_turns
        if not isinstance(event, live.Sound):
            yield event
        elif detects_turns and any(event.pcm) != is_speaking:
            is_speaking = not is_speaking
            yield live.SpeechStarted(0) if is_speaking else live.SpeechStopped(1)


class Concierge(Endpoint):
    """Greets until it is interrupted, calls a tool for the caller's question, and says the result."""

    session_type = Visit

    def load(self, settings):
        pass

    def live(self, call):
        result, is_asked = None, False
        for event in utterances(call):
            match event:
                case Visit():
                    session = event
                case live.SpeechStarted():
                    yield from (event, live.TurnEnded())
                case live.Cancel():
                    yield live.TurnEnded()
                case live.SpeechStopped() | live.Commit():
                    is_asked = True
                    if isinstance(event, live.SpeechStopped):
                        yield event
                    yield live.Transcript("Is it raining?")
                    yield live.ToolCall(session.tools[0]["name"], '{"city": "Oslo"}')
                case live.ToolResult():
                    result = json.loads(event.output)["sky"]
                case live.Respond() if result:
                    yield from (live.Words(result), live.Sound(bytes(4800)), live.TurnEnded())
                case live.Respond() if is_asked:
                    yield live.TurnEnded()
                case live.Respond():
                    yield from (live.Words(session.instructions), live.Sound(bytes(96_000)))


class Typist(Endpoint):
    session_type = Dictation

    def load(self, settings):
        pass

    def live(self, call):
        for event in utterances(call):
            if isinstance(event, Dictation):
                language = event.language
            if isinstance(event, live.SpeechStarted | live.SpeechStopped):
                yield event
            if isinstance(event, live.SpeechStopped | live.Commit):
                yield live.Transcript(f"Heard in {language}.")


def replay(caller, name):
    for event in json.loads(CALLS.read_text())[name]:
        if "call_id" in event.get("item", {}):
            event["item"]["call_id"] = caller.until("response.function_call_arguments.done")[-1].call_id
        caller.socket.send(json.dumps(event))


@pytest.mark.parametrize("name", ["conversation", "conversation with the client's turns"])
def test_a_conversation_with_an_interruption_and_a_tool(name):
    with own_server(Concierge()) as server, calling(server.url) as caller:
        replay(caller, name)
        caller.until("response.output_audio_transcript.delta")
        caller.until("response.done")
    responses = [event.response for event in caller.events if event.type == "response.done"]
    assert (responses[0].status, responses[-1].status) == ("cancelled", "completed")
    assert words_of(caller.events) == "Welcome.Clear."


@pytest.mark.parametrize("name", ["transcription", "transcription with the server's turns"])
def test_a_transcription(name):
    with own_server(Typist()) as server, calling(server.url, intent="transcription") as caller:
        replay(caller, name)
        assert caller.until("conversation.item.input_audio_transcription.completed")[-1].transcript == "Heard in en."
