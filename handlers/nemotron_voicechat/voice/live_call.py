"""A live call: the caller's events drive an exchange, and each frame goes out as soon as it is made."""

import logging
from collections.abc import Iterator

import numpy as np

from channel_projector import Event, Options, Samples
from common import live, pcm
from common.errors import Refusal
from common.fields import show
from interface import Session, Settings

from . import tool_protocol
from .events import open_projector
from .frame_loop import Exchange, Frame, Parts
from .pace import Pace
from .task import choose_instructions, choose_seed, context_frames, encode_prompt, encode_texts
from .utterances import Utterances

log = logging.getLogger("handlerkit")

NAME = "call"  # For the projector.
OPENING_SECONDS = 5  # pipecat sends its prompt only after its first sound.
TRAINED_SECONDS = 120
# The model works only while it hears, so a caller whose sound has stopped for this long is taken to wait in silence.
# A microphone sends its next piece sooner, even if it has asked for a turn.
QUIET_SECONDS = 3.0
QUIET_SECONDS_ONCE_ASKED = 0.5
MOST_SILENT_SECONDS = 30
INVALID_CALL = {"error": "The call was not valid."}

Events = Iterator[live.Outgoing]
# The calls that the model made together, in its order. A result's ids take the place of its call.
Block = list[live.ToolCall | list[int]]


class LiveCall:
    # Set each time that the model starts.
    _session: Session
    _messages: str
    _exchange: Exchange

    def __init__(self, parts: Parts, settings: Settings, call: live.Call) -> None:
        self._parts, self._settings, self._call = parts, settings, call
        self._frame_seconds = parts.hearing.frame_samples / parts.hearing.sample_rate
        self._context = context_frames(parts, settings)
        self._decoder = pcm.Decoder(parts.hearing.sample_rate)
        self._encoder = pcm.Encoder(parts.voice.sample_rate)
        self._utterances = Utterances()
        self._pace = Pace(self._frame_seconds)
        self._opening: Samples | None = np.empty(0, np.float32)  # All the sound, while the model may start again.
        self._blocks: list[Block] = []  # Those that lack a result.
        self._patience: float | None = None  # Seconds to wait for the caller. None: nothing is left to answer.
        self._in_turn = False  # As far as the caller has been told.

    def run(self) -> Events:
        session = next(self._call)
        assert isinstance(session, Session)
        self._utterances.detects_turns = session.detect_turns
        yield from self._start(session, "")
        while not self._call.is_over:
            event = self._next_event()
            if isinstance(event, live.Sound):
                yield from self._hear(event)
            elif event is not None:
                try:
                    yield from self._take(event)
                except Refusal as refusal:
                    yield refusal
            elif not self._call.is_over:
                yield from self._hear_silence()
        yield from self._finish()

    def _next_event(self) -> live.Incoming | None:
        has_caught_up = not self._call.waiting_seconds
        if self._patience is None:
            event = next(self._call, None)
        else:
            event = self._call.poll(self._patience)
        if has_caught_up:
            self._pace.restart()
        return event

    def _take(self, event: live.Incoming) -> Events:
        match event:
            case Session():
                yield from self._update(event)
            case live.Message(text, role):
                self._require_opening("A message")
                yield from self._start(self._session, f"{self._messages}\n\n{role.title()}: {text}")
            case live.ToolResult():
                self._take_result(event)
            case live.Cancel():
                self._exchange.cancel_turn()
                yield from self._end_turn()
            case live.Commit():
                self._utterances.commit()
            case live.Clear():  # The model has heard that sound, and cannot forget it.
                self._utterances.clear()
        if isinstance(event, live.Commit | live.Respond | live.ToolResult):
            self._patience = QUIET_SECONDS_ONCE_ASKED

    def _update(self, session: Session) -> Events:
        has_new_prompt = self._prompt(session, self._messages) != self._exchange.prompt
        # Before the first frame, a new temperature also decides whether the seed is random.
        if has_new_prompt or session.seed != self._session.seed or not self._exchange.frames:
            self._require_opening("A change of instructions, tools or seed")
            yield from self._start(session, self._messages)
            self._exchange.read_prompt()  # Now, so that a caller who awaits session.updated does not start behind.
        self._session = self._exchange.request = session
        self._utterances.detects_turns = session.detect_turns

    def _require_opening(self, what: str) -> None:
        if self._opening is None:
            problem = f"{what} came too late: the model reads text only before a conversation."
            raise Refusal(problem, "Send it before the first sound, or call again.", kind="too-late")

    def _start(self, session: Session, messages: str) -> Events:
        """The model forgets what it has said, and will hear the opening again."""
        prompt = self._prompt(session, messages)
        if self._in_turn:
            yield from self._end_turn()
        self._session, self._messages = session, messages
        self._exchange = Exchange(self._parts, session, prompt, choose_seed(session))
        assert self._opening is not None
        self._exchange.hear(self._opening)
        names = {tool["name"] for tool in tool_protocol.read_tools(session.tools or [])}
        self._projector = open_projector(self._parts, NAME, Options(modalities=["text"], tool_names=names))

    def _prompt(self, session: Session, messages: str) -> list[int]:
        instructions = choose_instructions(session.instructions) + messages
        tools = tool_protocol.read_tools(session.tools or [])
        prompt = encode_prompt(instructions, tools, session, self._parts.vocabulary, self._settings)
        self._require_room(len(prompt), "instructions and tools", "Send less.")
        return prompt

    def _require_room(self, frames: int, what: str, fix: str) -> None:
        if frames > self._context:
            problem = f"With {what}, the call would be over {self._context:,} tokens and frames (MAX_CONTEXT_FRAMES)."
            raise Refusal(problem, fix, kind="too-long")

    def _take_result(self, result: live.ToolResult) -> None:
        """The model tells results apart only by their order, so they go in once their block has them all."""
        for block in self._blocks:
            for place, call in enumerate(block):
                if call is result.call:
                    block[place] = self._encode_result(result.output)
                    self._answer_if_whole(block)
                    return
        raise Refusal(f"No call of {show(result.call.name)} awaits this result.", tool_protocol.ONE_EACH)

    def _answer_if_whole(self, block: Block) -> None:
        results = [entry for entry in block if isinstance(entry, list)]
        if len(results) == len(block):
            self._blocks = [other for other in self._blocks if other is not block]
            for ids in results:
                self._exchange.answer(ids)

    def _encode_result(self, output: object) -> list[int]:
        text = tool_protocol.tool_response(output, "output")
        ids = encode_texts([text], "tool results", self._session, self._parts.vocabulary, self._settings)
        self._require_room(self._exchange.length + len(ids), "this output", "Send a shorter one.")
        return ids

    def _hear(self, sound: live.Sound) -> Events:
        samples = self._decoder.decode(sound)
        self._exchange.hear(samples)
        if self._opening is not None:
            self._opening = np.concatenate([self._opening, samples])
        while not self._exchange.ear.missing:
            yield from self._step()
        self._patience = QUIET_SECONDS

    def _hear_silence(self) -> Events:
        """One frame of what would follow a recording."""
        exchange = self._exchange
        if self._patience:  # The first.
            exchange.hear(self._decoder.flush())
            self._opening, self._patience = None, 0
        yield from self._step()
        silent_seconds = (exchange.frames - exchange.input_ends) * self._frame_seconds
        if exchange.floor.call_ended and self._blocks:  # As a request would, it stops until the result comes.
            self._patience = None
            yield from self._utterances.finish()
        elif exchange.has_answered() or silent_seconds >= MOST_SILENT_SECONDS:
            self._patience = None
            yield from self._finish()

    def _step(self) -> Events:
        exchange = self._exchange
        if len(exchange.prompt) + exchange.frames >= self._context:
            yield from self._finish()
            problem = f"The call has filled the model's {self._context:,} tokens and frames (MAX_CONTEXT_FRAMES)."
            raise Refusal(problem, "Call again.", kind="too-long")
        frame = exchange.step()
        self._pace.count_frame()
        if exchange.frames * self._frame_seconds > OPENING_SECONDS:
            self._opening = None
        if frame.index == round(TRAINED_SECONDS / self._frame_seconds):
            log.info("A call has passed %d s, which is the longest that the model was trained on.", TRAINED_SECONDS)
        yield from self._utterances.note(frame, exchange.ear.seconds)
        events = self._projector.push(NAME, [frame.text_id], [frame.function_id], frame.speech)
        yield from self._speak(frame, events)
        yield from self._call_tools([event for event in events if event["stage_role"] == "function"])

    def _speak(self, frame: Frame, events: list[Event]) -> Events:
        """Between turns the voice is silent, and nothing is sent."""
        turn_ends = any(event.get("end_of_turn") for event in events)
        is_speaking = turn_ends or self._exchange.floor.speaking_since is not None
        if frame.is_cancelled or not is_speaking:
            return
        self._in_turn = True
        yield from (live.Words(event["text"]) for event in events if event.get("text"))
        yield self._encoder.encode(frame.speech)
        if turn_ends:
            yield from self._end_turn()

    def _call_tools(self, events: list[Event]) -> Events:
        if not events:
            return
        self._opening = None
        block = [self._read_call(event) for event in events]
        self._blocks.append(block)
        self._answer_if_whole(block)
        yield from (call for call in block if isinstance(call, live.ToolCall))

    def _read_call(self, event: Event) -> live.ToolCall | list[int]:
        """An invalid one is answered here: an error event would end pipecat's call, and the model awaits a result."""
        if event.get("function_call"):
            return live.ToolCall(event["name"], event["arguments"])
        log.warning("The model made an invalid tool call, which the client was not sent.")
        return self._parts.vocabulary.encode(tool_protocol.tool_response(INVALID_CALL, "output"))

    def _end_turn(self) -> Events:
        """Outside a turn, this gives a caller who has asked for one an empty one."""
        self._in_turn = False
        yield self._encoder.flush()
        yield live.TurnEnded()

    def _finish(self) -> Events:
        yield from self._utterances.finish()
        yield from self._end_turn()
