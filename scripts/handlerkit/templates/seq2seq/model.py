"""The inference. Change `request.text` in `prepare`, and the replies in `write` and `stream`."""

from collections.abc import Generator
from pathlib import Path

from common.endpoint import Reply
from common.manifest import Manifest, Model
from common.piece import Piece
from common.seq2seq import Seq2Seq, Task
from common.stack import load_stack
from interface import Request, Settings


class Writer:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        model = manifest.model or Model()
        self.seq2seq = Seq2Seq(load_stack(model, repo, settings=settings), settings, model.task)

    def prepare(self, request: Request) -> Task:
        return self.seq2seq.prepare(request)

    def write(self, tasks: list[Task]) -> list[Reply]:
        return self.seq2seq.answer(tasks)

    def stream(self, task: Task) -> Generator[Piece, None, Reply]:
        return self.seq2seq.stream(task)
