"""A task on transformers' pipeline: check an item, run it with others like it, and shape the output."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import transformers

from common.one_pass import in_batches, require_time_for_any
from common.stack import Stack
from interface import TASK, Request, Settings


@dataclass
class Item:
    request: Any
    read: Callable[[], Any]  # Gives the pipeline's input. Media is never a string, which it would open as a path.
    options: dict[str, Any]  # The pipeline's.
    length: int = 0  # In tokens or samples.
    shape: Hashable = None  # Set where inputs that differ in it cannot be padded alike.

    @property
    def kind(self) -> Hashable:
        return repr(self.options), self.shape


class Task:
    def __init__(self, stack: Stack, settings: Settings, **parts: Any) -> None:
        """`parts` go to `transformers.pipeline`: the tokenizer and processors that the task needs."""
        if not getattr(stack.model, "hf_device_map", None):
            parts["device"] = stack.model.device  # Or the pipeline would move it.
        self.pipeline = transformers.pipeline(TASK, model=stack.model, **parts)
        self.settings = settings
        self.batch_size = settings.batch_size
        self._under_way = [Request()]
        stack.model.register_forward_pre_hook(lambda *_: require_time_for_any(self._under_way, "Running the model"))

    def sample(self) -> Request:
        """A request to run at start-up."""
        raise NotImplementedError

    def prepare(self, request: Any) -> Item:
        raise NotImplementedError

    def reply(self, item: Item, output: Any) -> Any:
        return output

    def answer(self, items: list[Item]) -> list[Any]:
        outputs = in_batches(items, self._run, self.batch_size)
        return [self.reply(item, output) for item, output in zip(items, outputs, strict=True)]

    def _run(self, items: list[Item]) -> list[Any]:
        self._under_way = [item.request for item in items]
        inputs = (item.read() for item in items)  # One at a time, since a decoded image may be large.
        try:
            return list(self.pipeline(inputs, batch_size=self.batch_size, **items[0].options))
        finally:
            self._under_way = [Request()]
