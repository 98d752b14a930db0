"""One request's round of an exchange. Its source never waits: the whole recording, and then silence."""

from typing import Literal

from .frame_loop import Exchange, Frame, Parts
from .task import Task

Stop = Literal["turn", "call", "frame_limit", "token_limit", "time_limit"]


class Round:
    """Keeps the frames, which the reply needs, and tells when to stop."""

    def __init__(self, parts: Parts, task: Task) -> None:
        request, state = task.request, task.state
        self.task = task
        self.frames: list[Frame] = []  # From the exchange's start.
        self.written = 0  # Words and tokens of calls, leaving out those replayed.
        self.exchange = Exchange(parts, request, task.prompt, state.seed, speak="audio" in request.modalities)
        self.exchange.hear(task.sound.get())
        self.exchange.replay(state.text_ids, state.function_ids)
        self.exchange.answer(task.result)

    def run(self) -> Stop:
        stop = None
        while stop is None:
            stop = self.advance()
        return stop

    def advance(self) -> Stop | None:
        """Make the next frame, if there is room and time for it. None means that the round goes on."""
        exchange = self.exchange
        exchange.read_prompt()
        if len(self.frames) >= self.task.frame_limit:
            return "frame_limit"
        if exchange.is_out_of_time():
            return "time_limit"
        frame = exchange.step()
        self.frames.append(frame)
        if frame.given:
            return None
        self._count_words(frame)
        if exchange.floor.call_ended:
            return "call"
        if exchange.has_answered():
            return "turn"
        if self.written >= self.task.request.max_new_tokens:
            return "token_limit"
        return None

    def _count_words(self, frame: Frame) -> None:
        vocabulary = self.exchange.parts.vocabulary
        if vocabulary.is_word(frame.text_id):
            self.written += 1
        if self.exchange.floor.in_call and vocabulary.is_word(frame.function_id):
            self.written += 1
