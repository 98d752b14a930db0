"""The inference. Change the texts in `prepare`, and the replies in `answer`."""

from pathlib import Path
from typing import Any

from common.embedder import Embedder, Texts
from common.manifest import Manifest, Model
from common.stack import load_stack
from interface import Request, Settings


class Encoder:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        self.embedder = Embedder(load_stack(manifest.model or Model(), repo, settings=settings), settings)

    def prepare(self, request: Request) -> Texts:
        return self.embedder.prepare(request)

    def answer(self, items: list[Texts]) -> list[Any]:
        return self.embedder.answer(items)
