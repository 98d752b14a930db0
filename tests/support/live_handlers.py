"""Handlers with `live` and no model. This file also serves as a handler.py."""

import threading
import time
from dataclasses import dataclass
from typing import Any

from common import live
from common.endpoint import Endpoint, Refusal
from common.fields import field
from common.request import Request


@dataclass(kw_only=True)
class Text(Request):
    text: str = field(help="Comes back.", bare=True)


@dataclass(kw_only=True)
class Chat(live.Conversation):
    takes_messages = True
    ignored = ("noise_reduction",)

    instructions: str = field("", "`forbidden` is refused.")
    tools: list[dict[str, Any]] = field([], "Unused.")
    temperature: float = field(0.0, "Unused.", le=2)


class EndpointHandler(Endpoint):
    """Plays the caller's sound back, and takes each message as a command."""

    request_type = Text
    session_type = Chat

    def load(self, settings):
        self.heard = []  # All but the sound.
        self.go = threading.Semaphore(0)
        self.closed = 0
        self.inside = self.most_inside = 0
        self.most_waiting = 0.0

    def predict(self, request):
        self.work()
        return {"generated_text": request.text}

    def work(self):
        self.inside += 1
        time.sleep(0.001)
        self.most_inside = max(self.most_inside, self.inside)
        self.inside -= 1

    def live(self, call):
        try:
            for event in call:
                self.most_waiting = max(self.most_waiting, call.waiting_seconds)
                if isinstance(event, live.Sound):
                    self.work()
                    yield event
                    continue
                self.heard.append(event)
                match event:
                    case Chat(instructions="forbidden") | live.ToolResult(output="forbidden"):
                        yield Refusal("That is forbidden.", "Send another.")
                    case live.ToolResult(tool, output):
                        yield live.Words(f"{tool.name}: {output}")
                    case live.Respond():
                        yield live.TurnEnded()
                    case live.Message("bye"):
                        return
                    case live.Message(text):
                        yield from self.obey(text, call)
            yield live.Words("Goodbye.")
        finally:
            self.closed += 1

    def obey(self, command, call):
        match command:
            case "tools":
                yield live.ToolCall("weather", '{"city": "Oslo"}')
                yield live.ToolCall("clock", "{}")
            case "overlap":
                yield live.SpeechStarted(0.25)
                yield live.Transcript("Mm", final=False)
                yield live.Words(" and on")
                yield live.SpeechStopped(0.5)
                yield live.Transcript("Mm-hm.")
            case "end":
                yield live.TurnEnded()
            case "hum":
                while call.poll(0.01) is None and not call.is_over:
                    yield live.Words("m")
                yield live.TurnEnded()
            case "flood":
                while True:
                    yield live.Sound(bytes(480_000))
            case "hang":
                self.go.acquire(timeout=60)
            case "refuse":
                raise Refusal("Not that.", "Say something else.")
            case "crash":
                raise KeyError(command.upper())
            case "junk":
                yield "text"
            case _:
                yield live.Words(command)


@dataclass(kw_only=True)
class Dictation(live.Transcription):
    language: str = field("en", "Comes back.")
    detect_turns: bool = field(True, "Unused.")


class Scribe(Endpoint):
    """Takes the sound's bytes for text."""

    session_type = Dictation

    def load(self, settings):
        pass

    def live(self, call):
        heard = b""
        for event in call:
            match event:
                case Dictation():
                    language = event.language
                case live.Sound(pcm):
                    heard += pcm
                case live.Clear():
                    heard = b""
                case live.Commit():
                    text, heard = heard.strip(b"\0").decode(), b""
                    yield Refusal("It is noise.", "Speak.") if text == "??" else live.Transcript(f"{language} {text}")
