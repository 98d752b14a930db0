"""`--batch-size`: several lines in one request, each of which still gets the reply that it would get alone."""

import threading
from collections.abc import Sequence
from typing import Any

from .. import output
from ..container.request_rules import is_returned_error
from ..workspace.request_file import Line
from .courier import Courier, Outcome
from .events import asks_for_stream


def may_share_request(one: Line, other: Line) -> bool:
    """What stands outside `inputs` applies to a whole batch, so it must be the same."""
    if not (_is_one_item(one.body) and _is_one_item(other.body)):
        return False
    return one.body | {"inputs": None} == other.body | {"inputs": None}


class Grouper:
    """Halves a batch that fails until the bad lines stand alone, so that each gets its own error."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._learning = threading.Lock()
        self._always_list: bool | None = None  # Unknown until a batch has been answered.
        self._takes_batches = True

    def deliver(self, lines: Sequence[Line]) -> list[Outcome]:
        if len(lines) == 1 or not self._takes_batches:
            return [self._courier.deliver(line) for line in lines]
        replies = self._replies_together(lines)
        if replies is not None:
            return [Outcome(line, reply) for line, reply in zip(lines, replies, strict=True)]
        middle = len(lines) // 2
        outcomes = self.deliver(lines[:middle]) + self.deliver(lines[middle:])
        if all(map(_is_good, outcomes)):
            self._doubt_batches()
        return outcomes

    def _replies_together(self, lines: Sequence[Line]) -> list[Any] | None:
        replies = self._courier.deliver(*lines).reply
        if not isinstance(replies, list) or len(replies) != len(lines):
            return None
        with self._learning:
            if self._always_list is None:
                self._always_list = self._learn_form(lines[0], replies[0])
        if self._always_list is None:
            return None
        if self._always_list:
            return [[reply] for reply in replies]
        return replies

    def _learn_form(self, line: Line, in_batch: Any) -> bool | None:
        """Whether a lone line's reply comes in a list of its own. None if the batch's item is no such reply at all."""
        alone = self._courier.deliver(line)
        if not _is_good(alone):
            return None
        if _form(alone.reply) == _form(in_batch):
            return False
        if _form(alone.reply) == _form([in_batch]) and len(alone.reply) == 1:
            return True
        return None

    def _doubt_batches(self) -> None:
        """Good lines failed together. Unless some batch has worked, the handler takes none."""
        with self._learning:
            if self._always_list is None and self._takes_batches:
                self._takes_batches = False
                output.note("warning: the handler does not answer a list in inputs item by item, so lines go singly.")


def _is_one_item(body: Any) -> bool:
    if not isinstance(body, dict) or "inputs" not in body:
        return False
    return not isinstance(body["inputs"], list) and not asks_for_stream(body)


def _is_good(outcome: Outcome) -> bool:
    return not outcome.failed and not is_returned_error(outcome.reply)


def _form(reply: Any) -> tuple[int, bool]:
    """How many lists deep its first value lies, and whether that is an object. Sampling changes neither."""
    depth = 0
    while isinstance(reply, list):
        depth += 1
        reply = reply[0] if reply else None
    return depth, isinstance(reply, dict)
