"""The inference. Change the query and the texts in `prepare`, and the replies in `answer`."""

from pathlib import Path
from typing import Any

from common.manifest import Manifest, Model
from common.reranker import Query, Reranker
from common.stack import load_stack
from interface import Request, Settings


class Ranker:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        self.reranker = Reranker(load_stack(manifest.model or Model(), repo, settings=settings), settings)

    def prepare(self, request: Request) -> Query:
        return self.reranker.prepare(request)

    def answer(self, queries: list[Query]) -> list[Any]:
        return self.reranker.answer(queries)
