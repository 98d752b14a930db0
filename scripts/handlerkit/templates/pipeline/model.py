"""The inference: the stack's model, in the task that endpoint.toml names."""

from pathlib import Path

from common.manifest import Manifest, Model
from common.stack import load_stack
from interface import TASK, Settings
from tasks import Task, images, speech, text

TASKS: dict[str, type[Task]] = {
    "text-classification": text.Classifier,
    "token-classification": text.Tagger,
    "zero-shot-classification": text.ZeroShotClassifier,
    "image-classification": images.Classifier,
    "object-detection": images.Detector,
    "automatic-speech-recognition": speech.Transcriber,
}


def load_task(manifest: Manifest, repo: Path, settings: Settings) -> Task:
    stack = load_stack(manifest.model or Model(), repo, settings=settings)
    task = TASKS[TASK](stack, settings)
    task.answer([task.prepare(task.sample())])  # So that a model that cannot do the task stops the start.
    return task
