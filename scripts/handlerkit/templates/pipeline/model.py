"""The inference. Change the requests in `prepare`, and the replies in `answer`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import images
from common.classifier import Classifier, ZeroShotClassifier
from common.manifest import Manifest, Model
from common.reader import Reader
from common.stack import Stack, load_stack
from common.tagger import Tagger
from interface import TASK, Settings

TASKS: dict[str, Callable[[Stack, Settings], Any]] = {
    "text-classification": Classifier,
    "token-classification": Tagger,
    "zero-shot-classification": ZeroShotClassifier,
    "question-answering": Reader,
    "image-classification": images.Classifier,
    "object-detection": images.Detector,
}


class Pipeline:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        self.task = TASKS[TASK](load_stack(manifest.model or Model(), repo, settings=settings), settings)

    def prepare(self, request: Any) -> Any:
        return self.task.prepare(request)

    def answer(self, items: list[Any]) -> list[Any]:
        return self.task.answer(items)
