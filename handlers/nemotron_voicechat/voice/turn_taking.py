"""When an exchange is over. The model is full-duplex, so it may well finish a turn while the caller still speaks."""

from dataclasses import dataclass

from channel_projector import SpecialIds

PATIENCE_FRAMES = 25  # Two seconds.


@dataclass
class Floor:
    """Follows both channels, a frame at a time."""

    ids: SpecialIds
    frame: int = -1
    in_call: bool = False
    call_ended: bool = False  # At this very frame.
    speaking_since: int | None = None
    last_turn: tuple[int, int] | None = None  # The frames at which it began and ended.

    def advance(self, text_id: int, function_id: int, *, is_word: bool) -> None:
        self.frame += 1
        self.call_ended = self.in_call and function_id == self.ids.end_of_call
        if function_id == self.ids.start_of_call:
            self.in_call = True
        elif self.call_ended:
            self.in_call = False
        if self.speaking_since is None and (is_word or text_id == self.ids.bos):
            self.speaking_since = self.frame
        elif self.speaking_since is not None and text_id == self.ids.eos:
            self.last_turn = (self.speaking_since, self.frame)
            self.speaking_since = None

    def answered(self, input_ends: int, result_ends: int = 0) -> bool:
        """Whether the model has had its say. The arguments are the first frames after all input and after a result.

        A turn that began after the input is the answer. One that began earlier may be the answer to a recording that
        ends in silence, or only a greeting, so it counts once no other has followed for a while.
        """
        if self.in_call or self.speaking_since is not None or self.last_turn is None:
            return False
        began, ended = self.last_turn
        if ended < result_ends:
            return False
        return began >= input_ends or self.frame >= max(ended, input_ends) + PATIENCE_FRAMES
