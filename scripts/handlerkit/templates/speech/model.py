"""The inference. Change the request in `prepare`, and the replies in `answer`, `stream` and `live`."""

from collections.abc import Iterator
from pathlib import Path

from common.endpoint import Pieces, Reply
from common.live import Call, Outgoing
from common.live_transcriber import transcribe_live
from common.manifest import Manifest, Model
from common.stack import load_stack
from common.transcriber import Recording, Transcriber
from interface import Request, Settings


class Listener:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        self.transcriber = Transcriber(load_stack(manifest.model or Model(), repo, settings=settings), settings)
        self.transcriber.warm_up()

    def prepare(self, request: Request) -> Recording:
        return self.transcriber.prepare(request)

    def answer(self, recordings: list[Recording]) -> list[Reply]:
        return self.transcriber.answer(recordings)

    def stream(self, recording: Recording) -> Pieces:
        return self.transcriber.stream(recording)

    def live(self, call: Call) -> Iterator[Outgoing]:
        return transcribe_live(self.transcriber, call)
