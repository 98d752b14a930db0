"""The inference. Change the messages in `prepare`, and the replies in `write` and `stream`."""

from collections.abc import Generator
from pathlib import Path

from common.endpoint import Reply
from common.manifest import Manifest, Model
from common.piece import Piece
from common.stack import load_stack
from common.text_chat import Task, TextChat
from interface import Request, Settings


class Writer:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        self.settings = settings
        self.chat = TextChat(load_stack(manifest.model or Model(), repo, settings=settings), settings)
        self.chat.warm_up()

    def prepare(self, request: Request) -> Task:
        messages = request.conversation(self.settings)  # [{"role": "user", "content": "..."}]
        return self.chat.prepare(request, messages)

    def write(self, tasks: list[Task]) -> list[Reply]:
        return self.chat.answer(tasks)

    def stream(self, task: Task) -> Generator[Piece, None, Reply]:
        return self.chat.stream(task)
