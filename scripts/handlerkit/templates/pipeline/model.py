"""The inference: the stack's model, in the task that endpoint.toml names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from common.manifest import Manifest, Model
from common.stack import Stack, load_stack
from interface import TASK, Settings
from tasks import images, speech, text


class Runner(Protocol):
    """What does a task. `prepare` makes an item of one request, and `answer` gives a reply for each item."""

    def sample(self) -> Any: ...

    def prepare(self, request: Any) -> Any: ...

    def answer(self, items: list[Any]) -> list[Any]: ...


TASKS: dict[str, Callable[[Stack, Settings], Runner]] = {
    "text-classification": text.Classifier,
    "token-classification": text.Tagger,
    "zero-shot-classification": text.ZeroShotClassifier,
    "image-classification": images.Classifier,
    "object-detection": images.Detector,
    "automatic-speech-recognition": speech.Transcriber,
}


def load_task(manifest: Manifest, repo: Path, settings: Settings) -> Runner:
    stack = load_stack(manifest.model or Model(), repo, settings=settings)
    task = TASKS[TASK](stack, settings)
    task.answer([task.prepare(task.sample())])  # So that a model that cannot do the task stops the start.
    return task
